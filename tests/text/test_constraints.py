"""Choices, regexes and grammars against `re`, and continued messages against transformers."""

import random
import re

import pytest

from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Constraint
from sublet.text.parser import Parser
from tests.support.chats import ASKED, history

SQL = """
    root ::= select_statement
    select_statement ::= "SELECT " column " from t"
    column ::= "a" | "#" | [#]  # the "first"
             | "\\u00e9" | "\\u0041" | [\\u03b4-\\u03b6]
"""
SUMS = '?start: sum\nsum: DIGIT | "(" sum "+" sum ")"  // any depth\n%import common.DIGIT'


def kept(kind, value):
    return Chat(ASKED, constraint=Constraint(value, kind, "form"))


@pytest.mark.parametrize("family", ["generic", "mistral", "hermes", "harmony"])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["yes", "yes, sir", 'a "b"\n\\', "é/😀"], r'yes|yes, sir|a "b"\n\\|é/😀'),
        ("regex", r"^\d{2}/\<[a-c]+\>(\n|\\)$", r"[0-9]{2}/<[a-c]+>(\n|\\)"),
        ("grammar", SQL, "SELECT [a#éAδ-ζ] from t"),
        ("grammar", r'root ::= [r\-t]+ "t\/\"\\"', r'[-rt]+t/"\\'),
        ("grammar", 'start: "x" %json {"enum": [1, null]}\nunused: %json {}', "x(1|null)"),
    ],
)
def test_whatever_is_drawn_matches(families, family, kind, value, pattern):
    rng, chat = random.Random(0), kept(kind, value)
    texts = {families[family].ramble(chat, rng)["text"] for _ in range(10)}
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    assert len(texts) > 1


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_grammar_keeps_every_option_however_its_file_was_saved(families, mark):
    chat = kept("grammar", mark + SQL.lstrip().replace("\n", "\r\n" if mark else "\n"))
    assert all(families["generic"].allows(chat, f"SELECT {each} from t") for each in "a#éAε")


@pytest.mark.parametrize("grammar", [SUMS, 'root ::= [0-9] | "(" root "+" root ")"'])
def test_a_grammar_may_hold_itself(families, grammar):
    model, chat = families["generic"], kept("grammar", grammar)
    assert model.allows(chat, "7") and model.allows(chat, "((1+2)+(3+4))")
    assert not any(model.allows(chat, text) for text in ("", "(1+2", "12", "(1+2))"))


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("regex", "a(?=b)", "look-around"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "(a", "unclosed"),
        ("regex", "a\\", "escape"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", 'other ::= "a"', "root"),
        ("grammar", "start: a\n\na: b", "in line 3, .*b"),
        ("grammar", 'start: "a"\n}\nmore: %lark {\nstart: "b"', "line 2"),
        ("grammar", "", ""),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(families, kind, value, cause):
    model, chat = families["generic"], kept(kind, value)
    for ask in (lambda: model.render(chat), lambda: model.encoder.grammar(chat.constraint)):
        with pytest.raises(InvalidInput, match=f"The {kind} in form .*{cause}") as refusal:
            ask()
        assert (refusal.value.param, refusal.value.code) == ("form", "invalid_grammar")


def begun(text):
    return [*ASKED, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("text", ["It is", "It is ", "", "It is\n"])
def test_a_chat_ends_as_in_transformers(families, text):
    for family, model in families.items():
        for ending, is_open in (("open", True), ("closed", False)):
            how = {"add_generation_prompt": False, "continue_final_message": is_open, "tools": None}
            expected = model.expected(begun(text), **how)
            assert model.tokens(Chat(begun(text), ending=ending)) == expected, family


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("<think>It is", [("reasoning", " warm"), ("text", "Yes")]),
        ("<think>Hm</think>It is", [("text", " warm</think>Yes")]),
        ("It is", [("text", " warm</think>Yes")]),
    ],
)
def test_an_answer_goes_on_with_the_thought_or_the_text(families, text, pieces):
    layout = families["hermes"].render(Chat(begun(text), ending="open"))[1]
    assert Parser(layout).feed(" warm</think>Yes", "stop") == pieces


def test_a_call_or_its_result_cannot_be_continued(families):
    for messages in (history("{}"), history("{}")[:-1]):
        with pytest.raises(InvalidInput, match="cannot be continued"):
            families["hermes"].render(Chat(messages, ending="open"))
