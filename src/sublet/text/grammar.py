"""What an answer must look like, as a grammar."""

import re

from sublet.text import grammar_process
from sublet.text.chat import Chat, schema_failed
from sublet.text.constraints import rule_of
from sublet.text.formats import FORMATS, GENERIC
from sublet.text.formats.base import Unenforceable
from sublet.text.layout import Layout
from sublet.text.rules import Rules


def grammar_of(chat: Chat, layout: Layout, adds_space: bool) -> str:
    """Of a constrained chat. `adds_space` says that the answer's first token brings a space."""
    rules, format = Rules(layout), FORMATS[layout.format or GENERIC.name]
    answer = None
    if chat.constraint and not chat.must_call:
        answer = rule_of(chat.constraint, rules)
    arguments = {}
    for index, tool in enumerate(chat.tools):
        if tool.is_allowed:
            rules.owner = f"tool_{index}"
            schema = tool.enforced() if chat.keeps(tool) else {"type": "object"}
            try:
                arguments[tool.name] = format.arguments(rules, schema, tool.is_strict)
            except Unenforceable as cause:
                raise schema_failed(str(cause), chat, index) from None
    rules.owner = "frame"
    lead = '" "? ' if adds_space else ""
    start = format.start(rules, chat, arguments, answer)
    return "\n".join([*rules.lines, f"start: {lead}{start}"])


def checked(grammar: str, chat: Chat) -> str:
    """The grammar, less what cannot be enforced of the tools that are not strict.

    It is compiled here, so that a bad one never reaches a worker.
    """
    relaxed, error = grammar_process.check(grammar)
    if found := error and grammar_process.ERROR.match(error):
        rule = grammar.split("\n")[int(found[1]) - 1].partition(":")[0] if found[1] else ""
        tool = re.match(r"tool_(\d+)", rule.lower())
        raise schema_failed(grammar_process.cause_in(error), chat, int(tool[1]) if tool else None)
    return relaxed or grammar
