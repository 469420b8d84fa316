"""Chats with tools: their prompts against transformers, and their grammars against jsonschema."""

import json
import random
from pathlib import Path

import jsonschema
import pytest

from sublet import limits
from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Constraint, Tool
from tests.support.chats import ADDED, ASKED, CONTROLS, OFFERED, Model, history
from tests.support.tools import CITY, CLOCK, TEMPLATES, WEATHER, assert_valid

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize(
    "family", ["hermes", "llama", "mistral", "qwen-xml", "gemma", "lfm", "olmo"]
)
def test_calls_and_results_are_rendered_as_by_transformers(families, family):
    model, arguments = families[family], {"unit": "°C", "city": "Nîmes", "rain": 1e-07}
    ours = model.tokens(Chat(history(json.dumps(arguments)), OFFERED))
    assert ours == model.expected(history(arguments))


def test_granite_is_rendered_as_by_transformers_but_keeps_its_calls(tmp_path):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(GRANITE, allow_patterns=["*token*.json", "*config.json"]))
    model, messages = Model(folder, tmp_path), history('{"city": "Nice"}')
    assert model.tokens(Chat(ASKED, OFFERED)) == model.expected(ASKED)
    written = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Nice"}}]'
    spelled = [*ASKED, {"role": "assistant", "content": written}, messages[-1]]
    assert model.tokens(Chat(messages, OFFERED)) == model.expected(spelled)
    forced = Chat(ASKED, OFFERED, must_call=True)
    assert model.allows(forced, written.replace('"Nice"', '"Nice", "unit": "°C"'))
    assert not model.allows(forced, written)


@pytest.mark.parametrize("family", TEMPLATES)
def test_parallel_and_broken_calls_reach_every_template(families, family):
    deep = '{"deep":' * 500 + "1" + "}" * 500
    messages = history('{"city": "Nice"}', '{"city": "Ly', deep)
    messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = "call_of_another_length"
    prompt = families[family].reference.decode(families[family].tokens(Chat(messages, OFFERED)))
    assert all(part in prompt for part in ("Nice", "Ly", "deep", WEATHER["description"], "clock"))
    assert prompt.count("31 °C") == 3


@pytest.mark.parametrize("family", TEMPLATES)
def test_nothing_that_a_caller_writes_becomes_a_marker(families, family):
    model = families[family]
    special = {*model.reference.added_tokens_decoder} - {
        *model.reference.encode("<think>two wörds</think>")
    }

    def markers(text):
        escaped = json.dumps({text: [text]}).replace("<", "\\u003c").replace("[T", "\\u005bT")
        parameters = {"title": text, text[1:].partition(">")[0]: 1}  # a template makes tags of keys
        tool = Tool({"name": "weather", "description": text, "parameters": parameters})
        tokens = model.tokens(
            Chat(history(escaped, result=text), [tool], constraint=Constraint({"title": text}))
        )
        return [token for token in tokens if token in special]

    assert markers(
        "".join([*CONTROLS, *ADDED, "</s>", "<|im_end|>", "<|im_/thinkend|>"])
    ) == markers("harmless")


@pytest.mark.parametrize("family", TEMPLATES)
def test_whatever_a_grammar_allows_is_read_as_valid(families, family):
    model, rng = families[family], random.Random(1)
    strict = [Tool(WEATHER | {"strict": True}), Tool(CLOCK | {"strict": True})]
    counts = set()
    for _ in range(12):
        required = model.ramble(Chat(ASKED, OFFERED, must_call=True), rng)
        single = model.ramble(Chat(ASKED, strict, parallel_calls=False), rng)
        either = model.ramble(Chat(ASKED, strict, constraint=Constraint(CITY)), rng)
        assert required["calls"] and not required["text"] and len(single["calls"]) <= 1
        counts.add(len(required["calls"]))
        for call in required["calls"] + single["calls"] + either["calls"]:
            assert_valid(*call)
        if not either["calls"]:
            jsonschema.validate(json.loads(either["text"]), CITY)
    assert counts == {1} if family == "harmony" else len(counts) > 1


