"""What a worker tells a gateway in a session: what became of each request, and its own load."""

from typing import Literal

import msgspec

from sublet import errors
from sublet.protocol.sampling import Logprobs

Reason = Literal["stop", "length", "cancelled", "error"]


class Start(msgspec.Struct, frozen=True):
    cold: bool
    queue_ms: float
    load_ms: float
    prefill_ms: float
    cached_tokens: int = 0  # for the bill, in case this worker never sends a `Finish`


class Failure(msgspec.Struct, frozen=True):
    kind: str  # a class in sublet.errors
    message: str
    code: str
    retry_after_s: float | None = None

    @classmethod
    def of(cls, error: errors.SubletError) -> "Failure":
        return cls(type(error).__name__, error.message, error.code, error.retry_after_s)

    def error(self) -> errors.SubletError:
        kind: type[errors.SubletError] = getattr(errors, self.kind, errors.SubletError)
        return kind(self.message, code=self.code, retry_after_s=self.retry_after_s)


class Finish(msgspec.Struct, frozen=True):
    reason: Reason
    input_tokens: int = 0  # of the prompt, as far as work got; includes the cached ones
    cached_tokens: int = 0
    output_tokens: int = 0  # that this worker sent; includes an end token or a stop string
    failure: Failure | None = None  # when the reason is "error"
    slo_met: bool = False
    stop_reason: str | int | None = None  # the caller's stop string or stop token that ended it


class Token(msgspec.Struct, array_like=True, gc=False):
    id: int
    text: str = ""  # what became final with it: never part of a character or of a stop string
    text_offset: int = 0  # characters of the answer before its own
    logprobs: Logprobs | None = None


class Generated(msgspec.Struct, tag=True, omit_defaults=True):
    """The tokens that one step added to an answer."""

    id: str
    tokens: list[Token]
    start: Start | None = None  # with the first
    prompt_logprobs: list[Logprobs] = []  # with `start`: for each prompt token but the first
    finish: Finish | None = None  # with the last
    is_late: bool = False


class Embedded(msgspec.Struct, tag=True):
    id: str
    vectors: bytes  # float32, a row for each text
    start: Start
    finish: Finish


class Aborted(msgspec.Struct, tag=True):
    """It was cancelled, refused, or failed."""

    id: str
    finish: Finish


class Declined(msgspec.Struct, tag=True):
    """It was not taken, or has been sent away. Its gateway offers it elsewhere."""

    id: str
    harm_s: float  # how late keeping it would have made somebody


class OnTrial(msgspec.Struct, tag=True):
    """It is suspected of crashing workers, and runs alone from now on."""

    id: str


class LoadReport(msgspec.Struct, kw_only=True, tag=True):
    """What a worker tells its gateways whenever it has changed."""

    device: str
    requests: int = 0
    load: float = 0.0  # at 1, its waiting prompts and a step for everybody take a token's SLO
    spare: int = 0  # further requests that it could take with little slowing of the others
    places: int = 1 << 30  # and that it could run at all, rather than queue
    models: dict[str, int] = {}  # those in memory, with their requests
    is_draining: bool = False

    @property
    def is_full(self) -> bool:
        return self.places <= 0


Outcome = Generated | Embedded | Aborted
RequestEvent = Outcome | Declined | OnTrial
Event = RequestEvent | LoadReport


def is_last(event: RequestEvent) -> bool:
    """Whether the worker has let go of the request."""
    if isinstance(event, Generated):
        return event.finish is not None
    return not isinstance(event, OnTrial)
