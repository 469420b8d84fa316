"""The parser, on what each family's models write and on any mixture of their markers."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet import limits
from sublet.text.formats import GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_NAMED
from sublet.text.layout import THINKING, Layout
from sublet.text.parser import Parser

DIALECTS = [GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_NAMED]
PARIS = [("call", "f"), ("arguments", '{"city": "Paris"}')]
EMPTY = [("call", "g"), ("arguments", "{}")]
F, G = '{"name": "f", "arguments": {"city": "Paris"}}', '{"name": "g", "arguments": {}}'
quick = settings(max_examples=250, derandomize=True, deadline=None, database=None)


def parse(dialect, parts, finish="stop", is_thinking=False):
    """With neighbouring pieces of one text joined."""
    tools = frozenset("fg")
    parser = Parser(
        Layout(
            format=dialect and dialect.name,
            tools=tools,
            thinking=THINKING[0],
            is_thinking=is_thinking,
        )
    )
    joined = []
    for kind, text in itertools.chain(*map(parser.feed, parts), parser.feed("", finish)):
        if joined and joined[-1][0] == kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (
            HERMES,
            f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n",
            PARIS + EMPTY,
        ),
        (
            HERMES,
            f"Wait.\n<tool_call>{F}</tool_call> Done",
            [("text", "Wait."), *PARIS, ("text", "Done")],
        ),
        (HERMES, f"<tool_call>{F[:-1]}</tool_call><tool_call>{G}", PARIS + EMPTY),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"city\\": \\"Paris\\"}"}', PARIS),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', EMPTY),
        (
            HERMES,
            f"<think>\nUse <tool_call>\n</think>\n\n<tool_call>{F}",
            [("reasoning", "Use <tool_call>"), *PARIS],
        ),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", PARIS + EMPTY),
        (GRANITE, '<tool_call>[\n  {"arguments": {"city": "Paris"}, "name": "f"}\n]', PARIS),
        (MISTRAL, f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', PARIS + EMPTY),
        (
            MISTRAL_NAMED,
            '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"city": "Paris"}[TOOL_CALLS]g[ARGS]{}',
            PARIS + EMPTY,
        ),
        (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), PARIS + EMPTY),
        (LLAMA, f'<|python_tag|>{{"type": "function", {F[1:]}', PARIS),
        (None, "<think>a</think>b <think>", [("reasoning", "a"), ("text", "b <think>")]),
    ],
)
def test_each_family_is_read(dialect, text, expected):
    assert parse(dialect, [text]) == parse(dialect, text) == expected


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        (HERMES, " a < b, and <tool is no marker "),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, "<tool_call>no JSON"),
        (HERMES, F),
        (MISTRAL_NAMED, "[TOOL_CALLS]unknown[ARGS]{}"),
        (LLAMA, '{"name": "Ada", "born": 1815}\n'),
        (LLAMA, '{"born": 1815} and more'),
        (None, "<thin air"),
    ],
)
def test_what_is_no_call_stays_text(dialect, text):
    assert parse(dialect, text) == [("text", text)]


def test_a_call_that_is_cut_short_leaves_no_marker_in_the_text():
    assert parse(HERMES, ['<tool_call>\n{"name": "f", "argu'], "length") == []
    assert parse(HERMES, [f"<tool_call>{F[:-5]}"], "length") == [
        PARIS[0],
        ("arguments", '{"city": "Par'),
    ]


def test_text_and_arguments_are_given_as_they_come():
    parser = Parser(Layout(format=HERMES.name, tools=frozenset("f")))
    assert parser.feed("Hello <") == [("text", "Hello")]
    assert parser.feed('tool_call>{"name": "f", "arguments": {"a') == [
        ("call", "f"),
        ("arguments", '{"a'),
    ]


def test_a_run_of_spaces_is_not_read_again_for_each_token():
    """That would take many minutes, so the suite's own timeout is the only clock."""
    parts = ["a", *[" " * 256] * 100_000, "b"]
    assert parse(HERMES, parts) == [("text", "".join(parts))]


def test_json_is_followed_only_as_far_as_its_tokens_pay_for():
    def parts(token):
        return ['<tool_call>{"name": "g", "arguments": {"a": [', *[token] * 5000, "1]}}", " Done"]

    assert parse(HERMES, parts('["\\n"],'))[-1] == ("text", "Done")
    assert parse(HERMES, parts("[]," * 100))[-1][1].endswith("1]}} Done")


def test_calls_past_the_limit_are_text():
    call = f"<tool_call>{G}"
    *calls, rest = parse(HERMES, call * (limits.MAX_ANSWER_CALLS + 2))
    assert (calls, rest) == (EMPTY * limits.MAX_ANSWER_CALLS, ("text", call * 2))


FRAGMENTS = [
    *'{}[]",:;\\ \nfé<',
    F,
    G,
    F[:27],
    '"name"',
    '"f"',
    '"arguments"',
    *THINKING[0].markers,
]
FRAGMENTS += sorted({marker for dialect in DIALECTS for marker in dialect.markers})


@quick
@given(
    st.sampled_from([*DIALECTS, None]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.lists(st.integers(0, 150)).map(sorted),
    st.sampled_from(["stop", "length"]),
    st.booleans(),
)
def test_any_split_gives_the_same_pieces(dialect, text, cuts, finish, is_thinking):
    parts = [text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
    whole = parse(dialect, [text], finish, is_thinking)
    assert parse(dialect, parts, finish, is_thinking) == whole
    assert parse(dialect, text, finish, is_thinking) == whole


TRICKY = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
ARGUMENTS = st.dictionaries(
    TRICKY,
    TRICKY | st.lists(st.dictionaries(TRICKY, st.none(), max_size=1), max_size=2),
    max_size=2,
)


@settings(quick, max_examples=60)
@given(
    st.sampled_from(DIALECTS),
    st.lists(st.tuples(st.sampled_from("fg"), ARGUMENTS.map(json.dumps)), min_size=1, max_size=3),
)
def test_what_a_dialect_writes_is_read_back(dialect, calls):
    expected = [piece for name, text in calls for piece in (("call", name), ("arguments", text))]
    assert parse(dialect, dialect.framed(calls)) == expected
