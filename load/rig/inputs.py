"""The weights that every system under comparison serves, made once and kept in a work folder.

The adapters are seeded noise: they cost what trained ones cost, and say nothing sensible.
"""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from sublet.loader.config import read_architecture
from sublet.models.spec import PLAIN_VECTORS, Architecture, Attention
from testbed import models

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_BACKBONE = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIXTURE_OF_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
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
    GGUF_ARCH = gguf.MODEL_ARCH.LLAMA

    def __init__(self, work: Path, repository: str = BACKBONE) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.work = work
        self._repository = repository

    @cached_property
    def backbone(self) -> Path:
        from huggingface_hub import snapshot_download  # here, as a GPU's host may lack it
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        patterns = ["*.json", "*.txt", "*.safetensors"]
        return Path(snapshot_download(self._repository, allow_patterns=patterns))

    def adapter(self, index: int) -> Path:
        path = self.work / "lora" / adapter_name(index)
        if not path.exists():
            with appearing_whole(path) as partial:
                self.write_adapter(index, partial)
        return path

    def write_adapter(self, index: int, folder: Path) -> None:
        """A PEFT folder with a LoRA on every projection of every layer."""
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
                    writer.add_tensor(*self._gguf_tensor(name, tensor))
        return path

    def gguf_as(self, llama_cpp: Path, type: str) -> Path:
        """`type` is one of llama-quantize's, such as Q8_0."""
        self.gguf_f16()  # which is the answer for F16
        path = self.work / "gguf" / f"base-{type.lower()}.gguf"
        if not path.exists():
            with appearing_whole(path) as partial:
                command = [llama_cpp / "llama-quantize", self.gguf_f16(), partial, type]
                subprocess.run(command, check=True, capture_output=True)
        return path

    @cached_property
    def config(self) -> dict:
        return json.loads((self.backbone / "config.json").read_text())

    @cached_property
    def shape(self) -> Architecture:
        return read_architecture(self.backbone)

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
        return 2 * heads * self._attention.head_size

    @cached_property
    def _projections(self) -> dict[str, tuple[int, ...]]:
        modules = sorted(self.shape.modules(routed=False).items())
        return {name: one.shape for name, one in modules if one.is_matrix and ".layers." in name}

    @cached_property
    def _gguf_names(self) -> gguf.TensorNameMap:
        return gguf.TensorNameMap(self.GGUF_ARCH, self.config["num_hidden_layers"])

    def _pair_rotary_rows(self, module: str, tensor: np.ndarray) -> np.ndarray:
        """RoPE pairs a head's row i with i + size/2, but in GGUF's Llama with i + 1."""
        if self.GGUF_ARCH != gguf.MODEL_ARCH.LLAMA or not module.endswith(("q_proj", "k_proj")):
            return tensor
        order = np.arange(len(tensor)).reshape(-1, 2, self._attention.head_size // 2).swapaxes(1, 2)
        return tensor[order.ravel()]

    def _gguf_tensor(self, name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
        module = name.removesuffix(".weight")
        stored = tensor.astype(np.float16 if tensor.ndim == 2 else np.float32)
        if stored.ndim == 1 and not self.shape.modules()[module].param.endswith(PLAIN_VECTORS):
            stored += self.shape.norm_offset
        return f"{self._gguf_names[module]}.weight", self._pair_rotary_rows(
            module, stored.squeeze()
        )

    @property
    def _attention(self) -> Attention:
        return next(one.mixer for one in self.shape.layers if isinstance(one.mixer, Attention))

    @property
    def _kv_heads(self) -> int | list[int]:
        return self._attention.kv_heads

    def _describe_model(self, writer: gguf.GGUFWriter) -> None:
        for add, key in (
            (writer.add_block_count, "num_hidden_layers"),
            (writer.add_embedding_length, "hidden_size"),
            (writer.add_feed_forward_length, "intermediate_size"),
            (writer.add_head_count, "num_attention_heads"),
            (writer.add_context_length, "max_position_embeddings"),
            (writer.add_rope_freq_base, "rope_theta"),
            (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        ):
            add(self.config[key])
        head_size = self._attention.head_size
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(head_size)
        writer.add_value_length(head_size)
        writer.add_rope_dimension_count(self._attention.rope.columns(head_size))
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

    @contextlib.contextmanager
    def _gguf_writer(self, path: Path) -> Iterator[gguf.GGUFWriter]:
        family = gguf.MODEL_ARCH_NAMES[self.GGUF_ARCH]
        with (
            appearing_whole(path) as partial,
            contextlib.closing(gguf.GGUFWriter(partial, family)) as writer,
        ):
            yield writer
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


@contextlib.contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Where to write `path`, so that an interrupted run leaves nothing that looks finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    yield partial
    partial.rename(path)
