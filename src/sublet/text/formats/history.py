"""Changes to earlier turns, without which some templates would refuse them or leave them out."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from sublet.text.chat import Json, Message

WORDLESS: Message = {"role": "assistant", "content": ""}


def to_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def calls_as_content(message: Message, write: Callable[[list[Json]], str]) -> Message:
    if "tool_calls" not in message:
        return message
    written = write([call["function"] for call in message["tool_calls"]])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{written}".lstrip()}


def with_objects(message: Message) -> Message:
    """For a template that goes through a call's arguments: broken ones become a single one."""
    calls = []
    for call in message.get("tool_calls", ()):
        if isinstance(text := call["function"]["arguments"], str):
            call = call | {"function": call["function"] | {"arguments": {"arguments": text}}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message


def one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """For a template that knows no parallel calls: each is put just before its result."""
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from waiting.values()
            calls = message.get("tool_calls", ())
            turns = itertools.chain([message], itertools.repeat(WORDLESS))
            waiting = {call["id"]: next(turns) | {"tool_calls": [call]} for call in calls}
        elif message["tool_call_id"] in waiting:
            yield waiting.pop(message["tool_call_id"])
        if "tool_calls" not in message:
            yield message
    yield from waiting.values()


def with_short_ids(message: Message) -> Message:
    """Mistral's template refuses an id that is not nine letters and digits."""

    def short(id: str) -> str:
        return id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message["tool_call_id"])}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
