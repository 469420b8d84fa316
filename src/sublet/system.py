"""What the operating system tells us or does for us."""

import contextlib
import ctypes
import math
import os
import resource
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
NUMA_ROOT = Path("/sys/devices/system/node")
CUDA_DRIVER = "libcuda.so.1"
PARENT_POLL_S = 0.2
OPEN_FILES = 1 << 20


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0)


def pin(cores: list[int]) -> None:
    """For this thread and those that it starts. Their memory then comes from these cores' node."""
    os.sched_setaffinity(0, cores)


def numa_nodes() -> list[list[int]]:
    """The cores that this process may run on, for each node that has any."""
    files = sorted(NUMA_ROOT.glob("node*/cpulist"), key=lambda file: int(file.parent.name[4:]))
    nodes = (allowed_cores() & set(parse_numbers(file.read_text())) for file in files)
    return [sorted(cores) for cores in nodes if cores]


def gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(" ", "").split(",") if name and name != "-1"]
    return [name for name, _ in driver_gpus()]


def driver_gpus() -> list[tuple[str, int]]:
    """The name and the memory's bytes of each visible GPU. A container may lack nvidia-smi."""
    try:
        driver = ctypes.CDLL(CUDA_DRIVER)
    except OSError:
        return []
    count, device, size_bytes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found, name = [], ctypes.create_string_buffer(16)
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid(name, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size_bytes), device)
        found.append((f"GPU-{uuid.UUID(bytes=name.raw)}", size_bytes.value))
    return found


def parse_numbers(text: str) -> list[int]:
    """A list such as 0-3,8."""
    runs = [part.split("-") for part in text.strip().split(",") if part]
    return sorted({number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)})


def usable_cores() -> int:
    """The cores that this process may run on, or its cgroup's quota if that is less."""
    quotas = [float(len(allowed_cores()))]
    for folder in _cgroup_folders("cpu"):
        numbers = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2:
            quotas.append(numbers[0] / numbers[1])
    return max(1, math.floor(min(quotas)))


def usable_memory_bytes() -> int:
    """The machine's memory, or its cgroup's limit if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        sizes += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(sizes)


def raise_open_file_limit() -> None:
    """For this process and its children. Each mapped artifact and each stream keeps a file open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard)), hard))


def die_with_parent(parent_pid: int | None) -> None:
    """End this process soon after `parent_pid` stops being its parent, however that ended.

    Starts a thread, so a process that forks must poll `os.getppid` by itself instead.
    """

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_S)
        os._exit(1)

    if parent_pid is not None:
        threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in either version of the hierarchy: any may set a limit."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / part for part in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """The counts in a cgroup file. "max" and -1 mean no limit, and are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
