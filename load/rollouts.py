"""What an RL loop needs of the server, on SmolLM2-135M-Instruct.

deploy     from a saved LoRA of rank 16 to the first token of a chat with that version
grpo       examples/rl: its reward, and how far its log-probabilities are from the trainer's
"""

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from load.rig import report, servers
from load.rig.inputs import Inputs
from load.rig.rows import Row, median
from sublet_client import Client

TARGET_MS, TARGET_NATS = 1000, 0.02
STEPS, AVERAGED = 8, 2
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
CHAT = {"messages": [{"role": "user", "content": "What is 2 + 3?"}], "max_tokens": 1}


def deploy_rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs, repeats = Inputs(options.work), options.repeats or 5
    bare = [inputs.adapter(index) for index in range(1 + repeats)]
    with (
        tempfile.TemporaryDirectory(dir=inputs.work) as copies,
        servers.sublet(inputs) as ours,
        Client(ours.server.url, ours.tenant.key) as client,
    ):

        def times_ms(adapter: Path) -> tuple[float, float]:
            """Until the version is built, and until its first token."""
            saved_s = time.perf_counter()
            version = client.deploy(adapter, "policy", promote=False, keep_versions=3)
            built_s = time.perf_counter()
            ours.tenant.call("POST", "/v1/chat/completions", json=CHAT | {"model": version.model})
            return 1000 * (built_s - saved_s), 1000 * (time.perf_counter() - saved_s)

        whole = [shutil.copytree(adapter, Path(copies) / adapter.name) for adapter in bare]
        for folder, name in itertools.product(whole, TOKENIZER_FILES):
            shutil.copyfile(inputs.backbone / name, folder / name)
        for label, (first, *adapters) in (
            ("as PEFT saves it", bare),
            ("saved with its tokenizer", whole),
        ):
            _, first_ms = times_ms(first)
            builds_ms, totals_ms = zip(*map(times_ms, adapters), strict=True)
            spread = f"{min(totals_ms):.0f} to {max(totals_ms):.0f} in {repeats} versions"
            yield Row(
                f"from an adapter {label} to its first token (ms)",
                statistics.median(totals_ms),
                f"{spread}; {median(builds_ms)} for the upload and the build. "
                f"The first took {first_ms:,.0f}",
                at_most=TARGET_MS,
            )


def grpo_rows(options: argparse.Namespace) -> Iterator[Row]:
    from examples.rl import grpo  # which imports torch

    inputs = Inputs(options.work)
    with servers.sublet(inputs) as ours, Client(ours.server.url, ours.tenant.key) as client:
        steps = list(grpo.train(client, "sums", STEPS))
    first, last = (
        statistics.mean(step.reward for step in some)
        for some in (steps[:AVERAGED], steps[-AVERAGED:])
    )
    notes = " ".join(f"{step.reward:.2f}" for step in steps)
    yield Row(
        f"mean reward in the last {AVERAGED} steps, and in the first", last, notes, theirs=first
    )
    yield Row(
        "the widest gap to PEFT's log-probability of a sampled token (nats)",
        max(step.gap_nats for step in steps),
        f"{STEPS * grpo.QUESTIONS * grpo.GROUP} answers; the trainer computes in float32",
        at_most=TARGET_NATS,
    )


CASES = {"deploy": deploy_rows, "grpo": grpo_rows}


def main() -> None:
    report.run(report.each(CASES), report.parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
