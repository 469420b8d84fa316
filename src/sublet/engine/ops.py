"""What a back end gives the model definition. Its weights and activations are its own affair."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from sublet.allocator.cache.swap import Run
from sublet.engine.cache import Span
from sublet.engine.sampler import SamplingMetadata
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Patch
from sublet.models.spec import Activation, Architecture
from sublet.protocol.sampling import Logprobs

# Handles that only the back end that made them can use.
Rows = Any  # activations, a row for each token of the batch
Linear = Any
Norm = Any
Filter = Any
Patches = Any
Segments = Any
Metadata = Any  # a step's AttentionMetadata or StateMetadata, for one cache group
Queue = Any  # the rows that go to one expert, and its weight in each

Gating = Literal["silu", "gelu_tanh", "sigmoid"]


class KvCache(Protocol):
    def metadata(self, spans: Sequence[Span]) -> Sequence[Metadata]:
        """For each of the model's cache groups."""

    def release(self, blocks: Iterable[int]) -> None:
        """Give these blocks' memory back. It is taken again when they are next written."""


class SwapSpace(Protocol):
    """Where all of a worker's caches keep swapped KV. Only the copier's thread uses it."""

    def copy(self, cache: Any, run: Run, saves: bool) -> None:
        """Save the run's blocks or restore them, and wait until that is done."""

    def discard(self) -> None: ...


class HostKvCache(KvCache, Protocol):
    def memory(self, first: int, blocks: int) -> memoryview:
        """The bytes of neighbouring blocks, for swapping to a file."""


@runtime_checkable
class DeviceKvCache(KvCache, Protocol):
    swap: SwapSpace


class Sampler(Protocol):
    def sample(self, draws: Sequence[tuple[Floats, SamplingMetadata]]) -> list[int | None]:
        """A token for each row of logits, or None where they are not finite."""

    def score(self, logits: Floats, token: int, top: int) -> Logprobs: ...


class Ops(Sampler, Protocol):
    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> Linear: ...

    def load_norm(self, name: str, weight: Floats, epsilon: float, offset: float) -> Norm:
        """`offset` is added to its weights, and to those of every patch."""

    def load_filter(self, name: str, weight: Floats, bias: Floats | None) -> Filter: ...

    def load_patches(self, file: PackedFile, patches: dict[str, Patch]) -> Patches: ...

    def kv_cache(self, architecture: Architecture, blocks: int) -> HostKvCache | DeviceKvCache: ...

    def segments(self, runs: Iterable[tuple[int, Patches | None]]) -> Segments:
        """A batch's rows, as counts with the patches that each run of rows uses."""

    def embed(self, tokens: list[int], layer: Linear, segments: Segments, /) -> Rows: ...

    def linear(self, x: Rows, layer: Linear, segments: Segments, /) -> Rows:
        """The model's product once for all rows, then each segment's patch."""

    def norm(self, hidden: Rows, update: Rows | None, norm: Norm, segments: Segments, /) -> Rows:
        """Add `update` to `hidden` in place, and give the sum's RMS norm."""

    def add(self, hidden: Rows, update: Rows, /) -> None: ...

    def norm_heads(
        self, qkv: Rows, column: int, count: int, norm: Norm, segments: Segments, /
    ) -> None:
        """Normalise `count` heads as wide as the norm, from `column` of each row on, in place."""

    def attend(
        self,
        qkv: Rows,
        layer: int,
        metadata: Metadata,
        sinks: Norm | None = None,
        segments: Segments | None = None,
        /,
    ) -> Rows:
        """Apply RoPE, store the keys and values, and attend causally. `qkv` is used up.

        Rows of queries alone attend to what an earlier layer stored there in this pass.
        `sinks` has a score for each head, and needs `segments`. Here and below, `layer`
        counts the layers of the metadata's cache group.
        """

    def convolve(
        self, gated: Rows, filter: Filter, layer: int, metadata: Metadata, segments: Segments, /
    ) -> Rows:
        """A `ShortConv` of each row's thirds, which are used up. It writes the step's states."""

    def delta_rule(
        self,
        x: Rows,
        filter: Filter,
        rate: Norm,
        step: Norm,
        key_heads: int,
        layer: int,
        metadata: Metadata,
        segments: Segments,
        /,
    ) -> Rows:
        """A `DeltaRule` up to its norm. It writes the step's states.

        A row is the convolution's inputs, then each head's b, then each head's a.
        """

    def split_gates(self, qkv: Rows, heads: int, size: int, /) -> tuple[Rows, Rows]:
        """Each of the first heads is followed by its gates. Gives the rows without, and those."""

    def modulate(self, x: Rows, gates: Rows, activation: Gating, /) -> None:
        """Multiply `x` in place by the activation of its gates: one for each column, or for all."""

    def gate(self, gate_up: Rows, activation: Activation, /) -> Rows:
        """The activation of each row's first half, times its second."""

    def select(self, x: Rows, rows: list[int], /) -> Rows: ...

    def scale(self, x: Rows, factor: float, columns: int | None = None, /) -> None:
        """Multiply the rows in place, or only their first columns."""

    def columns(self, x: Rows, spans: list[tuple[int, int]], /) -> Rows:
        """These spans of columns side by side. Each is a start and a count."""

    def scale_by(self, x: Rows, factor: Norm, segments: Segments, /) -> None:
        """Multiply the rows in place by a vector of one weight."""

    def cap(self, x: Rows, limit: float, /) -> None:
        """In place, `limit` tanh(x / `limit`)."""

    def route(
        self, scores: Rows, per_row: int, normalises: bool, factor: float, /
    ) -> list[tuple[int, Queue]]:
        """Queue each row for its best experts. Gives those that have rows, in rising order.

        A weight is `factor` times a softmax of the row's scores: of the chosen ones if
        `normalises`, or else of all.
        """

    def add_expert(
        self,
        hidden: Rows,
        x: Rows,
        queue: Queue,
        gate_up: Linear,
        down: Linear,
        segments: Segments,
        activation: Activation = "silu",
        /,
    ) -> None:
        """Run an MLP once on the queued rows of `x`, and add them, weighted, to `hidden`."""

    def to_host(self, x: Rows) -> Floats: ...
