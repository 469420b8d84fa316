"""The reply of /responses. A whole one is what the last of its events holds."""

import itertools
import logging
import time
from typing import cast

import msgspec
from msgspec.structs import replace

from sublet.api.common.bodies import event_lines
from sublet.api.common.failures import error_object
from sublet.api.openai.replies import Json, Reserve, TextReply, finish_reason
from sublet.api.openai.responses import (
    Conversation,
    Item,
    Member,
    ResponseBody,
    TextOptions,
    Tool,
    item_id,
)
from sublet.api.openai.tools import BUILT_IN, Format, Mode, Reference, ToolChoice, qualified
from sublet.errors import SubletError, TooLarge, Unavailable
from sublet.platform.calls import responses
from sublet.platform.calls.call import Outputs
from sublet.platform.calls.generation import GenerationCall
from sublet.platform.tenants.keys import Caller
from sublet.store.database import Database
from sublet.text.chat import Chat
from sublet.text.parser import Parser
from sublet.text.reader import Kind, Piece

# What each kind of text is called, in its events and as a part.
NAME_OF: dict[Kind, str] = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
ID_PREFIX_OF: dict[Kind, str] = {"reasoning": "rs", "text": "msg", "call": "fc"}

log = logging.getLogger(__name__)


class OpenItem:
    """An item of the output while it is written, and its events."""

    def __init__(self, request_id: str, index: int, kind: Kind, function: Json) -> None:
        self.kind = kind
        self._texts: list[str] = []
        self._item: Json
        if kind == "call":
            self._item = {"type": "function_call"} | function
        elif kind == "text":
            self._item = {"type": "message", "role": "assistant"}
        else:
            self._item = {"type": "reasoning", "summary": []}
        self._item["id"] = item_id(ID_PREFIX_OF[kind], request_id, index)
        self._index = {"output_index": index}
        self._place: Json = self._index | {"item_id": self._item["id"]}
        if kind != "call":
            self._place["content_index"] = 0

    def begin(self) -> list[Json]:
        empty: Json = {"arguments": ""} if self.kind == "call" else {"content": []}
        item = self._item | empty | {"status": "in_progress"}
        added = _event("output_item.added", self._index, item=item)
        if self.kind == "call":
            return [added]
        return [added, _event("content_part.added", self._place, part=self._part(""))]

    def add(self, text: str) -> Json:
        self._texts.append(text)
        return self._text_event("delta", delta=text)

    def end(self, status: str) -> list[Json]:
        """The last event has the whole item."""
        text = "".join(self._texts)
        if self.kind == "call":
            content: Json = {"arguments": text}
            events = [self._text_event("done", name=self._item["name"], **content)]
        else:
            content = {"content": [self._part(text)]}
            part_done = _event("content_part.done", self._place, part=self._part(text))
            events = [self._text_event("done", text=text), part_done]
        item = self._item | content | {"status": status}
        return [*events, _event("output_item.done", self._index, item=item)]

    def _text_event(self, stage: str, **fields: object) -> Json:
        scores: Json = {"logprobs": []} if self.kind == "text" else {}
        return _event(f"{NAME_OF[self.kind]}.{stage}", self._place | scores, **fields)

    def _part(self, text: str) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.kind == "text" else {}
        return {"type": NAME_OF[self.kind], "text": text} | extras


