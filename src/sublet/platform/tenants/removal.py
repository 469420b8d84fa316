"""Deleting a tenant. All that it stored goes; the ledger, and the rows that it names, stay.

Its calls end within seconds on every gateway, and may store something until then. So a second
pass follows, which also finishes a deletion whose gateway died.
"""

import asyncio
import contextlib
import time

from sqlalchemy import Connection, select

from sublet import limits
from sublet.errors import Unavailable
from sublet.functions import releases
from sublet.platform.batch import batches
from sublet.platform.calls import history, responses
from sublet.platform.calls.nodes import Nodes
from sublet.platform.jobs import jobs
from sublet.platform.tenants import tenants
from sublet.platform.tenants.tenants import Tenant
from sublet.store.database import Database
from sublet.store.tables import tenancy
from sublet.store.tables.functions import functions

SECOND_PASS_S = 10.0  # after the deletion, and between two looks for those that are due
SUFFIX_CHARS = 8

_TENANTS = tenancy.tenants


async def delete(database: Database, nodes: Nodes, name: str) -> Tenant:
    """The tenant as the ledger knows it from now on. Its old name is free."""

    def change(connection: Connection) -> tuple[Tenant, list[str]]:
        id = tenants.get_living(connection, name).id
        suffix = f".deleted-{id[-SUFFIX_CHARS:]}"
        kept_name = name[: limits.MAX_NAME_CHARS - len(suffix)] + suffix
        # With no room, the uploads that are on their way will be refused.
        changes = {"name": kept_name, "status": "deleted", "max_storage_bytes": 0}
        changes |= {"purge_at": time.time() + SECOND_PASS_S}
        connection.execute(_TENANTS.update().filter_by(id=id).values(changes))
        return tenants.get(connection, kept_name), _purge(connection, id)

    tenant, version_ids = await database.write(change)
    await nodes.release(version_ids, tenant.id)
    await _delete_rows(database, tenant.id)
    return tenant


async def finish_due(database: Database, nodes: Nodes, now: float) -> None:
    def due(connection: Connection) -> list[str]:
        return list(connection.scalars(select(_TENANTS.c.id).where(_TENANTS.c.purge_at <= now)))

    def finish(connection: Connection, id: str) -> list[str]:
        connection.execute(_TENANTS.update().filter_by(id=id).values(purge_at=None))
        return _purge(connection, id)

    for id in await database.read(due):
        await _delete_rows(database, id)
        await nodes.release(await database.write(finish, id), id)


async def run(database: Database, nodes: Nodes) -> None:
    while True:
        await asyncio.sleep(SECOND_PASS_S)
        with contextlib.suppress(Unavailable):
            await finish_due(database, nodes, time.time())


async def _delete_rows(database: Database, tenant_id: str) -> None:
    for delete_some in (responses.delete_some, history.delete_some):
        while await database.write(delete_some, tenant_id):
            pass


def _purge(connection: Connection, tenant_id: str) -> list[str]:
    """Gives the ids of the versions that went. The collector then removes their artifacts."""
    jobs.delete_owner(connection, tenant_id)
    batches.delete_all(connection, tenant_id)
    living = select(functions.c.name).where(releases.IS_PRESENT)
    names = connection.scalars(living.filter_by(tenant_id=tenant_id)).all()
    ids = [id for name in names for id in releases.delete(connection, tenant_id, name)]
    connection.execute(functions.delete().filter_by(tenant_id=tenant_id))
    return ids
