"""The bodies of /messages and /messages/count_tokens."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sublet import limits
from sublet.api.anthropic.content import Message, Text, conversation
from sublet.api.openai import tools
from sublet.api.openai.fields import Fields
from sublet.api.openai.parameters import CallBody, ServiceTier, Stop
from sublet.errors import InvalidInput
from sublet.platform.calls.requests import Request
from sublet.text.chat import Chat, Json

# The tools that Anthropic's servers run. One that is only offered is left out.
SERVER_TOOL = re.compile(r"(web_search|web_fetch|code_execution|tool_search_tool|advisor)_\w+")
MODES: dict[str, tools.Mode] = {"auto": "auto", "any": "required", "none": "none"}
KEEPS_ALL = [
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    for keep in ("all", {"type": "all"})
]
FORMAT_PARAM = "output_config.format"


class Tool(Struct, Fields):
    # Every tool is loaded from the start.
    harmless: ClassVar = {"defer_loading", "eager_input_streaming"}

    name: tools.Name | None = None
    type: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None

    @property
    def is_own(self) -> bool:
        return self.type in (None, "custom")

    def passes(self, name: str, value: Any) -> bool:
        is_direct = name == "allowed_callers" and isinstance(value, list) and "direct" in value
        return is_direct or not self.is_own or super().passes(name, value)

    def function(self, param: str) -> Json:
        if not (self.is_own and self.name and self.input_schema is not None):
            cause = "" if self.is_own else f"Sublet has no tool of the type {self.type!r}. "
            raise InvalidInput(f"{cause}Give {param} a name and an input_schema.", param=param)
        description = self.description
        if self.input_examples:
            examples = msgspec.json.encode(self.input_examples).decode()
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return tools.Definition(
            description=description, parameters=self.input_schema, strict=self.strict
        ).named(self.name)


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> tools.Mode | tools.ToolChoice:
        return MODES.get(self.type) or tools.ToolChoice(type="function", name=self.name)


class Thinking(Struct, Fields):
    harmless: ClassVar = {"display", "block_binding"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None  # only max_tokens ends a thought


class Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class CountBody(CallBody, kw_only=True):
    # Claude Code sends `safeguards`, and makes its own checks when no verdict comes back.
    harmless: ClassVar = {"metadata", "speed", "diagnostics", "safeguards", "betas"}
    neutral: ClassVar[dict[str, list[Any]]] = {
        "context_management": [{}, {"edits": []}, *KEEPS_ALL],
        "inference_geo": ["global"],
    }

    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    system: str | list[Text] | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # where the format stood while it was in beta
    service_tier: Literal[ServiceTier, "standard_only"] | None = None  # type: ignore[assignment]
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def forbids_thought(self) -> bool:
        return self.thinking is not None and self.thinking.type == "disabled"

    def to_request(self, id: str) -> Request:
        """A caller has to give `max_tokens`, so agents give more than many a context holds."""
        if self.stop:
            raise InvalidInput("Here, stop is called stop_sequences.", param="stop")
        request = self._request(id, 0 if self.max_tokens == 0 else None, prompts=[self._chat()])
        return replace(
            request,
            ceiling_tokens=self.max_tokens,
            stop=[stop for stop in self.stop_sequences or () if stop],
            spellings={"continue_final_message": "messages"},
        )

    def _chat(self) -> Chat:
        turns = conversation(self.system, self.messages)
        config, choice = self.output_config or OutputConfig(), self.tool_choice
        format = config.format or self.output_format
        chat = tools.make_chat(
            turns,
            self._functions(),
            choice.for_chat() if choice else None,
            not (choice and choice.disable_parallel_tool_use),
            tools.Format(type="json_schema", schema=format.schema) if format else None,
            FORMAT_PARAM,
            None,
            None,
            self._variables(config.effort),
        )
        return replace(chat, ending="open" if turns[-1]["role"] == "assistant" else "next_turn")

    def _functions(self) -> list[tuple[str, Json]]:
        functions = [
            (f"tools[{index}]", tool.function(f"tools[{index}]"))
            for index, tool in enumerate(self.tools or ())
            if not SERVER_TOOL.fullmatch(tool.type or "")
        ]
        if self.tools and not functions:  # such a call is made for its tool, as a search is
            cause = f"Sublet runs no tools, and this call has only {self.tools[0].type!r} or such."
            raise InvalidInput(cause, param="tools", code="unsupported_parameter")
        return functions

    def _variables(self, effort: str | None) -> Json:
        """For the template alone, as agents ask any model to think, whether or not it can."""
        variables: Json = {"enable_thinking": not self.forbids_thought} if self.thinking else {}
        if effort and not self.forbids_thought:
            variables["reasoning_effort"] = effort if effort in ("low", "medium") else "high"
        return variables | (self.chat_template_kwargs or {})


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0, lt=1 << 31)]
