"""A step as plain data: what a runner is given for each request, and what it gives back."""

from collections.abc import Generator
from typing import Protocol, TypeVar

import msgspec

from sublet.engine.sampler import SamplingMetadata
from sublet.protocol.sampling import Logprobs

Value = TypeVar("Value")
Work = TypeVar("Work")
StepOutput = TypeVar("StepOutput")
Pass = Generator[None, None, Value]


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


class Sampled(msgspec.Struct, array_like=True):
    """What a step gives for a slice."""

    tokens: list[int] = []
    logprobs: list[Logprobs] = []  # for each of those, if asked for
    prompt_logprobs: list[Logprobs] = []  # for the slice's `scored`
    finite: bool = True  # False if the weights overflowed for this request


Texts = list[list[int]]  # to embed, each as its tokens


class Pooled(msgspec.Struct, array_like=True):
    """What a step gives for some texts."""

    vectors: bytes  # float32, a row for each
    finite: bool = True


class Runner(Protocol[Work, StepOutput]):
    def run(self, work: list[Work], /) -> Pass[list[StepOutput]]:
        """One pass. Neighbouring slices of one variant share its products."""

    def release(self, blocks: list[int]) -> None:
        """Give the memory of these KV blocks back."""


def finish(running: Pass[Value]) -> Value:
    """Run a pass to its end."""
    try:
        while True:
            next(running)
    except StopIteration as end:
        value: Value = end.value
        return value
