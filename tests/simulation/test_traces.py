import csv
import io
import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from sublet import limits
from sublet.errors import InvalidInput, TooLarge
from sublet.protocol.slo import Slo
from sublet.simulation import traces, workload

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
START = datetime(2024, 2, 29, 23, 59, tzinfo=UTC)


def spelled(rows, draw):
    """The rows as some spreadsheet or script might save them."""
    time = draw.choice(
        [
            lambda at: f"{at:%Y-%m-%d %H:%M:%S.%f}0",
            lambda at: at.isoformat(),
            lambda at: f"{at:%Y/%m/%d %H:%M:%S.%f}Z",
            lambda at: at.timestamp(),
        ]
    )
    count = draw.choice(["{}", " {} ", "{}.0", "{:.18e}"]).format
    header = draw.choice([traces.COLUMNS, ("timestamp", "Context Tokens", "generated_tokens")])
    table = [[time(START + timedelta(seconds=s)), count(p), count(o), 'é,"'] for s, p, o in rows]
    table += [[""] * 4] * draw.randrange(3)
    draw.shuffle(table)
    order, text = draw.sample(range(4), 4), io.StringIO()
    writer = csv.writer(
        text,
        delimiter=draw.choice(",;\t"),
        lineterminator=draw.choice(["\n", "\r\n", "\r"]),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows([["A title"]] * draw.randrange(2))
    writer.writerows([row[i] for i in order] for row in [[*header, "note"], *table])
    return text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "cp1252"]))


def test_every_spelling_gives_the_same_rows():
    for seed in range(200):
        rows = [(index / 4, *row[1:]) for index, row in enumerate(workload.conversations(9, seed))]
        found = traces.parse(spelled(rows, random.Random(seed)))
        assert [(s - START.timestamp(), p, o) for s, p, o in found] == rows, seed


def test_usage_records_and_a_column_of_models_become_calls(tmp_path):
    record = {"created_at": 1_800_000_000, "input_tokens": 90, "output_tokens": 7, "cursor": 1}
    slow = record | {"total_ms": 60_000, "cached_tokens": 32, "model": "m", "tier": "flex"}
    (path := tmp_path / "trace").write_text(f"{json.dumps(record)}\r\n\r\n{json.dumps(slow)}")
    first, second = traces.read_calls(path, Slo())
    assert (first.function, first.tier, first.prompt_tokens) == ("m", "flex", 58)
    assert 59 < second.arrival_s < 61
    path.write_text("model," + HEADER + "a,1800000000000,2,3\nb,1800000002500,2,3")
    calls = traces.read_calls(path, Slo())
    assert [(call.function, call.arrival_s) for call in calls] == [("a", 0), ("b", 2.5)]


def test_mooncakes_times_are_milliseconds():
    lines = [{"timestamp": ms, "input_length": 9, "output_length": 2} for ms in (0, 1500)]
    assert traces.parse("\n".join(map(json.dumps, lines)).encode()) == [(0, 9, 2), (1.5, 9, 2)]


def test_another_encoding_is_refused_with_the_cure():
    with pytest.raises(InvalidInput, match="UTF-8"):
        traces.parse((HEADER + "1,2,3").encode("utf-16"))


def test_damage_to_one_row_is_refused_by_its_line_or_spares_the_others():
    rows, refusals = [(at, *row[1:]) for at, row in enumerate(workload.conversations(4, 0))], 0
    for draw in map(random.Random, range(500)):
        lines, at = [bytearray(b"%d,%d,%d" % row) for row in rows], draw.randrange(4)
        lines[at][draw.randrange(len(lines[at]))] = draw.choice(b" ,;-.e19\xff")
        try:
            found = traces.parse(HEADER.encode() + b"\n".join(lines))
        except InvalidInput as error:
            assert error.message.startswith(f"Line {at + 2} of the trace")
            refusals += 1
        else:
            assert len(found) == 4 and set(rows) - {rows[at]} <= set(found)
            calls = workload.mix(found, calls_per_s=1)
            assert all(0 <= call.arrival_s <= 4 and call.prompt_tokens > 0 for call in calls)
    assert 100 < refusals < 450


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("TIMESTAMP,ContextTokens\n1,2", "GeneratedTokens"),
        ("A title\n" + HEADER + "1,2", "Line 3 "),
        (HEADER, "no rows"),
        ('{"created_at": 1, "input_tokens": 2}', "Line 1 .* `output_tokens`"),
        (HEADER + '1,"1,024",3', "'1,024' is not a count"),
        (HEADER + "1,2,3\n\n1,2", "Line 4 .* 2 cells"),
        (HEADER + "1,1,024,3", "Line 2 .* 4 cells"),
        (HEADER + "01/02/2024 10:00,2,3", "'01/02/2024 10:00' is not a time"),
        (HEADER + "nan,2,3", "not a time"),
        (HEADER + "#####,2,3", "not a time"),
        (HEADER + "1,1.000,3", "'1.000' is not a count"),
        (HEADER + "1,2,-3", "'-3' is not a count"),
        pytest.param(HEADER + "1,2," + "9" * 200_000, "not CSV", id="huge cell"),
    ],
)
def test_a_refusal_names_its_cause(text, message):
    with pytest.raises(InvalidInput, match=message):
        traces.parse(text.encode())


@pytest.mark.parametrize("limit", ["MAX_TRACE_BYTES", "MAX_TRACE_CALLS"])
def test_limits(limit, tmp_path, monkeypatch):
    (tmp_path / "trace.csv").write_text(HEADER + "1,2,3\n" * 101)
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(TooLarge, match="at most"):
        traces.read(tmp_path / "trace.csv")
