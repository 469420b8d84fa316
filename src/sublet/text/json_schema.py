"""JSON schemas as zod and pydantic write them, in the terms that llguidance can enforce.

An answer that is valid for an `enforceable` schema is valid for the original.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# The keywords whose values are schemas or lists of them, and those that hold schemas by name.
NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties"}
NESTED |= {"anyOf", "allOf", "oneOf"}
NAMED = {"properties", "patternProperties", "$defs", "definitions"}
ANNOTATIONS = {"title", "description", "examples", "default", "$comment"}
COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
MAX_BOUND = 10**18  # llguidance counts in 64 bits

SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")

FORMATS = {"date-time", "time", "date", "duration", "email", "hostname"}
FORMATS |= {"ipv4", "ipv6", "uuid", "uri"}
HEX, BASE64 = "[0-9a-f]", "[A-Za-z0-9+/]"
# What pydantic's own formats ask for.
OTHER_FORMATS: dict[str, Schema] = {
    "password": {},
    "binary": {},
    "path": {},
    "base64": {"pattern": f"^({BASE64}{{4}})*({BASE64}{{2}}==|{BASE64}{{3}}=)?$"},
    "ipvanyaddress": {"allOf": [{"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}]},
    **{
        f"uuid{n}": {
            "pattern": f"^{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89ab]{HEX}{{3}}-{HEX}{{12}}$"
        }
        for n in range(1, 9)
    },
}
# zod's patterns look ahead for what the format beside them already ensures.
ENSURED = {
    "email": (r"(?!\.)", r"(?!.*\.\.)"),
    "duration": (r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"),
    "hostname": (r"(?=.{1,253}\.?$)",),
}
MAX_HOSTNAME_CHARS = 253
DECIMAL_TEXT = (
    "^(?!^[-+.]*$)"  # begins pydantic's pattern for a Decimal, which may also be a number
)


def rewritten(schema: Any, change: Callable[[Schema], Any]) -> Any:
    """With `change` applied to a copy of each of its subschemas, innermost first."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword in NESTED & node.keys():
        node[keyword] = rewritten(node[keyword], change)
    for keyword in NAMED & node.keys():
        if isinstance(named := node[keyword], dict):
            node[keyword] = {name: rewritten(each, change) for name, each in named.items()}
    return change(node)


def target(reference: str, root: Schema) -> Any:
    """None unless it points into `root`."""
    start, *path = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for key in path:
        if isinstance(node, list):
            node = {str(index): each for index, each in enumerate(node)}
        key = key.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


def well_formed(schema: Schema) -> Schema:
    """Without the mistakes of tools that were written by hand, which OpenAI passes over too."""

    def is_sound(keyword: str, value: Any) -> bool:
        match keyword:
            case "type":
                types = value if isinstance(value, list) and value else [value]
                return all(each in TYPES for each in types)
            case "enum" | "required" | "anyOf" | "oneOf" | "allOf":
                return isinstance(value, list) and bool(value)
            case "properties":
                return isinstance(value, dict)
            case "$ref":
                return isinstance(value, str) and target(value, schema) is not None
        return value is not None or keyword == "const"

    sound: Schema = rewritten(
        schema, lambda node: {k: v for k, v in node.items() if is_sound(k, v)}
    )
    return sound


def enforceable(schema: Schema) -> Schema:
    """What cannot be rewritten is left as it is, for llguidance to refuse by name."""

    def change(node: Schema) -> Schema:
        for keyword in ANNOTATIONS & node.keys():
            del node[keyword]
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("not") == {}:  # zod's `never`, and `undefined`
            return {"allOf": [False]}
        _numbers(node)
        _format(node)
        _unions(node)
        _property_names(node, schema)
        return node

    changed: Schema = rewritten(schema, change)
    return changed


def _numbers(node: Schema) -> None:
    for keyword in COUNTS & node.keys():
        if isinstance(count := node[keyword], float) and count.is_integer():
            node[keyword] = int(count)
    for keywords, narrow, bound in (
        (LOWER_BOUNDS, max, -MAX_BOUND),
        (UPPER_BOUNDS, min, MAX_BOUND),
    ):
        for keyword in keywords:
            if isinstance(node.get(keyword), int | float):
                node[keyword] = narrow(node[keyword], bound)


def _format(node: Schema) -> None:
    format, pattern = node.get("format"), node.get("pattern")
    if not isinstance(format, str):
        return
    if format in ENSURED and isinstance(pattern, str):
        for look_ahead in ENSURED[format]:
            node["pattern"] = node["pattern"].replace(look_ahead, "")
        if format == "hostname":
            node.setdefault("maxLength", MAX_HOSTNAME_CHARS)
    elif format not in FORMATS:
        if pattern is not None or "allOf" in node:  # zod names a check, and spells it out too
            del node["format"]
        elif format in OTHER_FORMATS:
            node |= OTHER_FORMATS[node.pop("format")]


def _unions(node: Schema) -> None:
    match node:
        case {"anyOf": [{"type": "number"} as number, {"pattern": str(pattern)}, *rest]} if (
            pattern.startswith(DECIMAL_TEXT)
        ):
            node["anyOf"] = [number, *rest]
        case {"oneOf": list(branches), "discriminator": {"propertyName": str(tag)}}:
            # A tag with a default is optional, and without it the branches would overlap.
            node["oneOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in branches]


def _property_names(node: Schema, root: Schema) -> None:
    """A record, or a dict: any keys, those of an enum, or those that match a pattern."""
    names = node.get("propertyNames")
    match names, root:
        case {"$ref": str(reference), **rest}, {"$defs": dict(definitions)} if not rest:
            names = definitions.get(reference.removeprefix("#/$defs/"))
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {keyword: names[keyword] for keyword in names.keys() - ANNOTATIONS - {"type"}}
    values = node.get("additionalProperties", True)
    if rules and (len(rules) > 1 or node.keys() & {"properties", "patternProperties"}):
        return
    match rules:
        case {"enum": list(keys)} if all(isinstance(key, str) for key in keys):
            # Listing them as properties would copy the values' schema for each.
            pattern = "|".join(SPECIAL.sub(r"\\\g<0>", key) for key in keys)
            node |= {"patternProperties": {f"^({pattern})$": values}, "additionalProperties": False}
        case {"pattern": str(pattern)}:
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules:
            return
    del node["propertyNames"]
