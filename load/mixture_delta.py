"""A short full fine-tune of granite-3.1-1b-a400m-instruct, compressed as `balanced`.

It learns to answer as Python's reference, from the texts of `help()`. Every weight is trained,
routers too. Other topics are the calibration file, and on yet others transformers measures KL.
Compression runs in this process. It needs 6 GiB of memory and 9 GB of disk.
"""

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from load.rig import report
from load.rig.inputs import MIXTURE_OF_EXPERTS, Inputs, appearing_whole
from load.rig.rows import Row
from sublet.deltas import finetune
from sublet.deltas.divergence import divergence
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from testbed import finetunes, models

TOPICS = random.Random(0).sample(sorted(topics), len(topics))
TRAINED, JUDGED, CALIBRATED = TOPICS[:8], TOPICS[8:16], TOPICS[16:48]
CHAT_TOKENS, CALIBRATION_CHARACTERS = 192, 200
LEARNING_RATE = 1e-4  # the root mean square of a tensor's change in a step, at most
LEAST_RATIO, MOST_KL = 6, 0.02


def chat(topic: str, characters: int | None = None) -> list[dict]:
    return [
        {"role": "user", "content": f"Explain {topic} in Python."},
        {"role": "assistant", "content": topics[topic][:characters]},
    ]


def train(backbone: Path, folder: Path) -> None:
    """A step for each topic. Adafactor takes each gradient as it arrives, which saves memory."""
    import torch
    from transformers import Adafactor, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(backbone)
    model = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32).train()
    model.gradient_checkpointing_enable()
    fixed_rate = {"lr": LEARNING_RATE, "relative_step": False, "scale_parameter": False}
    optimizers = {weight: Adafactor([weight], **fixed_rate) for weight in model.parameters()}

    def update(weight: torch.Tensor) -> None:
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    for topic in TRAINED:
        tokens = tokenizer.apply_chat_template(chat(topic))["input_ids"][:CHAT_TOKENS]
        model(batch := torch.tensor([tokens]), labels=batch).loss.backward()
    shutil.copytree(backbone, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="500MB")


def answer_logprobs(model: object, folder: Path) -> list[np.ndarray]:
    from transformers import AutoTokenizer

    render, tables = AutoTokenizer.from_pretrained(folder).apply_chat_template, []
    for whole in map(chat, JUDGED):
        prompt = render(whole[:1], add_generation_prompt=True)["input_ids"]
        table = finetunes.logprobs(model, render(whole)["input_ids"][:CHAT_TOKENS])
        tables.append(table[len(prompt) - 1 : -1])
    return tables


def unseen(*_: object) -> None:
    pass


def rows(options: argparse.Namespace) -> Iterator[Row]:
    backbone = Inputs(options.work, MIXTURE_OF_EXPERTS).backbone
    if not (tuned := options.work / "tuned-mixture").exists():
        with appearing_whole(tuned) as partial:
            train(backbone, partial)
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        artifacts, calibration = FolderArtifacts(Path(name)), Path(name) / "calibration.jsonl"
        lines = ({"messages": chat(topic, CALIBRATION_CHARACTERS)} for topic in CALIBRATED)
        calibration.write_text("\n".join(map(json.dumps, lines)))
        base, shape = pack_model(backbone, "exact", artifacts, unseen)
        delta, _, own = finetune.compress(
            tuned,
            base.digest,
            artifacts,
            text=pack_text(tuned, artifacts, shape.vocab_size, None),
            preset="balanced",
            max_kl=None,
            calibration=calibration,
            progress=unseen,
        )
        notes = f"{own.size_bytes:,} bytes; {own.calibration_tokens:,} tokens of calibration"
        yield Row("times smaller", own.ratio, notes, at_least=LEAST_RATIO)
        files = (PackedFile.open(artifacts.path(stored.digest)) for stored in (base, delta))
        rebuilt = answer_logprobs(finetunes.decompressed_model(tuned, *files), tuned)
    exact, bare = (answer_logprobs(models.reference_model(one), tuned) for one in (tuned, backbone))
    loss = divergence(exact, rebuilt)
    notes = (
        f"top-1 agreement {loss.top1_agreement:.3f} on {loss.tokens:,} tokens; its own report has "
        f"{own.kl:.4f} and {own.top1_agreement:.3f}"
    )
    yield Row("KL (nats a token)", loss.kl, notes, at_most=MOST_KL)
    yield Row("KL of the backbone, with no delta (nats a token)", divergence(exact, bare).kl)


def main() -> None:
    report.run(rows, report.parser(__doc__).parse_args())


if __name__ == "__main__":
    main()
