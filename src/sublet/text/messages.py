"""The messages and tools that a chat template is given for a conversation."""

from collections.abc import Callable
from typing import Any

import msgspec

from sublet import limits
from sublet.loader.files import json_depth
from sublet.text import formats
from sublet.text.chat import Chat, Json, Message
from sublet.text.formats.history import calls_as_content, to_json

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
GENERIC_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON between these tags:
<tool_call>
{{"name": "the function's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Its result will come back between <tool_response> tags. If no function helps, just answer."""
ANSWER_INSTRUCTIONS = "Give your final answer as JSON with this schema: {schema}"


def for_template(
    chat: Chat, template: str, plain: Callable[[Any], Any]
) -> tuple[list[Message], list[Json] | None]:
    """A template's `messages` and `tools`. `plain` is applied to all that the caller wrote."""
    messages = [_with_reasoning(plain(_decoded(message))) for message in chat.messages]
    _name_results(messages)
    tools = plain([{"type": "function", "function": tool.function} for tool in chat.tools])
    if tools and chat.constraint and chat.constraint.kind == "schema":
        # A model that wants words, and is offered only JSON or a call, would call for ever.
        schema = to_json(plain(chat.constraint.value))
        _instruct(messages[0], ANSWER_INSTRUCTIONS.format(schema=schema))
    if not (format := formats.native(template)):
        return _generic(messages, tools), None
    return format.history(messages, template), format.shown(tools, template, plain) or None


def _with_reasoning(message: Message) -> Message:
    """Templates look for an earlier thought under one name or another."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    names = ("reasoning_content", "reasoning", "thinking") if thought else ()
    return message | dict.fromkeys(names, thought)


def _name_results(messages: list[Message]) -> None:
    """Some templates want the function's name with its result."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:
            message["name"] = names[message["tool_call_id"]]


def _decoded(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = _arguments(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _arguments(text: str) -> Json | str:
    """A model's own broken arguments come back in the next turn, and stay text."""
    try:
        arguments = msgspec.json.decode(text or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        return text
    return text if json_depth(arguments) > limits.MAX_JSON_DEPTH else arguments


def _generic(messages: list[Message], tools: list[Json]) -> list[Message]:
    """Only the roles that the caller used, and turns that alternate, as templates may insist."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            content = f"\n{message['content']}\n".join(RESULT_MARKERS)
            message = {"role": "user", "content": content}
        if follows_result and message["role"] == "user":
            turns[-1]["content"] += f"\n{message['content']}"
        else:
            turns.append(calls_as_content(message, formats.GENERIC.write))
        follows_result = is_result
    if tools:
        listed = "\n".join(to_json(tool["function"]) for tool in tools)
        _instruct(turns[0], GENERIC_INSTRUCTIONS.format(tools=listed))
    return turns


def _instruct(first: Message, instructions: str) -> None:
    """No system message is made, as a template may forbid one, or have its own for tools."""
    parts = [instructions, first["content"]]
    first["content"] = "\n\n".join(parts[::-1] if first["role"] == "system" else parts)
