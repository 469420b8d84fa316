"""The confined process that renders chat templates.

minijinja's fuel stops loops and growing strings, but not lists that hold themselves twice over,
a format of enormous width, or nesting that overflows the stack. Those end this process.
"""

import json
import re
import time
from collections.abc import Iterable, Sized
from typing import Any, NoReturn

import minijinja
import msgspec

from sublet import limits
from sublet.sandbox import confined

# Marks the assistant's text for trainers, and changes nothing in it.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def render(source: str, variables: dict[str, Any]) -> str:
    """With the settings and the functions that transformers gives Jinja."""
    environment = minijinja.Environment(
        fuel=limits.TEMPLATE_FUEL + 20 * len(msgspec.json.encode([source, variables])),
        debug=False,
        trim_blocks=True,
        lstrip_blocks=True,
        filters={"tojson": _to_json},
        tests={
            "iterable": lambda value: isinstance(value, Iterable),
            "sequence": lambda value: isinstance(value, Sized),
        },
        globals={"raise_exception": _raise, "strftime_now": lambda format: time.strftime(format)},
    )
    source = GENERATION_TAG.sub(r"\1with\2", re.sub(r"\r\n?", "\n", source))
    text = environment.render_str(source, "template", **variables)
    if len(text.encode()) > limits.MAX_RENDERED_BYTES:
        raise ValueError(f"its output is over {limits.MAX_RENDERED_BYTES:,} bytes")
    return text


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    seconds = limits.TEMPLATE_CPU_S, limits.TEMPLATE_CPU_S_PER_MIB
    confined.serve(render, limits.TEMPLATE_MEMORY_BYTES, *seconds)
