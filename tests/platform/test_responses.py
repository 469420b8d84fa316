"""How long, and how much, responses are stored."""

import time

import pytest
from sqlalchemy import select

from sublet import limits
from sublet.errors import NotFound
from sublet.platform.calls import responses
from sublet.platform.tenants import tenants
from sublet.store.tables.responses import responses as table
from tests.support.control import plane  # noqa: F401


@pytest.fixture
def ids(plane):  # noqa: F811
    """Of two tenants, by name."""
    return {name: plane.tenant(name) and plane.read(tenants.get, name).id for name in "ab"}


def stored(connection):
    return sorted(connection.scalars(select(table.c.id)))


def test_a_tenant_s_oldest_give_way_to_its_newest(plane, ids, monkeypatch):  # noqa: F811
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES_BYTES", 30)
    for tenant, id in ("b0", "a1", "a2", "a3", "a4", "a5"):
        plane.write(responses.save, ids[tenant], id, b"reply", b"items")
    assert plane.read(stored) == ["0", "3", "4", "5"]
    assert plane.admin.ok("GET", "tenants/a")["storage_bytes"] == 30
    plane.write(responses.delete_some, ids["a"])
    assert plane.read(stored) == ["0"]


def test_an_expired_one_is_hidden_at_once_and_then_swept(plane, ids, monkeypatch):  # noqa: F811
    monkeypatch.setattr(responses, "SWEPT_AT_ONCE", 2)
    for id in "123":
        plane.write(responses.save, ids["a"], id, b"first", b"items")
    long_ago = time.time() - limits.RESPONSE_RETENTION_S
    plane.write(lambda connection: connection.execute(table.update().values(created_at=long_ago)))
    with pytest.raises(NotFound, match="expired"):
        plane.read(responses.load, ids["a"], "1", "reply")
    plane.write(responses.save, ids["a"], "4", b"fresh", b"items")
    responses.sweep(plane.database, time.time())
    assert plane.read(stored) == ["4"]
    assert plane.admin.ok("GET", "tenants/a")["storage_bytes"] == 10
    assert plane.read(responses.load, ids["a"], "4", "reply") == b"fresh"
