"""The room for a batch's results: in its tenant's quota, and in its share of the disk."""

import math
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from sublet.platform.batch.inputs import Problem
from sublet.platform.tenants import storage
from sublet.settings import Settings
from sublet.store import disk

NO_QUOTA = Problem(
    "storage_quota_exceeded",
    "Your storage quota has no room for more results. Delete files, or ask the operator for more.",
)
NO_DISK = Problem(disk.FULL, "The server's disk has no room for more results. Tell its operator.")


class NoRoom(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Room(NamedTuple):
    quota_bytes: int
    disk_bytes: float

    def check(self, size_bytes: int = 1) -> None:
        if size_bytes > self.quota_bytes:
            raise NoRoom(NO_QUOTA)
        if size_bytes > self.disk_bytes:
            raise NoRoom(NO_DISK)


def measure(connection: Connection, settings: Settings, tenant_id: str) -> Room:
    disk_bytes = math.inf
    if not settings.s3_url:
        others_bytes = storage.others_bytes(connection, tenant_id)
        disk_bytes = disk.room_bytes(Path(settings.data)) - others_bytes
    return Room(storage.room_bytes(connection, tenant_id), disk_bytes)
