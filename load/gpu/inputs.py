"""A checkpoint in the shapes of Llama 3.1 8B, and its LoRAs. Nothing is downloaded."""

import json
from functools import cached_property
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from load.rig.inputs import Inputs, appearing_whole
from sublet.loader.config import read_architecture

LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
# For a rehearsal on a CPU. The vocabulary holds the tokens of the benchmarks' prompts.
TINY = LLAMA_8B | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 20_000,
}
NOISE_VALUES = 1 << 22  # drawing 8 billion would take minutes, so each matrix repeats some of these


class Offline(Inputs):
    """Unlike the models of load/rig/seeded.py, it borrows no tokenizer from the hub."""

    def __init__(self, work: Path, config: dict) -> None:
        super().__init__(work, "seeded")
        self.config = config

    @cached_property
    def backbone(self) -> Path:
        path = self.work / "backbone"
        if not path.exists():
            with appearing_whole(path) as folder:
                folder.mkdir(exist_ok=True)
                (folder / "config.json").write_text(json.dumps(self.config))
                self._write_weights(folder)
                self._write_tokenizer(folder)
        return path

    def _write_weights(self, folder: Path) -> None:
        random, files = np.random.default_rng(0), {}
        noise = random.standard_normal(NOISE_VALUES, np.float32) / self.config["hidden_size"] ** 0.5
        noise = noise.astype(ml_dtypes.bfloat16)
        modules = read_architecture(folder).modules()
        for index, (name, module) in enumerate(modules.items()):
            some = noise[2 * random.integers(NOISE_VALUES // 4) + 1 :]  # odd, so rows differ
            weights = np.resize(some if module.is_matrix else np.ones_like(some[:1]), module.shape)
            file = files[f"{name}.weight"] = (
                f"model-{index + 1:05}-of-{len(modules):05}.safetensors"
            )
            save_file({f"{name}.weight": weights}, folder / file, metadata={"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def _write_tokenizer(self, folder: Path) -> None:
        pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        pieces += [f"word{id}" for id in range(len(pieces), self.config["vocab_size"])]
        tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(pieces[:1])
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": pieces[0]}))
        tokenizer.save(str(folder / "tokenizer.json"))
