"""How far Sublet's log-probabilities for a chat are from those of transformers in float32.

dense    SmolLM2-135M-Instruct, in this process, with each instruction set that the CPU has. `exact`
         is compared over the whole vocabulary, and the other precisions with it by KL divergence.
int4     the same model's `int4` backbone and its Q4_0 weights, as the gguf package rounds them, by
         KL divergence on answers that transformers sampled to other prompts.
experts  granite-3.1-1b-a400m-instruct, through `sublet serve`, on the chat's own tokens. Where two
         experts nearly tie, any rounding, even that of keys to 16 bits, sends a token to the other
         one. So a few tokens differ widely. The error of transformers itself in bfloat16, the
         checkpoint's own type, is shown for scale.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from load.rig import report, servers
from load.rig.fine_tunes import FineTunes
from load.rig.inputs import MIXTURE_OF_EXPERTS, Inputs
from load.rig.rows import Row, compare
from sublet.cpu_backend import _native
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from testbed import finetunes, models
from testbed.local import prompt_logits

MEAN_ERROR_NATS = 0.02  # of `exact`
KL_NATS = {"int8": 0.01, "bf16": None}
SAMPLED_CHATS = 16
QUESTION = {"role": "user", "content": "Why does a kettle get quieter just before it boils?"}
ANSWER = {
    "role": "assistant",
    "content": "The noise comes from small bubbles of steam that form on the hot element, rise "
    "into cooler water and collapse with a click. Thousands of clicks a second make the roar. Once "
    "all the water is near 100 degrees, the bubbles survive until they reach the surface, where "
    "they burst gently, so the roar fades into a soft rumble. A kettle furred with limescale is "
    "louder, as its rough surface gives the bubbles more places to start.",
}


def chat_tokens(folder: Path) -> list[int]:
    return AutoTokenizer.from_pretrained(folder).apply_chat_template([QUESTION, ANSWER])[
        "input_ids"
    ]


def dense(options: argparse.Namespace) -> Iterator[Row]:
    folder = Inputs(options.work).backbone
    tokens = chat_tokens(folder)
    expected = models.reference_logprobs(folder, tokens)

    def logprobs(precision: str, isa: str) -> np.ndarray:
        [logits] = prompt_logits(artifacts, digests[precision], [(None, tokens)], isa)
        return models.log_softmax(logits)

    with tempfile.TemporaryDirectory(dir=options.work) as temporary:
        artifacts = FolderArtifacts(Path(temporary))
        digests = {
            precision: pack_model(folder, precision, artifacts, lambda _: None)[0].digest
            for precision in ("exact", *KL_NATS)
        }
        for isa in _native.instruction_sets():
            exact = logprobs("exact", isa)
            error = abs(exact - expected).mean()
            yield Row(f"exact, {isa}: mean error (nats)", error, at_most=MEAN_ERROR_NATS)
            for precision, most in KL_NATS.items():
                kl = (np.exp(exact) * (exact - logprobs(precision, isa))).sum(-1).mean()
                yield Row(f"{precision}, {isa}: mean KL from exact (nats)", kl, at_most=most)


def int4(options: argparse.Namespace) -> Iterator[Row]:
    inputs, answers = Inputs(options.work), FineTunes(options.work).answers[:SAMPLED_CHATS]
    model = models.reference_model(inputs.backbone)

    def tables() -> list[np.ndarray]:
        return [finetunes.logprobs(model, tokens) for tokens, _ in answers]

    def mean_kl(found: list[np.ndarray]) -> float:
        kls = (
            (np.exp(one) * (one - other)).sum(-1) for one, other in zip(exact, found, strict=True)
        )
        return np.concatenate(
            [kl[n - 1 : -1] for kl, (_, n) in zip(kls, answers, strict=True)]
        ).mean()

    exact, kinds = tables(), gguf.GGMLQuantizationType
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            kind = kinds.Q8_0 if "embed" in name else kinds.Q4_0
            blocks = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.from_numpy(gguf.dequantize(blocks, kind))
    theirs = mean_kl(tables())
    with servers.sublet(inputs, "int4", servers.kept_name("int4")) as ours:
        [backbone] = ours.server.admin.get("/admin/backbones")["data"]
        artifacts = FolderArtifacts(ours.server.data / "artifacts")
        logits = prompt_logits(artifacts, backbone["digest"], [(None, one) for one, _ in answers])
    notes = f"{sum(len(tokens) - n for tokens, n in answers):,} tokens; against Q4_0"
    kl = mean_kl([models.log_softmax(one) for one in logits])
    yield compare("int4: mean KL from float32 (nats)", [kl], [theirs], at_most=0.5, notes=notes)


def reference_logprobs(folder: Path, tokens: list[int], dtype: torch.dtype) -> np.ndarray:
    """Of each token after the first."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        table = model(torch.tensor([tokens])).logits[0].float().log_softmax(-1).numpy()
    return table[range(len(tokens) - 1), tokens[1:]]


def served_logprobs(ours: servers.Sublet, tokens: list[int]) -> list[float]:
    call = {"model": servers.BACKBONE_NAME, "prompt": tokens, "max_tokens": 1}
    reply = ours.tenant.call("POST", "/v1/completions", json=call | {"echo": True, "logprobs": 0})
    return reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)]


def experts(options: argparse.Namespace) -> Iterator[Row]:
    inputs = Inputs(options.work, MIXTURE_OF_EXPERTS)
    tokens = chat_tokens(inputs.backbone)
    expected = reference_logprobs(inputs.backbone, tokens, torch.float32)
    theirs = abs(reference_logprobs(inputs.backbone, tokens, torch.bfloat16) - expected)
    for precision, most in (("exact", MEAN_ERROR_NATS), ("int8", 0.1)):
        with servers.sublet(inputs, precision) as ours:
            errors = abs(served_logprobs(ours, tokens) - expected)
        for name, summary in (("mean", np.mean), ("median", np.median)):
            yield Row(
                f"{precision}: {name} error (nats)",
                summary(errors),
                f"{len(errors)} tokens; against transformers in bfloat16",
                theirs=summary(theirs),
                at_most=most if name == "mean" else None,
            )


def main() -> None:
    cases = {"dense": dense, "int4": int4, "experts": experts}
    disable_progress_bar()
    report.run(report.each(cases), report.parser(__doc__, cases).parse_args())


if __name__ == "__main__":
    main()
