"""The operator's commands for backbones."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from sublet_client import builds, model_names
from sublet_client.cli import output
from sublet_client.cli.options import Json, Price
from sublet_client.cli.progress import progress
from sublet_client.rest import as_operator, given, item_path

PATH = "/admin/backbones"
COLUMNS = (
    *("name", "architecture", "precision", "size_bytes", "context_tokens"),
    *("price_input", "price_cached", "price_output"),
)

app = typer.Typer(name="backbone", help="Add and manage base models (operator).")

Origin = Annotated[
    str | None,
    Option(metavar="HUB_ID", help="The model that it is, if its source's name does not say."),
]


@app.command()
def add(
    name: str,
    source: Annotated[str, Argument(help="A local folder, a hub id or an s3:// prefix.")],
    precision: Annotated[
        Literal["auto", "exact", "bf16", "int8", "int4"] | None,
        Option(help="Of its weights and arithmetic.  [default: auto]"),
    ] = None,
    kv_bits: Annotated[
        int | None, Option(metavar="16|8", help="8 halves its KV cache.  [default: 16]")
    ] = None,
    context_tokens: Annotated[int | None, Option(help="The longest prompt plus answer.")] = None,
    origin: Origin = None,
    price_input: Price = None,
    price_cached: Price = None,
    price_output: Price = None,
    as_json: Json = False,
) -> None:
    """Pack a base model, for tenants to call and to deploy on."""
    server = as_operator()
    fields = given(
        name=name,
        origin=origin or folder_origin(source),
        precision=precision,
        kv_bits=kv_bits,
        context_tokens=context_tokens,
        price_input=price_input,
        price_cached=price_cached,
        price_output=price_output,
    )
    with progress(name) as on_progress:
        builds.build(server, PATH, source, fields, on_progress)
    _print(server.get(item_path(PATH, name)), as_json)


@app.command("list")
def list_all(as_json: Json = False) -> None:
    """List the backbones."""
    output.table(list(as_operator().items(PATH)), COLUMNS, as_json)


@app.command()
def show(name: str, as_json: Json = False) -> None:
    """Show a backbone."""
    _print(as_operator().get(item_path(PATH, name)), as_json)


@app.command()
def update(
    name: str,
    origin: Origin = None,
    price_input: Price = None,
    price_cached: Price = None,
    price_output: Price = None,
    as_json: Json = False,
) -> None:
    """Change a backbone's prices, or say which model it is."""
    prices = given(price_input=price_input, price_cached=price_cached, price_output=price_output)
    changes = prices | given(origin=origin)
    _print(as_operator().call("PATCH", item_path(PATH, name), json=changes), as_json)


@app.command()
def remove(name: str, as_json: Json = False) -> None:
    """Remove a backbone that no function uses."""
    reply = as_operator().call("DELETE", item_path(PATH, name))
    output.result(reply, as_json, f"Removed {name}.")


def folder_origin(source: str) -> str | None:
    """The server sees only a folder's files, and adapters know their backbone by its name."""
    folder = Path(source)
    return model_names.shorten(str(folder.resolve())) or None if folder.is_dir() else None


def _print(backbone: output.Record, as_json: bool) -> None:
    if not as_json and (report := backbone.pop("report")):
        backbone["quantisation"] = (
            f"KL {report['kl']:.4f}, top-1 agreement {report['top1_agreement']:.1%} on "
            f"{report['held_out_tokens']:,} held-out tokens"
        )
    output.result(backbone, as_json)
