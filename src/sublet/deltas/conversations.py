"""A tenant's calibration file: a conversation on each line, as fine-tuning services take them."""

import codecs
import json
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files

Conversation = list[dict[str, Any]]

MOST_USED = 4096  # more conversations than any calibration takes
ROLES = {"developer": "system", "human": "user", "gpt": "assistant"}  # other names for them
EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}, ...]}'


class SamplePart(msgspec.Struct):
    text: str


class Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"  # as OpenAI writes them, or as transformers does


class SampleToolCall(msgspec.Struct):
    function: Function
    id: str = ""

    def for_chat(self) -> dict[str, Any]:
        name, arguments = self.function.name, self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return {"id": self.id, "type": "function", "function": {"name": name, "arguments": text}}


class Message(msgspec.Struct):
    role: str
    content: str | list[SamplePart] | None = None
    tool_calls: list[SampleToolCall] | None = None
    tool_call_id: str = ""
    name: str | None = None

    def for_chat(self) -> dict[str, Any]:
        """As a call to the server would have it."""
        role, content = self.role.strip().lower(), self.content or ""
        message: dict[str, Any] = {
            "role": ROLES.get(role, role),
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        }
        if self.name:
            message["name"] = self.name
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id
        elif self.tool_calls:
            message["tool_calls"] = [call.for_chat() for call in self.tool_calls]
        return message


class Line(msgspec.Struct):
    messages: list[Message]


def read_conversations(path: Path) -> list[tuple[int, Conversation]]:
    """Distinct conversations with their line numbers. Every line is checked.

    They are shuffled, by their hashes, as a file is often sorted by task.
    """
    if path.stat().st_size > limits.MAX_CALIBRATION_BYTES:
        raise refusal(
            f"is larger than the limit of {limits.MAX_CALIBRATION_BYTES // limits.MIB} MiB. "
            "A few hundred conversations are enough"
        )
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    try:
        data = data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise refusal("is not Unicode. Save it as UTF-8", number) from None
    # As bytes, since a string would also split at the separators that JSON allows in its strings.
    lines = [line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines()]
    numbers: dict[int, int] = {}
    for number, line in enumerate(lines, 1):
        if line:
            numbers.setdefault(
                xxhash.xxh3_64_intdigest(repr(_parse(line, number)).encode()), number
            )
    if not numbers:
        raise refusal(f"has no conversations. Each line should be like {EXAMPLE}")
    chosen = [numbers[key] for key in sorted(numbers)[:MOST_USED]]
    return [(number, _parse(lines[number - 1], number)) for number in chosen]


def refusal(cause: str, line_number: int | None = None) -> InvalidInput:
    place = f"Line {line_number} of the" if line_number else "The"
    return InvalidInput(f"{place} calibration file {cause}.", param="calibration")


def _parse(line: bytes, number: int) -> Conversation:
    if len(line) > limits.MAX_CALIBRATION_LINE_BYTES:
        raise refusal(f"is longer than {limits.MAX_CALIBRATION_LINE_BYTES:,} bytes", number)
    try:
        messages = msgspec.json.decode(line, type=Line).messages
    except (msgspec.DecodeError, RecursionError) as error:
        raise refusal(f"is not like {EXAMPLE}: {error}", number) from None
    if len(messages) > limits.MAX_MESSAGES:
        raise refusal(f"has more than {limits.MAX_MESSAGES} messages", number)
    calls = [call for message in messages for call in message.tool_calls or ()]
    if files.json_depth([call.function.arguments for call in calls]) > limits.MAX_JSON_DEPTH:
        raise refusal(f"is nested more than {limits.MAX_JSON_DEPTH} levels deep", number)
    if any(message.content is None and not message.tool_calls for message in messages):
        raise refusal("has a message with neither content nor tool_calls", number)
    if not any(message.content for message in messages):
        raise refusal("has no message with any text", number)
    return [message.for_chat() for message in messages]
