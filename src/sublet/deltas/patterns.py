"""Tenants' regular expressions, matched in a child process whose processor time is bounded.

That keeps the dialect that PEFT uses, and bounds compiling as well as matching.
"""

import contextlib
from collections.abc import Iterable
from typing import Literal

from sublet import limits
from sublet.errors import InvalidInput
from sublet.sandbox.child import Child, Lost
from sublet_client.folders import ADAPTER_CONFIG, quoted


def first_matches(
    key: str,
    patterns: Iterable[str],
    names: Iterable[str],
    template: str = "{}",
    method: Literal["match", "fullmatch"] = "match",
) -> dict[str, str]:
    """For each name that matches, the first of the config key's patterns that does."""
    patterns = list(patterns)
    if not patterns:
        return {}
    job = [list(map(template.format, patterns)), list(names), method, limits.MAX_PATTERN_S]
    matches: dict[str, str] = {}
    with contextlib.closing(Child("sublet.deltas.pattern_process")) as child:
        child.send(job)
        for pattern in patterns:
            try:
                matches |= dict.fromkeys(child.receive(list[str]), pattern)
            except Lost:
                child.close()
                too_slow = f"takes more than {limits.MAX_PATTERN_S:g} s to match. Simplify it"
                cause = "is not a valid regular expression" if child.returncode == 1 else too_slow
                message = f"{ADAPTER_CONFIG}: {quoted([pattern])} in {key} {cause}."
                raise InvalidInput(message) from None
    return matches
