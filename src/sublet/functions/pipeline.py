"""What every build has. It turns a folder of files into artifacts, and then publishes those in one
transaction: see `backbone_build` and `version_build`.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from sublet.deltas import lora
from sublet.functions import compression, fit
from sublet.functions.options import Contents
from sublet.loader.files import GRAPH, wanted_paths
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts, Stored
from sublet.store.database import Database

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


def contents_of(folder: Path) -> Contents:
    if GRAPH in wanted_paths(path.name for path in folder.iterdir()):
        return "graph"
    return "adapter" if lora.is_adapter(folder) else "model"


def capacities(settings: Settings) -> fit.Capacities:
    from sublet.worker.rpc import build_client  # here, as gRPC does not survive a fork

    return fit.Capacities.of(asyncio.run(build_client.capacities(settings)), settings.memory_bytes)


def profile(build: Build, model: Stored) -> None:
    from sublet.worker.rpc import build_client  # here, as gRPC does not survive a fork

    build.progress("profiling", 0.0)
    asyncio.run(build_client.profile(build.settings, model.digest))
