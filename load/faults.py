"""Random faults under traffic, and then: is each answer charged once, and each charge answered?

`sublet serve` runs on SQLite, MinIO, Redis and a mock hub. Locust's users call a tiny model,
streamed or not, while files, batches, uploaded deploys and deploys from the hub follow one another.
Two of the four calling tenants live on a few calls' credit at a time. The faults overlap:

kills   SIGKILL for the gateway, the worker, the job process, or one build's or batch's process
hangs   S3, Redis or the hub answers nothing, for a moment or for longer than its deadlines
a disk  that of the data folder has no byte left. It is a tmpfs, so `unshare` must be allowed
"""

import argparse
import contextlib
import sqlite3
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path

from load import receipts
from load.receipts import Plan, Receipt
from load.rig import injection, report, resources
from load.rig.injection import RECOVERY_S, Fault, HangingHub
from load.rig.inputs import tiny_inputs
from load.rig.rows import Row, none
from load.services import Minio, Redis
from sublet.errors import SubletError
from testbed import batches
from testbed.server import Server, Tenant, wait_until

TOKENS = (1, 200)
POCKET_MONEY = "0.0005"
BATCH_LINES = 40
HUB_ID = "acme/adapter"


class Background:
    """A tenant that keeps the job process at work, whatever fails."""

    def __init__(self, tenant: Tenant) -> None:
        self.deploys: Counter[str] = Counter()
        self.endings: Counter[str] = Counter()  # of its batches
        self.files: Counter[bool] = Counter()  # by whether they came back as they were sent
        self._tenant = tenant

    def deploy(self, source: Path | str, name: str) -> None:
        try:
            self._tenant.deploy(source, name, backbone="tiny")
            self.deploys["ready"] += 1
        except SubletError as error:
            self.deploys[error.code] += 1

    def exchange_a_file(self) -> None:
        content, call = uuid.uuid4().bytes, self._tenant.call
        with contextlib.suppress(SubletError):
            file = call("POST", "/v1/files", files={"file": content}, data={"purpose": "batch"})
            self.files[self._tenant.download(f"/v1/files/{file['id']}/content") == content] += 1
            call("DELETE", f"/v1/files/{file['id']}")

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
            self.endings[batch.status] += 1
            for row in batches.rows(self._tenant.openai, batch.output_file_id):
                response = row["response"]
                yield Receipt(id=response["request_id"], usage=response["body"]["usage"])

    def _batches_ended(self) -> bool:
        latest = self._tenant.get("/v1/batches", limit=1)["data"]
        return all(batch["status"] in batches.ENDINGS for batch in latest)


def fault_rows(
    options: argparse.Namespace, server: Server, faults: list[Fault], hub: HangingHub
) -> Iterator[Row]:
    model, adapter = tiny_inputs(options.work)
    hub.add(HUB_ID, adapter)
    server.add_backbone("tiny", model)
    rich = [server.tenant(credit="1000") for _ in range(2)]
    poor = [server.tenant(credit=POCKET_MONEY) for _ in range(2)]
    background, balances = Background(server.tenant(credit="1000")), []

    def pay_pocket_money() -> None:
        for tenant in poor:
            with contextlib.suppress(SubletError):
                balances.append(Decimal(tenant.usage()["balance"]))
                path = f"/admin/tenants/{tenant.name}/credits"
                headers = {"Idempotency-Key": uuid.uuid4().hex}
                server.admin.call("POST", path, json={"amount": POCKET_MONEY}, headers=headers)

    keys = [tenant.key for tenant in rich + poor]
    plan = Plan(urls=[server.url], keys=keys, models=["tiny"], tokens=TOKENS, streamed_share=0.5)
    plan.fields = {"logprobs": 0}  # which lets a client count the tokens of a broken stream
    with (
        receipts.locust(plan, options.users) as received,
        resources.every(0.5, partial(background.deploy, adapter, "uploaded")),
        resources.every(0.5, partial(background.deploy, HUB_ID, "downloaded")),
        resources.every(0.5, background.keep_a_batch_running),
        resources.every(0.1, background.exchange_a_file),
        resources.every(2, pay_pocket_money),
    ):
        began_s = time.monotonic()
        struck = injection.inject(faults, options.faults, options.gap, options.seed)
        notes = f"in {time.monotonic() - began_s:.0f} s: {receipts.tally(struck)}"
        yield Row("faults", struck.total(), notes)
        wait_until(lambda: _call(server, keys[0], received).usage, RECOVERY_S)
    lines, deploys = list(background.batch_receipts()), background.deploys
    yield Row(
        "deploys that went live", deploys.pop("ready", 0), receipts.tally(deploys), at_least=1
    )
    yield Row("answers in batches", len(lines), receipts.tally(background.endings), at_least=1)
    yield none(
        "files that came back changed", background.files[False], f"of {background.files.total():,}"
    )
    for kind, is_stream in (("streams", True), ("whole replies", False)):
        finished = sum(bool(each.usage) and each.is_stream == is_stream for each in received)
        yield Row(f"{kind} that were read to their end", finished, at_least=1)
    yield from receipts.audit(server.admin, received + lines)
    yield from charge_rows(server, received + lines)
    balances += [Decimal(tenant.usage()["balance"]) for tenant in rich + poor]
    notes = f"the lowest of {len(balances)} readings was {min(balances):f} USD"
    yield none("overspent balances", sum(balance < 0 for balance in balances), notes)
    yield none("tracebacks in the log", server.log.count("Traceback"))


