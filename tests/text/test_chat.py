"""Chats with tools: their prompts against transformers, and their grammars against jsonschema."""

import json
import random
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from sublet import limits
from sublet.api.openai.tools import tool_call
from sublet.errors import InvalidInput
from sublet.loader.packed import PackedFile
from sublet.text.chat import Chat, Tool
from sublet.text.detokenizer import Detokenizer
from sublet.text.grammar_process import Matcher
from sublet.text.parser import Parser
from sublet.worker.grammar.masks import places
from tests.support.tokenizers import Packed, train
from tests.support.tools import CITY, CLOCK, TEMPLATES, TOOLS, WEATHER, assert_valid

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTROLS = ["<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
ADDED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]  # as in Qwen's
ASKED = [{"role": "user", "content": "Is it warm in Nîmes?"}]
OFFERED = [Tool(WEATHER), Tool(CLOCK)]


class Model:
    def __init__(self, folder, store):
        from transformers import AutoTokenizer

        self.reference = AutoTokenizer.from_pretrained(folder)
        self.packed = Packed(folder, store)
        self.encoder = self.packed.encoder()

    def render(self, chat):
        return self.encoder.encode_chat(chat, self.packed.text, 1 << 20)

    def tokens(self, chat):
        return self.render(chat)[0]

    def expected(self, messages):
        asked = {"tools": TOOLS, "add_generation_prompt": True}
        return self.reference.apply_chat_template(messages, **asked)["input_ids"]

    def matcher(self, layout):
        path, ends = self.packed.path, self.packed.text.end_tokens
        return Matcher(layout.grammar, ends, str(path), *places(PackedFile.open(path)))

    def allows(self, chat, text):
        matcher = self.matcher(self.render(chat)[1])
        mask, _ = matcher.advance(self.encoder.encode(text, 1000, framed=False))
        return mask is not None and self.packed.text.end_tokens[0] in allowed(mask)

    def ramble(self, chat, rng):
        """The parts of an answer of random allowed tokens, often markers and the end."""
        layout, ends = self.render(chat)[1], self.packed.text.end_tokens
        matcher, parser, last = self.matcher(layout), Parser(layout), []
        text = Detokenizer(
            self.packed.vocabulary, [], False, {*layout.tokens.values()}.__contains__
        )
        parts = {"reasoning": "", "text": "", "calls": []}
        while not last or last[0] not in ends:
            tokens = allowed(matcher.advance(last)[0])
            liked = sorted({*ends, *layout.tokens.values()} & {*tokens})
            last = [rng.choice(liked if liked and rng.random() < 0.4 else tokens)]
            for kind, piece in parser.feed(text.push(last[0]), "stop" if last[0] in ends else None):
                if kind == "call":
                    parts["calls"].append([piece, ""])
                elif kind == "arguments":
                    parts["calls"][-1][1] += piece
                else:
                    parts[kind] += piece
        return parts


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    made = {}
    for family, template in TEMPLATES.items():
        tokenizer = train("metaspace" if family == "mistral" else "byte-level")
        tokenizer.add_special_tokens(CONTROLS)
        added = {"hermes": [*ADDED, "</think>"]}.get(family, [])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
        folder = tmp_path_factory.mktemp(family)
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
        ).save_pretrained(folder)
        made[family] = Model(folder, folder / "store")
    return made


def history(*arguments, result="31 °C"):
    calls = [tool_call(f"call{n:05}", "weather", one) for n, one in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
    return [*ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral"])
def test_calls_and_results_are_rendered_as_by_transformers(families, family):
    model, arguments = families[family], {"unit": "°C", "city": "Nîmes"}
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
        tool = Tool({"name": "weather", "description": text, "parameters": {"title": text}})
        tokens = model.tokens(Chat(history(escaped, result=text), [tool], schema={"title": text}))
        return [token for token in tokens if token in special]

    assert markers("".join([*CONTROLS, *ADDED, "</s>", "<|im_end|>"])) == markers("harmless")


@pytest.mark.parametrize("family", TEMPLATES)
def test_whatever_a_grammar_allows_is_read_as_valid(families, family):
    model, rng = families[family], random.Random(1)
    strict = [Tool(WEATHER | {"strict": True}), Tool(CLOCK | {"strict": True})]
    counts = set()
    for _ in range(12):
        required = model.ramble(Chat(ASKED, OFFERED, must_call=True), rng)
        single = model.ramble(Chat(ASKED, strict, parallel_calls=False), rng)
        either = model.ramble(Chat(ASKED, strict, schema=CITY), rng)
        assert required["calls"] and not required["text"] and len(single["calls"]) <= 1
        counts.add(len(required["calls"]))
        for call in required["calls"] + single["calls"] + either["calls"]:
            assert_valid(*call)
        if not either["calls"]:
            jsonschema.validate(json.loads(either["text"]), CITY)
    assert len(counts) > 1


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
    unthinking = Chat(ASKED, schema={"type": "object"}, reasoning_effort="none")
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
        check(Chat(ASKED, schema=schema))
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
    tools = [Tool(WEATHER | {"name": f"f{n}"}) for n in range(limits.MAX_TOOLS)]
    assert check(Chat(ASKED, tools, True))[1].grammar.count("%json") == limits.MAX_TOOLS
    slow = {f"p{n}": {"type": "string", "pattern": rf"^\p{{L}}+{n}$"} for n in range(20_000)}
    with pytest.raises(InvalidInput, match="cannot be enforced") as refusal:
        check(Chat(ASKED, schema={"properties": slow}))
    assert (refusal.value.param, refusal.value.code) == ("response_format", "invalid_json_schema")
