"""Options that several commands share, and how their values are read."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal

from typer import Option

from sublet_client.errors import InvalidInput

DURATION = re.compile(r"(\d{1,12}(?:\.\d+)?)([smhd])")
UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

TierName = Literal["priority", "default", "flex"]

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Price = Annotated[str | None, Option(metavar="USD", help="Per million tokens.")]
Tier = Annotated[TierName | None, Option(help="Only this tier.")]
Newest = Annotated[int, Option(min=1, help="How many to show.")]
Since = Annotated[
    str | None, Option(metavar="WHEN", help="How long ago, like 15m, or a time in UTC.")
]
Whose = Annotated[str | None, Option(metavar="NAME", help="As the operator, for this tenant.")]


def duration_s(text: str) -> float:
    if match := DURATION.fullmatch(text):
        return float(match[1]) * UNITS_S[match[2]]
    raise InvalidInput(f"{text!r} is not a duration. Write it like 90s, 15m, 12h or 30d.")


def past_s(text: str | None) -> float | None:
    """Like `unix_s`, but a duration counts back."""
    if text and DURATION.fullmatch(text):
        return max(0, datetime.now(UTC).timestamp() - duration_s(text))
    return None if text is None else unix_s(text)


def unix_s(text: str) -> float:
    """A date or a time, in UTC unless it names a zone, or else a duration from now."""
    if DURATION.fullmatch(text):
        return datetime.now(UTC).timestamp() + duration_s(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(
            f"{text!r} is not a time. Write it like 2031-01-31, 2031-01-31T09:30, 12h or 30d."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
