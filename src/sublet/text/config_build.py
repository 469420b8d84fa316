"""Reads what a model's or an adapter's folder says about text, wherever transformers puts it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from tokenizers import AddedToken, Tokenizer

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.files import read_json, read_optional
from sublet.loader.packed import PackedFile
from sublet.sandbox.confined import Confined, Failed
from sublet.store.artifacts import Artifacts
from sublet.text import tokenizer_build
from sublet.text.chat import template_failed
from sublet.text.config import TOKEN_ROLES, SamplingChoices, TextConfig
from sublet.text.controls import Controls
from sublet.text.tokenizer_settings import apply_settings
from sublet_client.folders import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    TEMPLATE,
    TEXT_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
    quoted,
)

# A template may insist on a system message, or forbid one.
TRIAL_ROLES = (["user"], ["system", "user", "assistant", "user"])

TokenId = Annotated[int, Meta(ge=0, lt=1 << 32)]


class Token(Struct):
    content: str
    special: bool = False
    normalized: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    bos_token: str | Token | None = None
    eos_token: str | Token | None = None
    unk_token: str | Token | None = None
    sep_token: str | Token | None = None
    pad_token: str | Token | None = None
    cls_token: str | Token | None = None
    mask_token: str | Token | None = None
    additional_special_tokens: list[str | Token] | None = None
    extra_special_tokens: list[str | Token] | dict[str, str] | None = None
    added_tokens_decoder: dict[TokenId, Token] = {}
    chat_template: str | list[NamedTemplate] | None = None


class EndTokens(Struct):
    eos_token_id: (
        TokenId | Annotated[list[TokenId], Meta(max_length=limits.MAX_END_TOKENS)] | None
    ) = None


class ModelType(Struct):
    model_type: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)] | None = None


def pack_text(
    folder: Path, artifacts: Artifacts, vocab_size: int, inherited: TextConfig | None
) -> TextConfig:
    """`inherited` is the backbone's, and supplies whatever the folder lacks."""
    inherited = inherited.checked() if inherited else None
    if inherited and not any((folder / name).exists() for name in TEXT_FILES):
        return inherited
    configs = _configs(folder)
    own_tokens = special_tokens(folder)
    tokenizer = _tokenizer(folder, artifacts, inherited)
    model_type = read_optional(folder / MODEL_CONFIG, ModelType, {}).model_type
    model_type = model_type or (inherited.model_type if inherited else None)
    apply_settings(tokenizer, folder, model_type)
    controls = add_listed_tokens(folder, tokenizer, set(own_tokens.values()))

    specials = (inherited.special_tokens if inherited else {}) | own_tokens
    templates = _templates(folder, configs) or (inherited.templates if inherited else {})
    if len(msgspec.json.encode([templates, specials])) > limits.MAX_TEMPLATE_BYTES:
        raise InvalidInput(f"The chat template is over {limits.MAX_TEMPLATE_BYTES:,} bytes.")
    end_tokens = _end_tokens(folder, inherited)
    if (end := tokenizer.token_to_id(own_tokens.get("eos_token", ""))) is not None:
        end_tokens = sorted({*end_tokens, end})
    sampling = _sampling(folder, inherited)
    trial = _try_template(templates["default"], specials) if "default" in templates else ""
    _check_rows(tokenizer, end_tokens, trial, vocab_size)
    stored = tokenizer_build.pack_tokenizer(tokenizer, controls, vocab_size, artifacts)
    return TextConfig(
        tokenizer=stored.digest,
        size_bytes=stored.size_bytes,
        templates=templates,
        special_tokens=specials,
        end_tokens=end_tokens,
        model_type=model_type,
        sampling=sampling,
    )


def special_tokens(folder: Path) -> dict[str, str]:
    """By their roles, such as "bos_token"."""
    return {role: text for config in _configs(folder) for role, text in _special_tokens(config)}


def add_listed_tokens(folder: Path, tokenizer: Tokenizer, specials: set[str]) -> set[str]:
    """Those that the folder's settings add. Gives the spellings of all control tokens."""
    configs = _configs(folder)
    controls = {*specials, *(text for config in configs for text in _other_controls(config))}
    tokenizer_build.add_tokens(tokenizer, _added_tokens(folder, configs, tokenizer), controls)
    return controls


def _configs(folder: Path) -> list[TokenizerConfig]:
    """Of two that name the same thing, the later one counts."""
    names = (TOKENIZER_CONFIG, "special_tokens_map.json", "chat_template.json")
    main, tokens, template = (read_optional(folder / name, TokenizerConfig, {}) for name in names)
    # transformers goes by the map of special tokens only where the config lists no added ones.
    return [tokens, main, template] if main.added_tokens_decoder else [main, tokens, template]


def _content(token: str | Token) -> str:
    return token if isinstance(token, str) else token.content


def _special_tokens(config: TokenizerConfig) -> list[tuple[str, str]]:
    named = [(role, _content(token)) for role in TOKEN_ROLES if (token := getattr(config, role))]
    extra = config.extra_special_tokens
    return named + list(extra.items() if isinstance(extra, dict) else ())


def _other_controls(config: TokenizerConfig) -> list[str]:
    lists = (config.additional_special_tokens, config.extra_special_tokens)
    return [_content(token) for tokens in lists if isinstance(tokens, list) for token in tokens]


