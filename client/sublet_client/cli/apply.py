"""`sublet apply`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sublet_client.cli import manifest, output, reconcile
from sublet_client.cli.options import Json


def apply(
    file: Annotated[Path, Argument(help="In TOML.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    as_json: Json = False,
) -> None:
    """Bring backbones, prices, tenants and functions to what a file says.

    What the file leaves out stays as it is, so nothing is deleted.
    """
    wanted = manifest.read(file)
    done: list[dict[str, Any]] = []
    try:
        for change in reconcile.changes(wanted):
            what = {"action": change.action, "kind": change.kind, "name": change.name}
            made = {} if dry_run else change.make()
            done.append(what | {"fields": change.fields} | made)
            if not as_json:
                facts = (f"{name} {value}" for name, value in made.items())
                line = f"{' '.join(what.values())}: {', '.join([*change.fields, *facts])}"
                print(output.plain(line.removesuffix(": ")), flush=True)
    finally:  # a new tenant's key is shown only once, whatever fails after it
        if as_json:
            output.result({"dry_run": dry_run, "changes": done}, as_json)
    if not as_json:
        print(
            f"{len(done)} change(s) {'to make' if dry_run else 'made'}." if done else "No change."
        )
