"""Sums of usage. By day, model, key and tier they read the daily roll-ups, so the number of
records does not matter. Anything finer reads the records of the days that were asked for.
"""

from collections.abc import Sequence
from datetime import date
from typing import Any

import msgspec
from sqlalchemy import BigInteger, ColumnElement, Connection, Select, cast, func, select, tuple_

from sublet.billing.money import join_halves, sum_halves
from sublet.billing.transfers import IS_REFUND
from sublet.billing.usage import GROUP, TOKENS, WITH_TAGS
from sublet.store.tables.ledger import daily_usage, entries, usage_records, usage_tags

METADATA = "metadata."  # and a key

# A call that has none has 0 or the empty text, so that groups can be put in order.
_DERIVED: dict[str, ColumnElement[Any]] = {
    "hour": cast(func.floor(usage_records.c.created_at / 3600), BigInteger),  # since 1970
    "version": func.coalesce(usage_records.c.version, 0),
    "user": func.coalesce(usage_tags.c.user, ""),
}

Key = tuple[Any, ...]
Query = Select[*tuple[Any, ...]]


class Selection(msgspec.Struct, frozen=True):
    tenant_id: str
    first_day: date | None = None
    last_day: date | None = None
    model: str | None = None
    key_id: str | None = None
    tier: str | None = None
    version: int | None = None
    user: str | None = None


class Totals(msgspec.Struct, frozen=True):
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost_picousd: int


def totals(connection: Connection, selection: Selection) -> Totals:
    return _totals(connection.execute(_sums(selection, ())).one())


def groups(
    connection: Connection,
    selection: Selection,
    by: Sequence[str],
    after: Sequence[Any] = (),
    limit: int | None = None,
) -> dict[Key, Totals]:
    """In order of the columns `by`, from the group that follows the one with the values `after`."""
    query = _sums(selection, by)
    keys = list(query.selected_columns)[: len(by)]
    if after:
        query = query.where(tuple_(*keys) > tuple(after))
    rows = connection.execute(query.order_by(*keys).limit(limit))
    return {tuple(row[: len(by)]): _totals(row[len(by) :]) for row in rows}


def refunds(connection: Connection, selection: Selection, by: Sequence[str] = ()) -> dict[Key, int]:
    """What was refunded of each group's calls, whenever that was."""
    sums = _grouped(selection, by, sum_halves(entries.c.amount_picousd), is_daily=False)
    query = sums.join(entries, entries.c.request_id == usage_records.c.request_id).where(
        IS_REFUND, entries.c.tenant_id == selection.tenant_id
    )
    return {tuple(key): join_halves(high, low) for *key, high, low in connection.execute(query)}


def _sums(selection: Selection, by: Sequence[str]) -> Query:
    is_daily = {*by} <= {*GROUP} and selection.version is None and selection.user is None
    table = daily_usage if is_daily else usage_records
    requests = func.sum(daily_usage.c.requests) if is_daily else func.count()
    sums = (requests, *(func.sum(table.c[name]) for name in TOKENS))
    return _grouped(selection, by, (*sums, *sum_halves(table.c.cost_picousd)), is_daily)


def _grouped(
    selection: Selection, by: Sequence[str], sums: Sequence[ColumnElement[Any]], is_daily: bool
) -> Query:
    column = daily_usage.c.__getitem__ if is_daily else _column
    equal = msgspec.structs.asdict(selection)
    days = equal.pop("first_day") or date.min, equal.pop("last_day") or date.max
    keys = [column(name).label(f"key_{number}") for number, name in enumerate(by)]
    query = select(*keys, *sums).select_from(daily_usage if is_daily else WITH_TAGS)
    return query.group_by(*keys).where(
        column("day").between(*days),
        *(column(name) == value for name, value in equal.items() if value is not None),
    )


def _column(name: str) -> ColumnElement[Any]:
    if name.startswith(METADATA):
        return func.coalesce(usage_tags.c.metadata[name.removeprefix(METADATA)].as_string(), "")
    return _DERIVED[name] if name in _DERIVED else usage_records.c[name]


def _totals(sums: Sequence[Any]) -> Totals:
    requests, input, cached, output, high, low = (int(value or 0) for value in sums)
    return Totals(requests, input, cached, output, join_halves(high, low))