class ResponseReply(TextReply):
    def __init__(
        self, call: GenerationCall, body: ResponseBody, database: Database, caller: Caller
    ) -> None:
        super().__init__(call, body)
        self._body, self._database, self._caller = body, database, caller
        self._items: list[Item] = []
        self._members = {  # of namespaces, by what the model calls them
            qualified(tool.name, member.name): {"namespace": tool.name, "name": member.name}
            for tool in body.tools or ()
            if tool.type == "namespace"
            for member in tool.tools or ()
        }
        self._response = _beginning(call, body)
        self._parser: Parser | None = None
        self._open: OpenItem | None = None
        self._output: list[Json] = []
        self._numbers = itertools.count()

    async def prepare(self, reserve: Reserve) -> None:
        self._items = await Conversation(self._database, self._caller, reserve).gather(self._body)
        request = self.call.request
        chat = replace(cast(Chat, request.prompts[0]), messages=self._body.messages(self._items))
        self.call.request = replace(request, prompts=[chat])

    def take(self, batch: Outputs) -> None:
        self._events(batch)

    def whole(self) -> Json:
        return self._response

    def events(self, batch: Outputs, is_last: bool) -> bytes:
        return self._encode(self._events(batch))

    def encode_error(self, error: SubletError) -> bytes:
        # The SDK's type for this event has the fields at the top, but it raises only for `error`.
        return self._encode([error.fields() | {"type": "error"} | error_object(error)])

    async def keep(self) -> None:
        response = self._response
        if not response["store"]:
            return
        items = self._items + msgspec.convert(self._output, list[Item])
        encoded = msgspec.json.encode(response), msgspec.json.encode(items)
        tenant_id = self._caller.tenant.id
        try:
            await self._database.write(responses.save, tenant_id, response["id"], *encoded)
        except (Unavailable, TooLarge) as error:  # it is paid for, so it is still delivered
            log.warning("Response %s was not stored: %s", response["id"], error)
            response["store"] = False

    def _events(self, batch: Outputs) -> list[Json]:
        events: list[Json] = []
        if self._parser is None:
            self._parser = Parser(self.call.layout)
            response = self._response | {"sublet": self.report()}
            events += (_event(stage, {}, response=response) for stage in ("created", "in_progress"))
        for _, output in batch:
            reason = finish_reason(output)
            for piece in self._parser.feed(output.text, reason):
                events += self._write(piece)
            if reason:
                events += self._end(reason, self._parser.reasoning_tokens)
        return events

    def _encode(self, events: list[Json]) -> bytes:
        numbered = (event | {"sequence_number": next(self._numbers)} for event in events)
        return b"".join(map(event_lines, numbered))

    def _write(self, piece: Piece) -> list[Json]:
        events = []
        goes_on = self._open and piece.kind in ("arguments", self._open.kind)
        if piece.kind == "call" or not goes_on:
            events = self._close("completed") + self._begin(piece)
        assert self._open
        return events if piece.kind == "call" else [*events, self._open.add(piece.text)]

    def _begin(self, piece: Piece) -> list[Json]:
        function = self._members.get(piece.text) or {"name": piece.text}
        if piece.kind == "call":
            function = function | {"call_id": self.new_tool_call_id()}
            self.call.record.finish_reason = "tool_calls"
        self._open = OpenItem(self.call.request.id, len(self._output), piece.kind, function)
        return self._open.begin()

    def _close(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        events, self._open = self._open.end(status), None
        self._output.append(events[-1]["item"])
        return events

    def _end(self, reason: str, reasoning_tokens: int) -> list[Json]:
        status, usage = "completed" if reason == "stop" else "incomplete", self.call.usage
        events = [] if self._open else self._begin(Piece("text", ""))
        events += self._close(status)
        self._response |= {
            "status": status,
            "completed_at": int(time.time()) if reason == "stop" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": self._output,
            "store": self._response["store"] and reason != "cancelled",
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
            "sublet": self.last_report(),
        }
        return [*events, _event(status, {}, response=self._response)]


def _event(name: str, place: Json, /, **fields: object) -> Json:
    return {"type": f"response.{name}"} | place | fields


def _beginning(call: GenerationCall, body: ResponseBody) -> Json:
    echoed = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")
    text = body.text or TextOptions()
    return {name: getattr(body, name) for name in echoed} | {
        "id": f"resp_{call.request.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "service_tier": call.tier,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "access_programs": None,
        "metadata": body.metadata or {},
        "store": body.store is not False,
        "tools": [_tool(tool) for tool in body.tools or () if tool.type not in BUILT_IN],
        "tool_choice": _choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": _format(text.format), "verbosity": text.verbosity or "medium"},
        "reasoning": {"effort": body.reasoning.effort if body.reasoning else None, "summary": None},
        "truncation": "disabled",
    }


def _tool(tool: Tool | Member) -> Json:
    """OpenAI's schema wants each of these fields, even if it is null."""
    head: Json = {"type": tool.type, "name": tool.name}
    if tool.type == "namespace":
        members = list(map(_tool, tool.tools or ()))
        return head | {"description": tool.description or "", "tools": members}
    fields = {"description": tool.description, "parameters": tool.parameters}
    return head | fields | {"strict": bool(tool.strict)}


def _choice(choice: Mode | ToolChoice | None) -> Json | str:
    def named(tool: Reference) -> Json:
        return {"type": tool.type, "name": tool.full_name}

    if not isinstance(choice, ToolChoice):
        return choice or "auto"
    if choice.type != "allowed_tools":
        return named(choice)
    tools = [named(tool) for tool in choice.allowed.tools or () if tool.type not in BUILT_IN]
    return {"type": choice.type, "mode": choice.allowed.mode or "auto", "tools": tools}


def _format(format: Format | None) -> Json:
    if format is None:
        return {"type": "text"}
    given = format.json_schema or format
    if format.type != "json_schema" and not (given.schema or format.schema):
        return {"type": format.type}
    fields: Json = {"type": "json_schema", "name": given.name or "answer", "strict": given.strict}
    described = {"description": given.description} if given.description else {}
    return fields | described | {"schema": format.enforced("text.format")}
