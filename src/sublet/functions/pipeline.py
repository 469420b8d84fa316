"""What every build has. It turns a folder of files into artifacts, and then publishes those in one
transaction: see `backbone_build` and `version_build`.
"""

import asyncio
import contextlib
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from sublet import limits
from sublet.errors import SubletError
from sublet.functions import compression, fit
from sublet.sandbox import confined
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts, Stored
from sublet.store.database import Database
from sublet.text import config_build
from sublet.text.config import TextConfig

# Writes the rows, and gives what the build's status then reports.
Publish = Callable[[Connection], dict[str, Any]]


@dataclass(frozen=True)
class Build:
    id: str  # becomes the id of the backbone or version
    folder: Path
    calibration: Path  # if the spec says that there is one
    settings: Settings
    database: Database
    artifacts: Artifacts
    progress: compression.StageProgress


class Outdated(Exception):
    """The version that a build took its options from is no longer live, so it starts again."""


def pack_text(build: Build, vocab_size: int, inherited: TextConfig | None) -> TextConfig:
    with tokenizer_limits():
        return config_build.pack_text(build.folder, build.artifacts, vocab_size, inherited)


@contextlib.contextmanager
def tokenizer_limits() -> Iterator[None]:
    """A tokenizer can take hundreds of times its file's size. Native code that passes a limit
    ends the build's process, and the runner then reports `exhausted`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        with confined.within(limits.TOKENIZER_BUILD_CPU_S, limits.TOKENIZER_BUILD_BYTES):
            yield
    except MemoryError:
        raise exhausted() from None


def exhausted() -> SubletError:
    return SubletError(
        "The build needs more time or memory than it may have. A tokenizer gets "
        f"{limits.TOKENIZER_BUILD_CPU_S} s and {limits.TOKENIZER_BUILD_BYTES // limits.GIB} GiB: "
        "look for very long tokens in tokenizer.json, and otherwise tell the operator.",
        code="build_killed",
    )


def capacities(settings: Settings) -> fit.Capacities:
    from sublet.worker.rpc import build_client  # here, as gRPC does not survive a fork

    return fit.Capacities.of(asyncio.run(build_client.capacities(settings)), settings.memory_bytes)


def profile(build: Build, model: Stored) -> None:
    from sublet.worker.rpc import build_client  # here, as gRPC does not survive a fork

    build.progress("profiling", 0.0)
    asyncio.run(build_client.profile(build.settings, model.digest))
