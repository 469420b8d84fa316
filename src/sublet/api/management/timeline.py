"""A worker's timeline as the operator sees it, with names in place of ids."""

import msgspec
from sqlalchemy import Connection, null, select

from sublet.protocol.control import EventKind, TimelinePage, TimelineWork
from sublet.protocol.slo import Tier
from sublet.store.tables.functions import backbones, functions, versions
from sublet.store.tables.tenancy import tenants

IDS_AT_ONCE = 1000  # a statement takes only so many values


class WorkView(msgspec.Struct):
    tenant: str | None  # null once deleted, as is the model
    model: str | None
    version: int | None  # null for a backbone
    tier: Tier
    requests: int
    input_tokens: int
    output_tokens: int


class EventView(msgspec.Struct):
    kind: EventKind
    start: float  # Unix time, by the worker's clock, as is `now`
    duration_ms: float
    work: list[WorkView]


class TimelineView(msgspec.Struct):
    data: list[EventView]
    has_more: bool
    cursor: str
    missed: bool
    now: float


def named(connection: Connection, found: TimelinePage) -> TimelineView:
    rows = [work for event in found.events for work in event.work]
    owners = _tenant_names(connection, {work.tenant for work in rows})
    models = _model_names(connection, {work.target for work in rows})

    def view(work: TimelineWork) -> WorkView:
        model, version = models.get(work.target, (None, None))
        counts = work.requests, work.input_tokens, work.output_tokens
        return WorkView(owners.get(work.tenant), model, version, work.tier, *counts)

    data = [
        EventView(
            event.kind,
            start=round(found.epoch_s + event.start_s, 6),
            duration_ms=round(1000 * (event.end_s - event.start_s), 3),
            work=[view(work) for work in event.work],
        )
        for event in found.events
    ]
    now = round(found.epoch_s + found.now_s, 6)
    return TimelineView(data, found.has_more, found.cursor, found.missed, now)


def _tenant_names(connection: Connection, ids: set[str]) -> dict[str, str]:
    living = select(tenants.c.id, tenants.c.name).where(tenants.c.status != "deleted")
    queries = (living.where(tenants.c.id.in_(some)) for some in _in_parts(ids))
    return {id: name for query in queries for id, name in connection.execute(query)}


def _model_names(connection: Connection, ids: set[str]) -> dict[str, tuple[str, int | None]]:
    own = select(versions.c.id, functions.c.name, versions.c.number).join_from(versions, functions)
    shared = select(backbones.c.id, backbones.c.name, null())
    queries = (
        own.where(versions.c.id.in_(some)).union_all(shared.where(backbones.c.id.in_(some)))
        for some in _in_parts(ids)
    )
    return {id: (name, number) for q in queries for id, name, number in connection.execute(q)}


def _in_parts(ids: set[str]) -> list[list[str]]:
    listed = list(ids)
    return [listed[first : first + IDS_AT_ONCE] for first in range(0, len(listed), IDS_AT_ONCE)]
