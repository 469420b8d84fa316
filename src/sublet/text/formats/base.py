"""What every format does: it prepares a template's input, reads answers and writes their grammar.

Most share one frame: a thought, then text, then calls after a marker.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sublet.errors import InvalidInput
from sublet.text.chat import Chat, Json, Message
from sublet.text.formats.history import with_objects
from sublet.text.reader import Reader, Reading
from sublet.text.rules import Rules, either, quoted


class Unenforceable(Exception):
    """Of a tool's schema, with the cause."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """Calls are written as opener, begin, the calls with `between` between them, and end."""

    name: str
    openers: tuple[str, ...]  # the first is the one that we write; "" opens only a whole answer
    begin: str = ""
    between: str = ""
    end: str = ""
    head: str = "%s"  # of a call, before its arguments
    tail: str = ""
    inner: tuple[str, ...] = ()  # the markers that may follow an opener
    prompt_markers: tuple[str, ...] = ()  # those that only the template writes
    end_markers: tuple[str, ...] = ()  # with which a model waits for results
    frames_text: bool = False  # so that it is needed without tools too

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (*self.openers, *self.inner) if marker]

    # The prompt.

    def history(self, messages: list[Message], template: str) -> list[Message]:
        return list(map(with_objects, messages))

    def shown(self, tools: list[Json], template: str, plain: Callable[[Any], Any]) -> list[Json]:
        """The tools as the template needs them. `plain` hides the control tokens in a text."""
        return tools

    def effort(self, effort: str, thinks: bool) -> Json:
        """The template's variables for it. `thinks` says that the model has markers for thought."""
        if effort != "none" and not thinks:
            message = "This model does not reason. Leave the reasoning effort out."
            raise InvalidInput(message, param="reasoning_effort", code="unsupported_parameter")
        return {"enable_thinking": effort != "none", "reasoning_effort": effort}

    def framed(self, calls: Iterable[tuple[str, str]]) -> str:
        """From names and written arguments."""
        written = (self.head % name + arguments + self.tail for name, arguments in calls)
        return self.openers[0] + self.begin + self.between.join(written) + self.end

    # The answer.

    def types(self, chat: Chat) -> dict[str, dict[str, frozenset[str]]]:
        """For `Layout.types`."""
        return {}

    def read(self, reader: Reader) -> Reading[None]:
        thinking = reader.layout.thinking
        is_fresh = not reader.layout.continues  # else a space may part two words of a thought
        space = (yield from reader.skip()) if is_fresh and (thinking or self.openers) else ""
        if thinking and ((yield from reader.take([thinking.head])) or reader.is_thinking):
            reader.is_thinking = True
            if is_fresh:
                yield from reader.skip()
            yield from reader.copy("reasoning", [thinking.closer])
            reader.is_thinking, space = False, ""
            yield from reader.skip()
        if is_fresh and "" in self.openers and reader.text.startswith("{"):
            yield from self._read_calls(reader, "")
        else:
            reader.text = space + reader.text
        openers = [opener for opener in self.openers if opener]
        while opener := (yield from reader.copy("text", openers if reader.may_call else [])):
            yield from self._read_calls(reader, opener)

    @property
    def fillers(self) -> list[str]:
        """What may stand before a call and between two."""
        return ["[", "]", ",", ";", *self.markers]

    def read_call(self, reader: Reader, is_announced: bool) -> Reading[str | None]:
        """None for a call. Else what it has read in vain."""
        raise NotImplementedError

    def _read_calls(self, reader: Reader, opener: str) -> Reading[None]:
        """What turns out to be no call of a known tool is text, unless it was only cut short."""
        unused, source, calls = opener, None, reader.calls
        while source is None and reader.attempt():
            unused += yield from reader.skip(self.fillers)
            reader.drop_cut(self.markers)
            source = yield from self.read_call(reader, bool(opener or reader.calls))
            unused = "" if source is None else unused + source
        if reader.calls > calls and not source:  # the end of the calls, and maybe of a false start
            starts = [at for each in self.openers if each and (at := unused.find(each)) >= 0]
            unused = unused[min(starts) :] if starts and reader.text else ""
        if not (reader.is_cut and opener):
            reader.emit("text", unused)

    # The grammar.

    def arguments(self, rules: Rules, schema: Json, is_strict: bool) -> str:
        """What stands between a call's head and its tail."""
        return rules.json(schema, is_strict)

    def start(self, rules: Rules, chat: Chat, arguments: dict[str, str], answer: str | None) -> str:
        """A whole answer, from each allowed tool's `arguments` and the rule of a JSON `answer`."""
        bodies = [answer] if answer else []
        if arguments:
            each = [f"{rules.literal(self.head % name)} {rule}" for name, rule in arguments.items()]
            call = rules.rule(f"{either(each)} {rules.literal(self.tail)}")
            more = f"({rules.literal(self.between)} {call})*" if chat.parallel_calls else ""
            calls = rules.rule(f"{call} {more} {rules.literal(self.end)}")
            if answer or chat.must_call:
                bodies.append(f"{rules.literal(self.openers[0] + self.begin)} {calls}")
            else:
                bodies = self._text_or_calls(rules, calls)
        return f"{rules.thought()} {either(bodies)}"

    def _text_or_calls(self, rules: Rules, calls: str) -> list[str]:
        thinking = rules.layout.thinking
        starts = ([thinking.head] if thinking else []) + (["{"] if "" in self.openers else [])
        unlike = rf" & ~(/\s*/ {either(list(map(quoted, starts)))} ANY)" if starts else ""
        text = rules.terminal(f"ANY{unlike}")
        bodies = [f"{text}?"]
        for opener in self.openers:
            begin = "" if opener and self.begin.endswith(opener) else self.begin
            opened = rules.through(text, opener) if opener else ""
            bodies.append(f"{opened} {rules.literal(begin)} {calls}")
        return bodies
