"""The settings in tokenizer_config.json with which transformers overrules tokenizer.json.

A trainer has tokenised with the result. transformers 5 also rebuilds some tokenizers by their class
alone, dropping steps that the model was pretrained with. That is not followed: a trainer that did
so has saved the rebuilt one.
"""

import json
from pathlib import Path
from typing import Any, cast

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from sublet.loader import files
from sublet.text.tokenizer_build import steps_of
from sublet_client.folders import TOKENIZER_CONFIG

SPACE = "▁"
PREPEND = {"type": "Prepend", "prepend": SPACE}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
BYTE_LEVEL_CLASSES = {f"{name}Tokenizer" for name in ("GPT2", "GPTNeoX", "Qwen2", "Roberta")}


class Settings(Struct):
    tokenizer_class: str | None = None
    legacy: bool | UnsetType | None = UNSET
    add_prefix_space: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None


def apply_settings(tokenizer: Tokenizer, folder: Path, model_type: str | None = None) -> None:
    settings = files.read_optional(folder / TOKENIZER_CONFIG, Settings, {})
    kind = (settings.tokenizer_class or "").removesuffix("Fast")
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        _set_bert(tokenizer.normalizer, settings)
    elif kind in BYTE_LEVEL_CLASSES and settings.add_prefix_space is not None:
        whole = tokenizer.pre_tokenizer
        is_sequence = isinstance(whole, pre_tokenizers.Sequence)
        for step in list(cast(Any, whole)) if is_sequence else [whole]:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = settings.add_prefix_space
    # Other families name this class too, and transformers passes over it for them.
    elif kind == "LlamaTokenizer" and model_type in (None, "llama"):
        _set_llama(tokenizer, settings)
    elif kind == "CodeLlamaTokenizer":
        _set_llama(tokenizer, replace(settings, legacy=False))


def _set_bert(normalizer: normalizers.BertNormalizer, settings: Settings) -> None:
    for name, value in (
        ("lowercase", settings.do_lower_case),
        ("strip_accents", settings.strip_accents),
        ("handle_chinese_chars", settings.tokenize_chinese_chars),
    ):
        if value is not None:
            setattr(normalizer, name, value)


def _set_llama(tokenizer: Tokenizer, settings: Settings) -> None:
    """Llama 2's file puts a space after every control token, which only `legacy` is to keep."""
    match [*_steps(tokenizer.normalizer), *_steps(tokenizer.pre_tokenizer)]:
        case [{"type": "Metaspace", "prepend_scheme": scheme}]:
            pass
        case steps if steps in ([PREPEND, REPLACE], [REPLACE]):
            scheme = "first" if PREPEND in steps else "never"
        case _:  # byte-level, as DeepSeek's are, or of somebody's own making
            return
    if settings.add_prefix_space is False or (scheme == "never" and not settings.add_prefix_space):
        scheme = "never"
    elif settings.legacy is not UNSET or scheme == "never":
        scheme = "always" if settings.legacy is True else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    stripping = [] if scheme == "never" else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(decoding + stripping)


def _steps(stage: Any) -> list[dict[str, Any]]:
    return [] if stage is None else list(steps_of(json.loads(stage.__getstate__())))
