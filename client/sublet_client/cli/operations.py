"""The operator's commands for a running server's workers and ledger."""

import json
import re
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sublet_client.cli import output
from sublet_client.cli.options import Json
from sublet_client.errors import SubletError
from sublet_client.rest import as_operator, item_path
from sublet_client.sizes import format_size

DIGEST_CHARS = 12
DRAIN_POLL_S = 0.5
WORKER_COLUMNS = (
    *("name", "up", "is_draining", "device", "isa", "threads"),
    *("memory_bytes", "resident_bytes", "preloaded_bytes", "kv_bytes", "running", "waiting"),
)

ledger_app = typer.Typer(name="ledger", help="Check the ledger (operator).")


def workers(
    export: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also save their measured profiles there, for `sublet plan`."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show each worker's memory and load (operator)."""
    page = as_operator().get("/admin/workers")
    found = page["data"]
    rows = found if as_json else [worker | (worker["status"] or {}) for worker in found]
    output.table(rows, WORKER_COLUMNS, as_json)
    if page["held_choices"]:
        output.note(f"{page['held_choices']:,} request(s) are held, as no worker can run them.")
    if export:
        _export_profiles(found, export)


def _export_profiles(found: list[output.Record], folder: Path) -> None:
    profiles = {
        re.sub(r"[^\w-]", "-", f"{worker['name']}-{digest[:DIGEST_CHARS]}"): profile
        for worker in found
        for digest, profile in (worker["status"] or {}).get("profiles", {}).items()
    }
    if not profiles:
        raise SubletError("No worker has measured a model since it started. Send a call first.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, profile in profiles.items():
        (path := folder / f"{name}.json").write_text(json.dumps(profile, indent=2))
        output.note(f"Saved {path}, for a backbone of {format_size(profile['model_bytes'])}.")


def drain(
    name: Annotated[str, typer.Argument(help="As `sublet workers` shows it.")],
    undo: Annotated[bool, Option("--undo", help="Have it take calls again.")] = False,
    as_json: Json = False,
) -> None:
    """Empty a worker (operator).

    It gets no new calls, even after a restart. This waits until its running ones have ended.
    """
    client, path = as_operator(), item_path("/admin/workers", name)
    others = (each for each in client.get("/admin/workers")["data"] if each["name"] != name)
    if not undo and not any(each["up"] and not each["status"]["is_draining"] for each in others):
        output.note("No other worker takes calls. New ones will be held, and then fail.")
    view = client.call("DELETE" if undo else "POST", f"{path}/drain")
    while not undo and view["status"] and view["status"]["running"] + view["status"]["waiting"]:
        time.sleep(DRAIN_POLL_S)
        view = client.get(path)
    output.result(view, as_json, f"{name} takes calls again." if undo else f"{name} is drained.")


@ledger_app.command()
def verify(as_json: Json = False) -> None:
    """Recompute every balance and roll-up. Fails if one differs."""
    report = as_operator().get("/admin/ledger")
    shown = report if as_json else {name: report[name] for name in report if name != "problems"}
    output.result(shown, as_json)
    if not report["ok"]:
        raise SubletError("The ledger does not add up:\n" + "\n".join(report["problems"]))