def test_a_strict_tool_leaves_text_and_thought_free(families):
    model, chat = families["hermes"], Chat(ASKED, [Tool(CLOCK | {"strict": True})])
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    for text in (
        "",
        "Hi {",
        call,
        f"Wait.\n{call}\n{call}",
        f"<think><tool_call>?</think>\n\n{call}",
    ):
        assert model.allows(chat, text), text
    for text in (call.replace("{}", '{"a": 1}'), f"<think>a</think>Hi {call[:-3]}", "<think>a"):
        assert not model.allows(chat, text), text
    unthinking = Chat(ASKED, constraint=Constraint({"type": "object"}), reasoning_effort="none")
    assert model.allows(unthinking, "{}") and not model.allows(unthinking, "<think></think>{}")


def test_template_kwargs_are_variables_and_the_layout_follows_them(families):
    model, kwargs = families["hermes"], {"enable_thinking": False, "source": 1, "name": 2}
    chat = Chat(ASKED, reasoning_effort="high", template_kwargs=kwargs)
    expected = model.reference.apply_chat_template(ASKED, add_generation_prompt=True, **kwargs)
    assert model.tokens(chat) == expected["input_ids"] != model.tokens(Chat(ASKED))
    assert model.render(Chat(ASKED))[1].thinking and not model.render(chat)[1].thinking
    for name in ("messages", "tools", "eos_token", "bos_token", "add_generation_prompt"):
        with pytest.raises(InvalidInput, match=f"cannot set {name}"):
            model.tokens(Chat(ASKED, template_kwargs={name: False}))


@pytest.fixture(scope="module")
def check(families):
    return families["generic"].render


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable"),
        (
            {
                "allOf": [
                    {"anyOf": [{"required": [f"{a}{b}"]} for b in "abcdefgh"]} for a in range(12)
                ]
            },
            "too large",
        ),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_place(check, schema, cause):
    with pytest.raises(InvalidInput, match=cause) as refusal:
        check(Chat(ASKED, constraint=Constraint(schema)))
    assert refusal.value.param == "response_format"
    tool = Tool(
        {
            "name": "f",
            "strict": True,
            "parameters": {"properties": {"a": schema}, "required": ["a"]},
        }
    )
    with pytest.raises(InvalidInput, match=cause) as refusal:
        check(Chat(ASKED, [*OFFERED, tool]))
    assert refusal.value.param == "tools[2]"


def test_a_tool_that_is_not_strict_is_kept_to_what_can_be_enforced(check, families):
    tags = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    chat = Chat(ASKED, [Tool({"name": "f", "parameters": tags})], must_call=True)
    check(chat)
    call = '<tool_call>\n{"name": "f", "arguments": {"tags": [1]}}\n</tool_call>'
    assert families["generic"].allows(chat, call)
    for wrong in ("1", '[], "more": 1'):
        assert not families["generic"].allows(chat, call.replace("[1]", wrong))


def test_the_most_tools_are_compiled_and_a_slow_schema_is_stopped(check):
    tools = [
        Tool({"name": f"f{n}", "parameters": CITY | {"maxProperties": n + 3}})
        for n in range(limits.MAX_TOOLS)
    ]
    assert check(Chat(ASKED, tools, True))[1].grammar.count("%json") == limits.MAX_TOOLS
    slow = {f"p{n}": {"type": "string", "pattern": rf"^\p{{L}}+{n}$"} for n in range(20_000)}
    with pytest.raises(InvalidInput, match="cannot be enforced") as refusal:
        check(Chat(ASKED, constraint=Constraint({"properties": slow})))
    assert (refusal.value.param, refusal.value.code) == ("response_format", "invalid_json_schema")