def _tokenizer(folder: Path, artifacts: Artifacts, inherited: TextConfig | None) -> Tokenizer:
    if (path := folder / TOKENIZER).exists():
        return tokenizer_build.parse(read_json(path, limits.MAX_TOKENIZER_BYTES))
    cause = f"The folder has no {TOKENIZER}"
    if inherited:
        file = PackedFile.open(artifacts.path(inherited.tokenizer))
        tokenizer = tokenizer_build.unpack_tokenizer(file)
        if (own := _slow_vocabulary_size(folder)) <= (known := tokenizer.get_vocab_size()):
            return tokenizer
        cause += f", and its vocabulary has {own:,} tokens where the backbone's has {known:,}"
    raise InvalidInput(
        f"{cause}. AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes one."
    )


def _slow_vocabulary_size(folder: Path) -> int:
    """Of the files that transformers' older tokenizers save in place of tokenizer.json."""
    if (path := folder / "vocab.json").exists():
        return len(read_json(path, limits.MAX_TOKENIZER_BYTES))
    count = 0
    if (path := folder / "tokenizer.model").exists():
        # SentencePiece's file opens with a protobuf field for each token: a tag, a size, the bytes.
        with path.open("rb") as file:
            while count <= limits.MAX_VOCAB_SIZE and file.read(1) == b"\n":
                file.read(int.from_bytes(file.read(1)))
                count += 1
    return count


def _added_tokens(
    folder: Path, configs: list[TokenizerConfig], tokenizer: Tokenizer
) -> dict[int, AddedToken]:
    listed = read_optional(folder / "added_tokens.json", dict[str, TokenId], {})
    # That file has no flags, so it has nothing to say of the tokens that are there already.
    tokens = {id: Token(text) for text, id in listed.items() if tokenizer.token_to_id(text) != id}
    for config in configs:
        tokens |= config.added_tokens_decoder
    return {id: AddedToken(**msgspec.structs.asdict(token)) for id, token in tokens.items()}


def _templates(folder: Path, configs: list[TokenizerConfig]) -> dict[str, str]:
    templates: dict[str, str] = {}
    for config in configs:
        if isinstance(config.chat_template, list):
            templates = {named.name: named.template for named in config.chat_template}
        elif config.chat_template:
            templates = {"default": config.chat_template}
    paths = {"default": folder / TEMPLATE, "tool_use": folder / TOOL_TEMPLATE}
    templates = {name: _source(path) for name, path in paths.items() if path.exists()} or templates
    if templates and "default" not in templates:
        raise InvalidInput(f"None of the chat templates ({quoted(templates)}) is named 'default'.")
    return templates


def _source(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        try:
            return file.read(limits.MAX_TEMPLATE_BYTES + 1)
        except UnicodeDecodeError:
            raise InvalidInput(f"{path.name} is not Unicode. Save it as UTF-8.") from None


def _try_template(source: str, special_tokens: dict[str, str]) -> str:
    """What the template makes of a short conversation."""
    failure = InvalidInput("The chat template gives no text.")
    process = Confined("sublet.text.template_process")
    for roles in TRIAL_ROLES:
        messages = [{"role": role, "content": "Hello"} for role in roles]
        try:
            if text := process.ask(source, messages, special_tokens):
                return str(text)
        except InvalidInput as error:
            failure = error
        except Failed as cause:
            failure = template_failed(str(cause))
    raise InvalidInput(failure.message, code=failure.code)


def _end_tokens(folder: Path, inherited: TextConfig | None) -> list[int]:
    """Only a generation config replaces the backbone's, as config.json often names just one."""

    def listed(name: str) -> list[int] | None:
        ids = read_optional(folder / name, EndTokens, {}).eos_token_id
        return [ids] if isinstance(ids, int) else ids

    if (ids := listed(GENERATION_CONFIG)) is None:
        ids = (listed(MODEL_CONFIG) or []) + (inherited.end_tokens if inherited else [])
    return sorted(set(ids))


def _sampling(folder: Path, inherited: TextConfig | None) -> dict[str, Any]:
    if not (path := folder / GENERATION_CONFIG).exists():
        return inherited.sampling if inherited else {}
    raw = read_json(path)
    greedy = {"temperature": 0.0} if raw.get("do_sample") is False else {}
    return files.parse(path.name, raw, SamplingChoices).chosen() | greedy


def _check_rows(tokenizer: Tokenizer, end_tokens: list[int], prompt: str, vocab_size: int) -> None:
    """A spare token past the model's last row does no harm, but one that is needed does."""
    added = tokenizer.get_added_tokens_decoder()
    spare = {token.content: id for id, token in added.items() if id >= vocab_size}
    spelled = Controls(spare).found_in(prompt) | (spare.keys() & set(prompt))
    needed = {*end_tokens, *(spare[content] for content in spelled)}
    if missing := sorted(id for id in needed if id >= vocab_size):
        names = quoted(tokenizer.id_to_token(id) or str(id) for id in missing)
        raise InvalidInput(
            f"The chat template or the end of an answer needs {names}, but the model has only "
            f"{vocab_size:,} tokens. Resize its embedding before training, and save that too "
            "(modules_to_save or save_embedding_layers in PEFT)."
        )
