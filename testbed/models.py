"""Checkpoints and adapters as transformers and PEFT write them, and those libraries' answers.

torch is imported on first use: it takes seconds, and many tests never need it.
"""

import functools
from copy import deepcopy
from pathlib import Path

import numpy as np

SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_FILES = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]

PAD, TURN_START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
PAD_ID, TURN_START_ID, END_ID = range(3)
VOCAB_SIZE = 333
CONTEXT_TOKENS = 2048
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = [
    "The system tells the assistant what the user wants, and the assistant answers the user.",
    "Hello there! What is the weather like in the mountains this morning?",
    "One, two, three: a small model counts the tokens that it reads and the tokens it writes.",
    "Every tenant deploys a function, calls it, and then pays for nothing other than those calls.",
]

# No size is a multiple of 16, so that every matrix ends in a partial tile.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_TOKENS,
}
# What sets each family apart, at sizes that a prompt of a few dozen tokens reaches.
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "logits_scaling": 0.7,
    "residual_multiplier": 0.6,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
}
PHI_SHORT_TOKENS = 310
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 22,
    "partial_rotary_factor": 0.55,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 10,
}
GEMMA4_MIXTURE = {
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 37,
    "hidden_size_per_layer_input": 0,
}
FAMILIES = {
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 11,
        "head_dim": 22,
        "query_pre_attn_scalar": 30,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 11,
        "head_dim": 10,
        "global_head_dim": 22,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 13,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 4.0,
    },
    "gpt_oss": ALTERNATING
    | {"head_dim": 22, "num_local_experts": 3, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN | {"truncate": False}},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "intermediate_size": 150,
        "block_multiple_of": 7,
    },
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "ministral": ALTERNATING | {"head_dim": 22},
    "ministral3": {
        "head_dim": 22,
        "rope_parameters": YARN
        | {"factor": 256.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.2}
        | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "mistral": {"sliding_window": 11},
    "mixtral": {"sliding_window": 11, "num_local_experts": 5, "num_experts_per_tok": 2},
    "olmo3": ALTERNATING
    | {
        "rope_parameters": {
            "full_attention": YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        }
    },
    "phi3": {
        "sliding_window": 11,
        "original_max_position_embeddings": PHI_SHORT_TOKENS,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.7,
            "short_factor": [1.0, 1.2, 1.5, 2.0, 3.0, 4.0],
            "long_factor": [1.1, 2.0, 4.0, 9.0, 9.5, 12.0],
        },
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    "qwen3": {"head_dim": 22},
    "qwen3_5_text": QWEN35,
    "qwen3_5_moe_text": QWEN35
    | {"num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 37, "shared_expert_intermediate_size": 41},
    "qwen3_moe": {
        "head_dim": 22,
        "num_experts": 18,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 37,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11},
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
SQUARE_TOWER = TOWER | {"image_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 72}
IMAGE_AXES = {"mrope_section": [5, 3, 3], "mrope_interleaved": True}
VISION_MODELS = {
    "gemma3": {
        "text_config": SIZES | FAMILIES["gemma3_text"],
        "vision_config": SQUARE_TOWER,
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": SIZES | GEMMA4_MIXTURE | FAMILIES["gemma4_text"] | {"num_experts": 2},
        "vision_config": TOWER | {"num_hidden_layers": 1, "position_embedding_size": 4},
    },
    "mistral3": {
        "text_config": SIZES | FAMILIES["ministral3"] | {"model_type": "ministral3"},
        "vision_config": SQUARE_TOWER,
    },
    "qwen3_5": {"text_config": SIZES | QWEN35, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": {
        "text_config": SIZES | FAMILIES["qwen3_5_moe_text"] | {"num_experts": 2},
        "vision_config": QWEN_TOWER,
    },
    "qwen3_vl": {
        "text_config": SIZES | {"head_dim": 22, "rope_parameters": YARN | IMAGE_AXES},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
}


@functools.cache
def _torch():
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    return torch


def tiny_model(
    folder,
    family="llama",
    *,
    seed=0,
    tied=False,
    dtype="bfloat16",
    sharded=False,
    hub_names=True,
    **config,
) -> Path:
    """Save a random model and its tokenizer. `config` overrides keys of config.json.

    Without `hub_names`, experts are saved as transformers holds them in memory.
    """
    torch = _torch()
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"bos_token_id": TURN_START_ID, "eos_token_id": END_ID, "pad_token_id": PAD_ID}
    settings = SIZES | FAMILIES[family] | tokens | {"tie_word_embeddings": tied} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **deepcopy(settings)))
    randomise(model, seed)
    model.to(getattr(torch, dtype))
    model.save_pretrained(
        folder, max_shard_size="60KB" if sharded else "5GB", save_original_format=hub_names
    )
    save_tokenizer(folder)
    return Path(folder)


def tiny_vision_model(folder, kind="gemma3") -> Path:
    """Save a random model with its vision tower, and its tokenizer."""
    _torch()
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(kind, eos_token_id=END_ID, **deepcopy(VISION_MODELS[kind]))
    model = AutoModelForImageTextToText.from_config(config)
    randomise(model, 0)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return Path(folder)


def randomise(model, seed):
    torch, adds_one = _torch(), model.config.model_type.startswith(("gemma3", "qwen3_5"))
    means = {"bias": 0, "A_log": -2.5, "linear_attn.norm.weight": 1}  # a state that fades slowly
    if "gemma4" in model.config.model_type:
        means["q_norm.weight"] = 0.2  # as its scores are not scaled
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, factor in model.named_buffers():
            if name.endswith("layer_scalar"):
                factor.uniform_(0.6, 1.2)
        for name, weight in model.named_parameters():
            if name.endswith("gate_up_proj_bias"):  # a few of gpt-oss's reach its bounds
                weight.normal_(0, 0.3).add_(torch.randn_like(weight).div(2.2).trunc(), alpha=8)
            elif weight.ndim >= 2:
                weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5)
            else:
                mean = next((means[end] for end in means if name.endswith(end)), 1 - adds_one)
                weight.normal_(mean, 0.3)


