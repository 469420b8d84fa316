"""A conversation with its tools."""

from datetime import datetime
from typing import Any, Literal

import msgspec

from sublet.errors import InvalidInput
from sublet.text.json_schema import enforceable, well_formed

Json = dict[str, Any]
Message = Json  # as transformers takes it, but a call's arguments are still text
# What follows the last message's text: the next turn's opening, only its own end, or nothing.
Ending = Literal["next_turn", "closed", "open"]

PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Tool(msgspec.Struct, frozen=True):
    function: Json  # as the caller wrote it: name, description, parameters and strict
    is_allowed: bool = True  # the model is shown the others too

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def is_strict(self) -> bool:
        return bool(self.function.get("strict"))

    def enforced(self) -> Json:
        """A plain list of parameters is meant as the whole list, though JSON Schema allows more."""
        schema: Json = self.function.get("parameters") or {"properties": {}}
        schema = schema if self.is_strict else well_formed(schema)
        match {"required": []} | schema:
            case {"properties": dict(listed), "required": list(required)} if (
                schema.keys() <= PLAIN_KEYWORDS and listed.keys() >= set(map(str, required))
            ):
                schema = schema | {"additionalProperties": False}
        return enforceable({"type": "object"} | schema)


class Constraint(msgspec.Struct, frozen=True):
    """What the whole of an answer must match."""

    value: Any  # a JSON schema, a list of texts, or a text
    kind: Literal["schema", "choice", "regex", "grammar"] = "schema"
    param: str = "response_format"

    def failed(self, cause: str) -> InvalidInput:
        message = f"The {self.kind} in {self.param} cannot be enforced: {cause}."
        code = "invalid_json_schema" if self.kind == "schema" else "invalid_grammar"
        return InvalidInput(message, param=self.param, code=code)


class Chat(msgspec.Struct, frozen=True):
    messages: list[Message]
    tools: list[Tool] = []
    must_call: bool = False
    parallel_calls: bool = True
    constraint: Constraint | None = None  # of an answer that is no call
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = {}  # more variables for the template
    ending: Ending = "next_turn"
    now: datetime | None = None  # what the template is told, in place of the clock

    @property
    def involves_tools(self) -> bool:
        said = (message["role"] == "tool" or "tool_calls" in message for message in self.messages)
        return bool(self.tools) or any(said)

    @property
    def is_constrained(self) -> bool:
        """Whether its answers need a grammar."""
        is_limited = self.must_call or not self.parallel_calls
        needs = (is_limited or tool.is_strict or not tool.is_allowed for tool in self.tools)
        return self.constraint is not None or any(needs)

    def keeps(self, tool: Tool) -> bool:
        """Whether the tool's arguments are kept to its schema."""
        return tool.is_strict or self.must_call


def template_failed(cause: str) -> InvalidInput:
    message = f"The model's chat template failed: {cause}."
    return InvalidInput(message, param="messages", code="chat_template_failed")


def schema_failed(cause: str, chat: Chat, tool: int | None = None) -> InvalidInput:
    if tool is None and chat.constraint:
        return chat.constraint.failed(cause)
    param = place = "tools"
    if tool is not None:
        param, place = f"tools[{tool}]", f"the tool {chat.tools[tool].name!r}"
    message = f"The schema in {place} cannot be enforced: {cause}."
    return InvalidInput(message, param=param, code="invalid_json_schema")
