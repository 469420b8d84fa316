"""A tool's schema, taken apart for the formats whose arguments are not JSON."""

from collections.abc import Iterator
from typing import Any

from sublet.text.json_schema import LOWER_BOUNDS, UPPER_BOUNDS, Schema, rewritten, target

LENGTHS = {"minLength", "maxLength"}
ITEMS = {"items", "minItems", "maxItems"}
MEMBERS = {"properties", "required", "additionalProperties"}
NUMBERS = {*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"}
# The keywords that bear on one type, and those that bear on all. Any other is only a note.
OF_TYPE: dict[str, set[str]] = {
    "string": LENGTHS | {"pattern", "format"},
    "number": NUMBERS,
    "integer": NUMBERS,
    "boolean": set(),
    "null": set(),
    "array": ITEMS
    | {"prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains"},
    "object": MEMBERS
    | {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"},
}
GENERAL = {"type", "enum", "const", "$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if"}
GENERAL |= {"then", "else"}
ASSERTIONS = GENERAL.union(*OF_TYPE.values())
TYPE_OF = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
TYPE_OF |= {list: "array", dict: "object"}
ALL_TYPES = frozenset(TYPE_OF.values())


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must meet one. Where that can be done, each has one type or is one
    `const`, and has no reference at its top."""
    found: list[Schema] = []
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if node is False:
            continue
        node = {k: v for k, v in node.items() if k in ASSERTIONS} if isinstance(node, dict) else {}
        match node:
            case {"$ref": str(ref), **rest} if not rest and (to := target(ref, root)) is not None:
                waiting += [] if ref in seen else [to]
                seen.add(ref)
            case {"anyOf": list(options), **rest} if not rest:
                waiting += reversed(options)
            case {"allOf": [only], **rest} if not rest:
                waiting.append(only)
            case _:
                found += _by_type(node)
    return found


def _by_type(node: Schema) -> Iterator[Schema]:
    named = node.get("type", [] if node else sorted(ALL_TYPES))
    types = named if isinstance(named, list) else [named]
    if not all(isinstance(each, str) and each in OF_TYPE for each in types):
        yield node
    elif node.keys() - {"type"} in ({"enum"}, {"const"}) and _is_words(values := _values(node)):
        yield from ({"const": v} for v in values if not types or TYPE_OF[type(v)] in types)
    elif not types or node.keys() & GENERAL - {"type"}:
        yield node
    else:
        for each in types:
            if each in ("boolean", "null"):
                yield from ({"const": v} for v in ([None] if each == "null" else [True, False]))
            else:
                yield {"type": each} | {k: v for k, v in node.items() if k in OF_TYPE[each]}


def _values(node: Schema) -> Any:
    return [node["const"]] if "const" in node else node.get("enum")


def _is_words(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(v, str | bool | None) for v in values)


def top(root: Schema) -> Schema:
    """What lists the parameters. pydantic refers to it if it holds itself."""
    others = root.keys() & ASSERTIONS - {"type"}
    found = branches({key: root[key] for key in others}, root) if others == {"$ref"} else []
    return found[0] if len(found) == 1 else {key: root[key] for key in others}


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """Those that a value may have, and perhaps more. An integer is a number."""
    types: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        for node in branches(waiting.pop(), root):
            named, values = node.get("type"), _values(node)
            parts = node.get("oneOf") or node.get("anyOf") or node.get("allOf")
            if isinstance(values, list):
                types |= {TYPE_OF[type(value)] for value in values}
            elif named and (listed := set(map(str, named if isinstance(named, list) else [named]))):
                types |= {"number" if each == "integer" else each for each in listed}
            elif isinstance(parts, list) or "$ref" in node:
                part = {"anyOf": parts} if isinstance(parts, list) else {"$ref": node["$ref"]}
                mark = id(parts) if isinstance(parts, list) else str(node["$ref"])
                waiting += [] if mark in seen else [part]
                seen.add(mark)
            else:
                return ALL_TYPES
    return frozenset(types) if types and types <= ALL_TYPES else ALL_TYPES


def counts(node: Schema, what: str) -> tuple[int, int | None] | None:
    """The least and the most of "Length" or "Items". None if they make no sense."""
    least, most = node.get(f"min{what}", 0), node.get(f"max{what}")
    is_sound = type(least) is int and least >= 0
    return (
        (least, most)
        if is_sound and (most is None or (type(most) is int and most >= least))
        else None
    )


def standalone(node: Schema, root: Schema) -> Schema:
    """A part of `root` that takes it along if it refers to it."""
    references = []

    def moved(each: Schema) -> Schema:
        if isinstance(reference := each.get("$ref"), str) and reference.partition("/")[0] == "#":
            references.append(reference)
            each["$ref"] = "#/$defs/root" + reference[1:]
        each.pop("$id", None)
        return each

    alone: Schema = rewritten(node, moved)
    return alone | {"$defs": {"root": rewritten(root, moved)}} if references else alone
