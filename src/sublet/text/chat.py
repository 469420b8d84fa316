"""A conversation with its tools, and the messages that a chat template is given for it."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader.files import json_depth
from sublet.text import tool_formats
from sublet.text.tool_formats import ToolCallFormat

Json = dict[str, Any]
Message = Json  # as transformers takes it, but a call's arguments are still text

WORDLESS: Message = {"role": "assistant", "content": ""}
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


class Tool(msgspec.Struct, frozen=True):
    function: Json  # as the caller wrote it: name, description, parameters and strict
    is_allowed: bool = True  # the model is shown the others too

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def is_strict(self) -> bool:
        return bool(self.function.get("strict"))


class Chat(msgspec.Struct, frozen=True):
    messages: list[Message]
    tools: list[Tool] = []
    must_call: bool = False
    parallel_calls: bool = True
    schema: Json | None = None  # of an answer that is no call
    schema_param: str = "response_format"
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = {}  # more variables for the template

    @property
    def involves_tools(self) -> bool:
        said = (message["role"] == "tool" or "tool_calls" in message for message in self.messages)
        return bool(self.tools) or any(said)


def template_failed(cause: str) -> InvalidInput:
    message = f"The model's chat template failed: {cause}."
    return InvalidInput(message, param="messages", code="chat_template_failed")


def schema_failed(cause: str, chat: Chat, tool: int | None = None) -> InvalidInput:
    param = place = chat.schema_param if chat.schema is not None else "tools"
    if tool is not None:
        param, place = f"tools[{tool}]", f"the tool {chat.tools[tool].name!r}"
    message = f"The schema in {place} cannot be enforced: {cause}."
    return InvalidInput(message, param=param, code="invalid_json_schema")


def for_template(
    chat: Chat, template: str, plain: Callable[[Any], Any]
) -> tuple[list[Message], list[Json] | None]:
    """A template's `messages` and `tools`. `plain` is applied to all that the caller wrote."""
    messages = [_with_reasoning(plain(_decoded(message))) for message in chat.messages]
    if not chat.involves_tools:
        return messages, None
    dialect = tool_formats.native_dialect(template)
    _name_results(messages)
    tools = plain([{"type": "function", "function": tool.function} for tool in chat.tools])
    if tools and chat.schema is not None:
        # A model that wants words, and is offered only JSON or a call, would call for ever.
        _instruct(messages[0], ANSWER_INSTRUCTIONS.format(schema=_to_json(plain(chat.schema))))
    if dialect is None:
        return _generic(messages, tools), None
    if "tool_calls" not in template:  # Granite's would leave earlier calls out
        messages = [_calls_as_content(message, dialect) for message in messages]
    elif dialect is tool_formats.LLAMA:
        messages = list(_one_call_a_turn(messages))
    elif dialect in (tool_formats.MISTRAL, tool_formats.MISTRAL_NAMED):
        messages = [_with_short_ids(message) for message in messages]
    return messages, tools or None


def _with_reasoning(message: Message) -> Message:
    """Templates look for an earlier thought under one name or the other."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    return message | {"reasoning_content": thought, "reasoning": thought} if thought else message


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


def _to_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _calls_as_content(message: Message, dialect: ToolCallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    written = dialect.write([(f["name"], _to_json(f["arguments"])) for f in functions])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{written}".lstrip()}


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
            turns.append(_calls_as_content(message, tool_formats.GENERIC))
        follows_result = is_result
    if tools:
        listed = "\n".join(_to_json(tool["function"]) for tool in tools)
        _instruct(turns[0], GENERIC_INSTRUCTIONS.format(tools=listed))
    return turns


def _instruct(first: Message, instructions: str) -> None:
    """No system message is made, as a template may forbid one, or have its own for tools."""
    parts = [instructions, first["content"]]
    first["content"] = "\n\n".join(parts[::-1] if first["role"] == "system" else parts)


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Llama's template refuses parallel calls, so each is put just before its result."""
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


def _with_short_ids(message: Message) -> Message:
    """Mistral's template refuses an id that is not nine letters and digits."""

    def short(id: str) -> str:
        return id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message["tool_call_id"])}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
