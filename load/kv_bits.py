"""8-bit KV against 16-bit, on SmolLM2-135M-Instruct with `exact` weights.

The KL is over the whole vocabulary, at every position of the speculation
benchmark's texts, in this process. Memory and speed are through `sublet serve`, where the two are
backbones of one server, and each is asked for 64 tokens after the same 4,000.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from load.rig import report, servers, texts
from load.rig.client import Timing, random_prompt
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.local import prompt_logits
from testbed.server import wait_until

PROMPT_TOKENS, OUTPUT_TOKENS = 4000, 64
MOST_KL_NATS = 0.01
NAMES = ("eight", servers.BACKBONE_NAME)


def divergence(inputs: Inputs) -> Row:
    text = "\n\n".join(texts.EDITS + texts.EXTRACTIONS + texts.SUMMARIES + texts.CHATS)
    tokenizer = Tokenizer.from_file(str(inputs.backbone / "tokenizer.json"))
    tokens = tokenizer.encode(text).ids

    def logits(kv_bits: int) -> np.ndarray:
        stored, _ = pack_model(inputs.backbone, "exact", artifacts, lambda _: None, kv_bits)
        return prompt_logits(artifacts, stored.digest, [(None, tokens)])[0]

    with tempfile.TemporaryDirectory(dir=inputs.work) as temporary:
        artifacts = FolderArtifacts(Path(temporary))
        pairs = zip(*(map(models.log_softmax, logits(bits)) for bits in (16, 8)), strict=True)
        kl = np.mean([np.exp(wide) @ (wide - narrow) for wide, narrow in pairs])
    return Row("mean KL from 16-bit KV (nats)", kl, f"{len(tokens):,} tokens", at_most=MOST_KL_NATS)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs, prompt = Inputs(options.work), random_prompt(PROMPT_TOKENS, "kv")
    yield divergence(inputs)
    with servers.sublet(inputs) as ours:
        ours.server.add_backbone(NAMES[0], inputs.backbone, precision="exact", kv_bits=8)
        wait_until(lambda: len([*(ours.server.data / "profiles").glob("*.json")]) == len(NAMES))

        def complete(name: str, _repeat: int = 0) -> Timing:
            return ours.endpoint.complete(name, prompt, OUTPUT_TOKENS)

        firsts, totals_mb = [], [0.0]
        for name in NAMES:
            firsts.append([complete(name).ttft_ms])
            totals_mb.append(ours.server.worker_status()["kv_bytes"] / 1e6)
        sizes_mb = ([size] for size in np.diff(totals_mb))
        yield compare(
            "KV memory (MB)", *sizes_mb, notes="with the scales, in whole pages", at_most=0.5
        )
        yield compare("TTFT at 4,000 tokens (ms)", *firsts)
        runs = report.alternate(options.repeats, *(partial(complete, name) for name in NAMES))
        tpots_ms = (report.by_field(side).tpot_ms for side in runs)
        yield compare("TPOT at 4,000 tokens (ms)", *tpots_ms, at_most=1)


def main() -> None:
    report.run(rows, report.parser(__doc__, repeats=5).parse_args())


if __name__ == "__main__":
    main()
