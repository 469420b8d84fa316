"""A call's outputs as a message, whole or as events."""

import contextlib
from collections.abc import Iterable, Iterator

import msgspec

from sublet.api.anthropic.parameters import MessagesBody
from sublet.api.common.bodies import event_lines
from sublet.api.common.error_shapes import anthropic_error
from sublet.api.openai.replies import Growing, Json, TextReply, finish_reason, sliced
from sublet.errors import SubletError
from sublet.platform.calls.call import Outputs
from sublet.platform.calls.generation import GenerationCall
from sublet.protocol.events import Finish
from sublet.text.parser import Parser
from sublet.text.reader import Kind, Piece

TYPE_OF: dict[Kind, str] = {"reasoning": "thinking", "text": "text", "call": "tool_use"}


class OpenBlock:
    """A block of the content while it is written, and its events."""

    def __init__(self, index: int, type: str, fields: Json) -> None:
        self.type, self._index, self._fields = type, index, fields
        self._text = Growing("")

    def begin(self) -> Json:
        empty: Json = {"input": {}} if self.type == "tool_use" else {self.type: ""}
        unsigned = {"signature": ""} if self.type == "thinking" else {}
        block = {"type": self.type} | self._fields | empty | unsigned
        return self._event("start", content_block=block)

    def add(self, text: str, is_kept: bool) -> Json:
        """A tool's input is held back, as clients fail on any that turns out not to be JSON."""
        if is_kept or self.type == "tool_use":
            self._text.add(text)
        if self.type == "tool_use":
            return self._delta("input_json", partial_json="")  # which shows that the model is busy
        return self._delta(self.type, **{self.type: text})

    def end(self, is_cut: bool) -> Iterator[Json]:
        content: Json = {self.type: self._text.json()}
        if self.type == "tool_use":
            written = _input(msgspec.json.decode(self._text.json()), is_cut)
            content = {"input": msgspec.Raw(written)}
            yield self._delta("input_json", partial_json=written)
        elif self.type == "thinking":
            yield self._delta("signature", **self._fields)
        self.whole = {"type": self.type} | self._fields | content
        yield self._event("stop")

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta"} | fields)

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index} | fields


class MessageReply(TextReply):
    def __init__(self, call: GenerationCall, body: MessagesBody) -> None:
        super().__init__(call, body)
        self.keeps_outputs = not self.streams
        self._max_tokens, self._hides_thought = body.max_tokens, body.forbids_thought
        self._head: Json = {"id": f"msg_{call.request.id}", "type": "message"}
        self._head |= {"role": "assistant", "model": body.model}
        self._parser: Parser | None = None
        self._open: OpenBlock | None = None
        self._blocks: list[Json] = []  # that have ended, where the reply is whole
        self._count = 0  # of blocks
        self._finish: Finish | None = None

    def take(self, batch: Outputs) -> None:
        for _ in self._read(batch):
            pass

    def whole(self) -> Json:
        return self._rest() | {"content": self._blocks}

    def slices(self) -> Iterator[bytes]:
        return sliced(self._rest(), "content", iter(self._blocks))

    def events(self, batch: Outputs, is_last: bool) -> bytes:
        events = list(self._read(batch))
        if is_last:
            ending = {"delta": self._ending(), "usage": self._usage(), "sublet": self.last_report()}
            events += [{"type": "message_delta"} | ending, {"type": "message_stop"}]
        return _encode(events)

    def encode_error(self, error: SubletError) -> bytes:
        return _encode([anthropic_error(error, self.call.request.id)])

    def _read(self, batch: Outputs) -> Iterator[Json]:
        if self._parser is None:
            self._parser = Parser(self.call.layout)
            yield {"type": "message_start", "message": self._beginning()}
        for _, output in batch:
            for piece in self._parser.feed(output.text, finish_reason(output)):
                if piece.kind != "reasoning" or not self._hides_thought:
                    yield from self._add(piece)
            if output.finish:
                self._finish = output.finish
                yield from self._close(is_cut=output.finish.reason != "stop")

    def _add(self, piece: Piece) -> Iterator[Json]:
        type = TYPE_OF.get(piece.kind, "tool_use")
        if self._open is None or self._open.type != type or piece.kind == "call":
            yield from self._close(is_cut=False)
            self._open = OpenBlock(self._count, type, self._fields_of(piece))
            self._count += 1
            yield self._open.begin()
        if piece.kind == "call":
            self.call.record.finish_reason = "tool_calls"
        else:
            yield self._open.add(piece.text, self.keeps_outputs)

    def _fields_of(self, piece: Piece) -> Json:
        if piece.kind == "call":
            return {"id": self.new_tool_call_id().replace("call", "toolu", 1), "name": piece.text}
        # Clients drop a thought that has no signature.
        return {"signature": self.call.request.id} if piece.kind == "reasoning" else {}

    def _close(self, is_cut: bool) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            yield from block.end(is_cut)
            if self.keeps_outputs:
                self._blocks.append(block.whole)

    def _beginning(self) -> Json:
        usage = self._counts(len(self.call.prompts[0]), self.call.start.cached_tokens, 0)
        unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return self._head | unended | {"usage": usage, "sublet": self.report()}

    def _rest(self) -> Json:
        return self._head | self._ending() | {"usage": self._usage(), "sublet": self.last_report()}

    def _ending(self) -> Json:
        finish, usage, matched = self._finish, self.call.usage, None
        if not finish or finish.reason != "stop":
            room = self.call.model.context_tokens - usage.input_tokens
            is_full = room <= usage.output_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif isinstance(finish.stop_reason, str):
            reason, matched = "stop_sequence", finish.stop_reason
        else:
            reason = "tool_use" if self._parser and self._parser.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched}

    def _usage(self) -> Json:
        usage, thought = self.call.usage, self._parser.reasoning_tokens if self._parser else 0
        counts = self._counts(usage.input_tokens, usage.cached_tokens, usage.output_tokens)
        return counts | {"output_tokens_details": {"thinking_tokens": thought}}

    def _counts(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
        """Anthropic's three counts of input add up to the prompt. Caching costs nothing here."""
        return {
            "input_tokens": input_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": output_tokens,
            "service_tier": {"default": "standard", "flex": "batch"}.get(
                self.call.tier, "priority"
            ),
        }


def _input(written: str, is_cut: bool) -> str:
    """Always a JSON object. What the model broke is wrapped in one, for the caller to refuse."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        if written.lstrip().startswith("{"):
            msgspec.json.decode(written, type=msgspec.Raw)  # checks it, and builds nothing
            return written
    broken = {"arguments": written} if written.strip() and not is_cut else {}
    return msgspec.json.encode(broken).decode()


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(map(event_lines, events))
