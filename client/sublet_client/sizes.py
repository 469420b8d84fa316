"""Sizes as people write and read them."""

import re

from sublet_client.errors import InvalidInput

SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in a size such as 4096, 500MB (powers of 1000) or 2GiB (powers of 1024)."""
    match = SIZE.fullmatch(text.strip())
    if match is None:
        raise InvalidInput(f"{text!r} is not a size. Write it like 500MB or 2GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(count: int) -> str:
    for unit, unit_bytes in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= unit_bytes:
            return f"{count / unit_bytes:.1f} {unit}"
    return f"{count} B"
