"""What is done about a field that we lack, at any depth of a body: it is refused by name, unless
it asks for nothing or cannot change the answer."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import msgspec

from sublet.api.common.bodies import convert
from sublet.errors import InvalidInput
from sublet_client.folders import NAME_CHARS_SHOWN

UNKNOWN_KIND = re.compile(r"Invalid (?:enum )?value ('\w{1,64}')")
CACHE_HINTS = {"cache_control", "prompt_cache_breakpoint"}  # our cache needs none
# What clients keep with a message or a part of one, for their own use.
BOOKKEEPING = {"id", "type", "index", "status", "metadata", "timestamp", "created_at", "createdAt"}
BOOKKEEPING |= {"created_by", "caller", "phase", "annotations"}
BOOKKEEPING |= {"internal_chat_message_metadata_passthrough"}  # Codex's
# In an earlier answer, these would be part of the prompt, or ask that the answer be continued.
NOT_PASSED_IN_ANSWERS = {"audio", "images", "function_call", "prefix", "partial"}
NOT_PASSED_IN_ANSWERS |= {"tool_calls", "reasoning_content", "reasoning"}  # in a response's items

Body = TypeVar("Body", bound=msgspec.Struct)


class Fields:
    """For a struct that lets more pass than null, [] and {}."""

    __slots__ = ()
    harmless: ClassVar[set[str]] = set()  # whatever their values
    neutral: ClassVar[dict[str, list[Any]]] = {}  # the values with which each asks for nothing

    def passes(self, name: str, value: Any) -> bool:
        is_neutral = value in self.neutral.get(name, ([], {}))
        return is_neutral or name in self.harmless or name in CACHE_HINTS


class Said(Fields):
    """A message or an item. Clients send an answer back with all that came with it, and from any
    provider, so its other fields pass."""

    __slots__ = ()
    harmless = BOOKKEEPING

    @property
    def is_answer(self) -> bool:
        raise NotImplementedError

    def passes(self, name: str, value: Any) -> bool:
        if self.is_answer:
            return not value or name not in NOT_PASSED_IN_ANSWERS
        return not value or super().passes(name, value)


def to_body(fields: dict[str, Any], type: type[Body]) -> Body:
    try:
        body = convert(fields, type)
    except InvalidInput as error:
        # An image, or a custom tool, is no mistake at OpenAI.
        if (error.param or "").endswith("].type") and (kind := UNKNOWN_KIND.match(error.message)):
            message = f"Sublet takes only text and functions, and {error.param} is {kind[1]}."
            raise InvalidInput(message, param=error.param, code="unsupported_parameter") from None
        raise
    for param in _refused(fields, body):
        raise unsupported(param.removeprefix("."))
    return body


def unsupported(param: str) -> InvalidInput:
    message = f"Sublet does not support the parameter {param!r}. Leave it out."
    return InvalidInput(message, param=param, code="unsupported_parameter")


def _refused(given: Any, read: Any) -> Iterator[str]:
    """The paths of the fields that were given, were not read, and do not pass."""
    if isinstance(read, list) and read and isinstance(read[0], msgspec.Struct):
        for index, pair in enumerate(zip(given, read, strict=True)):
            yield from (f"[{index}]{path}" for path in _refused(*pair))
    elif isinstance(read, msgspec.Struct):
        rules = read if isinstance(read, Fields) else Fields()
        is_answer = isinstance(read, Said) and read.is_answer
        for name, value in given.items():
            if name not in read.__struct_encode_fields__:
                if value is not None and not rules.passes(name, value):
                    yield f".{name[:NAME_CHARS_SHOWN]}"
            elif isinstance(value, list | dict) and not is_answer:
                yield from (f".{name}{path}" for path in _refused(value, getattr(read, name, None)))
