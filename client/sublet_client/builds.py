"""Sends a SOURCE to the server and follows its build to the end."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from sublet_client import folders
from sublet_client.errors import InvalidInput, Unavailable
from sublet_client.names import check_name
from sublet_client.rest import RestClient, given, refusal
from sublet_client.sizes import format_size

SAME_SAVE_S = 600  # that the files of one download or export may be apart
REMOTE_SOURCE = re.compile(r"\w[\w.-]*/\w.*|\w+://.*")  # the server says which of these it takes
FIRST_POLL_S, MAX_POLL_S = 0.01, 0.5
OUTAGE_PATIENCE_S = 30.0  # a build outlives a restart of the server

Preset = Literal["quality", "balanced", "smallest"]  # how far a full fine-tune is compressed
Show = Callable[[str, float], None]  # a stage, and how much of it is done


def build(
    server: RestClient,
    collection: str,
    source: str,
    fields: dict[str, Any],
    show: Show,
    hub_token: str | None = None,
    calibration: Path | None = None,
) -> dict[str, Any]:
    """The finished build. A failed one is raised."""
    check_name(fields["name"])
    uploads = [("calibration", calibration.name, calibration)] if calibration else []
    if calibration and not calibration.is_file():
        raise InvalidInput(f"There is no calibration file {str(calibration)!r}.")
    if found := local_files(source):
        uploads += [("file", name, wanted) for name, wanted in found.items()]
    else:
        fields = fields | given(source=source, hf_token=hub_token)
    if not uploads:
        return wait(server, server.call("POST", collection, json=fields), show)
    server.get(collection, limit=1)  # find a bad key before the upload, not after it
    return wait(server, _upload(server, collection, uploads, fields, show), show)


def wait(server: RestClient, job: dict[str, Any], show: Show) -> dict[str, Any]:
    started = answered = time.monotonic()
    while job["status"] not in ("ready", "failed"):
        show(job["stage"] or job["status"], job["progress"])
        time.sleep(min(FIRST_POLL_S + (time.monotonic() - started) / 10, MAX_POLL_S))
        try:
            job, answered = server.get(job["status_url"]), time.monotonic()
        except Unavailable as error:
            if time.monotonic() - answered > OUTAGE_PATIENCE_S:
                raise Unavailable(f"{error} The build goes on when it is back.") from None
    if job["status"] == "failed":
        raise refusal(job["error"])
    return job


def local_files(source: str) -> dict[str, Path]:
    """By the names that they are sent under. A source that the server fetches has none."""
    folder = Path(source)
    if folder.is_file():
        raise InvalidInput(f"{source} is a file. Give the folder that it is in.")
    if not (source and folder.is_dir()):
        if REMOTE_SOURCE.fullmatch(source):
            return {}
        raise InvalidInput(f"There is no folder {source!r}, and it is no hub id like owner/name.")
    entries = [path for pattern in folders.SEARCHED for path in folder.glob(pattern)]
    paths = {path.relative_to(folder).as_posix(): path for path in entries}
    folders.check_listing(paths)
    wanted = folders.wanted_paths(name for name, path in paths.items() if not path.is_dir())
    files = {name: paths[path] for name, path in wanted.items()}
    if graph := files.get(folders.GRAPH):
        _check_export(graph, [p for name, p in paths.items() if folders.WEIGHTS.fullmatch(name)])
    return files


def _check_export(graph: Path, weights: list[Path]) -> None:
    """Saving a fine-tune into a used folder leaves the export of the earlier weights."""
    if any(path.stat().st_mtime > graph.stat().st_mtime + SAME_SAVE_S for path in weights):
        raise InvalidInput(
            f"The folder is ambiguous: {graph} is older than its safetensors, so it may be of an "
            "earlier model. Export it again, or remove the one that should not be served."
        )


def _upload(
    server: RestClient,
    collection: str,
    paths: list[tuple[str, str, Path]],
    fields: dict[str, Any],
    show: Show,
) -> dict[str, Any]:
    """Each path comes with its form field and its file name."""
    with contextlib.ExitStack() as opened:
        parts = [(field, (name, opened.enter_context(p.open("rb")))) for field, name, p in paths]
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()}
        texts |= {k: "" for k, v in fields.items() if v is None}  # a form's way to say null
        form = server.http.build_request("POST", collection, data=texts, files=parts)
        total_bytes = int(form.headers["content-length"])

        def chunks() -> Iterator[bytes]:
            sent_bytes = 0
            for chunk in form.stream:  # type: ignore[union-attr]
                sent_bytes += len(chunk)
                show(f"uploading {format_size(total_bytes)}", sent_bytes / total_bytes)
                yield chunk

        return server.call("POST", collection, content=chunks(), headers=form.headers)
