import json

import pytest

from sublet import limits
from sublet.deltas import conversations
from sublet.deltas.records import Text
from sublet.errors import InvalidInput

FIRST = [{"role": "user", "content": "Grüße\u2028aus Köln"}, {"role": "assistant", "content": "Hi"}]
SECOND = [{"role": "user", "content": "Two"}]
ONE, TWO = (json.dumps({"messages": m, "id": 7}, ensure_ascii=False) for m in (FIRST, SECOND))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "chats.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        return sorted(conversations.read_conversations(tmp_path / "chats.jsonl"))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_blank_lines_and_repeats(read, encoding, end):
    data = end.join([ONE, " ", f"\ufeff{TWO}", ONE, "", ""]).encode(encoding)

    assert read(data) == [(1, FIRST), (3, SECOND)]


def test_messages_as_openai_takes_them(read):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}]
    decoded = [calls[0] | {"function": {"name": "f", "arguments": {"a": 1}}}]
    messages = [
        {"role": " Developer", "content": [{"type": "text", "text": "a"}, {"text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": calls, "weight": 0},
        {"role": "gpt", "tool_calls": decoded},
    ]

    [(_, read_back)] = read(json.dumps({"messages": messages}))

    assert read_back == [
        {"role": "system", "content": "a\nb"},
        *[{"role": "assistant", "content": "", "tool_calls": calls}] * 2,
    ]


SYSTEM = [{"role": "system", "content": "Be brief"}]
ASKED, ANSWERED = (message["content"] for message in FIRST)
SHARED = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWERED, "weight": None}]
NULLS = dict.fromkeys(["name", "tool_calls", "tool_call_id", "from", "value"])


@pytest.mark.parametrize(
    ("record", "example"),
    [
        ({"messages": [m | NULLS for m in FIRST], "tools": None, "prompt": 7, "text": "x"}, FIRST),
        ({"messages": None, "conversations": SHARED, "system": float("nan")}, FIRST),
        ({"conversations": SHARED, "system": "Be brief"}, SYSTEM + FIRST),
        ({"conversations": FIRST}, FIRST),
        ({"prompt": FIRST[:1], "completion": FIRST[1:]}, FIRST),
        ({"prompt": FIRST[:1]}, FIRST[:1]),
        ({"prompt": ASKED, "chosen": FIRST, "rejected": SECOND}, FIRST),
        ({"prompt": "2 + 2 =", "completion": " 4"}, Text("2 + 2 =", " 4")),
        ({"prompt": "2 + 2 =", "completion": None}, Text("2 + 2 =", "")),
        ({"instruction": ASKED, "input": "", "output": ANSWERED, "text": "### All of it"}, FIRST),
        (
            {"instruction": "T", "input": "wo", "system": "Be brief", "history": [[ASKED, "Hi"]]},
            [*SYSTEM, *FIRST, {"role": "user", "content": "T\n\nwo"}],
        ),
        ({"text": "Once upon a time", "meta": {"source": 1}}, Text("", "Once upon a time")),
    ],
)
def test_each_format_on_lines_or_in_an_array(read, record, example):
    records = [{"text": " "}, record]

    assert read("\n".join(map(json.dumps, records))) == [(2, example)]
    assert read(json.dumps(records)) == [(1, example)]
    assert read(json.dumps(records, indent=4)) == [(5, example)]


@pytest.mark.parametrize(
    "start",
    ["", "[INST] ", "Text, more text\n", "".join(map(chr, range(0x4E00, 0x6200)))],
    ids=range(4),
)
def test_plain_text_is_cut_into_pieces_and_loses_nothing(read, start):
    text = start + "\r\n".join(f"Line {number} of {{a}} story." for number in range(1000))

    pieces = [example.completion for _, example in read(text)]

    assert sorted("".join("".join(pieces).split())) == sorted("".join(text.split()))
    assert len(text) / 2048 - 1 < len(pieces) < len(text) / 1500
    assert all(len(piece) <= 2048 and "\r" not in piece for piece in pieces)


def test_a_long_file_gives_the_same_choice_in_any_order(read, monkeypatch):
    monkeypatch.setattr(conversations, "MOST_USED", 10)
    monkeypatch.setattr(limits, "MAX_CALIBRATION_LINE_BYTES", 30)
    lines = [json.dumps({"text": f"Line {number}"}) for number in range(1, 200)]

    chosen = read("\n".join(lines * 2))

    assert [example.completion for _, example in chosen] == [f"Line {n}" for n, _ in chosen]
    assert len(chosen) == 10
    assert {example for _, example in read("\n".join(lines[::-1]))} == {e for _, e in chosen}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PAR1\x15\x04", "Parquet.*JSON lines"),
        ("prompt,completion\na,b", "table.*JSON lines"),
        (f"My chats\n{ONE}", "Line 1 .* does not start a JSON object"),
        (f"// exported\n[\n  {ONE}\n]", "Line 1 .* does not start a JSON object"),
        ("[]\n", "has no conversations"),
    ],
)
def test_another_kind_of_file_is_not_taken_for_text(read, data, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(data)


def nested(depth):
    call = '{"function": {"name": "f", "arguments": {"a": ' + "[" * depth + "]" * depth + "}}}"
    return '{"messages": [{"role": "user", "tool_calls": [' + call + "]}]}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (ONE[:-5].encode(), "does not start a JSON object"),
        (b'{"question": "Hello"}', "none of the keys 'messages'.*'text'"),
        (b'{"messages": [{"content": "Hi"}]}', "neither role"),
        (b'{"text": "\\ud800"}', "half of a character"),
        (b'{"messages": [{"role": "user", "content": 3}]}', r"messages\[0\].content"),
        (b'{"messages": [{"role": "user", "text": "Hi"}]}', "neither content"),
        (b'{"messages": []}', "no message with any text"),
        (b'{"messages": [{"role": "user", "content": "K\xf6ln"}]}', "not Unicode"),
        (b'{"text": "%s"}' % (b"x" * limits.MAX_CALIBRATION_LINE_BYTES), "is longer than"),
        (b'{"text": "%s"}' % (b"x" * 3 * limits.MAX_CALIBRATION_LINE_BYTES), "of up to 1,048,576"),
        (json.dumps({"messages": SECOND * (limits.MAX_MESSAGES + 1)}).encode(), "more than"),
        (nested(100).encode(), "levels deep"),
        (nested(100_000).encode(), "too complex"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(InvalidInput, match=f"^Line 3 of the calibration file .*{cause}"):
        read(f"{ONE}\r\n\r\n".encode() + line + b"\r\n")


def test_an_empty_or_huge_file_is_refused(read, monkeypatch):
    with pytest.raises(InvalidInput, match="has no conversations"):
        read("\n")
    monkeypatch.setattr(limits, "MAX_CALIBRATION_BYTES", 10)
    with pytest.raises(InvalidInput, match="larger than the limit"):
        read(ONE)
