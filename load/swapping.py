"""Multi-turn chats on a server whose KV memory holds a quarter of them at their full length.

A turn adds 96 tokens to the chat so far and gets 32 back, after 4 to 12 s of thought. Every turn
counts, the first too.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from load.rig import calls, report, servers
from load.rig.client import Endpoint, random_prompt
from load.rig.inputs import BYTES_PER_VALUE, Inputs
from load.rig.resources import MB
from load.rig.rows import Row, compare, median
from load.rig.servers import BACKBONE_NAME

USER_TOKENS, ANSWER_TOKENS = 96, 32
THOUGHT_S = (4.0, 12.0)
RESIDENT_SHARE = 0.25
BASELINES = {
    "recompute": {"SUBLET_SWAP": "0"},
    "blocks": {"SUBLET_SWAPPING": "blocks"},
    "no-reuse": {"SUBLET_SWAPPING": "no-reuse"},
}
LABELS = {"recompute": "recomputing", "blocks": "synchronous copies of single blocks"}


class Run(NamedTuple):
    median_ms: float
    p99_ms: float
    out_mb: float
    in_mb: float
    copies: int


def chat(endpoint: Endpoint, turns: int, seed: str) -> list[calls.Outcome]:
    draw, history, outcomes = random.Random(seed), [], []
    for turn in range(turns):
        time.sleep(draw.uniform(*THOUGHT_S) if turn else draw.uniform(0, sum(THOUGHT_S) / 2))
        history += random_prompt(USER_TOKENS, f"{seed}/{turn}")
        call = calls.fixed(BACKBONE_NAME, len(history), ANSWER_TOKENS, max_tokens=2 * ANSWER_TOKENS)
        outcomes.append(calls.send(endpoint, call, history))
        if not outcomes[-1].complete:
            raise SystemExit("The server refused a turn.")
        history += [calls.FORCED_TOKEN] * ANSWER_TOKENS
    return outcomes


def run(
    serve: servers.Serve, options: argparse.Namespace, environment: dict[str, str], repeat: int
) -> Run:
    with serve(**environment) as ours, ThreadPoolExecutor(options.chats) as users:
        ours.endpoint.complete(BACKBONE_NAME, [calls.FORCED_TOKEN], 1)
        seeds = (f"{repeat}/{index}" for index in range(options.chats))
        chats = users.map(partial(chat, ours.endpoint, options.turns), seeds)
        ttfts_ms = calls.ttfts_ms(outcome for each in chats for outcome in each)
        counters = ours.server.worker_status()["counters"]
    return Run(
        statistics.median(ttfts_ms),
        calls.percentile(ttfts_ms, 99),
        counters.get("swapped_out_bytes", 0) / MB,
        counters.get("swapped_in_bytes", 0) / MB,
        counters.get("swap_copies", 0),
    )


def memory_bytes(serve: servers.Serve, inputs: Inputs, kv_tokens: float) -> int:
    with serve() as ours:
        weights_bytes = sum(path.stat().st_size for path in ours.artifacts())
    return weights_bytes + int(kv_tokens * inputs.kv_values_per_token * BYTES_PER_VALUE)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs, cases = Inputs(options.work), options.case or list(BASELINES)
    kv_tokens = RESIDENT_SHARE * options.chats * options.turns * (USER_TOKENS + ANSWER_TOKENS)
    with servers.deployment(inputs) as serve:
        tight = partial(serve, SUBLET_MEMORY=str(memory_bytes(serve, inputs, kv_tokens)))
        runs = (partial(run, tight, options, each) for each in ({}, *map(BASELINES.get, cases)))
        ours, *others = map(report.by_field, report.alternate(options.repeats, *runs))
    for case, theirs in zip(cases, others, strict=True):
        if case == "no-reuse":
            if not all(theirs.out_mb):
                raise SystemExit("Nothing was swapped out. Use more --chats or --turns.")
            label = "swapped out, against no reuse (MB)"
            notes = f"{median(ours.in_mb)} MB swapped in"
            yield compare(label, ours.out_mb, theirs.out_mb, at_most=0.5, notes=notes, key=case)
        else:
            yield compare(
                f"p99 TTFT, against {LABELS[case]} (ms)",
                ours.p99_ms,
                theirs.p99_ms,
                is_inverse=True,
                at_least=1.4 if case == "recompute" else 1,
                key=case,
                notes=f"medians {median(ours.median_ms)} and "
                f"{median(theirs.median_ms)}; {sum(ours.copies):,} and "
                f"{sum(theirs.copies):,} copies",
            )


def main() -> None:
    parser = report.parser(__doc__, BASELINES, repeats=1)
    parser.add_argument("--chats", type=int, default=20)
    parser.add_argument("--turns", type=int, default=6)
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
