"""gpt-oss's answers: messages, each with a header that says what it is. A call ends the answer.

<|channel|>analysis<|message|>I need the weather.<|end|><|start|>assistant
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Nice"}<|call|>
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Json, Message
from sublet.text.formats.base import Format
from sublet.text.formats.history import one_call_a_turn
from sublet.text.reader import Kind, Nesting, Reader, Reading
from sublet.text.rules import Rules, either

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, CALL = "<|constrain|>", "<|call|>"
NEXT = f"{START}assistant"
RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # the model knows three


class Harmony(Format):
    def history(self, messages: list[Message], template: str) -> list[Message]:
        """The template drops every system message but the first, and every call but the first."""
        rules = [message["content"] for message in messages if message["role"] == "system"]
        turns = [{"role": "system", "content": "\n\n".join(rules)}] if rules else []
        for message in one_call_a_turn([each for each in messages if each["role"] != "system"]):
            if "tool_calls" in message and message["content"] and "thinking" in message:
                thought = f"{message['thinking']}\n\n{message['content']}"  # it takes only one
                message = message | {"thinking": thought, "content": ""}
            turns.append(message)
        return turns

    def shown(self, tools: list[Json], template: str, plain: Callable[[Any], Any]) -> list[Json]:
        """The template fails without a description."""
        if tools and "tools" not in template:
            raise InvalidInput("This model's chat template shows it no tools.", param="tools")
        for tool in tools:
            tool["function"].setdefault("description", "")
        return tools

    def effort(self, effort: str, thinks: bool) -> Json:
        if effort == "none":
            message = "This model always reasons. Its least effort is 'low'."
            raise InvalidInput(message, param="reasoning_effort", code="unsupported_parameter")
        return {"reasoning_effort": EFFORTS.get(effort, effort)}

    def read(self, reader: Reader) -> Reading[None]:
        space = yield from reader.skip()
        if not (yield from reader.peek([CHANNEL, MESSAGE, "to="])):  # it was tuned to do without
            reader.text = space + reader.text
            yield from _read_body(reader, "text")
        seen: set[Kind] = set()
        while reader.text or not reader.finish:
            parts: list[str] = []
            if not (yield from reader.until([MESSAGE] if reader.may_call else [], parts.append)):
                reader.emit("text", "" if reader.is_cut else "".join(parts))
                return
            reader.attempt()
            header = "".join(parts)
            recipient = RECIPIENT.search(header)
            if recipient and recipient[1] in reader.layout.tools:
                yield from _read_call(reader, recipient[1])
                continue
            is_thought = f"{CHANNEL}analysis" in header and not recipient
            kind: Kind = "reasoning" if is_thought else "text"
            reader.emit(kind, "\n\n" if kind in seen else "")
            seen.add(kind)
            if reader.layout.grammar and f"{CHANNEL}final" in header:  # its strings may hold END
                yield from reader.copy(kind, [])
            else:
                yield from _read_body(reader, kind)

    def start(self, rules: Rules, chat: Chat, arguments: dict[str, str], answer: str | None) -> str:
        literal = rules.literal
        rest = rules.rule(f"{literal(MESSAGE)} {rules.through('ANY', END)} {literal(NEXT)}")
        as_json = either([literal(f" {CONSTRAIN}json"), literal(f"{CONSTRAIN}json"), '" json"'])
        to_body = rules.rule(f"{as_json}? {literal(MESSAGE)}")
        bodies = []
        for name, rule in arguments.items():
            recipient, channel = f" to=functions.{name}", f"{CHANNEL}commentary"
            header = either([literal(channel + recipient), literal(recipient + channel)])
            bodies.append(f"{header} {to_body} {rule}")
        if not answer and not chat.must_call:
            bodies = [f"({literal(f'{CHANNEL}commentary')} {rest})? {either(bodies)}"]
        if not chat.must_call:
            bodies.append(f"{literal(f'{CHANNEL}final')} {to_body} {answer or 'ANY?'}")
        return f"({literal(f'{CHANNEL}analysis')} {rest})? {either(bodies)}"


def _read_call(reader: Reader, name: str) -> Reading[None]:
    reader.open(name)
    yield from reader.skip()
    if reader.text.startswith("{"):
        yield from reader.scan(Nesting(), 0, kind="arguments")
        yield from reader.skip()
    elif not reader.is_cut and (not reader.text or (yield from reader.peek([END, CALL]))):
        reader.emit("arguments", "{}")
    yield from _read_body(reader, "arguments")


def _read_body(reader: Reader, kind: Kind) -> Reading[None]:
    """To the start of the next message. An end that none follows was only spelled in the text."""
    emit = functools.partial(reader.emit, kind)
    while True:
        reader.is_thinking = kind == "reasoning"
        end = yield from reader.until([END, CALL] if reader.step() else [], emit)
        reader.is_thinking = False
        space = yield from reader.skip()
        if (yield from reader.take([NEXT, START])) or not reader.text:
            return
        if (yield from reader.peek([CHANNEL])):
            return
        emit(end + space)


HARMONY = Harmony(
    name="harmony",
    openers=(),
    inner=(START, CHANNEL, MESSAGE, END, CONSTRAIN, CALL),
    end_markers=(CALL, "<|return|>"),
    frames_text=True,
)
