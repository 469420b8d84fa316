"""From a chat to the text of its prompt, and to the layout that its answers will have, less any
grammar."""

import functools
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from sublet.errors import InvalidInput
from sublet.text import formats, templates
from sublet.text.chat import Chat, Message, template_failed
from sublet.text.config import TOKEN_ROLES, TextConfig
from sublet.text.controls import Controls, kept_apart
from sublet.text.formats.base import Format
from sublet.text.layout import THINKING, Layout, Thinking
from sublet.text.messages import RESULT_MARKERS, for_template
from sublet.text.tokenizer import Tokenizer
from sublet.text.turns import turn_end

# Besides variables that are ours to set, those that vLLM would take as settings of its own.
RESERVED = {"messages", "tools", "chat_template", "raise_exception", "strftime_now", *TOKEN_ROLES}
# Follows the text that is to be continued. A template that trims that text takes the space too.
CUT = "XcontinueX "


def render(chat: Chat, text: TextConfig, tokenizer: Tokenizer) -> tuple[str, Layout]:
    template = text.templates.get("tool_use" if chat.tools else "") or text.templates["default"]
    format = formats.native(template) or formats.GENERIC
    thinking = None if format.frames_text else _thinking(template, tokenizer)
    # Qwen's markers are tokens of their own without being control tokens.
    guarded = _markers(format) if chat.involves_tools else None

    def plain(value: Any) -> Any:
        value = tokenizer.controls.hide(value)
        return kept_apart(guarded.hide(value) if guarded else value, template)

    is_open = chat.ending == "open"
    marked = replace(chat, messages=_with_cut(chat.messages)) if is_open else chat
    messages, tools = for_template(marked, template, plain)
    effort = chat.reasoning_effort
    variables = format.effort(effort, thinking is not None) if effort else {}
    variables |= plain(_kwargs(chat, text)) | text.special_tokens | {"tools": tools}
    if tools:
        variables.setdefault("xml_tools", tools)  # SmolLM3's name for them
    variables["add_generation_prompt"] = chat.ending == "next_turn"
    prompt = templates.render(template, messages, variables, chat.now)
    prompt = _before_cut(prompt) if is_open else prompt

    begun = plain(chat.messages[-1]["content"]) if is_open else ""
    if begun.strip() and thinking:
        is_thinking = begun.lstrip().startswith(thinking.head) and thinking.closer not in begun
        thinking = thinking if is_thinking else None
    elif thinking and prompt.rstrip().endswith(thinking.closer):
        thinking = None
    used = format if chat.tools or format.frames_text else formats.NO_CALLS
    end = turn_end(text, tokenizer)
    layout = Layout(
        format=used.name or None,
        tools=frozenset(tool.name for tool in chat.tools if tool.is_allowed),
        types=used.types(chat),
        thinking=thinking,
        is_thinking=bool(thinking and (begun.strip() or prompt.rstrip().endswith(thinking.head))),
        continues=bool(begun),
        tokens=_tokens([*used.markers, *(thinking.markers if thinking else ())], tokenizer),
        end_tokens=[*end.tokens, *_tokens(format.end_markers, tokenizer).values()],
        stop=list(end.stop),
    )
    if is_open and chat.is_constrained and format.frames_text:
        message = "This model cannot both continue a message and be kept to a format or a tool."
        raise InvalidInput(message, param="continue_final_message")
    return prompt, layout


def _with_cut(messages: list[Message]) -> list[Message]:
    *earlier, last = messages
    if last["role"] == "tool" or "tool_calls" in last:
        message = "A message with tool calls, or a tool's result, cannot be continued."
        raise InvalidInput(message, param="continue_final_message")
    return [*earlier, last | {"content": last["content"] + CUT}]


def _before_cut(prompt: str) -> str:
    before, found, after = prompt.rpartition(CUT.strip())
    if not found:
        raise template_failed("it leaves out the last message, which is to be continued")
    return before if after.startswith(" ") else before.rstrip()


@functools.cache
def _markers(format: Format) -> Controls:
    return Controls([*format.markers, *format.prompt_markers, *RESULT_MARKERS])


def _tokens(markers: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    return {marker: token for marker in markers if (token := tokenizer.find(marker)) is not None}


def _thinking(template: str, tokenizer: Tokenizer) -> Thinking | None:
    for thinking in THINKING:
        in_template = any(marker in template for marker in thinking.markers)
        if in_template or tokenizer.find(thinking.closer) is not None:
            return thinking
    return None


def _kwargs(chat: Chat, text: TextConfig) -> dict[str, Any]:
    fixed = {
        "add_generation_prompt": chat.ending == "next_turn",
        "continue_final_message": chat.ending == "open",
    }
    for name, value in chat.template_kwargs.items():
        if name in RESERVED or name in text.special_tokens or fixed.get(name, value) != value:
            message = f"chat_template_kwargs cannot set {name}. Leave it out."
            raise InvalidInput(message, param=f"chat_template_kwargs.{name}")
    return chat.template_kwargs
