"""A batch's output and error files, which hold each of its lines once, in the input's order."""

import itertools
import time
from pathlib import Path
from typing import Any

import msgspec

from sublet.platform.batch import batches, files, inputs
from sublet.platform.batch.batches import Batch
from sublet.platform.batch.files import File
from sublet.platform.batch.inputs import Line, Problem
from sublet.platform.jobs.staging import Staging
from sublet.store.blobs import Blobs
from sublet.store.database import Database

PAGE_LINES = 128
UNANSWERED = {
    "expired": Problem("batch_expired", "The batch expired before this request was answered."),
    "cancelled": Problem("batch_cancelled", "The batch was cancelled before this request ended."),
}


def result(batch: Batch, number: int, line: Line, **outcome: Any) -> bytes:
    """`outcome` is a `response`, or the `error` that kept the request from having one."""
    id = f"batch_req_{batch.id.removeprefix('batch_')}_{number}"
    head = {"id": id, "custom_id": line.custom_id, "line": number, "response": None, "error": None}
    return msgspec.json.encode(head | outcome) + b"\n"


def publish(database: Database, blobs: Blobs, batch: Batch, source: Path, folder: Staging) -> None:
    """End a batch that takes no more results."""
    paths = {kind: folder.scratch / kind for kind in ("output", "error")}
    folder.check_disk(batch.result_bytes)
    _write(database, batch, source, paths["output"], paths["error"])
    ids = {}
    for index, (kind, path) in enumerate(paths.items()):
        if size_bytes := path.stat().st_size:
            file = _describe(batch, index, kind, size_bytes)
            with database.writing() as connection:
                batches.get(connection, batch.tenant_id, batch.id)  # its tenant may be gone
                files.add(connection, file)
            files.store(database, blobs, file, path)
            ids[f"{kind}_file_id"] = file.id
    with database.writing() as connection:
        batches.finish(connection, batch, **ids)


def _write(database: Database, batch: Batch, source: Path, output: Path, errors: Path) -> None:
    lines = inputs.read(source)
    with output.open("wb") as successes, errors.open("wb") as failures:
        while page := dict(itertools.islice(lines, PAGE_LINES)):
            with database.reading() as connection:
                found = batches.results_of(connection, batch, list(page))
            for number, line in page.items():
                succeeded, content = found.get(number) or (False, _unanswered(batch, number, line))
                (successes if succeeded else failures).write(content)


def _unanswered(batch: Batch, number: int, line: Line) -> bytes:
    cause = UNANSWERED.get(str(batch.ending)) or batch.errors[0]
    return result(batch, number, line, error={"code": cause.code, "message": cause.message})


def _describe(batch: Batch, index: int, kind: str, size_bytes: int) -> File:
    """Every attempt gives it the same id, which sorts as one made when the batch closed would."""
    closed_ms, now = int(1000 * max(batch.reached_at.values())), time.time()
    return File(
        id=f"file_{closed_ms:012x}{batch.id[-19:]}{index}",
        tenant_id=batch.tenant_id,
        name=f"{batch.id}_{kind}.jsonl",
        purpose="batch_output",
        size_bytes=size_bytes,
        created_at=now,
        expires_at=now + batch.output_lifetime_s,
    )
