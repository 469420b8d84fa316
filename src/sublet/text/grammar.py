"""What an answer must look like, as a grammar in llguidance's Lark syntax."""

import json
import re

from sublet.text import grammar_process
from sublet.text.chat import Chat, Json, Tool, schema_failed
from sublet.text.json_schema import enforceable
from sublet.text.tool_formats import Layout, ToolCallFormat

# Forcing would fix one way to cut a key into tokens, and needs the tokenizer to choose it.
PRELUDE = ['%llguidance {"no_forcing": true}', r"ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
# A weak model that is free to write white space can do so until its tokens run out.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
ERROR = re.compile(
    r"(?:at (\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*?)(?:\n +\d+ \||$)", re.S
)


def grammar_of(chat: Chat, layout: Layout, adds_space: bool) -> str | None:
    """None if the answer is free. `adds_space` says that a text's first token brings a space."""
    tools = [(index, tool) for index, tool in enumerate(chat.tools) if tool.is_allowed]
    is_limited = chat.must_call or not chat.parallel_calls or len(tools) < len(chat.tools)
    if chat.schema is None and not (
        chat.tools and (is_limited or any(t.is_strict for _, t in tools))
    ):
        return None
    rules, dialect = _Rules(layout), layout.dialect
    bodies = []
    if dialect and tools:
        rules.calls(dialect, tools, chat)
        bodies.append(f"{rules.literal(dialect.openers[0])} calls")
    if chat.schema is not None and not chat.must_call:
        rules.lines.append(f"answer: {_json(chat.schema, is_strict=True)}")
        bodies.append("answer")
    elif dialect and not chat.must_call:
        bodies = rules.text_or_calls(dialect)
    lead = '" "? ' if adds_space else ""
    rules.lines.append(f"start: {lead}{rules.thought()} ({' | '.join(bodies)})")
    return "\n".join(rules.lines)


class _Rules:
    """A marker that is a token can also be spelled out, and the parser takes the two alike."""

    def __init__(self, layout: Layout) -> None:
        self.lines = list(PRELUDE)
        self._layout = layout

    def literal(self, text: str) -> str:
        tokens = self._layout.tokens
        parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"(<[{tokens[part]}]> | {json.dumps(part)})" if part in tokens else json.dumps(part)
            for part in parts
            if part
        )

    def through(self, terminal: str, marker: str) -> str:
        """Text up to the first `marker`, and that."""
        name = f"through_{len(self.lines)}"
        self.lines.append(f"{name}[lazy]: {terminal} {json.dumps(marker)}")
        token = self._layout.tokens.get(marker)
        return name if token is None else f"({name} | {terminal}? <[{token}]>)"

    def thought(self) -> str:
        if not (thinking := self._layout.thinking):
            return ""
        rest = f"{self.through('ANY', thinking.closer)} SPACE?"
        return rest if self._layout.is_thinking else f"({self.literal(thinking.opener)} {rest})?"

    def calls(self, dialect: ToolCallFormat, tools: list[tuple[int, Tool]], chat: Chat) -> None:
        """The rule `calls`, for all that follows an opener."""
        for index, tool in tools:
            is_kept = tool.is_strict or chat.must_call
            schema = {"type": "object"} | (_parameters(tool) if is_kept else {})
            self.lines.append(f"tool_{index}: {_json(schema, tool.is_strict)}")
        each = (f"{self.literal(dialect.head % tool.name)} tool_{index}" for index, tool in tools)
        self.lines.append(f"call: ({' | '.join(each)}) {self.literal(dialect.tail)}")
        more = f"({self.literal(dialect.between)} call)*" if chat.parallel_calls else ""
        begin, end = self.literal(dialect.begin), self.literal(dialect.end)
        self.lines.append(f"calls: {begin} call {more} {end}")

    def text_or_calls(self, dialect: ToolCallFormat) -> list[str]:
        thinking, is_bare = self._layout.thinking, "" in dialect.openers
        starts = ([thinking.opener] if thinking else []) + (["{"] if is_bare else [])
        unlike = rf" & ~(/\s*/ ({' | '.join(map(json.dumps, starts))}) ANY)" if starts else ""
        self.lines.append(f"TEXT: ANY{unlike}")
        openers = (self.through("TEXT", opener) if opener else "" for opener in dialect.openers)
        return ["TEXT?", *(f"{opener} calls" for opener in openers)]


def _parameters(tool: Tool) -> Json:
    """A plain list of parameters is meant as the whole list, though JSON Schema allows more."""
    schema: Json = tool.function.get("parameters") or {"properties": {}}
    match {"required": []} | schema:
        case {"properties": dict(listed), "required": list(required)} if (
            schema.keys() <= PLAIN_KEYWORDS and listed.keys() >= set(map(str, required))
        ):
            return schema | {"additionalProperties": False}
    return schema


def _json(schema: Json, is_strict: bool) -> str:
    """Unless it is strict, keywords that cannot be enforced are passed over."""
    options = {"x-guidance": JSON_OPTIONS | {"lenient": not is_strict}}
    return f"%json {json.dumps(enforceable(schema) | options, ensure_ascii=False)}"


def checked(grammar: str, chat: Chat) -> str:
    """The grammar, less what cannot be enforced of the tools that are not strict.

    It is compiled here, so that a bad one never reaches a worker.
    """
    relaxed, error = grammar_process.check(grammar)
    if found := error and ERROR.match(error):
        rule = grammar.split("\n")[int(found[1]) - 1].partition(":")[0] if found[1] else ""
        cause = " ".join(found[2].split())[:300].removesuffix(".")
        raise schema_failed(cause, chat, int(rule[5:]) if rule.startswith("tool_") else None)
    return relaxed or grammar
