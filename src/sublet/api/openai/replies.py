"""A call's outputs as a route's JSON, whole or as events."""

import abc
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import msgspec

from sublet import limits
from sublet.api.common.bodies import data_line
from sublet.api.common.failures import error_object
from sublet.api.openai.parameters import CallBody, ChoicesBody, StreamOptions
from sublet.errors import SubletError
from sublet.platform.calls.call import Call, Output, Outputs
from sublet.platform.calls.generation import GenerationCall
from sublet.protocol.sampling import Logprobs
from sublet.text.chat import Json as Json
from sublet.text.detokenizer import Vocabulary

LEAST_LOGPROB = -9999.0  # JSON has no infinity
SLICE_BYTES = 256 * limits.KIB  # a millisecond or two of work, which other streams wait for

# Counts memory that a call takes in the gateway. It raises if its tenant holds too much.
Reserve = Callable[[int], None]


class Growing:
    """A JSON string or array, kept as its bytes: Python's objects take many times as much."""

    def __init__(self, first: Any) -> None:
        self._json = bytearray(msgspec.json.encode(first))

    def __len__(self) -> int:
        """In bytes, less its quotes or brackets."""
        return len(self._json) - 2

    def add(self, more: str | list[Any]) -> None:
        if more:
            comma = b"," if self and isinstance(more, list) else b""
            self._json[-1:] = comma + msgspec.json.encode(more)[1:]

    def json(self) -> msgspec.Raw:
        """It cannot grow after this."""
        return msgspec.Raw(self._json)


class Reply(abc.ABC):
    def __init__(self, call: Call) -> None:
        self.call = call
        self.keeps_outputs = True  # until its end

    async def prepare(self, reserve: Reserve) -> None:
        """What may be dear or too large, once the call has been checked and before it begins."""
        return

    def take(self, batch: Outputs) -> None:
        """Add these to the whole reply."""
        return

    @abc.abstractmethod
    def whole(self) -> Json:
        """Once it has taken all of the call's outputs."""

    def slices(self) -> Iterator[bytes]:
        """The same, encoded."""
        yield msgspec.json.encode(self.whole())

    async def keep(self) -> None:
        """Store what must be stored before the last byte goes out."""
        return

    def report(self) -> Json:
        start, call = self.call.start, self.call
        report = {
            "cold": start.cold,
            "queue_ms": round(start.queue_ms, 3),
            "load_ms": round(start.load_ms, 3),
            "prefill_ms": round(start.prefill_ms, 3),
            "version": call.model.version,
            "affordable_tokens": call.affordable_tokens,
        }
        return {name: value for name, value in report.items() if value is not None}

    def last_report(self) -> Json:
        return self.report() | {"slo_met": self.call.usage.slo_met}


class TextReply(Reply):
    """One that can be streamed."""

    call: GenerationCall

    def __init__(self, call: GenerationCall, body: CallBody) -> None:
        super().__init__(call)
        self.streams = bool(body.stream)
        self._tool_calls = itertools.count()

    def new_tool_call_id(self) -> str:
        """It leads back to the request, within the 40 characters that OpenAI allows."""
        return f"call_{self.call.request.id.removeprefix('req_')}{next(self._tool_calls):x}"

    @abc.abstractmethod
    def events(self, batch: Outputs, is_last: bool) -> bytes:
        """What these add to a stream."""

    @abc.abstractmethod
    def encode_error(self, error: SubletError) -> bytes:
        """The last event of a stream that fails."""


