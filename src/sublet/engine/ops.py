"""What a back end gives the model definition. Its weights and activations are its own affair."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from sublet.allocator.cache.swap import Run
from sublet.engine.cache import Span
from sublet.engine.sampler import Draw, Scoring
from sublet.engine.step import Pass
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Patch
from sublet.models.spec import Activation, Architecture, Experts
from sublet.protocol.sampling import Logprobs

# Handles that only the back end that made them can use.
Rows = Any  # activations, a row for each token of the batch
Linear = Any
Norm = Any
Filter = Any
Patches = Any
Segments = Any
Metadata = Any  # a step's AttentionMetadata or StateMetadata, for one cache group
Mixture = Any  # a layer's experts
Indices = Any  # a list of integers, or a back end's copy of one

Gating = Literal["silu", "gelu_tanh", "sigmoid"]


class ForwardInputs(NamedTuple):
    """A pass, as plain data. Each list but `tokens` has an entry for each sequence."""

    tokens: list[int]
    spans: list[Span]
    variants: list[Patches | None]
    wanted: list[list[int]]  # its rows of the batch that need logits


class ForwardBatch(NamedTuple):
    """The same, as the back end's operations take it."""

    tokens: Indices
    segments: Segments
    metadata: Sequence[Metadata]  # for each cache group
    wanted_rows: Indices
    wanted_segments: Segments


Forward = Callable[[ForwardBatch], Pass[Rows]]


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


class Ops(Protocol):
    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> Linear: ...

    def load_norm(self, name: str, weight: Floats, epsilon: float, offset: float) -> Norm:
        """`offset` is added to its weights, and to those of every patch."""

    def load_filter(self, name: str, weight: Floats, bias: Floats | None) -> Filter: ...

    def load_experts(
        self, spec: Experts, mlps: list[tuple[Linear, Linear]], factors: Norm | None = None
    ) -> Mixture:
        """Each expert's `gate_up` and `down`, and perhaps a further factor of its weights."""

    def load_patches(self, file: PackedFile, patches: dict[str, Patch]) -> Patches: ...

    def kv_cache(self, architecture: Architecture, blocks: int) -> HostKvCache | DeviceKvCache: ...

    def forward(self, model: Forward, cache: Any, inputs: ForwardInputs) -> Pass[Rows]:
        """The wanted rows' logits, and maybe spare rows and columns after them.

        A back end may replay what `model` did for an earlier batch on this cache, and not call it.
        """

    def segments(self, runs: Iterable[tuple[int, Patches | None]]) -> Segments:
        """A batch's rows, as counts with the patches that each run of rows uses."""

    def embed(self, tokens: Indices, layer: Linear, segments: Segments, /) -> Rows: ...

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

    def select(self, x: Rows, rows: Indices, /) -> Rows: ...

    def scale(self, x: Rows, factor: float, columns: int | None = None, /) -> None:
        """Multiply the rows in place, or only their first columns."""

    def columns(self, x: Rows, spans: list[tuple[int, int]], /) -> Rows:
        """These spans of columns side by side. Each is a start and a count."""

    def scale_by(self, x: Rows, factor: Norm, segments: Segments, /) -> None:
        """Multiply the rows in place by a vector of one weight."""

    def cap(self, x: Rows, limit: float, /) -> None:
        """In place, `limit` tanh(x / `limit`)."""

    def add_experts(
        self,
        hidden: Rows,
        x: Rows,
        scores: Rows,
        mixture: Mixture,
        factor: float,
        segments: Segments,
        /,
    ) -> Pass[None]:
        """Run each row of `x` through its best experts, and add them, weighted, to `hidden`.

        A weight is `factor` times a softmax of the row's scores: of the chosen ones if the spec is
        `normalised`, or else of all.
        """

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> list[int | None]:
        """A token for each draw, or None where its logits are not finite."""

    def score(self, logits: Rows, scorings: Sequence[Scoring]) -> list[Logprobs]:
        """A log-probability is NaN where its logits are not finite."""

    def to_host(self, x: Rows) -> Floats: ...
