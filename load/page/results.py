"""What each part of the suite last measured: a JSON file for each part."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from load.rig.rows import Row
from sublet import system
from sublet.cpu_backend import machine
from sublet.gpu_backend.probe import find_gpu

ROOT = Path(__file__).parents[2]
FOLDER = Path("load/results")
FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "bf16",
    "amx_bf16": "AMX",
}


class Machine(msgspec.Struct, frozen=True, omit_defaults=True):
    cpu: str
    cores: int
    features: tuple[str, ...]
    memory_gib: int
    is_virtual: bool
    gpu: str = ""

    def __str__(self) -> str:
        host = f"{self.processor} and {self.memory_gib} GiB"
        return f"one {self.gpu}, with {host}" if self.gpu else host

    @property
    def processor(self) -> str:
        features = f" ({', '.join(self.features)})" if self.features else ""
        return f"{self.cores} {'virtual ' * self.is_virtual}cores of {self.cpu}{features}"


class Result(msgspec.Struct, kw_only=True):
    command: str
    date: str
    commit: str
    machine: Machine
    took_s: int
    # Of the machine just before. Not measured for a part that needs no idle machine.
    gflops: int | None = None
    gb_per_s: int | None = None
    rows: list[Row]


Saved = dict[str, Result]  # by part


def this_machine(with_gpu: bool = False) -> Machine:
    flags = machine.cpu_fact("flags").split()
    return Machine(
        cpu=machine.cpu_fact("model name") or platform.machine(),
        cores=system.usable_cores(),
        features=tuple(name for flag, name in FEATURES.items() if flag in flags),
        memory_gib=round(system.usable_memory_bytes() / 2**30),
        is_virtual="hypervisor" in flags,
        gpu=find_gpu().model.replace("-", " ") if with_gpu else "",
    )


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def commit() -> str:
    """With a "+" if the product's source has changed since."""

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True)
        return done.stdout.decode().strip()

    try:
        return git("rev-parse", "--short", "HEAD") + "+" * bool(git("status", "--short", "src"))
    except (OSError, subprocess.CalledProcessError):
        note = ROOT / "COMMIT"  # in the folder that `make gpu-check` prepares
        return note.read_text() if note.exists() else "unknown"


def load(root: Path) -> Saved:
    paths = sorted((root / FOLDER).glob("*.json"))
    return {p.stem: msgspec.convert(json.loads(p.read_text()), Result) for p in paths}


def save(root: Path, name: str, result: Result) -> None:
    """In place of the part's earlier result, whatever machine that was from."""
    text = json.dumps(msgspec.to_builtins(result), indent=1, ensure_ascii=False)
    (root / FOLDER).mkdir(parents=True, exist_ok=True)
    (root / FOLDER / f"{name}.json").write_text(text + "\n")


def find(saved: Saved, name: str, key: str) -> Row | None:
    rows = saved[name].rows if name in saved else []
    return next((row for row in rows if row.key == key), None)
