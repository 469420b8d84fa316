"""Kill the gateway, the worker and the job process of `sublet serve` at random, under traffic.

Locust's users call a tiny model, streamed or not, while deploys and batches follow one another.
Two of the four tenants live on a few calls' credit at a time. Each kill is a SIGKILL, at a random
moment, that waits for no recovery. Then the ledger is compared with what the clients received.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import psutil

from load import receipts
from load.receipts import Plan, Receipt
from load.rig import report, resources
from load.rig.inputs import tiny_inputs
from load.rig.rows import Row, none
from sublet.errors import SubletError
from testbed import batches
from testbed.server import Server, Tenant, wait_until

ROLES = ("gateway", "worker", "jobs")
PAUSE_S = (0.2, 3.6)
TOKENS = (1, 400)
POCKET_MONEY = "0.0005"
BATCH_LINES = 40
RECOVERY_S = 120


class Background:
    """A tenant that keeps the job process at work, whatever fails."""

    def __init__(self, tenant: Tenant, adapter: Path) -> None:
        self.deploys: Counter[str] = Counter()
        self._tenant, self._adapter = tenant, adapter

    def deploy(self) -> None:
        try:
            self._tenant.deploy(self._adapter, "f")
            self.deploys["ready"] += 1
        except SubletError as error:
            self.deploys[error.code] += 1

    def keep_a_batch_running(self) -> None:
        body, call = {"model": "tiny", "prompt": "Hi", "max_tokens": 100}, self._tenant.call
        with contextlib.suppress(SubletError):
            if self._batches_ended():
                upload = {"file": ("requests.jsonl", batches.jsonl([body] * BATCH_LINES))}
                file = call("POST", "/v1/files", files=upload, data={"purpose": "batch"})
                fields = {"endpoint": batches.COMPLETIONS, "completion_window": "24h"}
                call("POST", "/v1/batches", json=fields | {"input_file_id": file["id"]})

    def batch_receipts(self) -> Iterator[Receipt]:
        wait_until(self._batches_ended, RECOVERY_S)
        for batch in self._tenant.openai.batches.list():
            for row in batches.rows(self._tenant.openai, batch.output_file_id):
                response = row["response"]
                yield Receipt(id=response["request_id"], usage=response["body"]["usage"])

    def _batches_ended(self) -> bool:
        latest = self._tenant.get("/v1/batches", limit=1)["data"]
        return all(batch["status"] in batches.ENDINGS for batch in latest)


def kill_rows(options: argparse.Namespace, server: Server) -> Iterator[Row]:
    model, adapter = tiny_inputs(options.work)
    server.add_backbone("tiny", model)
    rich = [server.tenant(credit="1000") for _ in range(2)]
    poor = [server.tenant(credit=POCKET_MONEY) for _ in range(2)]
    background, balances = Background(server.tenant(credit="1000"), adapter), []

    def pay_pocket_money() -> None:
        for tenant in poor:
            with contextlib.suppress(SubletError):
                balances.append(Decimal(tenant.usage()["balance"]))
                path = f"/admin/tenants/{tenant.name}/credits"
                headers = {"Idempotency-Key": uuid.uuid4().hex}
                server.admin.call("POST", path, json={"amount": POCKET_MONEY}, headers=headers)

    keys = [tenant.key for tenant in rich + poor]
    plan = Plan(urls=[server.url], keys=keys, models=["tiny"], tokens=TOKENS, streamed_share=0.5)
    draw, kills = random.Random(options.seed), Counter()
    with (
        receipts.locust(plan, options.users) as received,
        resources.every(0.5, background.deploy),
        resources.every(0.5, background.keep_a_batch_running),
        resources.every(2, pay_pocket_money),
    ):
        while kills.total() < options.kills:
            time.sleep(draw.uniform(*PAUSE_S))
            with contextlib.suppress(psutil.NoSuchProcess):
                server.child(role := draw.choice(ROLES)).kill()
                kills[role] += 1
                print(f"  kill {kills.total()}: {role}", file=sys.stderr)
        wait_until(lambda: receipts.call(server.url, keys[0], "tiny", 0, 1).usage, RECOVERY_S)
    lines = list(background.batch_receipts())
    deploys = receipts.tally(background.deploys)
    notes = f"{receipts.tally(kills)}; deploys: {deploys}; {len(lines):,} batch lines"
    yield Row("kills", kills.total(), notes)
    yield from receipts.audit(server.admin, received + lines)
    balances += [Decimal(tenant.usage()["balance"]) for tenant in rich + poor]
    notes = f"the lowest of {len(balances)} readings was {min(balances):f} USD"
    yield none("overspent balances", sum(balance < 0 for balance in balances), notes)
    yield none("tracebacks in the log", server.log.count("Traceback"))


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.work) as folder, Server(folder) as server:
        try:
            yield from kill_rows(options, server)
        finally:
            (options.work / "faults.log").write_text(server.log)


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
