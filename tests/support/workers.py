"""For tests that play a gateway to a worker's loop, or workers to a dispatcher."""

from msgspec.structs import replace

from sublet.platform.calls.generation import outputs_of
from sublet.platform.calls.stream import Backlog, EncodedInput, Stream
from sublet.protocol.events import Outcome
from sublet.protocol.requests import Add, Generate, Offer, Target, Tenant, encode_input, pack_tokens
from sublet.worker.loop import WorkerLoop
from sublet.worker.native_engine import NativeEngine

PROMPT = [1] * 20


class OneChoice(Generate, frozen=True, kw_only=True, tag="Generate"):
    """An input with its one offer. Its prompt is a list."""

    id: str
    generated: list[int] = []  # noqa: RUF012 (a struct copies its defaults)
    is_suspect: bool = False
    may_decline: bool = False

    def command(self):
        input = encode_input(replace(self, prompt=pack_tokens(self.prompt)))
        terms = {"is_suspect": self.is_suspect, "may_decline": self.may_decline}
        return Add(self.id, input, [Offer(self.id, 0, self.generated, **terms)])


def new_stream(id, max_tokens=30, **needs):
    target = Target(id="t", model="m", tokenizer="", keep_alive_s=1, **needs)
    whose = {"tenant": Tenant(id="a"), "target": target}
    input = Generate(prompt=pack_tokens(PROMPT), max_tokens=max_tokens, **whose)
    return Stream(EncodedInput(id, input), 0, 0, Backlog())


def native_loop(device, artifacts, settings):
    return WorkerLoop(NativeEngine(device, artifacts, settings), artifacts)


def received(session):
    """The next message's outputs, a token each, with their requests' ids."""
    events = session.outbox.get(timeout=60)
    return [(e.id, output) for e in events if isinstance(e, Outcome) for output in outputs_of(e)]