def save_tokenizer(folder, *, added_tokens=(), template=CHATML, end_token=END) -> None:
    """Save a byte-level BPE tokenizer of VOCAB_SIZE tokens, followed by `added_tokens`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[PAD, TURN_START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(CORPUS, trainer)
    bpe.add_special_tokens(list(added_tokens))
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=end_token, pad_token=PAD, chat_template=template
    ).save_pretrained(folder)


def tiny_adapter(folder, backbone, *, seed=0, vocab_size=None, dtype="float32", **lora) -> Path:
    """Save an adapter whose every trainable weight has moved. `lora` goes to LoraConfig.

    With `vocab_size`, the embedding is resized first, as it is to train added tokens.
    """
    torch = _torch()
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    defaults = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(_load(backbone, vocab_size), LoraConfig(**defaults | lora))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_embedding_B" in name:
                weight.normal_(0, 0.5)
            elif weight.requires_grad:
                spread = 0.2 if weight.ndim == 1 else 0.3 / max(weight.shape) ** 0.5
                weight.add_(torch.randn_like(weight), alpha=spread)
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, save_embedding_layers=True if vocab_size else "auto")
    return Path(folder)


def reference_model(backbone, adapter=None, *, vocab_size=None):
    """The float32 model of transformers, under PEFT if there is an adapter."""
    model = _load(backbone, vocab_size)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def reference_logprobs(backbone, token_ids, adapter=None, *, vocab_size=None) -> np.ndarray:
    """[position, token]: the log-probability of each token coming after each position."""
    torch = _torch()
    model = reference_model(backbone, adapter, vocab_size=vocab_size)
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)])).logits[0].log_softmax(-1).numpy()


def log_softmax(logits) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def smol_instruct_folder() -> Path:
    """The real model, from the hub or its local cache. The files are symbolic links."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL_INSTRUCT, allow_patterns=SMOL_FILES))


def _load(backbone, vocab_size):
    torch = _torch()
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    has_tower = hasattr(AutoConfig.from_pretrained(backbone), "vision_config")
    # The faster implementation of experts takes only widths that are multiples of 4.
    model = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(
        backbone, dtype=torch.float32, experts_implementation="eager"
    )
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model
