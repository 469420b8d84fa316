"""The `sublet` command. The server's package, where it is installed, adds its own commands."""

import importlib
import importlib.util
import io
import sys
from typing import Annotated

import typer

from sublet_client import __version__
from sublet_client.cli import (
    account,
    backbones,
    billing,
    calls,
    functions,
    operations,
    output,
    prices,
    tenants,
)
from sublet_client.cli.apply import apply
from sublet_client.cli.chat import chat
from sublet_client.errors import SubletError

SERVER_COMMANDS = (
    *("serve", "doctor", "simulate", "plan", "gateway", "worker", "jobs"),
    *("migrate", "backup", "restore", "admin-key"),
)
HELP_OPTIONS = ("-h", "--help")


def create_app() -> typer.Typer:
    """With the commands that need only the REST API."""
    app = typer.Typer(
        name="sublet",
        help="Serve many tenants' fine-tuned language models from shared backbones.",
        epilog="Commands find the server at SUBLET_URL. A tenant's key is SUBLET_API_KEY or the "
        "one that `login` stored. The operator's is SUBLET_ADMIN_KEY, or is read from the data "
        "folder.",
        callback=_options,
        no_args_is_help=True,
        rich_markup_mode=None,  # plain help is several times quicker
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": HELP_OPTIONS},
    )
    for command in (
        *(account.login, functions.deploy, apply, chat, billing.usage),
        *(account.env, account.account, account.audit, operations.workers, operations.drain),
    ):
        app.command()(command)
    for group in (
        *(functions.app, functions.builds_app, calls.app, account.keys_app),
        *(backbones.app, tenants.app, billing.billing_app, billing.invoice_app),
        *(billing.budget_app, prices.app, operations.ledger_app),
    ):
        app.add_typer(group, no_args_is_help=True)
    return app


def _app_for(first_word: str) -> typer.Typer:
    """The server's code is imported only to run or to list its commands."""
    if first_word in (*SERVER_COMMANDS, *HELP_OPTIONS) and importlib.util.find_spec("sublet"):
        whole: typer.Typer = importlib.import_module("sublet.cli.main").app
        return whole
    if first_word in SERVER_COMMANDS:
        raise SubletError(
            f"`sublet {first_word}` needs Sublet's server, and only its client is installed. In a "
            "checkout of Sublet, run `pip uninstall sublet-client && pip install .`: the server "
            "has the client in it."
        )
    return create_app()


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"sublet {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Typer takes the options that come before a command from this signature."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # where the locale lacks a character
    try:
        _app_for(sys.argv[1] if sys.argv[1:] else "--help")()
    except (SubletError, OSError) as error:
        output.error(str(error))
        sys.exit(1)
    except UnicodeEncodeError as error:
        output.error(f"An argument is not valid Unicode: {error.object!r}.")
        sys.exit(1)
