"""Noise in the shapes of Qwen3-4B, written a layer at a time: whole, it takes 8 GB of memory."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from load.rig.inputs import WEIGHT_SPREAD
from load.rig.seeded import Seeded
from sublet.loader.config import read_architecture
from sublet.models.spec import EMBED, HEAD, Module
from sublet_client.folders import MODEL_INDEX

LAYERS = 36
POOL_VALUES = 10_000_019  # that every matrix repeats; a prime, so that no two rows are the same
CODE_GROUP = 128
CODE_STEP = WEIGHT_SPREAD / 4.6  # which gives uniform codes the same spread
Tensors = Iterator[tuple[str, np.ndarray]]


class Qwen4B(Seeded):
    """With `change`, a full fine-tune that is that far from it, as a share of its weights."""

    GGUF_ARCH = gguf.MODEL_ARCH.QWEN3
    SHAPES: ClassVar[dict] = {
        "model_type": "qwen3",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
    }

    def __init__(self, work: Path, layers: int = LAYERS, change: float = 0) -> None:
        super().__init__(work / f"{type(self).__name__}-{layers}-{change}")
        self._layers, self._change = layers, change
        self._random = np.random.default_rng(0)

    def _config(self) -> dict:
        return super()._config() | {"num_hidden_layers": self._layers}

    def _write_weights(self, folder: Path) -> None:
        own, change = self._random.standard_normal((2, POOL_VALUES), np.float32) * WEIGHT_SPREAD
        pool = (own + self._change * change).astype(ml_dtypes.bfloat16)
        modules = [
            one for one in read_architecture(folder).modules().items() if one[1].param != HEAD
        ]
        layers = itertools.groupby(modules, lambda named: named[0].split(".")[:3])
        shards = {}
        for number, (_, layer) in enumerate(layers, 1):
            tensors = {
                f"{name}.{role}": tensor
                for name, module in layer
                for role, tensor in self._tensors(module, pool)
            }
            shard = f"model-{number:05}-of-{self._layers + 2:05}.safetensors"
            save_file(tensors, folder / shard, {"format": "pt"})
            shards |= dict.fromkeys(tensors, shard)
        (folder / MODEL_INDEX).write_text(json.dumps({"weight_map": shards}))

    def _tensors(self, module: Module, pool: np.ndarray) -> Tensors:
        noise = np.resize(np.roll(pool, self._random.integers(len(pool))), module.shape)
        yield "weight", noise if module.is_matrix else (1 + noise).astype(pool.dtype)

    def gguf_as(self, llama_cpp: Path, type: str) -> Path:
        """Random codes, which cost what its own would, in the types of llama-quantize."""
        path = self.work / "gguf" / f"base-{type.lower()}.gguf"
        if not path.exists():
            with self._gguf_writer(path) as writer:
                self._describe_model(writer)
                self._describe_tokenizer(writer)
                for name, module in self.shape.modules().items():
                    if module.param != HEAD:
                        tensor, kind = self._blocks(module, type)
                        writer.add_tensor(
                            f"{self._gguf_names[name]}.weight", tensor, raw_dtype=kind
                        )
        return path

    def _blocks(
        self, module: Module, type: str
    ) -> tuple[np.ndarray, gguf.GGMLQuantizationType | None]:
        if not module.is_matrix:
            return np.ones(module.shape, np.float32), None
        kinds, (rows, columns) = gguf.GGMLQuantizationType, module.shape
        # A block's float16 scale comes last in Q6_K, where it multiplies scales of 8 bits.
        kind, place, step = kinds[type], 0, {"Q4_0": CODE_STEP, "Q8_0": CODE_STEP / 16}[type]
        if module.param == EMBED and type == "Q4_0":
            kind, place, step = kinds.Q6_K, -1, CODE_STEP / 300
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = self._bytes(rows * columns // size, block_bytes)
        blocks.view(np.float16)[:, place] = np.resize(np.float16([step, -step]), len(blocks))
        return blocks.reshape(rows, -1), kind

    def _bytes(self, rows: int, width: int) -> np.ndarray:
        words = self._random.bit_generator.random_raw(rows * width // 8)
        return words.view(np.uint8).reshape(rows, width)


class Qwen4BCodes(Qwen4B):
    """A checkpoint that comes quantised: random 4-bit codes, as W4A16."""

    def _config(self) -> dict:
        group = {"weights": {"num_bits": 4, "group_size": CODE_GROUP}}
        settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
        return super()._config() | {"quantization_config": settings}

    def _tensors(self, module: Module, pool: np.ndarray) -> Tensors:
        if not module.is_matrix or module.param == EMBED:
            yield from super()._tensors(module, pool)
            return
        rows, columns = module.shape
        yield "weight_packed", self._bytes(rows, columns // 2).view(np.int32)
        # Of both signs, since the codes' levels have a mean that is not 0.
        signs = self._random.choice([-1, 1], (rows, columns // CODE_GROUP))
        yield "weight_scale", (CODE_STEP * signs).astype(np.float16)
        yield "weight_shape", np.array(module.shape)
