"""vLLM's /v1/completions, spoken in token ids. Text and stop strings stay on our side."""

import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import xxhash

from sublet.errors import InvalidInput
from sublet.protocol.requests import Generate
from sublet.protocol.sampling import Logprobs, Sampling

LEAST_TOP_P = 1e-6  # vLLM refuses 0, and this too keeps only the likeliest token
# Past these, the sampler of vLLM 0.32 raises in its engine, which stops for all its callers.
MOST_ALLOWED_TOKENS = MOST_BIASES = MOST_BAD_TOKENS = 1024
MOST_BAD_WORDS, MOST_DELAYED_TOKENS = 64, 127  # it adds a spelling of each, and its own end token


@dataclass
class Chunk:
    tokens: list[int]
    scores: list[Logprobs] = field(default_factory=list)  # for each of those, if asked for
    prompt_scores: list[Logprobs] = field(default_factory=list)
    cached_tokens: int | None = None  # only the last chunk knows


class VllmLogprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class VllmChoice(msgspec.Struct):
    token_ids: list[int]
    logprobs: VllmLogprobs | None = None
    finish_reason: str | None = None


class Details(msgspec.Struct):
    cached_tokens: int = 0


class Usage(msgspec.Struct):
    prompt_tokens_details: Details | None = None


class Event(msgspec.Struct):
    choices: list[VllmChoice] = []
    usage: Usage | None = None
    error: Any = None


def sampling_fields(sampling: Sampling, choice: int, position: int) -> dict[str, Any]:
    """Every field, as vLLM would fill in others. A resumed answer must not repeat its noise."""
    seed = xxhash.xxh3_64_intdigest(struct.pack("<qqq", sampling.seed, choice, position)) >> 1
    return msgspec.structs.asdict(sampling) | {
        "seed": seed,
        "top_p": max(sampling.top_p, LEAST_TOP_P),
        "top_k": max(sampling.top_k, 0),
    }


def ending_fields(end_tokens: list[int], grammar: str | None) -> dict[str, Any]:
    """One server has one tokenizer and many functions, so the request itself says what ends it."""
    fields: dict[str, Any] = {"ignore_eos": True, "stop_token_ids": end_tokens}
    if grammar is not None:
        rules, is_lark, answer = f"\n{grammar}".rpartition("\nstart:")  # a caller's is nested
        if not is_lark or not end_tokens:
            raise InvalidInput("vLLM takes a grammar in Lark's syntax, for an answer that can end.")
        ends = ",".join(map(str, end_tokens))
        rules = f"{rules}\nsublet_answer:{answer}\nstart: sublet_answer <[{ends}]>"
        fields["structured_outputs"] = {"grammar": rules.lstrip()}
    return fields


def restriction_fields(input: Generate, min_tokens: int) -> dict[str, Any]:
    """`min_tokens` is what is left of the caller's. What vLLM cannot take is refused."""
    fields: dict[str, Any] = {}
    if not (given := input.restrictions):
        return fields
    if min_tokens > 0:
        ends = input.end_tokens + input.stop_tokens
        _check(len(ends), MOST_DELAYED_TOKENS, "end tokens and stop_token_ids beside min_tokens")
        fields |= {"min_tokens": min_tokens, "stop_token_ids": ends}
    if given.allowed is not None:
        bits = np.unpackbits(np.frombuffer(given.allowed, np.uint8), bitorder="little")
        fields["allowed_token_ids"] = np.flatnonzero(bits).tolist()
        _check(len(fields["allowed_token_ids"]), MOST_ALLOWED_TOKENS, "allowed_token_ids")
    if given.bad_words:
        words = sorted({word.lstrip() for word in given.bad_words} - {""})
        _check(len(words), MOST_BAD_WORDS, "bad_words")
        tokens = sum((len(before) + 1) * len(last) for before, last in given.bad_tokens.items())
        _check(tokens, MOST_BAD_TOKENS, "tokens in the spellings of bad_words")
        # vLLM passes over a word after a space, if that changes how many tokens it has.
        biases = input.sampling.logit_bias | dict.fromkeys(given.bad_tokens.get((), []), -100.0)
        _check(len(biases), MOST_BIASES, "logit_bias and bad_words of one token")
        fields |= {"bad_words": words, "logit_bias": biases}
    return fields


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        message = f"vLLM serves this model, and takes {most:,} {what} at most. You sent {count:,}."
        raise InvalidInput(message, code="unsupported_parameter")


def stream_fields(top_logprobs: int | None, scores_prompt: bool) -> dict[str, Any]:
    return {
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "echo": scores_prompt,
        "logprobs": top_logprobs or 0 if scores_prompt else top_logprobs,
    }


async def read_chunks(stream: AsyncIterator[bytes], body: dict[str, Any]) -> AsyncIterator[Chunk]:
    """Raises ValueError for a stream that is broken, or reports an error."""
    last, rest = None, b""
    async for piece in stream:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if not line.startswith(b"data: {"):
                continue
            event = msgspec.json.decode(line.removeprefix(b"data: "), type=Event)
            if event.error:
                raise ValueError(str(event.error))
            for choice in event.choices:
                chunk = _chunk(choice, body["logprobs"])
                if choice.finish_reason:
                    last = chunk
                elif chunk.tokens:
                    yield chunk
            if last and event.usage:
                last.cached_tokens = (event.usage.prompt_tokens_details or Details()).cached_tokens
                yield last
                return
    raise ValueError("The stream ended early.")


def _chunk(choice: VllmChoice, top: int | None) -> Chunk:
    """An echoed prompt's scores come before the tokens' own. Its first token has none."""
    if not choice.logprobs:
        return Chunk(choice.token_ids)
    scores = [
        _score(logprob, _likeliest(others or {})[:top])
        for logprob, others in zip(
            choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True
        )
        if logprob is not None
    ]
    split = len(scores) - len(choice.token_ids)
    return Chunk(choice.token_ids, scores[split:], scores[:split])


def _score(logprob: float, top: list[tuple[int, float]]) -> Logprobs:
    rank = next((rank for rank, (_, other) in enumerate(top, 1) if other <= logprob), None)
    return Logprobs(logprob, top, rank)


def _likeliest(logprobs: dict[str, float]) -> list[tuple[int, float]]:
    pairs = ((int(name.removeprefix("token_id:")), value) for name, value in logprobs.items())
    return sorted(pairs, key=lambda pair: -pair[1])
