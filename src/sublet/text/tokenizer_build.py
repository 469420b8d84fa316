"""A user's tokenizer, checked and stored in one canonical form, with a table of its tokens."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.store.artifacts import Artifacts, Stored
from sublet.text.detokenizer import TokenizerIndex
from sublet_client.folders import quoted

Json = dict[str, Any]


BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes visible bytes as themselves, and the others from U+0100 upwards.
VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*VISIBLE}))
}


def parse(definition: Json) -> Tokenizer:
    if isinstance(added := definition.get("added_tokens"), list):
        _check_added(str(token.get("content")) for token in added if isinstance(token, dict))
    try:
        tokenizer = Tokenizer.from_str(json.dumps(definition))
    except BaseException as error:  # a panic in the library is no `Exception`
        raise InvalidInput(f"tokenizer.json is not a tokenizer: {str(error)[:200]}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def unpack_tokenizer(file: PackedFile) -> Tokenizer:
    definition = file.verify().array(file.index(TokenizerIndex).definition)
    return Tokenizer.from_buffer(definition.tobytes())


def add_tokens(tokenizer: Tokenizer, tokens: dict[int, AddedToken], controls: set[str]) -> None:
    """Each at the id that it must have. As in transformers, their flags overrule the tokenizer's,
    and `controls` that are words of its vocabulary become tokens that are never split."""
    own = tokenizer.get_added_tokens_decoder()
    _check_added(token.content for token in (own | tokens).values())
    for id in tokens.keys() & own.keys():
        tokens[id].special |= own[id].special
    # In one go, as the tokenizer rebuilds its matcher each time.
    tokenizer.add_tokens([token for _, token in sorted(tokens.items())])
    words = controls - {token.content for token in (own | tokens).values()}
    tokenizer.add_special_tokens([w for w in sorted(words) if tokenizer.token_to_id(w) is not None])
    for id, token in sorted(tokens.items()):
        if (actual := tokenizer.token_to_id(token.content)) != id:
            raise InvalidInput(
                f"The added token {quoted([token.content])} is listed with the id {id}, but the "
                f"tokenizer gives it {actual}. Save the whole tokenizer with save_pretrained()."
            )


def _check_added(contents: Iterable[str]) -> None:
    """Their matcher takes many times their size."""
    if (
        sum(len(content.encode(errors="replace")) for content in contents)
        > limits.MAX_ADDED_TOKENS_BYTES
    ):
        raise InvalidInput(
            f"The added tokens are over {limits.MAX_ADDED_TOKENS_BYTES:,} bytes together."
        )


def pack_tokenizer(
    tokenizer: Tokenizer, controls: set[str], vocab_size: int, artifacts: Artifacts
) -> Stored:
    """Added tokens that the model has no row for are left out, so they are ordinary text."""
    size = max(tokenizer.get_vocab(with_added_tokens=False).values(), default=-1) + 1
    if not 0 < size <= vocab_size:
        raise InvalidInput(
            f"The tokenizer has {size:,} tokens and the model has {vocab_size:,}: "
            "they do not belong together."
        )
    definition = _canonical(json.loads(tokenizer.to_str()), controls, vocab_size)
    added = definition["added_tokens"]
    count = max([size, *(token["id"] + 1 for token in added)])
    spell, adds_space = _speller(definition["decoder"])
    spellings = [spell(tokenizer.id_to_token(id) or "") for id in range(count)]
    is_control = np.zeros(count, np.uint8)
    for token in added:
        if token["special"]:
            spellings[token["id"]], is_control[token["id"]] = token["content"].encode(), 1
    if max(map(len, spellings)) > limits.MAX_TOKEN_BYTES:
        raise InvalidInput(f"The tokenizer has a token of over {limits.MAX_TOKEN_BYTES:,} bytes.")
    compact = json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode()
    with PackedWriter(artifacts) as writer:
        index = TokenizerIndex(
            definition=writer.array(np.frombuffer(compact, np.uint8)),
            spellings=writer.array(np.frombuffer(b"".join(spellings), np.uint8)),
            bounds=writer.array(np.cumsum([0, *map(len, spellings)], dtype=np.uint32)),
            controls=writer.array(is_control),
            adds_space=adds_space,
        )
        return writer.finish(index)


def _canonical(definition: Json, controls: set[str], vocab_size: int) -> Json:
    """Without the differences that saving a tokenizer again makes, and that change no token."""
    added = [token for token in definition["added_tokens"] if token["id"] < vocab_size]
    for token in added:
        if token["special"] or token["content"] in controls:
            # Were it matched after normalising, a message could spell it: see `controls.BREAK`.
            token.update(special=True, normalized=False)
    model = definition["model"]
    if model["type"] == "BPE":
        affixes = ("continuing_subword_prefix", "end_of_word_suffix")
        model.update({key: model[key] or None for key in affixes}, dropout=None)
    framing = [step for step in steps_of(definition["post_processor"]) if _adds_tokens(step)]
    processor = {"type": "Sequence", "processors": framing} if framing else None
    for step in steps_of(definition["pre_tokenizer"]):
        if step["type"] == "ByteLevel":
            step.update(trim_offsets=True)
    for step in steps_of(definition["decoder"]):
        if step["type"] == "ByteLevel":  # which ignores its settings when it decodes
            step.update(add_prefix_space=True, trim_offsets=True, use_regex=True)
    return definition | {"added_tokens": added, "post_processor": processor}


def _adds_tokens(step: Json) -> bool:
    if step["type"] != "TemplateProcessing":
        return bool(step["type"] != "ByteLevel")
    return len(step["single"]) > 1 or len(step["pair"]) > 2


def _speller(decoder: Json | None) -> tuple[Callable[[str], bytes], bool]:
    """What gives a token's bytes, and whether decoding drops a text's first space."""
    steps = list(steps_of(decoder))
    if [step["type"] for step in steps] == ["ByteLevel"]:
        return _byte_level, False
    space, adds_space, has_bytes = None, False, False
    for step in steps:
        match step:
            case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
                adds_space = scheme != "never"
            case {"type": "Replace", "pattern": {"String": space}, "content": " "}:
                pass
            case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                adds_space = count == 1
            case {"type": "ByteFallback"}:
                has_bytes = True
            case {"type": kind} if kind != "Fuse":
                raise _unknown_decoder(kind)
    if not space:
        raise _unknown_decoder(steps[0]["type"] if steps else "null")

    def spell(token: str) -> bytes:
        byte = BYTE_TOKEN.fullmatch(token) if has_bytes else None
        return bytes.fromhex(byte[1]) if byte else token.replace(space, " ").encode()

    return spell, adds_space


def _byte_level(token: str) -> bytes:
    try:
        return bytes([BYTE_OF[character] for character in token])
    except KeyError:  # an added token, written as it reads
        return token.encode()


def _unknown_decoder(kind: str) -> InvalidInput:
    return InvalidInput(
        f"The tokenizer's decoder ({kind}) is not supported. Byte-level and SentencePiece ones are."
    )


def steps_of(stage: Json | None) -> Iterator[Json]:
    if stage is not None and stage["type"] == "Sequence":
        [parts] = (value for value in stage.values() if isinstance(value, list))
        for part in parts:
            yield from steps_of(part)
    elif stage is not None:
        yield stage
