import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from sublet.api.common.deliveries import Deliveries
from sublet.billing import accounts, verify
from sublet.billing.ledger import Ledger
from sublet.billing.unsent import UnsentReplies
from tests.billing.books import hold, new_tenant, read, used


async def start(database, folder):
    unsent = UnsentReplies(folder / "unsent")
    ledger = Ledger(database, "local", folder / "journal", unsent)
    await ledger.start()
    return ledger, unsent


def balance(database, tenant):
    assert read(database, verify.verify).ok
    return read(database, accounts.balance, tenant)


def test_the_next_gateway_refunds_just_what_was_not_sent(database, tmp_path):
    tenant = new_tenant(database, 1000)

    async def main():
        ledger, unsent = await start(database, tmp_path)
        for id, cost in (("sent", 1), ("unsent", 20), ("free", 0), ("running", 300)):
            unsent.expect(id)
            await ledger.hold(hold(id, tenant, cost))
            if id != "running":
                await ledger.post(id, used(cost))
        unsent.charging("running")  # and it dies before the commit
        unsent.conclude("sent", is_lost=False)
        await ledger.refresh()
        assert balance(database, tenant) == (979, 300)
        left = (tmp_path / "unsent").read_bytes()
        for _ in range(2):  # as if the first had died before it could note the refund
            (tmp_path / "unsent").write_bytes(left)
            successor, _ = await start(database, tmp_path)
            await successor.stop()
            assert balance(database, tenant) == (999, 0)
            assert not (tmp_path / "unsent").read_bytes().strip()

    asyncio.run(main())


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("status", "hangs_up", "paid"), [(200, False, 7), (500, False, 0), (0, False, 0), (0, True, 7)]
)
def test_a_call_that_fails_after_its_charge_is_refunded_unless_its_client_left(
    database, tmp_path, status, hangs_up, paid
):
    tenant = new_tenant(database, 10)

    async def main():
        ledger, unsent = await start(database, tmp_path)

        async def app(scope, receive, send):
            await ledger.hold(hold("req", tenant, 7))
            await receive()
            await ledger.post("req", used(7))
            if not status:
                raise ZeroDivisionError
            await send({"type": "http.response.start", "status": status, "headers": []})
            await send({"type": "http.response.body", "body": b"{}"})

        message = {"type": "http.disconnect" if hangs_up else "http.request"}
        state = SimpleNamespace(services=SimpleNamespace(unsent=unsent))
        scope = {"type": "http", "request_id": "req", "app": SimpleNamespace(state=state)}
        with contextlib.suppress(ZeroDivisionError):
            await Deliveries(app)(scope, lambda: asyncio.sleep(0, message), asyncio.Queue().put)
        await ledger.stop()

    asyncio.run(main())
    assert balance(database, tenant) == (10 - paid, 0)


@pytest.mark.parametrize("size_bytes", [2, 100_000])
def test_a_reply_is_noted_until_its_last_write_and_not_after(tmp_path, size_bytes):
    unsent, body, writes = UnsentReplies(tmp_path / "unsent"), b"a" * size_bytes, []

    async def app(scope, receive, send):
        unsent.charging("req")
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})

    async def send(message):
        writes.append((message.get("body", b""), b"req" in (tmp_path / "unsent").read_bytes()))

    state = SimpleNamespace(services=SimpleNamespace(unsent=unsent))
    scope = {"type": "http", "request_id": "req", "app": SimpleNamespace(state=state)}
    asyncio.run(Deliveries(app)(scope, None, send))
    parts, noted = zip(*writes, strict=True)
    assert b"".join(parts) == body and parts[-1]
    assert all(noted[:-1]) and not noted[-1]
