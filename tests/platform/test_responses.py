"""How long, and how much, responses are stored."""

import time

import pytest
from sqlalchemy import select

from sublet import limits
from sublet.errors import NotFound
from sublet.platform.calls import responses
from sublet.store.tables.responses import responses as table
from tests.support.control import plane  # noqa: F401


def stored(connection):
    return sorted(connection.scalars(select(table.c.id)))


def test_a_tenant_s_oldest_give_way_to_its_newest(plane, monkeypatch):  # noqa: F811
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES_BYTES", 30)
    for tenant, id in ("b0", "a1", "a2", "a3", "a4", "a5"):
        plane.write(responses.save, tenant, id, b"reply", b"items")
    assert plane.read(stored) == ["0", "3", "4", "5"]
    plane.write(responses.delete_all, "a")
    assert plane.read(stored) == ["0"]


def test_an_expired_one_is_hidden_at_once_and_then_swept(plane, monkeypatch):  # noqa: F811
    monkeypatch.setattr(responses, "SWEPT_AT_ONCE", 2)
    for id in "123":
        plane.write(responses.save, "a", id, b"first", b"items")
    long_ago = time.time() - limits.RESPONSE_RETENTION_S
    plane.write(lambda connection: connection.execute(table.update().values(created_at=long_ago)))
    with pytest.raises(NotFound, match="expired"):
        plane.read(responses.load, "a", "1", "reply")
    plane.write(responses.save, "a", "4", b"fresh", b"items")
    responses.sweep(plane.database, time.time())
    assert plane.read(stored) == ["4"]
    assert plane.read(responses.load, "a", "4", "reply") == b"fresh"
