"""From a chat to the text of its prompt, and to the layout that its answers will have."""

import functools
from typing import Any

from msgspec.structs import replace

from sublet.errors import InvalidInput
from sublet.text import templates, tool_formats
from sublet.text.chat import RESULT_MARKERS, Chat, for_template
from sublet.text.config import TOKEN_ROLES, TextConfig
from sublet.text.controls import Controls
from sublet.text.grammar import grammar_of
from sublet.text.tokenizer import Tokenizer
from sublet.text.tool_formats import Layout, Thinking, ToolCallFormat
from sublet.text.turns import turn_end

# Besides variables that are ours to set, those that vLLM would take as settings of its own.
RESERVED = {"messages", "tools", "chat_template", "raise_exception", "strftime_now", *TOKEN_ROLES}
FIXED = {"add_generation_prompt": True, "continue_final_message": False}


def render(chat: Chat, text: TextConfig, tokenizer: Tokenizer) -> tuple[str, Layout]:
    template = text.templates.get("tool_use" if chat.tools else "") or text.templates["default"]
    dialect = tool_formats.native_dialect(template) or tool_formats.GENERIC
    thinking = _thinking(template, tokenizer)
    # Qwen's markers are tokens of their own without being control tokens.
    guarded = _markers(dialect) if chat.involves_tools else None

    def plain(value: Any) -> Any:
        value = tokenizer.controls.hide(value)
        return guarded.hide(value) if guarded else value

    messages, tools = for_template(chat, template, plain)
    variables = _effort(chat, thinking) | plain(_kwargs(chat, text))
    variables |= text.special_tokens | {"tools": tools}
    prompt = templates.render(template, messages, variables)

    if thinking and prompt.rstrip().endswith(thinking.closer):
        thinking = None
    markers = [*(dialect.markers if chat.tools else ()), *(thinking or ())]
    tokens = {marker: tokenizer.find(marker) for marker in markers}
    end = turn_end(text, tokenizer)
    layout = Layout(
        dialect=dialect if chat.tools else None,
        tools=frozenset(tool.name for tool in chat.tools if tool.is_allowed),
        thinking=thinking,
        is_thinking=thinking is not None and prompt.rstrip().endswith(thinking.opener),
        tokens={marker: token for marker, token in tokens.items() if token is not None},
        end_tokens=list(end.tokens),
    )
    grammar = grammar_of(chat, layout, tokenizer.adds_space)
    if grammar and not text.end_tokens + layout.end_tokens:
        message = "This model has no end token, so its answers cannot be kept to a schema."
        raise InvalidInput(message, param="model")
    # A grammar ends its answers itself, and their strings may hold anything.
    return prompt, replace(layout, grammar=grammar, stop=[] if grammar else list(end.stop))


@functools.cache
def _markers(dialect: ToolCallFormat) -> Controls:
    return Controls([*dialect.markers, *RESULT_MARKERS])


def _thinking(template: str, tokenizer: Tokenizer) -> Thinking | None:
    for thinking in tool_formats.THINKING:
        in_template = any(marker in template for marker in thinking)
        if in_template or tokenizer.find(thinking.closer) is not None:
            return thinking
    return None


def _kwargs(chat: Chat, text: TextConfig) -> dict[str, Any]:
    for name, value in chat.template_kwargs.items():
        if name in RESERVED or name in text.special_tokens or FIXED.get(name, value) != value:
            message = f"chat_template_kwargs cannot set {name}. Leave it out."
            raise InvalidInput(message, param=f"chat_template_kwargs.{name}")
    return chat.template_kwargs


def _effort(chat: Chat, thinking: Thinking | None) -> dict[str, Any]:
    effort = chat.reasoning_effort
    if effort not in (None, "none") and not thinking:
        message = "This model does not reason. Leave the reasoning effort out."
        raise InvalidInput(message, param="reasoning_effort", code="unsupported_parameter")
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
