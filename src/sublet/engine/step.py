"""A step as plain data: what a runner is given for each request, and what it gives back."""

from collections.abc import Generator
from typing import Literal, Protocol, TypeVar

import msgspec

from sublet.engine.sampler import SamplingMetadata
from sublet.protocol.sampling import Logprobs

Value = TypeVar("Value")
Work = TypeVar("Work")
StepOutput = TypeVar("StepOutput")
Pass = Generator[None, None, Value]
# A pass and its draws. When it yields "masks", its slices must be given theirs.
RunnerPass = Generator[Literal["masks"] | None, None, Value]


class Averaging(msgspec.Struct, array_like=True):
    """A slice's part in the mean of a text's last states, which is what its head reads."""

    rows: int  # so many of its last tokens count
    total: bytes  # float64: the sum of those in earlier slices, if there were any
    count: int | None  # of them all, if the slice ends the text


class Slice(msgspec.Struct, array_like=True):
    """The tokens of one request that a step computes."""

    tokens: list[int]
    start: int
    blocks: list[int]
    variant: str | None = None
    draw: SamplingMetadata | None = None  # for the next token, if the slice ends what is known
    top_logprobs: int | None = None
    scored: list[int] = []  # known tokens to score: the first follows `tokens[0]`, and so on
    states: dict[int, list[int]] = {}  # as in `Span`, like the next
    is_long: bool = False
    draft_draws: list[SamplingMetadata] = []  # so many of its last tokens are drafted: after each
    masks: list[bytes] | None = None  # a grammar's, for as many of its draws as may be made
    averaging: Averaging | None = None

    @property
    def draws(self) -> list[SamplingMetadata]:
        return [self.draw, *self.draft_draws] if self.draw else []


class Sampled(msgspec.Struct, array_like=True):
    """What a step gives for a slice."""

    tokens: list[int] = []
    logprobs: list[Logprobs] = []  # for each of those, if asked for
    prompt_logprobs: list[Logprobs] = []  # for the slice's `scored`
    finite: bool = True  # False if the weights overflowed for this request
    is_void: bool = False  # its mask was late, or its draft overflowed: it is to be computed again
    vector: bytes = b""  # of an `Averaging`: its next total, or at the end the head's float32


class Text(msgspec.Struct, array_like=True):
    """One that a graph runs whole."""

    tokens: list[int]
    typed_from: int | None = None  # where tokens have the type 1, as the second of a pair does
    pooled_from: int = 0


Texts = list[Text]


class Pooled(msgspec.Struct, array_like=True):
    """What a step gives for some texts."""

    vectors: bytes  # float32, a row for each
    finite: bool = True


class Runner(Protocol[Work, StepOutput]):
    def run(self, work: list[Work], /) -> RunnerPass[list[StepOutput]]:
        """One pass. Neighbouring slices of one variant share its products."""

    def release(self, blocks: list[int]) -> None:
        """Give the memory of these KV blocks back."""


def finish(running: RunnerPass[Value]) -> Value:
    """Run a pass to its end."""
    try:
        while True:
            next(running)
    except StopIteration as end:
        value: Value = end.value
        return value
