"""The real pair of models that load.deltas measures, and 16 fine-tunes made from it.

Fine-tune i is the base plus the real change, with each matrix's change scaled by a seeded factor
near 1. Scaling a change scales its levels and leaves its codes, so Sublet's 16 deltas are made from
the real one and published straight into the database, in place of 16 compressions.
"""

import json
import random
import shutil
import time
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file
from sqlalchemy import select

from load.rig import servers
from load.rig.inputs import Inputs
from sublet.functions import backbones, collection, releases
from sublet.loader.config import read_architecture
from sublet.loader.matrix import PANEL_ROWS
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.weights import Patch, Term, Variant
from sublet.protocol.slo import Slo
from sublet.store.artifacts import FolderArtifacts
from sublet.store.database import Database, new_id
from sublet.store.tables.tenancy import tenants

BASE = "HuggingFaceTB/SmolLM2-135M"
FACTOR_SPREAD = 0.05
ANSWER_TOKENS = 110
# None of these is among the prompts that compression calibrates on, or judges itself by.
QUESTIONS = """\
How do bees make honey?
Write a limerick about a forgetful wizard.
What is the capital of Australia, and why was it chosen?
Write a Rust function that reverses the words of a sentence.
A tank fills at 4 litres a minute. How long does it take to fill 90 litres?
I keep putting off my thesis. Any advice?
What caused the First World War?
Give me tips for photographing the night sky.
How is glass recycled?
Write a toast for my sister's wedding.
What does a software licence such as the GPL require?
How can I get a wine stain out of a carpet?
Explain supply and demand with an example.
Recommend three science fiction novels.
What happens in the brain when we dream?
Write a complaint to an airline that lost my luggage.
How do I castle in chess?
What is the difference between weather and climate?
""".splitlines()


class FineTunes:
    def __init__(self, work: Path) -> None:
        self.work = work / "fine-tunes"
        self.tuned = Inputs(self.work).backbone
        self.base = Inputs(self.work, BASE)

    def delta(self, preset: str) -> Path:
        """Where the real fine-tune's delta is kept from one case to the next."""
        return self.work / f"{preset}.delta"

    @cached_property
    def answers(self) -> list[tuple[list[int], int]]:
        """Chats that transformers sampled from the fine-tune, each with its prompt's length."""
        path = self.work / "answers.json"
        if not path.exists():
            path.write_text(json.dumps(_sample_answers(self.tuned)))
        return json.loads(path.read_text())

    def whole(self, index: int) -> Inputs:
        """Fine-tune `index` as a bfloat16 checkpoint, which can also give its GGUF file."""
        folder = self.work / f"whole{index:02}"
        if not (folder / "model.safetensors").exists():
            skipped = shutil.ignore_patterns("*.safetensors")
            shutil.copytree(self.tuned, folder, ignore=skipped, dirs_exist_ok=True)
            tensors = load_file(self.tuned / "model.safetensors")
            modules = read_architecture(self.tuned).modules()
            for name, base in load_file(self.base.backbone / "model.safetensors").items():
                if base.ndim == 2:
                    factor = _factor(index, modules[name.removesuffix(".weight")].param)
                    start, end = base.astype(np.float32), tensors[name].astype(np.float32)
                    tensors[name] = (start + factor * (end - start)).astype(base.dtype)
            save_file(tensors, folder / "partial", metadata={"format": "pt"})
            (folder / "partial").rename(folder / "model.safetensors")
        inputs = Inputs(folder)
        inputs.backbone = folder
        return inputs

    def publish(self, ours: servers.Sublet, index: int, keep_alive_s: float) -> str:
        """Make the `balanced` delta of fine-tune `index` a function. Gives its name."""
        name, id = f"tuned{index:02}", new_id("build")
        artifacts = FolderArtifacts(ours.server.data / "artifacts")
        with PackedWriter(artifacts) as writer:
            stored = writer.finish(_scaled(PackedFile.open(self.delta("balanced")), index, writer))
        database = Database(ours.server.data / "sublet.db")
        with database.writing() as connection:
            backbone = backbones.get(connection, servers.BACKBONE_NAME)
            built = releases.Built(
                id=id,
                kind="delta",
                backbone_id=backbone.id,
                source=None,
                digest=stored.digest,
                size_bytes=stored.size_bytes,
                storage_bytes=stored.size_bytes,
                text=backbone.text,
                vocab_size=backbone.vocab_size,
                context_tokens=backbone.context_tokens,
                isolated=False,
                keep_alive_s=keep_alive_s,
                slo=Slo(),
                report=None,
                created_at=time.time(),
            )
            collection.claim(connection, id, stored.digest)
            releases.publish(connection, connection.scalar(select(tenants.c.id)), name, built)
        database.close()
        return name


def _factor(index: int, param: str) -> float:
    return random.Random(f"{index}/{param}").gauss(1, FACTOR_SPREAD)


def _scaled(file: PackedFile, index: int, writer: PackedWriter) -> Variant:
    def term(param: str, real: Term) -> Term:
        matrix = file.matrix(real.matrix)
        data = matrix.data.copy()
        data.view(np.float32)[:PANEL_ROWS] *= _factor(index, param)  # the line of levels
        return Term(real.start, writer.matrix(matrix._replace(data=data)))

    variant = file.index(Variant)
    patches = {
        param: Patch(
            tuple(term(param, real) for real in patch.terms),
            scale=patch.scale and writer.array(file.array(patch.scale)),
        )
        for param, patch in variant.patches.items()
        if param != "head"
    }
    return msgspec.structs.replace(variant, patches=patches | {"head": patches["embed"]})


def _sample_answers(folder: Path) -> list[tuple[list[int], int]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = model.generate(**batch, do_sample=True, max_new_tokens=ANSWER_TOKENS).tolist()
    width, answers = batch["input_ids"].shape[1], []
    for row, length in zip(rows, batch["attention_mask"].sum(1).tolist(), strict=True):
        end = [*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id, width)
        answers.append((row[width - length : end + 1], length))
    return answers
