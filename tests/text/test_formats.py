"""The formats whose calls are not JSON objects: how they are read, and what may be written."""

import ast
import functools
import itertools
import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sublet import limits
from sublet.api.openai.tools import tool_call
from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Tool
from sublet.text.formats import FORMATS
from sublet.text.layout import THINKING, Layout
from sublet.text.parser import Parser
from tests.support.chats import ASKED, OFFERED, history
from tests.support.tools import CITY, TEMPLATES

NOT_JSON = ["qwen-xml", "gemma", "lfm", "olmo"]
SHORT = {"type": "string", "maxLength": 4}
TYPED = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"$ref": "#/$defs/flag"},
    "o": {"type": "object"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [
    Tool(
        {"name": "f", "parameters": {"properties": TYPED, "$defs": {"flag": {"type": "boolean"}}}}
    ),
    Tool({"name": "g"}),
]
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def parser_of(name):
    thinking = {"gemma": THINKING[2], "harmony": None}.get(name, THINKING[0])
    types = FORMATS[name].types(Chat([], TOOLS))
    return Parser(Layout(format=name, tools=frozenset("fg"), types=types, thinking=thinking))


def parse(name, parts, finish="stop", parser=None):
    """With neighbouring pieces of one text joined."""
    parser = parser or parser_of(name)
    pieces = [*itertools.chain(*map(parser.feed, parts)), *parser.feed("", finish)]
    joined = []
    for kind, run in itertools.groupby(pieces, lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        joined += [(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return joined


def called(name="f", **arguments):
    return [("call", name), ("arguments", json.dumps(arguments, ensure_ascii=False))]


def xml(name="f", **values):
    written = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def gemma(text):
    return "<|tool_call>call:" + text.replace("`", '<|"|>') + "<tool_call|>"


def lfm(text):
    return f"<|tool_call_start|>[{text}]<|tool_call_end|>"


def harmony(*messages):
    return "<|end|><|start|>assistant".join(
        message.replace("#", "<|channel|>").replace(":", "<|message|>", 1) for message in messages
    )


THOUGHT, CODE = [("reasoning", "Hm")], '\n  if a < b:\n    print("\\n")\n'
ANSWERS = [
    ("qwen-xml", xml(s="12", n="12", b="True"), called(s="12", n=12, b=True)),
    ("qwen-xml", xml(s=CODE, maybe='"12"'), called(s=CODE, maybe='"12"')),
    ("qwen-xml", xml(maybe="None", s="null", n="many"), called(maybe=None, s="null", n="many")),
    ("qwen-xml", xml(o="{'a': [None, '</parameter>']}"), called(o={"a": [None, "</parameter>"]})),
    ("qwen-xml", xml(other="[1]", s=""), called(other=[1], s="")),
    ("qwen-xml", "<function=f><parameter=n>1</parameter></function>", called(n=1)),
    ("qwen-xml", xml(n=1).replace("</function>", ""), called(n=1)),
    (
        "qwen-xml",
        f"<think>Hm</think>Wait.\n\n{xml('g')}\n{xml(n=1)}\nDone",
        [*THOUGHT, ("text", "Wait."), *called("g"), *called(n=1), ("text", "Done")],
    ),
    ("qwen-xml", f"{xml('g')}\n{xml('h')}", [*called("g"), ("text", xml("h"))]),
    ("gemma", gemma(f"f{{s:`{CODE}}}`,n:-1.5e-07}}"), called(s=CODE + "}", n=-1.5e-07)),
    (
        "gemma",
        gemma("f{o:{a b:[`x`,{`c`:None}],d:[]}}"),
        called(o={"a b": ["x", {"c": None}], "d": []}),
    ),
    ("gemma", gemma('f{"s": "a", t: New York}'), called(s="a", t="New York")),
    (
        "gemma",
        f"<|channel>thought\nHm\n<channel|>{gemma('g{}')}{gemma('f{b:true}')}",
        [*THOUGHT, *called("g"), *called(b=True)],
    ),
    ("lfm", lfm("f(s='it's', b=False), g()"), [*called(s="it's", b=False), *called("g")]),
    ("lfm", lfm('f(o = {"a": (1, 2,)}, s="""a"b""")'), called(o={"a": [1, 2]}, s='a"b')),
    ("lfm", lfm(r"f(s='\d\x41\\\'')"), called(s="\\dA\\'")),
    ("lfm", lfm("g()") + "\ng() is it", [*called("g"), ("text", "g() is it")]),
    ("olmo", "<function_calls>g()\nf(b=true)</function_calls>", [*called("g"), *called(b=True)]),
    ("harmony", harmony("#analysis:Hm", "#final: Hi\n"), [*THOUGHT, ("text", " Hi\n")]),
    ("harmony", harmony("#final:Say <|end|> now<|end|>"), [("text", "Say <|end|> now")]),
    ("harmony", harmony(' to=functions.f#commentary json:{"s": "<|end|>"}'), called(s="<|end|>")),
    (
        "harmony",
        harmony(
            "#analysis:Hm", "#commentary:Wait.", "#commentary to=functions.g <|constrain|>json:"
        ),
        [*THOUGHT, ("text", "Wait."), *called("g")],
    ),
    ("harmony", harmony("#analysis to=python:print(1)"), [("text", "print(1)")]),
    ("harmony", harmony("#commentary:One", "#final:Two"), [("text", "One\n\nTwo")]),
]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS)
def test_each_format_is_read(name, text, expected):
    assert parse(name, [text]) == parse(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", xml("unknown", a=1)),
        ("gemma", gemma("unknown{a:`b`}")),
        ("lfm", lfm("unknown(a=1)")),
        ("lfm", lfm("")),
        ("harmony", " Plain words "),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert parse(name, text) == [("text", text)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", xml(s="Nice").replace("</parameter>", "")),
        ("qwen-xml", xml(o="{} Nice")),
        ("qwen-xml", xml(n=1).replace("</function>", "Nice</function>")),
        ("gemma", gemma("f{s:`Nice}")),
        ("lfm", lfm("f('Nice')")),
    ],
)
def test_broken_arguments_are_kept_and_do_not_pass_for_json(name, text):
    (_, function), (_, arguments), *_ = parse(name, text)
    assert function == "f" and "Nice" in arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


WRITTEN = {
    "qwen-xml": xml(s="Nice", n=12),
    "gemma": gemma("f{s:`Nice`,n:12}"),
    "lfm": lfm("f(s='Nice', n=12)"),
    "harmony": harmony('#commentary to=functions.f:{"s": "Nice", "n": 12}'),
}


@pytest.mark.parametrize(("name", "text"), WRITTEN.items())
def test_a_string_is_streamed_and_a_cut_call_leaves_no_text(name, text):
    pieces = parser_of(name).feed(text[: text.index("ce")])
    assert pieces[0] == ("call", "f") and "".join(p.text for p in pieces[1:]) == '{"s": "Ni'
    for end in range(len("<|tool_call_start|>"), text.index("12") + 2):
        cut = parse(name, text[:end], "length")
        assert all(kind != "text" and not said.endswith("}") for kind, said in cut), end


@pytest.mark.parametrize(("name", "text"), WRITTEN.items())
def test_a_long_value_is_not_read_again_for_each_token(name, text):
    """That would take many minutes, so the suite's own timeout is the only clock."""
    start, end = text.split("Nice")
    long = ["word " * 50] * 30_000
    assert parse(name, [start, *long, end]) == called(s="".join(long), n=12)


def test_marks_are_followed_only_as_far_as_their_tokens_pay_for():
    def depth(token):
        pieces = parse("gemma", ["<|tool_call>call:f{a:[", *[token] * 2000])
        return pieces[1][1].count(", ")

    assert depth("1,") >= 1999 and depth("1," * 100) < 5000


FRAGMENTS = {
    "qwen-xml": ["<function=f>", "<parameter=", *(f"<parameter={key}>" for key in TYPED)],
    "gemma": ["<|tool_call>call:f{", "<|channel>thought", "<channel|>"],
    "lfm": ["<|tool_call_start|>f(", "g(", "'''", "\\u00"],
    "harmony": ["<|channel|>analysis", "<|channel|>final", "to=functions.f", "assistant"],
}
FRAGMENTS["qwen-xml"] += ["</parameter>", "</function>", "<function=f><parameter=o>"]


@quick
@given(st.data(), st.sampled_from(list(FRAGMENTS)), st.sampled_from(["stop", "length"]))
def test_any_split_gives_the_same_pieces(data, name, finish):
    fragments = [*"{}[]()\"',:=\\ \n1é<>", "True", *FRAGMENTS[name] * 3, *FORMATS[name].markers]
    text = FRAGMENTS[name][0] + "".join(
        data.draw(st.lists(st.sampled_from(fragments), max_size=14))
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=4)))
    parts = [text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
    assert parse(name, parts, finish) == parse(name, text, finish) == parse(name, [text], finish)


TEXTS = st.text(st.sampled_from("'\"\\\n\t ,)]}=aé\x00\u2028😀\U000e0001"), max_size=6)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=5,
)


@settings(quick, max_examples=100)
@given(VALUES, st.sampled_from([repr, ascii]))
def test_pythons_literals_are_read_as_python_reads_them(value, write):
    [_, (_, arguments)] = parse("lfm", lfm(f"f(a={write(value)})"))
    assert json.loads(arguments) == {"a": ast.literal_eval(write(value))}


TREE = {"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}, "n": {"const": 1}}}
MIXED = {
    "type": "object",
    "properties": {
        "short": SHORT | {"minLength": 2},
        "maybe": {"anyOf": [SHORT, {"type": "null"}], "default": None},
        "either": {"type": ["string", "integer"], "maxLength": 1, "minimum": 5, "maximum": 9},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "word": {"enum": ["", "true", "it's", "a\nb", None]},
        "day": {"type": "string", "format": "date"},
        "-i[0]": {"const": 1},
        "never": {"not": {}},
        "a=b:c>": {"type": "boolean"},
        "list": {"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3},
        "same": {"type": "array", "items": {"$ref": "#/properties/code"}, "maxItems": 1},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["short", "either", "code"],
    "additionalProperties": False,
    "$defs": {"tree": TREE | {"additionalProperties": False}},
}
VALUE = {"short": "12", "maybe": None, "either": 7, "word": "it's"}
VALUE |= {"-i[0]": 1, "list": ["a", "b"], "tree": {"left": {"n": 1}}}
OPEN = {"type": "object", "additionalProperties": {"type": "boolean"}}
RECURSIVE = {"$ref": "#/$defs/tree", "$defs": MIXED["$defs"]}


def written_by(model, family, arguments):
    """A call of `f`, as transformers renders it with the family's template."""
    if family == "hermes":  # whose template here leaves the line breaks out
        return FORMATS[family].framed([("f", json.dumps(arguments))])
    turn = {"role": "assistant", "content": "", "tool_calls": [tool_call("a", "f", arguments)]}
    text = model.reference.apply_chat_template([turn], tokenize=False)
    return text[text.index(FORMATS[family].openers[0]) : text.rindex("</s>")]


def strict(parameters, **options):
    tool = Tool({"name": "f", "strict": True, "parameters": parameters})
    return Chat(ASKED, [tool], must_call=True, **options)


@pytest.mark.parametrize("family", NOT_JSON)
def test_whatever_a_schema_allows_is_read_as_valid(families, family):
    rng, seen = random.Random(1), set()
    full = MIXED | {"required": [key for key in MIXED["properties"] if key != "never"]}
    for schema in [*[MIXED, full] * 8, OPEN, OPEN, RECURSIVE, RECURSIVE]:
        chat = strict(schema, parallel_calls=False)
        [(_, arguments)] = families[family].ramble(chat, rng, "\"'=:>,}<")["calls"]
        jsonschema.validate(json.loads(arguments), schema)
        seen |= json.loads(arguments).keys()
    assert seen >= MIXED["properties"].keys() - {"never"}


@pytest.mark.parametrize("family", NOT_JSON)
def test_a_call_that_the_template_writes_is_allowed_and_read_back(families, family):
    model, chat = families[family], strict(MIXED | {"required": ["short"]})
    written = functools.partial(written_by, model, family)
    assert model.allows(chat, written(VALUE))
    [_, (_, arguments)] = parse(family, written(VALUE), parser=Parser(model.render(chat)[1]))
    assert json.loads(arguments) == VALUE
    for wrong in ({"short": "1"}, {"either": 4}, {"list": ["a"]}, {"word": "no"}, {"more": 1}):
        assert not model.allows(chat, written(VALUE | wrong)), wrong


@pytest.mark.parametrize("family", NOT_JSON)
def test_what_cannot_be_enforced_is_refused_only_if_strict(families, family):
    tags = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    for parameters, cause in ((tags, "uniqueItems"), ({"not": {"required": ["a"]}}, "not")):
        tool = {"name": "f", "parameters": parameters}
        assert families[family].render(Chat(ASKED, [Tool(tool)], must_call=True))[1].grammar
        with pytest.raises(InvalidInput, match=cause) as refusal:
            families[family].render(Chat(ASKED, [*OFFERED, Tool(tool | {"strict": True})]))
        assert refusal.value.param == "tools[2]"


@pytest.mark.parametrize("family", ["hermes", *NOT_JSON])
def test_mistakes_in_a_tool_that_is_not_strict_are_passed_over(families, family):
    wrong = [{"type": "int"}, {"type": "STRING"}, {"enum": []}, {"$ref": "#/none"}]
    wrong += [{"$ref": "other.json"}, SHORT | {"enum": None, "required": True}]
    listed = {"y": {"enum": ["a"]}} | {f"x{n}": each for n, each in enumerate(wrong)}
    model = families[family]
    for parameters, is_kept in (
        ({"properties": None, "required": None}, False),
        ({"properties": listed, "required": ["y"]}, True),
    ):
        chat = Chat(ASKED, [Tool({"name": "f", "parameters": parameters})], must_call=True)
        assert model.allows(chat, written_by(model, family, {"y": "a"}))
        assert model.allows(chat, written_by(model, family, {"y": "b"})) != is_kept


@pytest.mark.parametrize("family", [*NOT_JSON, "harmony"])
def test_the_most_tools_are_compiled(families, family):
    tools = [Tool({"name": f"f{n}", "parameters": CITY}) for n in range(limits.MAX_TOOLS)]
    assert "f511" in families[family].render(Chat(ASKED, tools, must_call=True))[1].grammar


def test_harmony_takes_an_effort_every_system_message_and_words_beside_a_thought(families):
    model, messages = families["harmony"], history('{"city": "Nice"}')
    messages[1] |= {"content": "Wait.", "reasoning_content": "Hm"}
    rules = [{"role": "system", "content": text} for text in ("One", "Two")]
    chat = Chat([rules[0], *messages, rules[1]], OFFERED[:1], reasoning_effort="xhigh")
    expected = [{"role": "system", "content": "One\n\nTwo"}, *history({"city": "Nice"})]
    expected[2]["thinking"] = "Hm\n\nWait."
    tools = [{"type": "function", "function": OFFERED[0].function}]
    assert model.tokens(chat) == model.expected(expected, reasoning_effort="high", tools=tools)
    with pytest.raises(InvalidInput, match="always reasons"):
        model.render(Chat(ASKED, reasoning_effort="none"))


def prompt_with(model, template, chat):
    text = replace(model.packed.text, templates={"default": template})
    return model.reference.decode(model.encoder.encode_chat(chat, text, 1 << 20)[0])


def test_templates_that_would_drop_calls_or_results_are_given_them_otherwise(families):
    model, chat = families["lfm"], Chat(history('{"city": "Nice", "dry": true}'), OFFERED)
    old = "List of tools: {{ tools }}{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
    assert lfm('weather(city="Nice", dry=True)') in prompt_with(model, old, chat)
    old = TEMPLATES["gemma"].replace("m.tool_call_id", "m.tool_responses")
    assert "[{'name': 'weather', 'response': '31 °C'}]" in prompt_with(model, old, chat)


def test_a_template_may_look_from_each_message_at_all_the_others(families):
    scans = """{% for m in messages %}{% for later in messages[loop.index:] %}
    {%- if later.role == 'tool' %}!{% endif %}{% endfor %}{{ m.content }}{% endfor %}"""
    chat = Chat([{"role": "user", "content": "a"}] * 1000)
    assert prompt_with(families["gemma"], scans, chat) == "a" * 1000
