"""Schemas in the forms that zod and pydantic write. Random answers are checked against each."""

import decimal
import enum
import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from sublet.loader.packed import PackedFile
from sublet.text import grammar_process
from sublet.text.chat import Chat, Constraint, Tool
from sublet.text.formats import HERMES
from sublet.text.grammar import grammar_of
from sublet.text.layout import PLAIN, Layout
from sublet.worker.grammar.masks import places
from tests.support.tokenizers import Packed

TEXT = {"type": "string"}
FLAGS = {"type": "object", "additionalProperties": {"type": "boolean"}}
# Each with a value that it must allow.
OF_ZOD = [
    (TEXT | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,6}@b\.cd$"}, "a.a@b.cd"),
    (TEXT | {"format": "duration", "pattern": r"^P(?!.*W)(?=\d|T\d)(\dD)?(T(?=\d)\dH)?$"}, "PT1H"),
    (TEXT | {"format": "hostname", "pattern": r"^(?=.{1,253}\.?$)[a-c]{1,3}\.org$"}, "a.org"),
    (TEXT | {"format": "nanoid", "pattern": "^[a-z_]{4}$"}, "ab_c"),
    ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, -2.5),
    (FLAGS | {"propertyNames": TEXT, "maxProperties": 1.0}, {"é": True}),
    (FLAGS | {"propertyNames": {"enum": ["a.b", "c|"]}, "required": ["c|"]}, {"c|": True}),
    (FLAGS | {"propertyNames": TEXT | {"pattern": "^[xy]$"}}, {"x": True}),
    ({"anyOf": [{"anyOf": [{"not": {}}, {"const": "a"}]}, {"type": "null"}]}, None),
    ({"type": "object", "properties": {"no": {"not": {}}}, "additionalProperties": False}, {}),
    ({"type": "array", "items": {"const": 1}, "maxItems": 2.0, "uniqueItems": False}, [1, 1]),
    (
        {"const": {"description": "kept", "format": "kept"}},
        {"description": "kept", "format": "kept"},
    ),
]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    title: bool


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Side(enum.Enum):
    left, right = "left", "right"


OF_PYDANTIC = [
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "cat", "title": True}),
    (dict[Side, bool], {"left": True}),
    (pydantic.UUID4, "01234567-89ab-4def-8123-456789abcdef"),
    (pydantic.IPvAnyAddress, "10.0.0.1"),
    (Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)], -7),
    (Annotated[pydantic.SecretStr, pydantic.Field(max_length=3)], "abc"),
]


@pytest.fixture(scope="module")
def packed(tiny_llama, tmp_path_factory):
    return Packed(tiny_llama, tmp_path_factory.mktemp("store"))


def usable(chat, layout):
    grammar = grammar_of(chat, layout, adds_space=False)
    relaxed, error = grammar_process.check(grammar)
    assert not error
    return relaxed or grammar


def answer(packed, grammar, choose):
    """Of single bytes. `choose` has the text so far and those allowed, with b"" for the end."""
    ends, vocabulary = packed.text.end_tokens, packed.vocabulary
    file = PackedFile.open(packed.path)
    matcher = grammar_process.Matcher(grammar, ends, str(packed.path), *places(file))
    tokens = {vocabulary.spelling(token): token for token in range(3, 259)} | {b"": ends[0]}
    text, last = b"", []
    while last != ends[:1]:
        mask, error = matcher.advance(last)
        assert mask, error
        byte = choose(text, [byte for byte, t in tokens.items() if mask[t // 8] >> t % 8 & 1])
        if byte is None:
            return None
        text, last = text + byte, [tokens[byte]]
    return text


def allows(packed, grammar, wanted):
    def follow(text, allowed):
        byte = wanted.encode()[len(text) : len(text) + 1]
        return byte if byte in allowed else None

    return answer(packed, grammar, follow) is not None


def check(packed, schema, example, validate):
    grammar, rng = usable(Chat([], constraint=Constraint(schema)), PLAIN), random.Random(0)
    assert allows(packed, grammar, json.dumps({"x": example}, ensure_ascii=False))

    def wander(_, allowed):
        endings = [byte for byte in allowed if byte in (b'"', b"}")]
        return rng.choice(endings if endings and rng.random() < 0.3 else allowed)

    for _ in range(8):
        validate(answer(packed, grammar, wander))


def holding(value):
    fields = {"properties": {"x": value}, "required": ["x"], "additionalProperties": False}
    return {"type": "object"} | fields


@pytest.mark.parametrize(("value", "example"), OF_ZOD)
def test_zods_schemas_are_enforced(packed, value, example):
    schema = holding(value)
    check(packed, schema, example, lambda text: jsonschema.validate(json.loads(text), schema))


@pytest.mark.parametrize(("type", "example"), OF_PYDANTIC)
def test_pydantics_schemas_are_enforced(packed, type, example):
    model = pydantic.create_model("Holder", x=(type, ...), __config__={"extra": "forbid"})
    check(packed, model.model_json_schema(), example, model.model_validate_json)


def test_a_decimal_whose_text_looks_ahead_is_a_number(packed):
    text = TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # as pydantic 2.12 has it
    schema = holding({"anyOf": [{"type": "number", "minimum": 0, "maximum": 9}, text]})
    model = pydantic.create_model("Holder", x=(decimal.Decimal, ...))
    check(packed, schema, 1.5, model.model_validate_json)


@pytest.mark.parametrize(
    "unenforced",
    [
        *(TEXT | {"pattern": each} for each in (r"^(?=.*\d).+$", r"\ba\b", r"(a)\1", "[^]")),
        {"type": ["string", "object"], "properties": {"a": {}}, "minProperties": 1},
    ],
)
def test_a_tool_that_is_not_strict_keeps_the_rest_of_its_schema(packed, unenforced):
    properties = {"x": unenforced, "y": TEXT | {"pattern": "^[a-c]$"}}
    function = {"name": "f", "parameters": {"properties": properties, "required": ["x", "y"]}}
    layout = Layout(format=HERMES.name, tools=frozenset("f"))
    grammar = usable(Chat([], [Tool(function)], must_call=True), layout)
    for y, is_valid in (("a", True), ("z", False)):
        call = HERMES.framed([("f", json.dumps({"x": "any", "y": y}))])
        assert allows(packed, grammar, call) == is_valid
    strict = grammar_of(Chat([], [Tool(function | {"strict": True})]), layout, adds_space=False)
    assert re.search("regex|minProperties|maxProperties", grammar_process.check(strict)[1])
