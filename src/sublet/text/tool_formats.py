"""How each family of models writes tool calls and thoughts, told by its chat template."""

from typing import NamedTuple

import msgspec


class ToolCallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are written as opener, begin, the calls with `between` between them, and end."""

    openers: tuple[str, ...]  # the first is the one that we write; "" opens only a whole answer
    begin: str = ""
    between: str
    end: str = ""
    inner: tuple[str, ...] = ()  # the markers that may follow an opener
    head: str = '{"name": "%s", "arguments": '  # of a call, before its arguments
    tail: str = "}"

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (*self.openers, *self.inner) if marker]

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From names, and arguments as JSON."""
        written = (self.head % name + arguments + self.tail for name, arguments in calls)
        return self.openers[0] + self.begin + self.between.join(written) + self.end


# Granite 3.1 often spells its marker without the bars.
GRANITE = ToolCallFormat(openers=("<|tool_call|>", "<tool_call>"), begin="[", between=", ", end="]")
HERMES = ToolCallFormat(
    openers=("<tool_call>",),
    begin="\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    inner=("</tool_call>",),
)
LLAMA = ToolCallFormat(
    openers=("", "<|python_tag|>"), between="; ", head='{"name": "%s", "parameters": '
)
MISTRAL = ToolCallFormat(openers=("[TOOL_CALLS]",), begin="[", between=", ", end="]")
# Since 2025, Mistral's models write a name outside the JSON, and some an id after it.
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"
MISTRAL_NAMED = ToolCallFormat(
    openers=MISTRAL.openers,
    between=MISTRAL.openers[0],
    inner=(CALL_ID, ARGUMENTS),
    head=f"%s{ARGUMENTS}",
    tail="",
)
# What we teach a model whose template knows no tools: the form that most have seen in training.
GENERIC = HERMES


class Thinking(NamedTuple):
    opener: str
    closer: str


THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """What one call's answers may hold besides plain text."""

    dialect: ToolCallFormat | None = None
    tools: frozenset[str] = frozenset()  # the names that may be called
    thinking: Thinking | None = None
    is_thinking: bool = False  # the prompt has opened a thought
    tokens: dict[str, int] = {}  # the markers that are single tokens
    grammar: str | None = None
    # How the template ends a turn, where that is none of the model's own end tokens.
    end_tokens: list[int] = []
    stop: list[str] = []


PLAIN = Layout()


def native_dialect(template: str) -> ToolCallFormat | None:
    """None if the template knows no tools, or has them called in a form that we cannot read."""
    if "tools" not in template or "<function=" in template or "<arg_key>" in template:
        return None
    if ARGUMENTS in template:
        return MISTRAL_NAMED
    for dialect in (GRANITE, MISTRAL, HERMES):
        if dialect.openers[0] in template:
            return dialect
    return LLAMA if "ipython" in template and "parameters" in template else None