def charge_rows(server: Server, received: list[Receipt]) -> Iterator[Row]:
    """A stream that broke off answers a charge for just the tokens that it delivered."""
    with contextlib.closing(sqlite3.connect(server.data / "sublet.db")) as database:
        charges = database.execute(
            "SELECT request_id, output_tokens, cost_picousd FROM usage_records"
        ).fetchall()
        sums = (
            "SELECT request_id, sum(amount_picousd) FROM entries WHERE kind = 'refund' GROUP BY 1"
        )
        refunds = dict(database.execute(sums))
    by_id, outcomes, unanswered = {each.id: each for each in received}, Counter[str](), []
    for id, output_tokens, cost_picousd in charges:
        receipt, is_refunded = by_id.get(id, Receipt()), refunds.get(id) == cost_picousd
        if receipt.usage:
            outcomes["answered and yet refunded" if is_refunded else "answered"] += 1
        elif is_refunded:
            outcomes["refunded"] += 1
        elif receipt.tokens and receipt.tokens == output_tokens:
            outcomes["for the delivered part of a stream"] += 1
        else:
            unanswered.append(f"{id} ({receipt.error or 'no reply'})")
    yield Row("charges", len(charges), receipts.tally(outcomes))
    yield none("of those, with no answer and no refund", len(unanswered), " ".join(unanswered[:5]))


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(dir=options.work) as folder,
        Minio() as minio,
        Redis() as redis,
        HangingHub() as hub,
    ):
        services = {
            "SUBLET_S3_URL": minio.create_bucket(),
            "SUBLET_S3_ENDPOINT": minio.url,
            "SUBLET_REDIS_URL": redis.url,
            "HF_ENDPOINT": hub.url,
        }
        server = Server(
            folder, SUBLET_THREADS="1", SUBLET_SPECULATION="on", **services, **minio.environment
        )
        faults = [
            Fault("gateway kills", 1.5, partial(injection.kill, server, "gateway")),
            Fault("worker kills", 1.5, partial(injection.kill, server, "worker")),
            Fault("job process kills", 0.5, partial(injection.kill, server, "jobs")),
            Fault("build or batch kills", 0.7, partial(injection.kill_attempt, server)),
            Fault("S3 hangs", 2, partial(injection.hang, minio, 2, 30)),
            Fault("Redis hangs", 2, partial(injection.hang, redis, 3, 10)),
            Fault("hub hangs", 2, partial(injection.hang, hub, 3, 30)),
            Fault("full disks", 0.7, partial(injection.fill, server.data)),
        ]
        with injection.small_disk(server.data), server:
            try:
                yield from fault_rows(options, server, faults, hub)
            finally:
                (options.work / "faults.log").write_text(server.log)


def _call(server: Server, key: str, received: list[Receipt]) -> Receipt:
    received.append(receipts.call(server.url, key, "tiny", 0, 1))
    return received[-1]


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--gap", type=float, default=0.4, help="seconds between faults, on average")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    injection.enter_private_mounts()
    report.run(rows, options)


if __name__ == "__main__":
    main()
