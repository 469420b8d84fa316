"""Models in the shapes of real ones, whose weights are noise.

They have SmolLM2's tokenizer, with made-up words up to the size of their vocabulary.
"""

import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from load.rig.inputs import WEIGHT_SPREAD, Inputs, appearing_whole
from sublet.loader.config import read_architecture
from sublet.models.spec import HEAD, PLAIN_VECTORS, Attention
from sublet.models.tensor_names import bare

COMMON = {
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class Seeded(Inputs):
    SHAPES: ClassVar[dict]

    @cached_property
    def backbone(self) -> Path:
        path = self.work / "backbone"
        if not path.exists():
            with appearing_whole(path) as partial:
                partial.mkdir(exist_ok=True)
                self._write(Inputs(self.work), partial)
        return path

    def _write(self, small: Inputs, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self._config()))
        shutil.copyfile(small.backbone / "tokenizer_config.json", folder / "tokenizer_config.json")
        tokenizer = json.loads((small.backbone / "tokenizer.json").read_text())
        further_ids = range(small.config["vocab_size"], self.SHAPES["vocab_size"])
        tokenizer["model"]["vocab"] |= {f"word{id}": id for id in further_ids}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        self._write_weights(folder)

    def _config(self) -> dict:
        return COMMON | self.SHAPES

    def _write_weights(self, folder: Path) -> None:
        random, tensors, shape = np.random.default_rng(0), {}, read_architecture(folder)
        for name, module in shape.modules().items():
            if module.param != HEAD:  # which is tied
                weights = random.standard_normal(module.shape, np.float32) * WEIGHT_SPREAD
                if not module.is_matrix:
                    weights += 1 - shape.norm_offset * (not module.param.endswith(PLAIN_VECTORS))
                tensors[bare(f"{name}.weight")] = weights.astype(ml_dtypes.bfloat16)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


class Llama1B(Seeded):
    """Llama 3.2 1B."""

    SHAPES: ClassVar[dict] = {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
    }


class Gemma270M(Seeded):
    """Gemma 3 270M."""

    GGUF_ARCH = gguf.MODEL_ARCH.GEMMA3
    SHAPES: ClassVar[dict] = {
        "model_type": "gemma3_text",
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "vocab_size": 262_144,
    }

    def _describe_model(self, writer: gguf.GGUFWriter) -> None:
        super()._describe_model(writer)
        writer.add_sliding_window(self.config["sliding_window"])


class Lfm350M(Seeded):
    """LFM2-350M."""

    GGUF_ARCH = gguf.MODEL_ARCH.LFM2
    SHAPES: ClassVar[dict] = {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "vocab_size": 65_536,
    }

    def _describe_model(self, writer: gguf.GGUFWriter) -> None:
        super()._describe_model(writer)
        writer.add_shortconv_l_cache(self.config["conv_L_cache"])

    @property
    def _kv_heads(self) -> list[int]:
        mixers = (layer.mixer for layer in self.shape.layers)
        return [mixer.kv_heads if isinstance(mixer, Attention) else 0 for mixer in mixers]


class Qwen800M(Seeded):
    """Qwen3.5-0.8B."""

    GGUF_ARCH = gguf.MODEL_ARCH.QWEN35
    SHAPES: ClassVar[dict] = {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248_320,
    }

    def _describe_model(self, writer: gguf.GGUFWriter) -> None:
        super()._describe_model(writer)
        rule = self.shape.layers[0].mixer
        writer.add_ssm_conv_kernel(rule.taps)
        writer.add_ssm_state_size(rule.key_size)
        writer.add_ssm_group_count(rule.key_heads)
        writer.add_ssm_time_step_rank(rule.heads)
        writer.add_ssm_inner_size(rule.heads * rule.value_size)
        writer.add_rope_dimension_sections([11, 11, 10, 0])

    def _gguf_tensor(self, name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
        if name.endswith(".A_log"):
            return self._gguf_names[name], -np.exp(tensor.astype(np.float32))
        if name.endswith(".dt_bias"):
            module = name.replace("dt_bias", "dt_proj")
            return f"{self._gguf_names[module]}.bias", tensor.astype(np.float32)
        return super()._gguf_tensor(name, tensor)