class ChoicesReply(TextReply):
    """What chat and completions share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: GenerationCall, body: ChoicesBody) -> None:
        super().__init__(call, body)
        self._alternatives, self._prompt_alternatives = body.alternatives, body.prompt_logprobs
        self._returns_ids = bool(body.return_token_ids)
        self._names_by_id = bool(body.return_tokens_as_token_ids)
        self._options = body.stream_options or StreamOptions()
        self.keeps_outputs = not self.streams
        self._streamed_tokens = 0
        self._head: Json = {
            "id": f"{self.id_prefix}-{call.request.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model,
            "service_tier": call.tier,
        }
        self._reported = False
        self._spelled_bytes = 0

    @abc.abstractmethod
    def choice(self, index: int) -> Json:
        """A whole choice."""

    @abc.abstractmethod
    def pieces(self, index: int, output: Output) -> list[Json]:
        """What one output adds to a streamed choice: each piece is a chunk."""

    def about_call(self) -> Json:
        """Further fields of the whole reply, or of its first chunk."""
        return {}

    def about_prompt(self, prompt: int, scores: list[Logprobs], copies: int = 1) -> Json:
        """Its tokens and their log-probabilities, if they are asked for, for so many places."""
        tokens, about = self.call.prompts[prompt], {}
        if self._returns_ids:
            about["prompt_token_ids"] = msgspec.Raw(msgspec.json.encode(tokens))
        if self._prompt_alternatives is not None:
            entries = Growing([None])  # nothing predicts the first token
            for token, score in zip(tokens[1:], scores, strict=True):
                entries.add([self._ranked(token, score, copies)])
            about["prompt_logprobs"] = entries.json()
        return about

    def about_tokens(self, tokens: object) -> Json:
        return {"token_ids": tokens} if self._returns_ids else {}

    def ids_of(self, output: Output) -> list[int]:
        """Its token, if it has one and ids are asked for."""
        return [output.token] if self._returns_ids and output.token is not None else []

    def _ranked(self, token: int, score: Logprobs, copies: int) -> Json:
        top = enumerate(score.top[: self._prompt_alternatives], 1)
        ranks = {token: (score.logprob, score.rank)} | {id: (p, rank) for rank, (id, p) in top}
        return {
            str(id): {
                "logprob": max(LEAST_LOGPROB, logprob),
                "rank": rank,
                "decoded_token": self._spell(id, copies)[0],
            }
            for id, (logprob, rank) in ranks.items()
        }

    def whole(self) -> Json:
        return self._rest() | {"choices": list(self._choices())}

    def slices(self) -> Iterator[bytes]:
        return sliced(self._rest(), "choices", self._choices())

    def _choices(self) -> Iterator[Json]:
        return map(self.choice, range(len(self.call.request.prompts) * self.call.request.n))

    def _rest(self) -> Json:
        return (
            self._head | self.about_call() | {"usage": self.usage(), "sublet": self.last_report()}
        )

    def events(self, batch: Outputs, is_last: bool) -> bytes:
        """The first chunk says how the call began, and the last one also how it ended."""
        chunks: list[Json] = []
        for index, output in batch:
            self._streamed_tokens += output.token is not None
            head = self._head | self._usage_so_far()
            chunks += (head | {"choices": [piece]} for piece in self.pieces(index, output))
        if chunks and not self._reported:
            chunks[0] |= self.about_call() | {"sublet": self.report()}
            self._reported = True
        if is_last:
            if self._options.include_usage:
                chunks.append(self._head | {"choices": [], "usage": self.usage()})
            chunks[-1]["sublet"] = self.last_report()
        return b"".join(map(data_line, chunks)) + (b"data: [DONE]\n\n" if is_last else b"")

    def encode_error(self, error: SubletError) -> bytes:
        return data_line(error_object(error))

    @property
    def vocabulary(self) -> Vocabulary:
        return self.call.vocabulary()

    def spell(self, token: int) -> tuple[str, bytes | None]:
        """As `logprobs` names a token, and its bytes."""
        text, spelling = self._spell(token)
        return f"token_id:{token}" if self._names_by_id else text, spelling

    def _spell(self, token: int, copies: int = 1) -> tuple[str, bytes | None]:
        """A token's text and bytes. A model's own can be long enough to make gigabytes of these."""
        if self._spelled_bytes > limits.MAX_SPELLED_BYTES:
            return f"token_id:{token}", None
        spelling = self.vocabulary.spelling(token)
        try:
            text = spelling.decode()
        except UnicodeDecodeError:  # part of a character, written as OpenAI writes it
            text = "bytes:\\x" + spelling.hex(" ").replace(" ", "\\x")
        self._spelled_bytes += copies * len(msgspec.json.encode(text))
        return text, spelling

    def usage(self) -> Json:
        usage = self.call.usage
        details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
        return _counts(usage.input_tokens, usage.output_tokens) | details

    def _usage_so_far(self) -> Json:
        if not self._options.include_usage:
            return {}
        if not self._options.continuous_usage_stats:
            return {"usage": None}
        return {"usage": _counts(sum(map(len, self.call.prompts)), self._streamed_tokens)}


def sliced(rest: Json, field: str, items: Iterator[Json]) -> Iterator[bytes]:
    """An object with a long list, which is made and encoded only as it is sent."""
    encoder = msgspec.json.Encoder()
    written = bytearray(encoder.encode(rest | {field: []}).removesuffix(b"]}"))
    for index, item in enumerate(items):
        if len(written) > SLICE_BYTES:
            yield bytes(written)
            written.clear()
        written += b"," if index else b""
        encoder.encode_into(item, written, -1)
    yield bytes(written + b"]}")


def _counts(input_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }


def stop_reason(output: Output) -> Json:
    """vLLM's field, which a choice has once it has ended."""
    return {"stop_reason": output.finish.stop_reason} if output.finish else {}


def finish_reason(output: Output) -> str | None:
    # Only a client that has gone could see "cancelled".
    return output.finish.reason if output.finish else None
