"""The base models that the operator added. Each stays pinned to its digest."""

import time
from collections.abc import Callable

import msgspec
from sqlalchemy import Connection, Row, select

from sublet.billing import prices
from sublet.billing.money import Prices
from sublet.deltas.presets import CompressionReport
from sublet.errors import Conflict, NotFound
from sublet.models.spec import Architecture, Foreign
from sublet.models.version1 import decode_architecture
from sublet.store.database import upsert
from sublet.store.tables.functions import backbones, functions, versions
from sublet.store.tables.tenancy import tenants
from sublet.text.config import TextConfig

NAMES_SHOWN = 20
PARSED: dict[str, Callable[[str], object]] = {
    "architecture": decode_architecture,
    "text": msgspec.json.Decoder(TextConfig).decode,
}


class Backbone(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    source: str | None
    origin: str | None = None  # the model that it is, if its source does not say
    precision: str
    digest: str
    size_bytes: int
    architecture: Architecture | Foreign
    text: TextConfig
    vocab_size: int
    context_tokens: int
    prices: Prices  # its first; the price book has any later ones
    created_at: float
    report: CompressionReport | None = None


def add(connection: Connection, backbone: Backbone) -> None:
    row = msgspec.structs.asdict(backbone)
    row |= msgspec.structs.asdict(row.pop("prices"))
    row["report"] = msgspec.to_builtins(backbone.report)
    row |= {name: msgspec.json.encode(row[name]).decode() for name in PARSED}
    if not connection.execute(upsert(backbones).on_conflict_do_nothing(), row).rowcount:
        raise _taken(backbone.name)


def set_origin(connection: Connection, name: str, origin: str) -> None:
    connection.execute(backbones.update().filter_by(name=name).values(origin=origin))


def check_unused(connection: Connection, name: str) -> None:
    if exists(connection, name):
        raise _taken(name)


def exists(connection: Connection, name: str) -> bool:
    return connection.scalar(select(backbones.c.id).filter_by(name=name)) is not None


def get(connection: Connection, name: str) -> Backbone:
    row = connection.execute(select(backbones).filter_by(name=name)).first()
    if row is None:
        names = connection.scalars(
            select(backbones.c.name).order_by("name").limit(NAMES_SHOWN)
        ).all()
        choice = f"There are: {', '.join(names)}." if names else "The operator has added none."
        raise NotFound(f"There is no backbone {name!r}. {choice}", param="backbone")
    return _from_row(row)


def page(connection: Connection, after: str = "", limit: int | None = None) -> list[Backbone]:
    query = select(backbones).where(backbones.c.name > after).order_by("name").limit(limit)
    return [_from_row(row) for row in connection.execute(query)]


def remove(connection: Connection, name: str) -> str:
    """Gives the id that it had."""
    id = get(connection, name).id
    named = select(tenants.c.name + "/" + functions.c.name).distinct()
    built = named.select_from(versions.join(functions).join(tenants))
    if users := sorted(connection.scalars(built.where(versions.c.backbone_id == id))):
        more = f" and {len(users) - NAMES_SHOWN:,} more" if users[NAMES_SHOWN:] else ""
        raise Conflict(
            f"The backbone {name!r} is in use: {len(users):,} function(s) have versions built on "
            f"it. Delete those first: {', '.join(users[:NAMES_SHOWN])}{more}.",
            code="backbone_in_use",
        )
    connection.execute(backbones.delete().filter_by(id=id))
    prices.forget_backbone(connection, name, time.time())
    return id


def _from_row(row: Row[*tuple[object, ...]]) -> Backbone:
    fields = row._asdict()
    fields["prices"] = Prices(*(fields.pop(name) for name in Prices.__struct_fields__))
    fields |= {name: decode(fields[name]) for name, decode in PARSED.items()}
    fields["report"] = msgspec.convert(fields["report"], CompressionReport | None)
    return Backbone(**fields)


def _taken(name: str) -> Conflict:
    return Conflict(f"The backbone {name!r} already exists. Choose another name.", param="name")
