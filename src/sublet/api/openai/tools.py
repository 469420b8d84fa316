"""Tools, formats and effort, as chat and responses spell them, and the `Chat` that they make."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sublet import limits
from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Json, Message, Tool

Name = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:-]+$(?!\n)", max_length=128)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Mode = Literal["none", "auto", "required"]


class Function(Struct, kw_only=True, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Named(Struct):
    name: str


class Reference(Struct, kw_only=True, omit_defaults=True):
    """A chat gives the name one level deeper than a response does, and so too `Allowed`."""

    type: Literal["function"]
    name: str | None = None
    function: Named | None = None


class Allowed(Struct, kw_only=True, omit_defaults=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[Reference] | None = None


class ToolChoice(Allowed, kw_only=True):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    function: Named | None = None
    allowed_tools: Allowed | None = None


class Schema(Struct, kw_only=True, omit_defaults=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


FormatType = Literal["text", "json_object", "json_schema"]


def schema_of(type: FormatType, given: Schema | None, param: str) -> Json | None:
    if type != "json_schema":
        return {"type": "object"} if type == "json_object" else None
    if given is None or given.schema is None:
        raise InvalidInput(f"{param} has the type json_schema but no schema.", param=param)
    return given.schema


def make_chat(
    messages: list[Message],
    functions: list[Function],
    choice: Mode | ToolChoice | None,
    parallel_calls: bool | None,
    schema: Json | None,
    schema_param: str,
    effort: Effort | None,
) -> Chat:
    _check_functions(functions, schema, schema_param)
    names = {function.name for function in functions}
    mode, allowed = _chosen(choice) if isinstance(choice, ToolChoice) else (choice, names)
    if unknown := allowed - names:
        shown = min(unknown)[: limits.MAX_NAME_CHARS]
        raise InvalidInput(f"tool_choice names {shown!r}, which tools lacks.", param="tool_choice")
    if mode == "required" and not allowed:
        raise InvalidInput("tool_choice asks for a call, but has no tool.", param="tool_choice")
    tools = [Tool(_definition(function), function.name in allowed) for function in functions]
    is_named = isinstance(choice, ToolChoice) and choice.type == "function"
    return Chat(
        messages=messages,
        tools=tools if allowed and mode != "none" else [],
        must_call=mode == "required",
        parallel_calls=parallel_calls is not False and not is_named,
        schema=schema,
        schema_param=schema_param,
        reasoning_effort=effort,
    )


def check_results(messages: list[Message], param: str) -> list[Message]:
    """Each tool result must answer an earlier call, whose name some templates want with it."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            if (id := message["tool_call_id"]) not in names:
                raise InvalidInput(
                    f"{param} has a tool's result for {id[: limits.MAX_NAME_CHARS]!r}, and no "
                    "earlier tool call has that id.",
                    param=param,
                )
            message["name"] = names[id]
    return messages


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _definition(function: Function) -> Json:
    values = {name: getattr(function, name) for name in Function.__struct_fields__}
    return {name: value for name, value in values.items() if value is not None}


def _check_functions(functions: list[Function], schema: Json | None, schema_param: str) -> None:
    seen = set()
    for index, function in enumerate(functions):
        param = f"tools[{index}]"
        if function.name in seen:
            raise InvalidInput(f"Two tools are named {function.name!r}.", param=param)
        if (function.parameters or {}).get("type", "object") != "object":
            raise InvalidInput(f"The parameters of {param} must be of type object.", param=param)
        seen.add(function.name)
    if len(msgspec.json.encode([functions, schema])) > limits.MAX_SCHEMA_BYTES:
        message = f"The tools and the schema are over {limits.MAX_SCHEMA_BYTES:,} bytes together."
        param = "tools" if functions else schema_param
        raise InvalidInput(message, param=param, code="invalid_json_schema")


def _chosen(choice: ToolChoice) -> tuple[Mode, set[str]]:
    if choice.type == "function":
        return "required", {_name(choice)}
    inner = choice.allowed_tools or choice
    return inner.mode or "auto", {_name(tool) for tool in inner.tools or ()}


def _name(tool: Reference | ToolChoice) -> str:
    return tool.function.name if tool.function else tool.name or ""
