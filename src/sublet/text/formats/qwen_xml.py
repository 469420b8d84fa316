"""Qwen3-Coder's and Qwen3.5's calls. A string has no quotes, so the schema tells a value's type.

<tool_call>
<function=weather>
<parameter=city>
Nice
</parameter>
</function>
</tool_call>
"""

from collections.abc import Callable
from typing import Any

import msgspec

from sublet.text.chat import Chat, Json
from sublet.text.formats import literals, schemas
from sublet.text.formats.base import Format
from sublet.text.formats.notation import Notation, is_raw
from sublet.text.json_schema import Schema
from sublet.text.reader import Reader, Reading
from sublet.text.rules import Rules, either, quoted

FUNCTION, PARAMETER, CLOSER = "<function=", "<parameter=", "</parameter>"
CLOSERS = [f"\n{CLOSER}", CLOSER]
STRING = frozenset({"string"})
TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null", '"': ""}
ANY_ARGUMENTS = {"type": "object"}  # so any text will do as a value
OTHERS = ""  # in `Layout.types`, stands for the parameters that are not listed


class QwenXml(Format):
    def shown(self, tools: list[Json], template: str, plain: Callable[[Any], Any]) -> list[Json]:
        """Qwen3-Coder's template makes tags of a schema's keys, which must not spell a token."""

        def tagged(value: Any) -> Any:
            if isinstance(value, dict):
                return {plain(f"<{key}>")[1:-1]: tagged(item) for key, item in value.items()}
            return list(map(tagged, value)) if isinstance(value, list) else value

        return list(map(tagged, tools))

    def types(self, chat: Chat) -> dict[str, dict[str, frozenset[str]]]:
        """Without "string" where the grammar has strings written as JSON."""
        types: dict[str, dict[str, frozenset[str]]] = {}
        for tool in chat.tools:
            root = tool.enforced() if chat.keeps(tool) else tool.function.get("parameters") or {}
            node = schemas.top(root)
            listed = node["properties"] if isinstance(node.get("properties"), dict) else {}
            types[tool.name] = {}
            for key, schema in (listed | {OTHERS: node.get("additionalProperties") or {}}).items():
                is_json = chat.keeps(tool) and root != ANY_ARGUMENTS and not _is_bare(schema, root)
                allowed = schemas.types_of(schema, root)
                types[tool.name][literals.escaped(key)] = allowed - STRING if is_json else allowed
        return types

    def read_call(self, reader: Reader, is_announced: bool) -> Reading[str | None]:
        if not (head := (yield from reader.head({f"{n}>": n for n in reader.layout.tools}))):
            return ""
        types, separator = reader.layout.types.get(head[:-1], {}), ""
        reader.emit("arguments", "{")
        yield from reader.skip()
        while reader.step() and (yield from reader.take([PARAMETER])):
            reader.emit("arguments", separator)
            key, is_sound = yield from literals.read_key(reader, ">")
            allowed = types.get(key, types.get(OTHERS, schemas.ALL_TYPES))
            if not is_sound or not (yield from _read_value(reader, allowed)):
                yield from reader.copy("arguments", [self.tail])
                return None
            separator = ", "
            yield from reader.skip()
        # Models forget the closing tag. Anything else here may be an argument, and stays in sight.
        reader.drop_cut([PARAMETER, self.tail])
        is_closed = yield from reader.take([self.tail, *self.inner])
        if is_closed or (not reader.text and not reader.is_cut):
            reader.emit("arguments", "}")
        else:
            yield from reader.copy("arguments", [self.tail])
        return None

    def arguments(self, rules: Rules, schema: Json, is_strict: bool) -> str:
        return _Notation(rules, schema, is_strict).parameters()


def _read_value(reader: Reader, types: frozenset[str]) -> Reading[bool]:
    yield from reader.take(["\n"])
    if types == STRING:
        reader.emit("arguments", '"')
        closer = yield from reader.until(
            CLOSERS, lambda text: reader.emit("arguments", literals.escaped(text))
        )
        reader.emit("arguments", '"' if closer else "")
        return bool(closer)
    if "string" not in types:
        yield from reader.skip()
        if opener := (yield from reader.peek(["{", "[", '"'])):
            if opener == '"':
                is_sound = yield from literals.read_plain(reader)
            else:
                yield from reader.take([opener])
                is_sound = yield from literals.read_nested(reader, literals.BRACKETS[opener])
            return is_sound and bool((yield from reader.copy("arguments", [CLOSER])))
    parts: list[str] = []
    closer = yield from reader.until(CLOSERS, parts.append)
    text = "".join(parts)
    reader.emit("arguments", _typed(text, types) if closer else f'"{literals.escaped(text)}')
    return bool(closer)


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON. What is of none of the other types is a string."""
    written = literals.scalar(text.strip()) or text.strip()
    try:
        msgspec.json.decode(written, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        written = '"'
    is_typed = TYPE_BY_START.get(written[0], "number") in types
    return written if is_typed else f'"{literals.escaped(text)}"'


def _is_bare(schema: Any, root: Schema) -> bool:
    """Whether its strings need no quotes: none can be taken for a value that is not allowed."""
    return all(is_raw(n, CLOSER) or n == {"const": None} for n in schemas.branches(schema, root))


class _Notation(Notation):
    def member(self, key: str, schema: Any) -> str:
        if self.root == ANY_ARGUMENTS:
            schema = {"type": "string"}
        is_bare, closer = _is_bare(schema, self.root), quoted(f"\n{CLOSER}")
        values = [
            self.raw(node, CLOSER, lead="\n")
            if is_bare and is_raw(node, CLOSER)
            else f"{self.json(node)} {closer}"
            for node in schemas.branches(schema, self.root)
        ]
        return f'{quoted(PARAMETER)} {key} ">\\n" {either(values)} "\\n"'


QWEN_XML = QwenXml(
    name="qwen-xml",
    openers=("<tool_call>", FUNCTION),  # Qwen3-Coder often leaves the outer tag out
    begin=f"\n{FUNCTION}",
    between=f"\n</tool_call>\n<tool_call>\n{FUNCTION}",
    end="\n</tool_call>",
    head="%s>\n",
    tail="</function>",
    inner=("</tool_call>",),
)
