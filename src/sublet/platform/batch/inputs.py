"""A batch's input: one request on each line of a JSONL file, read a line at a time."""

import codecs
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from sublet import limits

BOM = "\ufeff"
# Bytes that are no text become a lone surrogate, which `_check` then finds in its line.
codecs.register_error("sublet.mark", lambda error: ("\udc80", error.end))


class Line(msgspec.Struct, frozen=True):
    custom_id: Annotated[str, Meta(min_length=1, max_length=limits.MAX_CUSTOM_ID_CHARS)]
    method: str
    url: str
    body: msgspec.Raw


class Body(msgspec.Struct, frozen=True):
    """The rest of it is checked when it is answered, as any call's is."""

    model: Annotated[str, Meta(max_length=limits.MAX_FIELD_BYTES)]


class Fanout(msgspec.Struct, frozen=True):
    n: int | None = None
    prompt: str | list[msgspec.Raw] | None = None


class Problem(msgspec.Struct, frozen=True):
    """OpenAI's batch error."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Survey(NamedTuple):
    total: int
    model: str | None  # if every line has the same
    problems: list[Problem]


def survey(path: Path, endpoint: str) -> Survey:
    total, models = 0, set[str]()
    problems: list[Problem] = []
    first_lines: dict[bytes, int] = {}  # by a hash of the custom_id, which may be long
    for total, (number, text) in enumerate(_texts(path), 1):
        if total > limits.MAX_BATCH_LINES:
            cause = f"A batch can have {limits.MAX_BATCH_LINES:,} requests. Split the file"
            problems.append(_problem(number, "too_many_tasks", cause))
            break
        checked = _check(number, text, endpoint, first_lines)
        if isinstance(checked, Problem):
            problems.append(checked)
            if len(problems) == limits.MAX_BATCH_ERRORS:
                break
        elif len(models) < 2:
            models.add(checked.model)
    if not total:
        problems.append(Problem("empty_file", "The input file has no requests."))
    return Survey(total, models.pop() if len(models) == 1 else None, problems)


def read(path: Path) -> Iterator[tuple[int, Line]]:
    """Each request of a file that has no problems, with the number that an editor shows for it."""
    for number, text in _texts(path):
        yield number, msgspec.json.decode(text, type=Line)


def choices(line: Line) -> int:
    """The places that it takes in a worker's queue."""
    try:
        body = msgspec.json.decode(line.body, type=Fanout)
    except msgspec.ValidationError:  # it will be refused
        return 1
    prompts = body.prompt if isinstance(body.prompt, list) else []
    are_many = prompts and not bytes(prompts[0]).isdigit()  # or they are the tokens of one
    return min(max(body.n or 1, 1) * (len(prompts) if are_many else 1), limits.MAX_CHOICES)


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. One that is too long is cut short, but is still too long."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    most = limits.MAX_BODY_BYTES + 2
    with path.open(encoding=encoding, errors="sublet.mark") as file:
        for number in itertools.count(1):
            text = rest = file.readline(most)
            if not text:
                return
            while len(rest) == most and not rest.endswith("\n"):
                rest = file.readline(most)
            # Files that were joined have a mark at the start of each.
            if text := text if len(text) == most else text.lstrip(BOM).strip():
                yield number, text


def _check(number: int, text: str, endpoint: str, first_lines: dict[bytes, int]) -> Body | Problem:
    param = None
    try:
        encoded = text.encode()
        if len(encoded) > limits.MAX_BODY_BYTES:
            return _problem(number, "too_large", f"It is over {limits.MAX_BODY_BYTES:,} bytes")
        line = msgspec.json.decode(encoded, type=Line)
        param = "body"
        body = msgspec.json.decode(line.body, type=Body)
    except UnicodeError:
        return _problem(number, "invalid_json_line", "It is not UTF-8. Save the file as UTF-8")
    except msgspec.ValidationError as error:
        cause = str(error)[:500].replace("`$.", "`") + (" in `body`" if param else "")
        return _problem(number, "invalid_request", cause, param)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"It must be one whole JSON object: {error}"
        return _problem(number, "invalid_json_line", cause)
    if line.method != "POST":
        cause = f"Its method is {line.method[:100]!r}, and must be 'POST'"
        return _problem(number, "invalid_request", cause, "method")
    if line.url != endpoint:
        cause = f"Its url is {line.url[:100]!r}, and the batch's endpoint is {endpoint!r}"
        return _problem(number, "mismatched_endpoint", cause, "url")
    digest = hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest()
    if (first := first_lines.setdefault(digest, number)) != number:
        cause = f"The custom_id {line.custom_id!r} is also on line {first}"
        return _problem(number, "duplicate_custom_id", cause, "custom_id")
    return body


def _problem(number: int, code: str, cause: str, param: str | None = None) -> Problem:
    return Problem(code, f"Line {number}: {cause}.", number, param)
