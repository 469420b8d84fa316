"""The operator's commands for what is stored. They work on it directly, not through a server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Typer

from sublet.cli import lock
from sublet.cli.options import Config, Data, read_settings
from sublet.errors import SubletError
from sublet.platform.tenants import admin_key
from sublet_client.cli import output
from sublet_client.cli.options import Json
from sublet_client.sizes import format_size

if TYPE_CHECKING:
    from sublet.platform.backups.manifest import Manifest

admin_key_app = Typer(name="admin-key", help="Replace the admin key (operator).")


def migrate(data: Data = None, config: Config = None, as_json: Json = False) -> None:
    """Bring the database to this release's schema (operator)."""
    from sublet.store import database, migrate

    schema = migrate.migrate(database.locate(read_settings(config, data=data)))
    output.result({"schema": schema}, as_json, f"The database has schema {schema}.")


def backup(
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    data: Data = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Save all that is stored, even while serving (operator)."""
    from sublet.platform.backups import backup

    _report(
        backup.backup(read_settings(config, data=data), folder), f"Backed up to {folder}", as_json
    )


def restore(
    folder: Annotated[Path, Argument(help="What `sublet backup` wrote.")],
    data: Data = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Load a backup into an empty data folder or cluster (operator)."""
    from sublet.platform.backups import manifest, restore

    settings, saved = read_settings(config, data=data), manifest.read(folder)
    restore.check(settings, saved)  # before the lock, whose file would be a change
    with lock.Lock(Path(settings.data)):
        ledger = restore.restore(settings, folder, saved)
    if not ledger.ok:
        raise SubletError(
            "Restored, but the ledger does not add up:\n" + "\n".join(ledger.problems)
        )
    _report(saved, "Restored and verified", as_json)


@admin_key_app.command()
def reset(data: Data = None, config: Config = None, as_json: Json = False) -> None:
    """Put a new key in the data folder. The old one stops working at once."""
    key = admin_key.reset(read_settings(config, data=data))
    message = f"The admin key is now {key}, unless the server was given {admin_key.VARIABLE}."
    output.result({"admin_key": key}, as_json, message)


def _report(saved: "Manifest", done: str, as_json: bool) -> None:
    summary = msgspec.structs.asdict(saved) | {"files": len(saved.files)}
    message = f"{done}: {len(saved.files)} files, {format_size(saved.size_bytes)}."
    output.result(summary | {"size_bytes": saved.size_bytes}, as_json, message)
    if saved.lost:
        raise SubletError(
            "All else is there, but these were missing or damaged before the backup, and what "
            "uses them must be uploaded again:\n" + "\n".join(saved.lost)
        )
