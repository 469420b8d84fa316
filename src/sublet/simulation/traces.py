"""Traces: the forms of public LLM inference traces, and Sublet's own usage records."""

import contextlib
import csv
import io
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from sublet import limits
from sublet.errors import InvalidInput, TooLarge
from sublet.protocol.slo import Slo, Tier
from sublet.simulation.workload import Row, WorkloadCall

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")  # Azure's
# What other traces call them, and the optional column of models.
NAMES = (
    ("timestamp",),
    ("contexttokens", "requesttokens", "prompttokens", "inputtokens"),
    ("generatedtokens", "responsetokens", "completiontokens", "outputtokens"),
)
MODEL = "model"
NO_HEADER = f"The trace needs a header with each of these once: {', '.join(COLUMNS)}."
HEADER_CHARS, CHARS_SHOWN = 1024, 40
LARGEST_COUNT = 1e9
LARGEST_TIME = 1e19
LATEST_S = 1e11  # since 1970. A later time is in a smaller unit
MAX_TOKENS_STEP = 1024  # a trace does not say what a call allowed, only what it got

Count = Annotated[int, msgspec.Meta(ge=0, lt=int(LARGEST_COUNT))]


class Entry(NamedTuple):
    row: Row
    model: str = ""
    tenant: str = ""
    tier: Tier = "default"


class Record(msgspec.Struct):
    """What counts of a line of `sublet billing records`."""

    created_at: Annotated[float, msgspec.Meta(ge=0, lt=LATEST_S)]  # the second in which it ended
    input_tokens: Count
    output_tokens: Count
    cached_tokens: Count = 0
    total_ms: Annotated[float, msgspec.Meta(ge=0, lt=LATEST_S)] | None = None
    model: str = ""
    tenant: str = ""
    tier: Tier = "default"

    def entry(self, draw: random.Random) -> Entry:
        arrival_s = self.created_at + draw.random() - (self.total_ms or 0) / 1000
        row = Row(arrival_s, max(0, self.input_tokens - self.cached_tokens), self.output_tokens)
        return Entry(row, self.model, self.tenant, self.tier)


class MooncakeLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1000 * LATEST_S)]  # in ms
    input_length: Count
    output_length: Count

    def entry(self, _: random.Random) -> Entry:
        return Entry(Row(self.timestamp / 1000, self.input_length, self.output_length))


def read(path: Path) -> list[Row]:
    return parse(_read(path))


def read_calls(path: Path, slo: Slo) -> list[WorkloadCall]:
    """The trace as it is, from a time of 0. Each of its models is an adapter."""
    entries = _entries(_read(path))
    return [
        WorkloadCall(
            arrival_s=row.arrival_s - entries[0].row.arrival_s,
            tenant=tenant,
            function=model,
            prompt_tokens=max(1, row.prompt_tokens),
            output_tokens=max(1, row.output_tokens),
            max_tokens=(row.output_tokens // MAX_TOKENS_STEP + 1) * MAX_TOKENS_STEP,
            tier=tier,
            slo=slo,
        )
        for row, model, tenant, tier in entries
    ]


def parse(data: bytes) -> list[Row]:
    return [entry.row for entry in _entries(data)]


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(limits.MAX_TRACE_BYTES + 1)
    if len(data) > limits.MAX_TRACE_BYTES:
        most = limits.MAX_TRACE_BYTES // limits.MIB
        raise TooLarge(f"A trace may have at most {most} MiB. Use a part of it.")
    return data


def _entries(data: bytes) -> list[Entry]:
    """In order of arrival. Other columns, empty rows and a title are passed over."""
    text = data.decode("utf-8-sig", "replace")  # the columns that count are in ASCII
    if "\0" in text:
        raise InvalidInput("The trace is not text in UTF-8. Save it as CSV in UTF-8.")
    found = _records(text) if text.lstrip().startswith("{") else _rows(text)
    try:
        entries = list(islice(found, limits.MAX_TRACE_CALLS + 1))
    except csv.Error as error:
        raise InvalidInput(f"The trace is not CSV: {error}.") from None
    if len(entries) > limits.MAX_TRACE_CALLS:
        most = limits.MAX_TRACE_CALLS
        raise TooLarge(f"A trace may have at most {most:,} rows. Use a part of it.")
    if not entries:
        raise InvalidInput("The trace has no rows below its header.")
    return sorted(entries, key=lambda entry: entry.row.arrival_s)


def _records(text: str) -> Iterator[Entry]:
    is_mooncake = '"input_length"' in text[:HEADER_CHARS]
    kind: type[MooncakeLine | Record] = MooncakeLine if is_mooncake else Record
    decoder, draw = msgspec.json.Decoder(kind), random.Random(0)
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            yield decoder.decode(line).entry(draw)
        except (msgspec.DecodeError, RecursionError) as error:
            form = "Mooncake's form" if is_mooncake else "`sublet billing records`"
            message = f"Line {number} of the trace is not a line of {form}"
            raise InvalidInput(f"{message}: {error}.") from None


def _rows(text: str) -> Iterator[Entry]:
    lines = io.StringIO(text, newline=None)
    named = (pair for pair in enumerate(lines, 1) if any(map(_key(pair[1]).count, NAMES[1])))
    number, line = next(named, (0, ""))
    try:
        # From the header alone: the rows' times and notes could outvote it.
        delimiter = csv.Sniffer().sniff(line[:HEADER_CHARS], ",;\t|").delimiter
    except csv.Error:
        raise InvalidInput(NO_HEADER) from None
    reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=True)
    header = [_key(name) for name in next(reader)]
    columns = [next((name for name in names if name in header), names[0]) for names in NAMES]
    if any(header.count(column) != 1 for column in columns):
        raise InvalidInput(NO_HEADER)
    places = [header.index(column) for column in columns]
    for cells in reader:
        if not any(cells := [cell.strip() for cell in cells]):
            continue
        where = f"Line {number + reader.line_num - 1} of the trace"
        if len(cells) <= max(places) or any(cells[len(header) :]):
            raise InvalidInput(f"{where} has {len(cells)} cells, but its header {len(header)}.")
        time, prompt, output = (cells[place] for place in places)
        row = Row(_seconds(time, where), _count(prompt, where), _count(output, where))
        yield Entry(row, dict(zip(header, cells, strict=False)).get(MODEL, ""))


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _seconds(cell: str, where: str) -> float:
    try:
        if abs(seconds := float(cell)) < LARGEST_TIME:
            while seconds > LATEST_S:
                seconds /= 1000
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
