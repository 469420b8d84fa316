"""Values at the edges of a JSON Schema, each one change away from a sound value.

A body drawn at random is refused at its first bad field, and so tries none of the others.
"""

TEXTS = ["", "a\0'\"<%/../\r\n", "\ud800", "é🙂" * 600, "9" * 30, "0"]
WHOLE_NUMBERS = [0, -1, 2**31, 2**63]
TYPES = {"object": dict, "array": list, "string": str}


def least(schema):
    """A plain value that fits."""
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return least(branches[0])
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema.get("type") == "object":
        return {name: least(schema["properties"][name]) for name in schema.get("required", ())}
    if schema.get("type") == "array":
        return [least(schema.get("items") or {})]
    return {"integer": 1, "number": 1, "boolean": True}.get(schema.get("type"), "a")


def variations(schema, sound=None):
    kind = schema.get("type")
    if not isinstance(sound, TYPES.get(kind, object)) and kind in TYPES:
        sound = least(schema)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        for branch in branches:
            yield from variations(branch, sound)
    elif "enum" in schema or "const" in schema:
        yield from schema.get("enum", [schema.get("const")])
    elif kind == "object":
        sound = sound | least(schema) | {k: v for k, v in sound.items() if k not in tags(schema)}
        yield {}
        for name, field in schema.get("properties", {}).items():
            yield from (sound | {name: value} for value in variations(field, sound.get(name)))
        if (other := schema.get("additionalProperties", {})) is not False and not sound:
            other = other if isinstance(other, dict) else {}
            yield from ({key: least(other)} for key in [*TEXTS, "9" * 10])
            yield from ({"1": value} for value in variations(other))
    elif kind == "array":
        yield from ([], sound * 3)
        first = sound[0] if sound else None
        yield from ([value] for value in variations(schema.get("items") or {}, first))
    elif kind in ("integer", "number"):
        bounds = [schema[key] for key in ("minimum", "maximum") if key in schema]
        bounds += [schema["exclusiveMaximum"] - 1] if "exclusiveMaximum" in schema else []
        edges = [int(bound) if kind == "integer" else bound for bound in bounds]
        yield from edges + (WHOLE_NUMBERS if len(edges) < 2 else [])
        yield from [1e-320, 1e308] if kind == "number" else [1]
    else:
        anything = [[[]], {"a": None}, 1e308]
        yield from {"string": TEXTS, "boolean": [True, False], "null": [None]}.get(kind, anything)


def tags(schema):
    """The fields that say which of a union's objects this is."""
    fields = schema.get("properties", {}).items()
    return {name for name, field in fields if len(field.get("enum", ())) == 1 or "const" in field}
