"""The weights that every system under comparison serves, made once and kept in a work folder.

The adapters are seeded noise: they cost what trained ones cost, and say nothing sensible.
"""

import contextlib
import json
import shutil
import subprocess
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from sublet.loader.config import read_architecture
from testbed import models

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_BACKBONE = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIXTURE_OF_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA_1B_SHAPES = {  # those of Llama 3.2 1B
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
RANK = 16
BYTES_PER_VALUE = 2  # of weights and of KV
WEIGHT_SPREAD = 0.03
PEFT_PREFIX = "base_model.model."
PEFT_WEIGHTS = "adapter_model.safetensors"


def adapter_name(index: int) -> str:
    return f"a{index:02}"


def tiny_inputs(work: Path) -> tuple[Path, Path]:
    """A model and an adapter so small that the platform, and not the device, is what works."""
    model, adapter = work / "tiny-model", work / "tiny-adapter"
    if not (adapter / "adapter_config.json").exists():
        models.tiny_adapter(adapter, models.tiny_model(model))
    return model, adapter


class Inputs:
    def __init__(self, work: Path, repository: str = BACKBONE) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.work = work
        self._repository = repository

    @cached_property
    def backbone(self) -> Path:
        disable_progress_bars()
        patterns = ["*.json", "*.txt", "*.safetensors"]
        return Path(snapshot_download(self._repository, allow_patterns=patterns))

    def adapter(self, index: int) -> Path:
        path = self.work / "lora" / adapter_name(index)
        if not path.exists():
            with _appearing_whole(path) as partial:
                self.write_adapter(index, partial)
        return path

    def write_adapter(self, index: int, folder: Path) -> None:
        """A PEFT folder with a LoRA on all seven projections of every layer."""
        random = np.random.default_rng(index)
        tensors = {}
        for module, (outputs, inputs) in self._projections.items():
            for part, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                noise = random.standard_normal(shape, np.float32) * WEIGHT_SPREAD
                name = f"{PEFT_PREFIX}{module}.lora_{part}.weight"
                tensors[name] = noise.astype(ml_dtypes.bfloat16)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._repository,
            "r": RANK,
            "lora_alpha": RANK,
            "target_modules": sorted({name.rpartition(".")[2] for name in self._projections}),
        }
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / PEFT_WEIGHTS)
        (folder / "adapter_config.json").write_text(json.dumps(config))

    def gguf_adapter(self, index: int) -> Path:
        path = self.work / "gguf" / f"{adapter_name(index)}.gguf"
        if not path.exists():
            with self._gguf_writer(path) as writer:
                writer.add_type(gguf.GGUFType.ADAPTER)
                writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
                writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
                for name, tensor in load_file(self.adapter(index) / PEFT_WEIGHTS).items():
                    module, part, _ = name.removeprefix(PEFT_PREFIX).rsplit(".", 2)
                    if part == "lora_B":
                        tensor = self._pair_rotary_rows(module, tensor)
                    name = f"{self._gguf_names[module]}.weight.{part.lower()}"
                    writer.add_tensor(name, tensor.astype(np.float16))
        return path

    def gguf_f16(self) -> Path:
        path = self.work / "gguf" / "base-f16.gguf"
        if not path.exists():
            with self._gguf_writer(path) as writer:
                self._describe_model(writer)
                self._describe_tokenizer(writer)
                for name, tensor in load_file(self.backbone / "model.safetensors").items():
                    module = name.removesuffix(".weight")
                    stored = tensor.astype(np.float16 if tensor.ndim == 2 else np.float32)
                    stored = self._pair_rotary_rows(module, stored)
                    writer.add_tensor(f"{self._gguf_names[module]}.weight", stored)
        return path

    def gguf_as(self, llama_cpp: Path, type: str) -> Path:
        """`type` is one of llama-quantize's, such as Q8_0."""
        self.gguf_f16()  # which is the answer for F16
        path = self.work / "gguf" / f"base-{type.lower()}.gguf"
        if not path.exists():
            with _appearing_whole(path) as partial:
                command = [llama_cpp / "llama-quantize", self.gguf_f16(), partial, type]
                subprocess.run(command, check=True, capture_output=True)
        return path

    @cached_property
    def config(self) -> dict:
        return json.loads((self.backbone / "config.json").read_text())

    @property
    def projection_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self._projections.values())

    @property
    def head_weights(self) -> int:
        return self.config["vocab_size"] * self.config["hidden_size"]

    @property
    def adapter_weights(self) -> int:
        return RANK * sum(outputs + inputs for outputs, inputs in self._projections.values())

    @property
    def kv_values_per_token(self) -> int:
        heads = self.config["num_hidden_layers"] * self.config["num_key_value_heads"]
        return 2 * heads * self._head_size

    @cached_property
    def _projections(self) -> dict[str, list[int]]:
        with safe_open(self.backbone / "model.safetensors", "numpy") as file:
            names = sorted(file.keys())
            return {
                name.removesuffix(".weight"): file.get_slice(name).get_shape()
                for name in names
                if name.endswith("_proj.weight")
            }

    @cached_property
    def _gguf_names(self) -> gguf.TensorNameMap:
        return gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])

    def _pair_rotary_rows(self, module: str, tensor: np.ndarray) -> np.ndarray:
        """RoPE pairs row i of a head with i + size/2 in transformers, but with i + 1 in GGUF."""
        if not module.endswith(("q_proj", "k_proj")):
            return tensor
        order = np.arange(len(tensor)).reshape(-1, 2, self._head_size // 2).swapaxes(1, 2)
        return tensor[order.ravel()]

    @property
    def _head_size(self) -> int:
        return self.config["hidden_size"] // self.config["num_attention_heads"]

    def _describe_model(self, writer: gguf.GGUFWriter) -> None:
        for add, key in (
            (writer.add_block_count, "num_hidden_layers"),
            (writer.add_embedding_length, "hidden_size"),
            (writer.add_feed_forward_length, "intermediate_size"),
            (writer.add_head_count, "num_attention_heads"),
            (writer.add_head_count_kv, "num_key_value_heads"),
            (writer.add_context_length, "max_position_embeddings"),
            (writer.add_rope_freq_base, "rope_theta"),
            (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        ):
            add(self.config[key])
        writer.add_rope_dimension_count(self._head_size)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    def _describe_tokenizer(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = json.loads((self.backbone / "tokenizer.json").read_text())
        spellings = {id: text for text, id in tokenizer["model"]["vocab"].items()}
        kinds = [gguf.TokenType.NORMAL] * len(spellings)
        for token in tokenizer["added_tokens"]:
            kinds[token["id"]] = gguf.TokenType.CONTROL
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list([spellings[id] for id in range(len(spellings))])
        writer.add_token_types(kinds)
        gguf.SpecialVocab(self.backbone, load_merges=True).add_to_gguf(writer)

    @staticmethod
    @contextlib.contextmanager
    def _gguf_writer(path: Path) -> Iterator[gguf.GGUFWriter]:
        with (
            _appearing_whole(path) as partial,
            contextlib.closing(gguf.GGUFWriter(partial, "llama")) as writer,
        ):
            yield writer
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


class SeededBillion(Inputs):
    """A dense model of 1.2 billion weights, which are noise."""

    @cached_property
    def backbone(self) -> Path:
        path = self.work / "backbone"
        if not path.exists():
            with _appearing_whole(path) as partial:
                partial.mkdir(exist_ok=True)
                self._write(Inputs(self.work), partial)
        return path

    @staticmethod
    def _write(small: Inputs, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(small.config | LLAMA_1B_SHAPES))
        shutil.copyfile(small.backbone / "tokenizer_config.json", folder / "tokenizer_config.json")
        tokenizer = json.loads((small.backbone / "tokenizer.json").read_text())
        further_ids = range(small.config["vocab_size"], LLAMA_1B_SHAPES["vocab_size"])
        tokenizer["model"]["vocab"] |= {f"word{id}": id for id in further_ids}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        random, tensors = np.random.default_rng(0), {}
        for name, module in read_architecture(folder).modules().items():
            if name != "lm_head":  # tied
                noise = random.standard_normal(module.shape, np.float32) * WEIGHT_SPREAD
                weights = noise if noise.ndim == 2 else 1 + noise
                tensors[f"{name}.weight"] = weights.astype(ml_dtypes.bfloat16)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@contextlib.contextmanager
def _appearing_whole(path: Path) -> Iterator[Path]:
    """Where to write `path`, so that an interrupted run leaves nothing that looks finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    yield partial
    partial.rename(path)
