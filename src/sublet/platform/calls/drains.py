"""The workers that the operator has drained, and the calls that wait for want of a worker."""

import asyncio
import contextlib

from sqlalchemy import Connection, func, select

from sublet.errors import Unavailable
from sublet.platform.calls.nodes import Nodes
from sublet.store.database import Database, upsert
from sublet.store.tables.calls import drained_workers
from sublet.store.tables.ledger import gateways

REPORT_EVERY_S = 0.5


def keep(connection: Connection, name: str, is_drained: bool) -> None:
    if is_drained:
        connection.execute(upsert(drained_workers).values(name=name).on_conflict_do_nothing())
    else:
        connection.execute(drained_workers.delete().filter_by(name=name))


def is_kept(connection: Connection, name: str) -> bool:
    return connection.scalar(select(drained_workers).filter_by(name=name)) is not None


def held_choices(connection: Connection) -> int:
    """On all gateways."""
    return int(connection.scalar(select(func.sum(gateways.c.held_choices))) or 0)


async def report_held(database: Database, nodes: Nodes, gateway_id: str) -> None:
    def report(connection: Connection, count: int) -> None:
        connection.execute(gateways.update().filter_by(id=gateway_id).values(held_choices=count))

    reported = 0
    while True:
        await asyncio.sleep(REPORT_EVERY_S)
        if (count := len(nodes.dispatcher.pending)) != reported:
            with contextlib.suppress(Unavailable):
                await database.write(report, count)
                reported = count
