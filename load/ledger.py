"""What billing costs: on one call, at full rate, and as the ledger grows.

overhead  One-token calls, one at a time, to a tiny model, so that its own time hides nothing.
          Each goes through the gateway, on a kept HTTP connection, and then straight to the same
          worker over gRPC. The difference is all that the gateway does: HTTP, the key, limits,
          routing, the hold and the synced charge.
rate      64 callers in one process each hold and then charge, over and over, for 8 tenants on
          SQLite with fsync. No HTTP and no model.
records   The same with each call recorded, and with its tenants also refused as often as they are
          answered, in turns with the ledger alone.
size      GET /v1/usage for one month, which gives the balance too, on two servers side by side.
          One tenant has all the records, spread evenly over 360 days, 20 functions, 10 keys and
          3 tiers. They are written in bulk with their holds, entries and sums: about 9 GB,
          which stays in the work folder.

Data goes in --work, which must be on a real disk for the syncs to mean anything.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import logging
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from load.rig import report
from load.rig.inputs import tiny_inputs
from load.rig.rows import NO_SLOWER, Row, compare
from sublet.billing.holds import Hold
from sublet.billing.ledger import Ledger
from sublet.billing.money import Prices
from sublet.billing.usage import Usage
from sublet.billing.verify import verify
from sublet.functions import routing
from sublet.platform.calls.recorder import Recorder
from sublet.platform.calls.records import CallRecord
from sublet.platform.observability.call_metrics import CallMetrics
from sublet.platform.tenants import tenants
from sublet.protocol.events import Outcome
from sublet.protocol.requests import Add, Generate, Offer, encode_input, pack_tokens
from sublet.settings import Settings
from sublet.store.database import Database, new_id
from sublet.store.migrate import migrate
from sublet.worker.rpc.client import WorkerClient
from testbed import guards
from testbed.server import Server, Tenant

PROMPT = list(range(10, 18))
CALLERS, TENANTS, WARM_UP_CALLS = 64, 8, 50
FILL_ROWS, CREDIT = 500_000, "1000"
MONTH = "/v1/usage?start=2025-06-01&end=2025-06-30"
NUMBERS = """WITH RECURSIVE numbers(i) AS (SELECT :first UNION ALL SELECT i + 1 FROM numbers
    WHERE i < :last), calls AS (SELECT i, printf('req_%032x', i) AS id, 'key_' || (i % 10) AS key,
    date('2025-01-01', ((i - 1) * 360 / :count) || ' days') AS day FROM numbers)"""
FILL = (
    """INSERT INTO holds (id, tenant_id, key_id, gateway_id, target_id, amount_picousd, state,
    created_at) SELECT id, :tenant, key, 'g', 't', 1000000, 'posted', 0 FROM calls""",
    """INSERT INTO entries (tenant_id, kind, id, debit_account, credit_account, amount_picousd, day,
    created_at) SELECT :tenant, 'charge', id, 'wallet', 'revenue', 1000000, day, 0 FROM calls""",
    """INSERT INTO usage_records (position, tenant_position, request_id, tenant_id, key_id, model,
    tier, input_picousd, cached_picousd, output_picousd, multiplier_percent, input_tokens,
    cached_tokens, output_tokens, cost_picousd, day, created_at) SELECT i, i, id, :tenant, key,
    'f' || (i / 10 % 20), CASE i / 200 % 3 WHEN 0 THEN 'priority' WHEN 1 THEN 'default' ELSE 'flex'
    END, 100000, 50000, 400000, 100, 6, 0, 1, 1000000, day, 0 FROM calls""",
)
SUMS = """
    INSERT INTO daily_usage SELECT tenant_id, day, model, key_id, tier, count(*), sum(input_tokens),
    0, sum(output_tokens), sum(cost_picousd) FROM usage_records GROUP BY 1, 2, 3, 4, 5;
    INSERT INTO monthly_spending SELECT tenant_id, date(day, 'start of month'), key_id,
    sum(cost_picousd) FROM daily_usage GROUP BY 1, 2, 3;
    INSERT INTO usage_feed SELECT 1, sum(requests) FROM daily_usage;
    UPDATE accounts SET records = (SELECT position FROM usage_feed), open_day = '2025-01-01',
    balance_picousd = balance_picousd - (SELECT sum(cost_picousd) FROM daily_usage);
