"""Has a fine-tune or a backbone compressed at the lowest priority, inside the worker's memory.

That process can be starved for minutes, so it must never hold the database's lock, which every
call needs. It only computes and sends messages; the build records and stores what it says.
"""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from sublet import errors
from sublet.deltas.presets import CompressionReport, Preset
from sublet.errors import SubletError
from sublet.functions import fit
from sublet.functions.backbones import Backbone
from sublet.loader.packed import PackedFile
from sublet.models.spec import KvBits
from sublet.sandbox.child import Child, Lost
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts, Stored
from sublet.text.config import TextConfig

MAX_AT_ONCE = 2

StageProgress = Callable[[str, float], None]  # a stage, and from 0 to 1 within it


class Task(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    folder: str
    backbone: str  # its digest
    text: TextConfig
    preset: Preset
    max_kl: float | None
    calibration: str | None


class Int4Task(msgspec.Struct, frozen=True, tag=True):
    folder: str
    text: TextConfig
    kv_bits: KvBits


class Order(msgspec.Struct, frozen=True):
    task: Task | Int4Task
    inputs: dict[str, str]  # the path of each artifact that it reads
    scratch: str  # where it leaves the result, named by its digest


class Advanced(msgspec.Struct, frozen=True, tag=True):
    stage: str
    done: float


class Finished(msgspec.Struct, frozen=True, tag=True):
    stored: Stored
    report: CompressionReport


class Refused(msgspec.Struct, frozen=True, tag=True):
    kind: str  # a class in sublet.errors
    message: str
    param: str | None
    code: str


class SystemFailed(msgspec.Struct, frozen=True, tag=True):
    errno: int | None
    cause: str


News = Advanced | Finished | Refused | SystemFailed


def run(
    task: Task,
    backbone: Backbone,
    caps: fit.Caps,
    settings: Settings,
    artifacts: Artifacts,
    progress: StageProgress,
) -> tuple[Stored, CompressionReport]:
    from sublet.deltas import finetune  # here, so that the idle job process does without it

    needed_bytes = finetune.needed_memory_bytes(Path(task.folder))
    share = fit.compression_share(needed_bytes, backbone, caps, settings.memory_bytes)
    return _run(task, needed_bytes, share > 1 / MAX_AT_ONCE, settings, artifacts, progress)


def run_int4(
    task: Int4Task, settings: Settings, artifacts: Artifacts, progress: StageProgress
) -> tuple[Stored, CompressionReport]:
    from sublet.deltas import finetune

    needed_bytes = finetune.needed_memory_bytes(Path(task.folder))
    fit.check_quantising(needed_bytes, settings.memory_bytes)
    return _run(task, needed_bytes, True, settings, artifacts, progress)


def _run(
    task: Task | Int4Task,
    needed_bytes: int,
    alone: bool,
    settings: Settings,
    artifacts: Artifacts,
    progress: StageProgress,
) -> tuple[Stored, CompressionReport]:
    digests = [task.text.tokenizer, *([task.backbone] if isinstance(task, Task) else [])]
    inputs = {digest: str(artifacts.path(digest)) for digest in digests}
    _pinned = [PackedFile.open(Path(path)) for path in inputs.values()]  # in the node's cache
    order = Order(task, inputs, str(artifacts.scratch))
    progress("reserving memory", 0.0)
    with _turn(settings, alone):
        finished = asyncio.run(_run_reserved(order, needed_bytes, settings, progress))
    artifacts.put(artifacts.scratch / finished.stored.digest, finished.stored.digest)
    return finished.stored, finished.report


@contextlib.contextmanager
def _turn(settings: Settings, alone: bool) -> Iterator[None]:
    """Jobs run together only if each keeps to its part of the memory. A killed one lets go."""
    path = Path(settings.data) / "run" / "compressions.lock"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


async def _run_reserved(
    order: Order, size_bytes: int, settings: Settings, progress: StageProgress
) -> Finished:
    from sublet.worker.rpc import build_client  # here, as gRPC does not survive a fork

    async with build_client.reserve(settings, size_bytes):
        return await asyncio.to_thread(_run_process, order, progress)


def _run_process(order: Order, progress: StageProgress) -> Finished:
    child = Child("sublet.functions.compression_process", str(os.getpid()), logs=True)
    with contextlib.closing(child), contextlib.suppress(Lost):
        child.send(order)
        while not (finished := _follow(child.receive(News), progress)):
            pass
        return finished
    if (status := child.returncode or 0) >= 0:
        raise RuntimeError(f"The compression exited with status {status}.")
    raise SubletError(
        f"The compression was killed by signal {-status}, perhaps for lack of memory. Deploy "
        "again, and tell the operator if it keeps happening.",
        code="build_killed",
    )


def _follow(news: News, progress: StageProgress) -> Finished | None:
    if isinstance(news, Refused):
        raise getattr(errors, news.kind)(news.message, param=news.param, code=news.code)
    if isinstance(news, SystemFailed):
        raise OSError(news.errno, news.cause)
    if isinstance(news, Finished):
        return news
    progress(news.stage, news.done)
    return None
