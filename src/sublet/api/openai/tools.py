"""Tools, formats and the like, as chat and responses spell them, and the `Chat` that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from sublet import limits
from sublet.api.openai.fields import BOOKKEEPING, Fields
from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Constraint, Json, Message, Tool

Name = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:-]+$(?!\n)", max_length=128)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Mode = Literal["none", "auto", "required"]
# OpenAI's own tools. One that is only offered is left out: a model need not call it.
BuiltIn = Literal[
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "computer_use",
    "computer_use_preview",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
]
BUILT_IN = set(get_args(BuiltIn))


class ContentPart(Struct, Fields, omit_defaults=True):
    """Of a message's content."""

    harmless: ClassVar = BOOKKEEPING

    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
    text: str | None = None
    refusal: str | None = None  # in a conversation that began at OpenAI

    def __post_init__(self) -> None:
        if self.text is None and self.refusal is None:
            raise ValueError("Object missing required field `text`")


class Definition(Struct, Fields, kw_only=True):
    # Every tool is loaded from the start, and the client alone calls it and reads its result.
    harmless: ClassVar = {"defer_loading", "output_schema"}
    neutral: ClassVar[dict[str, list[Any]]] = {
        "async": [False],
        "allowed_callers": [["direct"], ["direct", "programmatic"], ["programmatic", "direct"]],
    }

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    returns: dict[str, Any] | None = msgspec.field(name="return", default=None)  # transformers'

    def named(self, name: str) -> Json:
        """As a template is given it."""
        fields: Json = {"name": name, "description": self.description}
        fields |= {"parameters": self.parameters, "strict": self.strict, "return": self.returns}
        return {key: value for key, value in fields.items() if value is not None}


class Named(Definition, kw_only=True):
    """Some clients choose a function by repeating all of it."""

    name: Name


class Reference(Definition, kw_only=True):
    """A chat gives the name one level deeper than a response does, and so too `Allowed`."""

    type: Literal["function", "namespace", BuiltIn]
    name: str | None = None
    namespace: str | None = None
    function: Named | None = None

    def passes(self, name: str, value: Any) -> bool:
        return self.type in BUILT_IN or super().passes(name, value)

    @property
    def full_name(self) -> str:
        return qualified(self.namespace, self.function.name if self.function else self.name or "")


class Allowed(Struct, kw_only=True):
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[Reference], Meta(max_length=limits.MAX_TOOLS)] | None = None


class ToolChoice(Reference, kw_only=True):
    type: Literal["function", "allowed_tools", BuiltIn]  # type: ignore[assignment]
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[Reference], Meta(max_length=limits.MAX_TOOLS)] | None = None
    allowed_tools: Allowed | None = None

    @property
    def allowed(self) -> Allowed:
        if self.type != "allowed_tools":
            return Allowed(mode="required", tools=[self])
        return self.allowed_tools or Allowed(mode=self.mode, tools=self.tools)


class Schema(Struct, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class Format(Schema, kw_only=True):
    """OpenAI's chat has the schema in `json_schema`. Its responses and llama.cpp have it here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def enforced(self, param: str) -> Json | None:
        nested = self.json_schema.schema if self.json_schema else None
        schemas = [schema for schema in (self.schema, nested) if schema is not None]
        if self.type == "json_schema" and not schemas:
            raise InvalidInput(f"{param} has the type json_schema but no schema.", param=param)
        if self.type == "text" and any(schemas):
            raise InvalidInput(f"{param} has a schema, so its type is json_schema.", param=param)
        if len(schemas) > 1 and schemas[0] != schemas[1]:
            raise InvalidInput(f"{param} has two schemas. Leave one out.", param=param)
        if self.type == "json_schema" or any(schemas):
            return schemas[0]
        return {"type": "object"} if self.type == "json_object" else None


def text_of(content: str | list[ContentPart] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal or "" for part in content)
    return content or ""


def qualified(namespace: str | None, name: str) -> str:
    """What the model calls a function."""
    return f"{namespace}.{name}" if namespace else name


def make_chat(
    messages: list[Message],
    functions: Sequence[tuple[str, Json]],
    choice: Mode | ToolChoice | None,
    parallel_calls: bool | None,
    format: Format | None,
    format_param: str,
    effort: Effort | None,
    verbosity: Verbosity | None,
    template_kwargs: Json | None,
) -> Chat:
    """Each of `functions` comes with its place in the body."""
    schema = format.enforced(format_param) if format else None
    _check_functions(functions, schema, format_param)
    names = {function["name"] for _, function in functions}
    mode, allowed = _chosen(choice, names) if isinstance(choice, ToolChoice) else (choice, names)
    if mode == "required" and not allowed:
        raise InvalidInput(
            "tool_choice asks for a call, but has no tool that is a function. Sublet has no "
            "built-in tools.",
            param="tool_choice",
        )
    tools = [Tool(function, function["name"] in allowed) for _, function in functions]
    is_named = isinstance(choice, ToolChoice) and choice.type == "function"
    return Chat(
        messages=messages,
        tools=tools if allowed and mode != "none" else [],
        must_call=mode == "required",
        parallel_calls=parallel_calls is not False and not is_named,
        constraint=None if schema is None else Constraint(schema, param=format_param),
        reasoning_effort=effort,
        template_kwargs=({"verbosity": verbosity} if verbosity else {}) | (template_kwargs or {}),
    )


def check_results(messages: list[Message], param: str) -> list[Message]:
    """Each tool result must answer an earlier call."""
    ids: set[str] = set()
    for message in messages:
        ids.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and (id := message["tool_call_id"]) not in ids:
            raise InvalidInput(
                f"{param} has a tool's result for {id[: limits.MAX_NAME_CHARS]!r}, and no earlier "
                "tool call has that id.",
                param=param,
            )
    return messages


def tool_call(id: str, name: str, arguments: str | msgspec.Raw) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _check_functions(
    functions: Sequence[tuple[str, Json]], schema: Json | None, schema_param: str
) -> None:
    if len(functions) > limits.MAX_TOOLS:
        raise InvalidInput(f"A call may have {limits.MAX_TOOLS} tools at most.", param="tools")
    seen = set()
    for param, function in functions:
        if function["name"] in seen:
            raise InvalidInput(f"Two tools are named {function['name']!r}.", param=param)
        if function.get("parameters", {}).get("type", "object") != "object":
            raise InvalidInput(f"The parameters of {param} must be of type object.", param=param)
        seen.add(function["name"])
    written = msgspec.json.encode([[function for _, function in functions], schema])
    if len(written) > limits.MAX_SCHEMA_BYTES:
        message = f"The tools and the schema are over {limits.MAX_SCHEMA_BYTES:,} bytes together."
        param = "tools" if functions else schema_param
        raise InvalidInput(message, param=param, code="invalid_json_schema")


def _chosen(choice: ToolChoice, names: set[str]) -> tuple[Mode, set[str]]:
    allowed = set()
    for tool in choice.allowed.tools or ():
        name = tool.full_name
        if tool.type == "namespace":
            allowed |= {each for each in names if each.startswith(qualified(name, ""))}
        elif tool.type == "function" and name in names:
            allowed.add(name)
        elif tool.type == "function":
            shown = name[: limits.MAX_NAME_CHARS]
            message = f"tool_choice names {shown!r}, which tools lacks."
            raise InvalidInput(message, param="tool_choice")
    return choice.allowed.mode or "auto", allowed