"""


class Timer:
    """One kept connection, through the cheapest client there is."""

    def __init__(self, server: Server, tenant: Tenant) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port)
        self._headers = {"Authorization": f"Bearer {tenant.key}"}

    def ms(self, method: str, path: str, body: bytes | None = None) -> float:
        sent_s = time.perf_counter()
        self._connection.request(method, path, body, self._headers)
        response = self._connection.getresponse()
        reply = response.read()
        if response.status != 200:
            raise SystemExit(f"HTTP {response.status}: {reply.decode()}")
        return 1000 * (time.perf_counter() - sent_s)


def overhead(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.work) as folder, Server(folder) as server:
        server.add_backbone("tiny", tiny_inputs(options.work)[0])
        tenant = server.tenant("bench")
        pairs = asyncio.run(_both_ways(server, tenant, WARM_UP_CALLS + options.calls))
        assert tenant.usage()["requests"] == len(pairs)
    through, straight = map(statistics.median, zip(*pairs[WARM_UP_CALLS:], strict=True))
    notes = f"{through:.2f} through the gateway, {straight:.2f} straight to the worker"
    yield Row(
        "all that the gateway adds to a one-token call (ms)", through - straight, notes, at_most=5
    )


async def _both_ways(server: Server, tenant: Tenant, calls: int) -> list[tuple[float, float]]:
    with contextlib.closing(Database(server.data / "sublet.db")) as database:
        owner = await database.read(tenants.get, tenant.name)
        model = await database.read(routing.resolve, owner.id, "tiny", 60, Prices.parse())
    listed = server.child("gateway").environ()["SUBLET_WORKER_ADDRESSES"]
    socket = server.data.absolute() / listed.split()[0].partition("=unix:")[2]
    worker, finishes = WorkerClient(f"unix:{socket}", Settings()), asyncio.Queue()

    def receive(events: list) -> None:
        for event in events:
            if isinstance(event, Outcome) and event.finish:
                finishes.put_nowait(event.finish)

    session = asyncio.create_task(worker.run_session(receive))
    body = json.dumps({"model": "tiny", "prompt": PROMPT, "max_tokens": 1}).encode()
    whose = {"tenant": owner.for_worker(), "target": model.target}
    input = encode_input(Generate(prompt=pack_tokens(PROMPT), max_tokens=1, **whose))
    timer, pairs = Timer(server, tenant), []
    for _ in range(calls):
        through_ms, sent_s = timer.ms("POST", "/v1/completions", body), time.perf_counter()
        worker.send(Add(id := new_id("req"), input, [Offer(id)]))
        finish = await finishes.get()
        pairs.append((through_ms, 1000 * (time.perf_counter() - sent_s)))
        assert finish.output_tokens == 1, finish
    session.cancel()
    await worker.close()
    return pairs


@contextlib.contextmanager
def _books(options: argparse.Namespace) -> Iterator[tuple[Database, list[str]]]:
    with contextlib.ExitStack() as stack:
        path = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.work))) / "sublet.db"
        )
        migrate(path)
        database = stack.enter_context(contextlib.closing(Database(path)))
        with database.writing() as connection:
            made = (
                tenants.create(connection, f"t{i}", tenants.Allowance(), 10**15)
                for i in range(TENANTS)
            )
            ids = [tenant.id for tenant in made]
        yield database, ids
        with database.reading() as connection:
            assert verify(connection).ok


def rate(options: argparse.Namespace) -> Iterator[Row]:
    with _books(options) as books:
        rates = [asyncio.run(_rate(*books, options.seconds)) for _ in range(options.repeats)]
    notes = f"{min(rates):,.0f} to {max(rates):,.0f}; {CALLERS} callers, without HTTP"
    yield Row("settled requests a second", statistics.median(rates), notes, at_least=1000)


def records(options: argparse.Namespace) -> Iterator[Row]:
    sides = ((), ("completed",), ("completed", "refused"))
    logging.disable(logging.INFO)  # which would go to this terminal
    with _books(options) as books:
        turns = [
            [asyncio.run(_rate(*books, options.seconds, outcomes)) for outcomes in sides]
            for _ in range(options.repeats)
        ]
    alone, recorded, flooded = map(list, zip(*turns, strict=True))
    yield compare("settled requests a second with each recorded, against none", recorded, alone)
    yield compare("the same with as many refusals, against none", flooded, recorded)


async def _rate(
    database: Database, tenant_ids: list[str], seconds: float, outcomes: Sequence[str] = ()
) -> float:
    ledger, recorder = Ledger(database, "bench"), Recorder(database, CallMetrics())
    await ledger.start()
    recording = asyncio.create_task(recorder.run())
    began_s = time.perf_counter()

    async def call_on(caller: int) -> int:
        who, count = {"tenant_id": tenant_ids[caller % TENANTS], "key_id": f"key_{caller}"}, 0
        tokens = {"input_tokens": 8, "cached_tokens": 0, "output_tokens": 1}
        usage = Usage(key_id=who["key_id"], model="m", cost_picousd=1_200_000, **tokens)
        while time.perf_counter() - began_s < seconds:
            id = new_id("req")
            await ledger.hold(Hold(id=id, target_id="t", amount_picousd=10**7, **who))
            await ledger.post(id, usage)
            count += 1
            for outcome in outcomes:
                recorder.add(CallRecord(new_id("req"), "/v1/completions", outcome=outcome, **who))
        return count

    settled = sum(await asyncio.gather(*map(call_on, range(CALLERS))))
    elapsed_s = time.perf_counter() - began_s
    recording.cancel()
    await ledger.stop()
    return settled / elapsed_s


def size(options: argparse.Namespace) -> Iterator[Row]:
    many, few = options.records, options.records // 10
    with _filled(options.work, many) as large, _filled(options.work, few) as small:
        timers = Timer(*large), Timer(*small)
        turns = [[timer.ms("GET", MONTH) for timer in timers] for _ in range(options.calls // 10)]
    large_ms, small_ms = map(statistics.median, zip(*turns, strict=True))
    yield Row(f"balance and a month's usage at {many:,} records (ms)", large_ms, at_most=100)
    yield compare(f"the same, against {few:,} records", [large_ms], [small_ms], at_most=NO_SLOWER)


@contextlib.contextmanager
def _filled(work: Path, count: int) -> Iterator[tuple[Server, Tenant]]:
    folder = work / f"ledger-{count}"
    if not (folder / "filled").exists():
        shutil.rmtree(folder, ignore_errors=True)
        with Server(folder) as server:
            server.tenant("bench", credit=CREDIT)
            server.stop()
        _fill(server.data / "sublet.db", count)
        (folder / "filled").touch()
    with Server(folder) as server:
        key = server.admin.call("POST", "/admin/tenants/bench/keys")["api_key"]
        tenant = Tenant(server.url, "bench", key)
        assert tenant.usage()["requests"] == count
        yield server, tenant


def _fill(path: Path, count: int) -> None:
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as plain:
        plain.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        plain.executescript("".join(f"DROP TRIGGER {guard.name};" for guard in guards.GUARDS))
        [(tenant,)] = plain.execute("SELECT id FROM tenants")
        for first in range(1, count + 1, FILL_ROWS):
            span = {"first": first, "last": min(count, first + FILL_ROWS - 1)}
            for statement in FILL:
                plain.execute(f"{NUMBERS} {statement}", span | {"count": count, "tenant": tenant})
        plain.executescript(SUMS + ";".join(guards.statements("sqlite")))
        plain.execute("PRAGMA journal_mode = WAL")


CASES = {"overhead": overhead, "rate": rate, "records": records, "size": size}


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=3)
    add = parser.add_argument
    add("--calls", type=int, default=1000, help="of each side in overhead; a tenth in size")
    add("--seconds", type=float, default=5, help="of each run in rate and records")
    add("--records", type=int, default=10_000_000, help="on the larger side in size")
    report.run(report.each(CASES), parser.parse_args())


if __name__ == "__main__":
    main()
