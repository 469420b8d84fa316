"""Bounds on the size of JSON text, checked before it is parsed.

Parsing cannot be interrupted. Its time goes with the number of values more than with their bytes,
and with the square of an integer's digits.
"""

from collections.abc import Iterator

import numpy as np

from sublet import limits
from sublet.errors import InvalidInput, TooLarge

SLICE_BYTES = 64 * limits.KIB
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{:,0123456789'))
VALUE_BYTES = 64  # about what Python takes for a short string, a number or an empty object


def check(text: bytes) -> Iterator[None]:
    """Yields after each slice, so that the caller can do other work."""
    if len(text) <= SLICE_BYTES:
        return
    values = nodes = 0
    in_string, escape = False, b""
    for start in range(0, len(text), SLICE_BYTES):
        piece = (escape + text[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, NOT_STRUCTURE), np.uint8)
        # With escapes gone, a mark is inside a string if an odd number of quotes precedes it.
        is_quote = marks == ord('"')
        marks = marks[~((np.logical_xor.accumulate(is_quote) ^ in_string) | is_quote)]
        in_string ^= bool(np.count_nonzero(is_quote) % 2)
        ends = np.flatnonzero((marks < ord("0")) | (marks > ord("9")))
        if np.diff(ends, prepend=-1, append=len(marks)).max() - 1 > limits.MAX_JSON_DIGITS:
            raise InvalidInput(f"The JSON has a number of over {limits.MAX_JSON_DIGITS} digits.")
        commas = int(np.count_nonzero(marks[ends] == ord(",")))
        values += commas
        nodes += len(ends) - commas
        if values >= limits.MAX_JSON_VALUES:
            raise TooLarge(f"The JSON has over {limits.MAX_JSON_VALUES:,} values.")
        if nodes > limits.MAX_JSON_NODES:
            raise TooLarge(
                f"The JSON has over {limits.MAX_JSON_NODES:,} arrays, objects and fields."
            )
        yield


def parsed_bytes(text: bytes) -> int:
    """About what its values will take in memory, beyond their text."""
    most = limits.MAX_JSON_VALUES + limits.MAX_JSON_NODES
    return VALUE_BYTES * min(most, sum(map(text.count, b",[{")))
