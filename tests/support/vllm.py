"""For tests of the vLLM worker: its stand-in, and models that our engine lacks."""

import json
import shlex
import sys
from pathlib import Path

from testbed import models
from tests.vllm import standin

# vLLM's attention on a CPU takes no head smaller than 32.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "dtype": "float32"}


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        self.command = shlex.join([sys.executable, "-S", "-E", standin.__file__])
        self.flags = shlex.join(["--notes", str(folder)])
        (folder / "notes").touch()

    def notes(self, kind):
        lines = (self.folder / "notes").read_text().split("\n")[:-1]
        return [note for note in map(json.loads, lines) if note["kind"] == kind]

    def switch(self, name, is_on=True):
        (self.folder / name).touch()
        if not is_on:
            (self.folder / name).unlink()


def foreign_model(folder, family, **config) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"bos_token_id": 1, "eos_token_id": models.END_ID, "pad_token_id": models.PAD_ID}
    settings = models.SIZES | SIZES | tokens | config
    if family == "gpt2":
        del settings["num_key_value_heads"]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, initializer_range=0.1, **settings)
    )
    model.save_pretrained(folder)
    models.save_tokenizer(folder)
    return Path(folder)
