"""Sums of usage. By day, model, key and tier they read the daily roll-ups, so the number of
records does not matter. Anything finer reads the records of the days that were asked for.
"""

from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    and_,
    case,
    cast,
    func,
    select,
    tuple_,
)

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
Columns = Callable[[str], ColumnElement[Any]]  # by name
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
    # As conditions of the query, they would lead SQLite from the many records to the few refunds.
    amount = case((and_(*_conditions(selection, _column)), entries.c.amount_picousd), else_=0)
    query = select(*(keys := _keys(by, _column)), *sum_halves(amount)).group_by(*keys)
    query = query.join_from(WITH_TAGS, entries, entries.c.request_id == usage_records.c.request_id)
    rows = connection.execute(query.where(IS_REFUND, entries.c.tenant_id == selection.tenant_id))
    return {tuple(key): join_halves(high, low) for *key, high, low in rows}


def _sums(selection: Selection, by: Sequence[str]) -> Query:
    is_daily = {*by} <= {*GROUP} and selection.version is None and selection.user is None
    table = daily_usage if is_daily else usage_records
    requests = func.sum(daily_usage.c.requests) if is_daily else func.count()
    sums = (requests, *(func.sum(table.c[name]) for name in TOKENS))
    column = daily_usage.c.__getitem__ if is_daily else _column
    query = select(*(keys := _keys(by, column)), *sums, *sum_halves(table.c.cost_picousd))
    query = query.select_from(daily_usage if is_daily else WITH_TAGS).group_by(*keys)
    return query.where(*_conditions(selection, column))


def _keys(by: Sequence[str], column: Columns) -> list[ColumnElement[Any]]:
    return [column(name).label(f"key_{number}") for number, name in enumerate(by)]


def _conditions(selection: Selection, column: Columns) -> list[ColumnElement[bool]]:
    equal = msgspec.structs.asdict(selection)
    days = equal.pop("first_day") or date.min, equal.pop("last_day") or date.max
    given = (column(name) == value for name, value in equal.items() if value is not None)
    return [column("day").between(*days), *given]


def _column(name: str) -> ColumnElement[Any]:
    if name.startswith(METADATA):
        return func.coalesce(usage_tags.c.metadata[name.removeprefix(METADATA)].as_string(), "")
    return _DERIVED[name] if name in _DERIVED else usage_records.c[name]


def _totals(sums: Sequence[Any]) -> Totals:
    requests, input, cached, output, high, low = (int(value or 0) for value in sums)
    return Totals(requests, input, cached, output, join_halves(high, low))
