import os
import resource
import subprocess

import pytest

from sublet import system
from sublet.errors import InvalidInput
from sublet.settings import Settings
from sublet_client.sizes import parse_size


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "a/memory.max": "5000"},
        ),
        (
            "3:cpu,cpuacct:/a\n4:memory:/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "5000",
            },
        ),
    ],
)
def test_cores_and_memory_follow_the_cgroup_and_the_affinity(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert (system.usable_cores(), system.usable_memory_bytes()) == (2, 5000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert system.usable_cores() == 1


def test_the_open_file_limit_is_raised_to_the_hard_one(monkeypatch):
    granted = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 4096))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: granted.append(limits))
    system.raise_open_file_limit()
    assert granted == [(4096, 4096)]


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("500MB", 5 * 10**8), ("1.5 GiB", 3 << 29), ("2g", 2 * 10**9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("SUBLET_THREADS", "many")
    with pytest.raises(InvalidInput, match="SUBLET_THREADS"):
        Settings.from_environment()


def test_gpus_are_found_through_the_drivers_library(tmp_path, monkeypatch):
    source = """
        int cuInit(unsigned flags) { return 0; }
        int cuDeviceGetCount(int* count) { *count = 2; return 0; }
        int cuDeviceGet(int* device, int index) { *device = index + 1; return 0; }
        int cuDeviceGetUuid(char* id, int device) { id[15] = device; return 0; }
        int cuDeviceTotalMem_v2(long* size, int n) { *size = 40l * n << 30; return 0; }
    """
    library = tmp_path / "libcuda.so.1"
    monkeypatch.setattr(system, "CUDA_DRIVER", str(library))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert system.gpus() == []

    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True
    )
    names = [f"GPU-00000000-0000-0000-0000-00000000000{number}" for number in (1, 2)]
    assert system.gpus() == names
    assert system.driver_gpus() == [(names[0], 40 << 30), (names[1], 80 << 30)]
