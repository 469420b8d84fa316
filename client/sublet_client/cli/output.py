"""Results go to standard output; progress and errors to standard error.

Text from a server or a user is shown as text: never as markup, nor as a terminal's control codes.
"""

import json
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from sublet_client.sizes import format_size

Record = dict[str, Any]
# Not printable to Python, yet part of ordinary writing: layout, fixed spaces and joiners.
PROSE_CHARS = "\n\t\u00a0\u202f\u3000\u200c\u200d"


def result(value: Record, as_json: bool, message: str | None = None) -> None:
    """One object, for a person as `message` or else as a line for each field."""
    if as_json:
        print(json.dumps(value, indent=2))
    elif message:
        print(plain(message))
    else:
        names = sorted(value, key=lambda name: name != "name")
        _print_rows([[_heading(name), _cell(name, value[name])] for name in names])


def table(rows: list[Record], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        headings = [_heading(name).upper() for name in columns]
        _print_rows([headings, *([_cell(name, row.get(name)) for name in columns] for row in rows)])


def note(message: str) -> None:
    print(plain(message), file=sys.stderr)


def error(message: str) -> None:
    note(f"Error: {message}")


def plain(text: str, kept: str = "\n") -> str:
    return "".join(c if c.isprintable() or c in kept else repr(c)[1:-1] for c in text)


def prose(text: str) -> str:
    return plain(text, PROSE_CHARS)


def _print_rows(rows: list[list[str]]) -> None:
    """Columns are never wrapped or cut, so that a key or an id can be copied whole."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _heading(name: str) -> str:
    return plain(re.sub("^is_|_(bytes|s)$", "", name).replace("_", " "))


def _cell(name: str, value: Any) -> str:
    if value in (None, "", {}):
        return "-"
    if name.endswith("_bytes"):
        return format_size(value)
    if name.endswith("_at") or name == "hour":
        return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(value))
    if name.endswith("_attainment"):
        return f"{value:.1%}"
    if name.endswith("_s"):
        return f"{value:g} s"
    if isinstance(value, list):
        return ",".join(_cell(name, item) for item in value)
    if isinstance(value, dict):
        return plain(",".join(f"{key}={item}" for key, item in value.items()), kept="")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return plain(str(value)).replace("\n", " ")
