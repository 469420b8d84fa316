"""One record of a training set, in any of the trainers' usual formats, as a chat or as text."""

import json
from typing import Any, NamedTuple

import msgspec

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet_client.folders import quoted


class Text(NamedTuple):
    """What was trained on as it is, with no chat template."""

    prompt: str
    completion: str


Conversation = list[dict[str, Any]]
Example = Conversation | Text

ROLES = {  # other names for them
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}, ...]}'


class SamplePart(msgspec.Struct):
    text: str


class Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None  # as OpenAI writes them, or as transformers does


class SampleToolCall(msgspec.Struct):
    function: Function
    id: str | None = None

    def for_chat(self) -> dict[str, Any]:
        arguments = self.function.arguments or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": self.function.name, "arguments": text}
        return {"id": self.id or "", "type": "function", "function": function}


class Message(msgspec.Struct):
    """ShareGPT has `from` and `value` for `role` and `content`."""

    role: str | None = None
    content: str | list[SamplePart] | msgspec.UnsetType | None = msgspec.UNSET
    sender: str | None = msgspec.field(default=None, name="from")
    value: str | msgspec.UnsetType | None = msgspec.UNSET
    tool_calls: list[SampleToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def for_chat(self) -> dict[str, Any]:
        """As a call to the server would have it."""
        if not (role := (self.role or self.sender or "").strip().lower()):
            raise InvalidInput("has a message with neither role nor from")
        if self.content is self.value is msgspec.UNSET and not self.tool_calls:
            raise InvalidInput("has a message with neither content, value nor tool_calls")
        content = self.content or self.value or ""
        message: dict[str, Any] = {
            "role": ROLES.get(role, role),
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        }
        if self.name:
            message["name"] = self.name
        if message["role"] == "tool":
            message["tool_call_id"] = self.tool_call_id or ""
        elif self.tool_calls:
            message["tool_calls"] = [call.for_chat() for call in self.tool_calls]
        return message


class Chat(msgspec.Struct):
    """OpenAI's and ShareGPT's."""

    messages: list[Message] = []
    conversations: list[Message] = []
    conversation: list[Message] = []
    system: Any = None

    def example(self) -> Example:
        return _chat(self.messages or self.conversations or self.conversation, self.system)


class Completion(msgspec.Struct):
    """TRL's, in strings or in messages. Of a preference, the chosen answer counts."""

    prompt: str | list[Message] = ""
    completion: str | list[Message] = ""
    chosen: str | list[Message] = ""
    response: Any = None

    def example(self) -> Example:
        prompt, answer = self.prompt, self.completion or self.chosen or _text(self.response)
        if isinstance(answer, str):
            if isinstance(prompt, str):
                return Text(prompt, answer)
            return _chat(prompt + _turn("assistant", answer))
        if len(answer) > 1 and isinstance(prompt, str):  # the answer repeats the whole chat
            return _chat(answer)
        return _chat((_turn("user", prompt) if isinstance(prompt, str) else prompt) + answer)


class Instruction(msgspec.Struct):
    """Alpaca's, and Dolly's `context` and `response`."""

    instruction: str
    input: str = ""
    context: str = ""
    output: str = ""
    response: str = ""
    system: str = ""
    history: list[tuple[str, str]] = []

    def example(self) -> Example:
        question = "\n\n".join(filter(None, (self.instruction, self.input or self.context)))
        turns = [*self.history, (question, self.output or self.response)]
        messages = [m for q, a in turns for m in _turn("user", q) + _turn("assistant", a)]
        return _chat(messages, self.system)


class Document(msgspec.Struct):
    text: str

    def example(self) -> Example:
        return Text("", self.text)


# By the key that shows it. Of several, the first counts: a chat often has its prompt beside it.
FORMATS: dict[str, type[Chat | Completion | Instruction | Document]] = {
    "messages": Chat,
    "conversations": Chat,
    "conversation": Chat,
    "instruction": Instruction,
    "prompt": Completion,
    "chosen": Completion,
    "text": Document,
}


def from_record(record: object) -> Example | None:
    """None for one with no text, as corpora have. An error's message completes "Line 3 ..."."""
    if files.json_depth(record) > limits.MAX_JSON_DEPTH:
        raise InvalidInput(f"is nested more than {limits.MAX_JSON_DEPTH} levels deep")
    # A table that is saved as JSON has null wherever a row lacks a column.
    given = {k: v for k, v in record.items() if v is not None} if isinstance(record, dict) else {}
    if (key := next((key for key in FORMATS if key in given), None)) is None:
        raise InvalidInput(f"has none of the keys {quoted(FORMATS)}. It could be {EXAMPLE}")
    try:
        example = msgspec.convert(given, FORMATS[key]).example()
        msgspec.json.encode(example)  # finds escapes of half a character
    except msgspec.ValidationError as error:
        raise InvalidInput(f"is not like other records with {key!r}: {error}") from None
    except UnicodeEncodeError:
        raise InvalidInput("has a \\u escape that is half of a character") from None
    return None if isinstance(example, Text) and not "".join(example).strip() else example


def _chat(messages: list[Message], system: object = None) -> Conversation:
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidInput(f"has more than {limits.MAX_MESSAGES} messages")
    chat = [message.for_chat() for message in messages]
    if not any(message["content"] for message in chat):
        raise InvalidInput("has no message with any text")
    if _text(system) and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": system})
    return chat


def _turn(role: str, content: str) -> list[Message]:
    return [Message(role, content)] if content else []


def _text(value: object) -> str:
    """Of a key that other formats use for other things."""
    return value if isinstance(value, str) else ""
