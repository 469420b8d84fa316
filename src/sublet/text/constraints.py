"""A caller's schema, choice, regex or grammar as a rule. Only a confined process may write one."""

import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from sublet.sandbox.child import cause_of
from sublet.text import grammar_process
from sublet.text.chat import Constraint
from sublet.text.json_schema import enforceable
from sublet.text.rules import Rules, quoted

GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
COMMENT = re.compile(r'("(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\])|#.*')  # or what may hold a #
FURTHER_OPTION = re.compile(r"\n\s*\|")
LINE = re.compile(r"(?:at )?(\d+)\(\d+\): ")
# As Python's users mean them. Rust takes any script's digits, and the ends of a word.
MEANT = {r"\d": "[0-9]", r"\<": "<", r"\>": ">", r"\Z": r"\z"}


def rule_of(constraint: Constraint, rules: Rules) -> str:
    """Gives its name."""
    value = constraint.value
    if constraint.kind == "schema":
        return rules.json(enforceable(value), is_strict=True)
    if constraint.kind == "choice":
        return rules.terminal(" | ".join(map(quoted, value)).replace("\x7f", r"\u007f"))
    if constraint.kind == "regex":
        if ESCAPE.sub("", value).endswith("\\"):
            raise constraint.failed("it ends in the middle of an escape")
        regex = ESCAPE.sub(lambda found: MEANT.get(found[0], found[0]), value)
        return rules.terminal(f"/{regex_to_lark(regex)}/")
    value = value.removeprefix("\ufeff").replace("\r\n", "\n")  # as read from a Windows file
    is_gbnf = bool(GBNF_RULE.search(value))
    try:
        lark = _from_gbnf(value) if is_gbnf else value
    except Exception as error:  # the converter raises nothing narrower
        raise constraint.failed(cause_of(error)) from None
    # By itself first, so that its lines have their own numbers, and it cannot close our bracket.
    if fault := grammar_process.error_of(lark):
        line = None if is_gbnf else LINE.match(fault)
        place = f"in line {line[1]}, " if line else ""
        raise constraint.failed(place + grammar_process.cause_in(fault))
    return rules.rule(f"%lark {{\n{lark}\n}}")


def _from_gbnf(text: str) -> str:
    """xgrammar lets a line begin with `|`, and the converter takes few of its escapes."""
    text = FURTHER_OPTION.sub(" |", COMMENT.sub(r"\1", text))
    lark = gbnf_to_lark(ESCAPE.sub(_unescaped, text))
    # A terminal takes all the text that it can, so that `[a-z]+ "s"` would never end. Within one
    # terminal nothing is greedy, and a grammar without recursion can be one.
    whole = re.sub(r"^start:", "start: WHOLE__\nWHOLE__:", lark, flags=re.MULTILINE)
    return lark if grammar_process.error_of(whole) else whole


def _unescaped(escape: re.Match[str]) -> str:
    letter, digits = escape[0][1], escape[0][2:]
    if not digits and letter.isalnum():
        return escape[0]
    code = int(digits, 16) if digits else ord(letter)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
