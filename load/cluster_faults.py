"""A local cluster under Locust's traffic on SmolLM2-135M, while its parts are killed.

worker    SIGKILL for the busiest worker's machine, several times. The streams that were open at a
          kill are then asked for again in calm, and must have the same text.
services  SIGKILL for a gateway, and for the job worker in the middle of a build. Then Redis,
          PostgreSQL and MinIO are each killed and started again.
credit    A tenant with credit for one call sends 50 at once, over both gateways.

Each case ends by comparing the ledger with what the clients received.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from threading import Barrier

from load import receipts
from load.cluster import BACKBONE_NAME, Cluster, serving
from load.receipts import Plan, Receipt
from load.rig import report
from load.rig.rows import Row, none
from sublet_client import builds
from testbed import models
from testbed.server import Tenant

RESUME_S = 5
AT_ONCE, CALL_TOKENS = 50, 8
ONE_CALL = Decimal(receipts.PROMPT_TOKENS * 10 + CALL_TOKENS * 40) / 100_000_000  # at list prices


def worker(options: argparse.Namespace, cluster: Cluster) -> Iterator[Row]:
    tenant, kills_s = cluster.tenant(), []
    with receipts.locust(_plan(cluster, tenant), options.users) as received:
        for _ in range(options.repeats):
            time.sleep(options.pause)
            running = {name: status["running"] for name, status in cluster.statuses().items()}
            victim = max(cluster.workers, key=lambda node: running[node.name])
            kills_s.append(time.monotonic())
            victim.kill()
            time.sleep(options.pause)
            cluster.start()

    def was_open(receipt: Receipt) -> bool:
        return any(receipt.times_s[0] < at_s < receipt.times_s[-1] for at_s in kills_s)

    def differs(receipt: Receipt) -> bool:
        tokens = receipt.usage["completion_tokens"]
        return (
            receipt.text
            != receipts.call(cluster.url, witness.key, BACKBONE_NAME, receipt.seed, tokens).text
        )

    failed = sum(receipt.usage is None for receipt in received)
    yield none(f"failed requests, with {len(kills_s)} workers killed", failed)
    witness, hit = cluster.tenant(), [each for each in received if each.usage and was_open(each)]
    gap_s = max(receipt.longest_gap_s for receipt in hit)
    yield Row(f"longest pause in the {len(hit)} streams then open (s)", gap_s, at_most=RESUME_S)
    with ThreadPoolExecutor(options.users) as clients:
        yield none("of those, with other text than in calm", sum(clients.map(differs, hit)))
    yield from receipts.audit(cluster.admin, received)


def services(options: argparse.Namespace, cluster: Cluster) -> Iterator[Row]:
    tenant, killed_in = cluster.tenant(), []

    def kill_in_mid_build(stage: str, _: float) -> None:
        if not killed_in and not stage.startswith(("uploading", "queued", "building")):
            killed_in.append(stage)
            interrupt(cluster.jobs)

    def interrupt(part) -> None:
        print(f"  killing {part.program}", file=sys.stderr)
        part.kill()
        time.sleep(options.pause)
        part.start()

    with receipts.locust(_plan(cluster, tenant), options.users) as received:
        interrupt(cluster.gateways[1])
        source = str(options.model)
        builds.build(tenant, "/v1/functions", source, {"name": "whole"}, kill_in_mid_build)
        for service in (cluster.redis, cluster.postgres, cluster.minio):
            interrupt(service)
            time.sleep(options.pause)
    received += [receipts.call(each.url, tenant.key, "whole", 0, 8) for each in cluster.gateways]
    versions = len(tenant.function("whole")["versions"])
    if not killed_in:
        raise SystemExit("The build ended before it could be killed.")
    notes = f"killed while {killed_in[0]}"
    yield Row("versions made by the build that was killed", versions, notes, at_least=1, at_most=1)
    yield none("gateways that then failed to serve it", sum(not r.usage for r in received[-2:]))
    yield from receipts.audit(cluster.admin, received)


def credit(options: argparse.Namespace, cluster: Cluster) -> Iterator[Row]:
    tenants = [cluster.tenant(credit=f"{ONE_CALL:f}") for _ in range(10 * options.repeats)]
    rounds = [rush(cluster, tenant, BACKBONE_NAME) for tenant in tenants]
    served = [sum(receipt.usage is not None for receipt in each) for each in rounds]
    notes = f"{len(rounds)} rounds of {AT_ONCE} calls"
    yield none("rounds that did not serve exactly one", sum(count != 1 for count in served), notes)
    yield none("overspent balances", sum(Decimal(t.usage()["balance"]) < 0 for t in tenants))
    yield from receipts.audit(cluster.admin, [receipt for each in rounds for receipt in each])


def rush(cluster: Cluster, tenant: Tenant, model: str) -> list[Receipt]:
    """Calls that each cost ONE_CALL, released together."""
    together = Barrier(AT_ONCE)

    def send(index: int) -> Receipt:
        together.wait()
        return receipts.call(cluster.gateways[index % 2].url, tenant.key, model, index, CALL_TOKENS)

    with ThreadPoolExecutor(AT_ONCE) as clients:
        return list(clients.map(send, range(AT_ONCE)))


def _plan(cluster: Cluster, tenant: Tenant) -> Plan:
    urls = [gateway.url for gateway in cluster.gateways]
    return Plan(urls=urls, keys=[tenant.key], models=[BACKBONE_NAME], tokens=(16, 64))


CASES = {case.__name__: case for case in (worker, services, credit)}


def rows(options: argparse.Namespace) -> Iterator[Row]:
    options.model = options.model or models.smol_instruct_folder()
    with serving(options.work, options.model) as cluster:
        for case in options.case or CASES:
            yield from CASES[case](options, cluster)


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=3)
    parser.add_argument("--model", type=Path, metavar="DIR", help="instead of SmolLM2-135M")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--pause", type=float, default=3, help="seconds down, and between faults")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
