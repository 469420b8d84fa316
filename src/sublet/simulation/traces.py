"""Traces in CSV, with the columns of Azure's public LLM inference traces."""

import codecs
import contextlib
import csv
import io
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from sublet import limits
from sublet.errors import InvalidInput, TooLarge
from sublet.simulation.workload import Row

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
SEPARATORS = ",;\t|"
LINES_BEFORE_HEADER = 20
CHARS_SHOWN = 40
LARGEST_TIME = 1e19  # any unit will do, since times are scaled
# Thousands may be grouped, and a fraction must be zero. "1.000" could be either, so it is neither.
COUNT = re.compile(r"(\d{1,9}|\d{1,3}(?:[,' \xa0\u202f]\d{3}){1,2})(?:[.,]00?)?", re.ASCII)
SCIENTIFIC = re.compile(r"\d(\.\d+)?e\+?0?[0-8]", re.ASCII | re.IGNORECASE)


def read(path: Path) -> list[Row]:
    with path.open("rb") as file:
        data = file.read(limits.MAX_TRACE_BYTES + 1)
    if len(data) > limits.MAX_TRACE_BYTES:
        most = limits.MAX_TRACE_BYTES // limits.MIB
        raise TooLarge(f"A trace may have at most {most} MiB. Use a part of it.")
    return parse(data)


def parse(data: bytes) -> list[Row]:
    """The rows in order of arrival. Other columns, empty rows and a title are passed over."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    try:
        rows = list(islice(_rows(text), limits.MAX_TRACE_CALLS + 1))
    except csv.Error as error:
        raise InvalidInput(f"The trace is not CSV: {error}.") from None
    if len(rows) > limits.MAX_TRACE_CALLS:
        most = limits.MAX_TRACE_CALLS
        raise TooLarge(f"A trace may have at most {most:,} rows. Use a part of it.")
    if not rows:
        raise InvalidInput("The trace has no rows below its header.")
    return sorted(rows, key=lambda row: row.arrival_s)


def _rows(text: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    header_line, separator, header = _find_header(lines)
    places = [header.index(_key(column)) for column in COLUMNS]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells[0].startswith("# "):
            continue
        where = f"Line {header_line + reader.line_num} of the trace"
        if len(cells) <= max(places) or any(cells[len(header) :]):
            raise InvalidInput(f"{where} has {len(cells)} cells, but its header {len(header)}.")
        time, prompt, output = (cells[place] for place in places)
        yield Row(_seconds(time, where), _count(prompt, where), _count(output, where))


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, LINES_BEFORE_HEADER + 1), 1):
        for separator in SEPARATORS:
            header = [_key(cell) for cell in next(csv.reader([line], delimiter=separator), [])]
            if all(header.count(_key(column)) == 1 for column in COLUMNS):
                return number, separator, header
    raise InvalidInput(f"The trace needs a header with each of these once: {', '.join(COLUMNS)}.")


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _seconds(cell: str, where: str) -> float:
    try:
        if abs(seconds := float(cell)) < LARGEST_TIME:
            return seconds
    except ValueError:
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(cell.replace("/", "-"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise InvalidInput(
        f"{where}: {cell[:CHARS_SHOWN]!r} is not a time. "
        "Write it like 2023-11-16 18:15:46.68, or as seconds."
    )


def _count(cell: str, where: str) -> int:
    if SCIENTIFIC.fullmatch(cell):
        return round(float(cell))
    match = COUNT.fullmatch(cell)
    if match is None:
        raise InvalidInput(
            f"{where}: {cell[:CHARS_SHOWN]!r} is not a count of tokens. Write it like 1024."
        )
    return int(re.sub(r"\D", "", match[1]))
