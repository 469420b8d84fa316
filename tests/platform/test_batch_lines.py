import json
import random

import pytest

from sublet import limits
from sublet.platform.batch import inputs
from testbed.batches import COMPLETIONS, jsonl, line

# The last two would end a line for `str.splitlines`.
BODIES = [{"model": "m", "prompt": text} for text in ("plain", "naïve 🙂", "a\u2028b", "a\x85b")]
CLEAN = jsonl(BODIES)
BOM = b"\xef\xbb\xbf"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "requests.jsonl"


def survey(path, content):
    path.write_bytes(content)
    return inputs.survey(path, COMPLETIONS)


@pytest.mark.parametrize(
    "content",
    [
        BOM + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.rstrip(),
        b"\n" + CLEAN.replace(b"\n", b" \n\t\n\n"),
        CLEAN.replace(b"\n", b"\n" + BOM),
        CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom", "crlf", "cr", "no-final-newline", "blank-lines", "joined", "utf-16"],
)
def test_the_way_a_file_was_saved_changes_nothing(path, content):
    assert survey(path, content) == (len(BODIES), "m", [])
    assert [json.loads(bytes(each.body)) for _, each in inputs.read(path)] == BODIES


@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        (b'{"custom_id": "x", ', "invalid_json_line", "truncated"),
        (line("x", BODIES[0]) + b",", "invalid_json_line", "trailing"),
        (line("x", BODIES[1]).replace("ï".encode(), b"\xef"), "invalid_json_line", "UTF-8"),
        (line("x", None).replace(b"null", b"[" * 100_000), "invalid_json_line", "recursion"),
        (b"[]", "invalid_request", "`object`"),
        (b'{"method": "POST"}', "invalid_request", "custom_id"),
        (line("x" * 513, BODIES[0]), "invalid_request", "custom_id"),
        (line("x", BODIES[0]).replace(b"POST", b"GET"), "invalid_request", "method"),
        (line("x", {"prompt": "hi"}), "invalid_request", "`model` in `body`"),
        (line("x", BODIES[0], "/v1/images"), "mismatched_endpoint", "/v1/images"),
        (line("first", BODIES[0]), "duplicate_custom_id", "also on line 1"),
        (b" " * (2 * limits.MAX_BODY_BYTES) + b"{}", "too_large", "bytes"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_line_is_named_with_its_cause(path, bad, code, cause):
    content = b"\r\n".join([line("first", BODIES[0]), b"", bad, line("last", BODIES[0]), b"?"])
    problem, later = survey(path, content).problems
    assert (problem.line, problem.code, later.line) == (3, code, 5)
    assert problem.message.startswith("Line 3: ") and cause in problem.message


def test_a_file_may_be_neither_empty_nor_too_long(path):
    assert [problem.code for problem in survey(path, BOM + b"\n\n").problems] == ["empty_file"]
    [problem] = survey(path, jsonl(BODIES[:1] * (limits.MAX_BATCH_LINES + 1))).problems
    assert (problem.code, problem.line) == ("too_many_tasks", limits.MAX_BATCH_LINES + 1)
    assert len(survey(path, b"?\n" * 1000).problems) == limits.MAX_BATCH_ERRORS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_damage_to_one_line_is_named_or_spares_the_others(path, encoding):
    refusals = 0
    for chance in map(random.Random, range(250)):
        lines, at = CLEAN.decode().split("\n"), chance.randrange(len(BODIES))
        place = chance.randrange(len(lines[at]))
        lines[at] = lines[at][:place] + chance.choice('a7é"\\{},: ') + lines[at][place + 1 :]
        found = survey(path, "\n".join(lines).encode(encoding))
        assert found.total == len(BODIES)
        if found.problems:
            assert [problem.line for problem in found.problems] == [at + 1]
            refusals += 1
        else:
            bodies = [json.loads(bytes(each.body)) for _, each in inputs.read(path)]
            assert bodies[:at] + bodies[at + 1 :] == BODIES[:at] + BODIES[at + 1 :]
    assert 100 < refusals < 240
