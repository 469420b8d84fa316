"""Chat templates. They are tenants' programs, so only a confined process may render one.

minijinja's fuel stops loops and growing strings, but not lists that hold themselves twice over,
a format of enormous width, or nesting that overflows the stack. Those end the process.
"""

import json
import math
import re
from collections.abc import Iterable, Sized
from datetime import datetime
from typing import Any, NoReturn

import minijinja
import msgspec

from sublet import limits
from sublet.sandbox import child, confined
from sublet.text.chat import Message, template_failed

# Marks the assistant's text for trainers, and changes nothing in it.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def render(
    source: str, messages: list[Message], variables: dict[str, Any], now: datetime | None = None
) -> str:
    """The prompt that asks for the assistant's next message, unless `variables` say otherwise."""
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    variables = defaults | variables | {"messages": messages}
    size_bytes = len(msgspec.json.encode([source, variables]))
    cpu_s = limits.TEMPLATE_CPU_S + limits.TEMPLATE_CPU_S_PER_MIB * size_bytes / limits.MIB
    fuel, pairs = limits.TEMPLATE_FUEL + 20 * size_bytes, math.comb(len(messages), 2)
    try:
        with confined.within(
            cpu_s + limits.TEMPLATE_CPU_S_PER_PAIR * pairs, limits.TEMPLATE_MEMORY_BYTES
        ):
            fuel += limits.TEMPLATE_FUEL_PER_PAIR * pairs
            return _render(source, variables, fuel, now or datetime.now())
    except Exception as error:
        raise template_failed(child.cause_of(error)) from None


def _render(source: str, variables: dict[str, Any], fuel: int, now: datetime) -> str:
    """With the settings and the functions that transformers gives Jinja."""
    environment = minijinja.Environment(
        fuel=fuel,
        debug=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalizer=lambda value: repr(value) if isinstance(value, float) else NotImplemented,
        filters={"tojson": _to_json},
        tests={
            "iterable": lambda value: isinstance(value, Iterable),
            "sequence": lambda value: isinstance(value, Sized),
        },
        globals={"raise_exception": _raise, "strftime_now": now.strftime},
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
