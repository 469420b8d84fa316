"""Traces in CSV, with the columns of Azure's public LLM inference traces."""

import contextlib
import csv
import io
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

from sublet import limits
from sublet.errors import InvalidInput, TooLarge
from sublet.simulation.workload import Row

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
NO_HEADER = f"The trace needs a header with each of these once: {', '.join(COLUMNS)}."
HEADER_CHARS, CHARS_SHOWN = 1024, 40
LARGEST_COUNT = 1e9
LARGEST_TIME = 1e19  # any unit will do, since times are scaled


def read(path: Path) -> list[Row]:
    with path.open("rb") as file:
        data = file.read(limits.MAX_TRACE_BYTES + 1)
    if len(data) > limits.MAX_TRACE_BYTES:
        most = limits.MAX_TRACE_BYTES // limits.MIB
        raise TooLarge(f"A trace may have at most {most} MiB. Use a part of it.")
    return parse(data)


def parse(data: bytes) -> list[Row]:
    """The rows in order of arrival. Other columns, empty rows and a title are passed over."""
    text = data.decode("utf-8-sig", "replace")  # the columns that count are in ASCII
    if "\0" in text:
        raise InvalidInput("The trace is not text in UTF-8. Save it as CSV in UTF-8.")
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
    named = (pair for pair in enumerate(lines, 1) if _key(COLUMNS[1]) in _key(pair[1]))
    number, line = next(named, (0, ""))
    try:
        # From the header alone: the rows' times and notes could outvote it.
        delimiter = csv.Sniffer().sniff(line[:HEADER_CHARS], ",;\t|").delimiter
    except csv.Error:
        raise InvalidInput(NO_HEADER) from None
    reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=True)
    header = [_key(name) for name in next(reader)]
    if any(header.count(_key(column)) != 1 for column in COLUMNS):
        raise InvalidInput(NO_HEADER)
    places = [header.index(_key(column)) for column in COLUMNS]
    for cells in reader:
        if not any(cells := [cell.strip() for cell in cells]):
            continue
        where = f"Line {number + reader.line_num - 1} of the trace"
        if len(cells) <= max(places) or any(cells[len(header) :]):
            raise InvalidInput(f"{where} has {len(cells)} cells, but its header {len(header)}.")
        time, prompt, output = (cells[place] for place in places)
        yield Row(_seconds(time, where), _count(prompt, where), _count(output, where))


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
    """numpy and pandas write counts as floats. But "1.000" may be a thousand."""
    with contextlib.suppress(ValueError):
        count = float(cell)
        if 0 <= count < LARGEST_COUNT and count.is_integer() and not cell.endswith(".000"):
            return int(count)
    raise InvalidInput(
        f"{where}: {cell[:CHARS_SHOWN]!r} is not a count of tokens. Write it like 1024."
    )
