"""A tenant's calibration file: JSON records, on lines or in one array, or else plain text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash

from sublet import limits
from sublet.deltas.records import EXAMPLE, FORMATS, Example, Text, from_record
from sublet.errors import InvalidInput

MOST_USED = 4096  # more examples than any calibration takes
PIECE = re.compile(r"\S(?:.{0,2046}\S)?(?!\S)|\S{2048}", re.DOTALL)  # about a sample's tokens
START_CHARS = 4096  # of a file, which show its kind
# On any line, so that a title above JSON lines is refused rather than making them all plain text.
RECORDS = re.compile(r'\A[\s\ufeff]*(\[\s*)?\{|^(\[\s*)?\{\s*"\w+":', re.MULTILINE)
# Files that were joined have a byte order mark at the start of each.
BETWEEN_RECORDS = re.compile(r"[\s\ufeff,\[\]]*")
CONVERT = "Save it as JSON lines, as the to_json() of a Hugging Face dataset does"


def read_conversations(path: Path) -> list[tuple[int, Example]]:
    """Distinct examples with their line numbers. Every one is checked.

    They are shuffled, by their hashes, as a file is often sorted by task.
    """
    text = _read_text(path)
    kept: dict[int, tuple[int, Example]] = {}
    for number, example in _records(text) if RECORDS.search(text[:START_CHARS]) else _pieces(text):
        kept.setdefault(xxhash.xxh3_64_intdigest(repr(example).encode()), (number, example))
        if len(kept) == 2 * MOST_USED:
            kept = {key: kept[key] for key in sorted(kept)[:MOST_USED]}
    if not kept:
        raise refusal(f"has no conversations or text. Each line could be like {EXAMPLE}")
    return [kept[key] for key in sorted(kept)[:MOST_USED]]


def refusal(cause: str, line_number: int | None = None) -> InvalidInput:
    place = f"Line {line_number} of the" if line_number else "The"
    return InvalidInput(f"{place} calibration file {cause}.", param="calibration")


def _read_text(path: Path) -> str:
    if path.stat().st_size > limits.MAX_CALIBRATION_BYTES:
        raise refusal(
            f"is larger than the limit of {limits.MAX_CALIBRATION_BYTES // limits.MIB} MiB. "
            "A few hundred conversations are enough"
        )
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PAR1", b"ARRO", b"\xff\xff\xff\xff", b"\x1f\x8b", b"PK\3\4")):
        raise refusal(f"is Parquet, Arrow or compressed. {CONVERT}")
    try:
        return path.read_text(json.detect_encoding(start))
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise refusal("is not Unicode. Save it as UTF-8", number) from None


def _records(text: str) -> Iterator[tuple[int, Example]]:
    """One at a time, from a window on the text, so that no record can take much memory."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # pandas has NaN for what is absent
    most = limits.MAX_CALIBRATION_LINE_BYTES
    number, last, end, window, offset = 1, 0, 0, text[: 2 * most], 0
    while (gap := BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        number, last = number + text.count("\n", last, start), start
        if start - offset > most:
            window, offset = text[start : start + 2 * most], start
        try:
            record, end = decoder.raw_decode(window, start - offset)
            end += offset
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "It is too complex"
            raise refusal(
                f"does not start a JSON object of up to {most:,} characters ({cause})", number
            ) from None
        if end - start > most:
            raise refusal(f"is longer than {most:,} characters", number)
        try:
            example = from_record(record)
        except InvalidInput as error:
            raise refusal(error.message, number) from None
        if example:
            yield number, example


def _pieces(text: str) -> Iterator[tuple[int, Example]]:
    header = re.split("[,;\t]", text[:START_CHARS].partition("\n")[0].replace('"', "").lower())
    if len(header) > 1 and FORMATS.keys() & header and all(map(str.isidentifier, header[1:])):
        raise refusal(f"is a table with a header. {CONVERT}")
    number, last = 1, 0
    for piece in PIECE.finditer(text if text.strip("[] \n") else ""):
        number, last = number + text.count("\n", last, piece.start()), piece.start()
        yield number, Text("", piece[0])
