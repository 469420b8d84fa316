"""The `sublet` command."""

import io
import sys
from typing import Annotated

import typer

from sublet.cli import (
    account,
    backbones,
    billing,
    calls,
    functions,
    operations,
    output,
    prices,
    serving,
    storage,
    tenants,
)
from sublet.cli.apply import apply
from sublet.cli.chat import chat
from sublet.cli.doctor import doctor
from sublet.cli.plan import plan
from sublet.cli.simulate import simulate
from sublet.errors import SubletError

app = typer.Typer(
    name="sublet",
    help="Serve many tenants' fine-tuned language models from shared backbones.",
    epilog="Commands find the server at SUBLET_URL. A tenant's key is SUBLET_API_KEY or the one "
    "that `login` stored. The operator's is SUBLET_ADMIN_KEY, or is read from the data folder.",
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help is several times quicker
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(serving.serve, account.login, functions.deploy, apply, chat, billing.usage),
    *(account.env, account.account, account.audit),
    *(operations.workers, operations.drain, doctor, simulate, plan),
    *(serving.gateway, serving.worker, serving.jobs),
    *(storage.migrate, storage.backup, storage.restore),
):
    app.command()(command)
for group in (
    *(functions.app, functions.builds_app, calls.app, account.keys_app, backbones.app, tenants.app),
    *(billing.billing_app, billing.invoice_app, billing.budget_app, prices.app),
    *(operations.ledger_app, storage.admin_key_app),
):
    app.add_typer(group, no_args_is_help=True)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"sublet {version('sublet')}")
        raise typer.Exit


@app.callback()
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
        app()
    except (SubletError, OSError) as error:
        output.error(str(error))
        sys.exit(1)
    except UnicodeEncodeError as error:
        output.error(f"An argument is not valid Unicode: {error.object!r}.")
        sys.exit(1)
