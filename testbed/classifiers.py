"""Tiny classifiers and encoders as transformers and PEFT save them, and their answers there."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np

from testbed import graphs, models

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WINDOW = 64
SIZES = {
    "vocab_size": len(graphs.WORDS),
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW,
    "pad_token_id": 0,
}
ROBERTA = SIZES | {"max_position_embeddings": WINDOW + 1, "type_vocab_size": 1}
ENCODERS = {
    "bert": SIZES,
    "roberta": ROBERTA | {"hidden_act": "gelu_new"},
    "xlm-roberta": ROBERTA | {"hidden_act": "relu"},
    "distilbert": SIZES | {"hidden_dim": 37},
    "modernbert": SIZES
    | {"num_hidden_layers": 3, "local_attention": 6, "global_attn_every_n_layers": 2}
    | {"global_rope_theta": 500.0, "local_rope_theta": 20.0}
    | dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 2),
}


def tiny_encoder(folder, family="bert", auto="AutoModelForSequenceClassification", **config):
    """Save a random encoder and its tokenizer. `config` overrides keys of config.json."""
    import transformers

    settings = transformers.AutoConfig.for_model(family, **deepcopy(ENCODERS[family]) | config)
    model = getattr(transformers, auto).from_config(settings)
    models.randomise(model, 0)
    model.save_pretrained(folder)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep")}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=graphs.tokenizer(), model_input_names=inputs, **roles
    ).save_pretrained(folder)
    return Path(folder)


def tiny_decoder(folder, backbone, auto="AutoModelForSequenceClassification", lora=None, **config):
    """Save the backbone with another head, or with `lora` an adapter whose weights have moved."""
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    vocab_size = config.pop("vocab_size", None)
    model = getattr(transformers, auto).from_pretrained(backbone, dtype=torch.float32, **config)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    if lora is not None:
        defaults = {"r": 4, "target_modules": "all-linear", "task_type": "SEQ_CLS"}
        model = get_peft_model(model, LoraConfig(**defaults | lora))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.15 if "score" in name else 0.03)
    model.save_pretrained(folder)
    if lora is None:
        transformers.AutoTokenizer.from_pretrained(backbone).save_pretrained(folder)
    return model.eval()


def outputs(model, tokenizer, texts, pairs=None, field="logits", **options):
    """What the model gives for each text alone."""
    import torch

    with torch.no_grad():
        return [
            model(**tokenizer([text], pairs and [pair], return_tensors="pt", **options))[field][
                0
            ].numpy()
            for text, pair in zip(texts, pairs or [None] * len(texts), strict=True)
        ]


def reference(folder, texts, pairs=None, auto="AutoModelForSequenceClassification", **options):
    import transformers

    model = getattr(transformers, auto).from_pretrained(folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return outputs(model, tokenizer, texts, pairs, **options)


def softmax(logits):
    return np.exp(models.log_softmax(np.array(logits)))


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.array(logits)))


def save_settings(folder, settings):
    """Write JSON files by their paths, over whatever keys each has already."""
    for name, value in settings.items():
        path = Path(folder) / name
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            value = json.loads(path.read_text()) | value
        path.write_text(json.dumps(value))
    return Path(folder)


def modules(*kinds):
    """A modules.json, as sentence-transformers writes it."""
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(("Transformer", *kinds))
    ]


def real_folder(repository):
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    )
