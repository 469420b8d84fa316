"""What a back end gives the model definition. Its weights and activations are its own affair."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from sublet.allocator.cache.swap import Run
from sublet.engine.sampler import SamplingMetadata
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Patch
from sublet.models.spec import Architecture
from sublet.protocol.sampling import Logprobs

# Handles that only the back end that made them can use.
Rows = Any  # activations, a row for each token of the batch
Site = Any
Norm = Any
Patches = Any
Segments = Any
Paging = Any
Queue = Any  # the rows that go to one expert, and its weight in each


class Span(NamedTuple):
    """Neighbouring rows of a batch that continue one sequence."""

    start: int
    rows: int
    blocks: list[int]


class KvCache(Protocol):
    def paging(self, spans: Iterable[Span]) -> Paging: ...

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
    def load_site(self, name: str, matrix: Matrix, bias: Floats | None) -> Site: ...

    def load_norm(self, name: str, weight: Floats, epsilon: float) -> Norm: ...

    def load_patches(self, file: PackedFile, patches: dict[str, Patch]) -> Patches: ...

    def kv_cache(self, architecture: Architecture, blocks: int) -> HostKvCache | DeviceKvCache: ...

    def segments(self, runs: Iterable[tuple[int, Patches | None]]) -> Segments:
        """A batch's rows, as counts with the patches that each run of rows uses."""

    def embed(self, tokens: list[int], site: Site, segments: Segments, /) -> Rows: ...

    def linear(self, x: Rows, site: Site, segments: Segments, /) -> Rows:
        """The model's product once for all rows, then each segment's patch."""

    def norm(self, hidden: Rows, update: Rows | None, norm: Norm, segments: Segments, /) -> Rows:
        """Add `update` to `hidden` in place, and give the sum's RMS norm."""

    def norm_heads(
        self, qkv: Rows, first: int, count: int, norm: Norm, segments: Segments, /
    ) -> None:
        """Normalise some of each row's heads in place."""

    def attend(self, qkv: Rows, layer: int, window: int, paging: Paging, /) -> Rows:
        """Apply RoPE, store the keys and values, and attend causally. `qkv` is used up."""

    def gate(self, gate_up: Rows, /) -> Rows:
        """SiLU of each row's first half, times its second."""

    def select(self, x: Rows, rows: list[int], /) -> Rows: ...

    def scale(self, x: Rows, factor: float, columns: int | None = None, /) -> None:
        """Multiply the rows in place, or only their first columns."""

    def route(
        self, scores: Rows, per_row: int, normalises: bool, factor: float, /
    ) -> list[tuple[int, Queue]]:
        """Queue each row for its best experts. Gives those that have rows, in rising order.

        A weight is `factor` times a softmax of the row's scores: of the chosen ones if
        `normalises`, or else of all.
        """

    def add_expert(
        self, hidden: Rows, x: Rows, queue: Queue, gate_up: Site, down: Site, segments: Segments, /
    ) -> None:
        """Run an MLP once on the queued rows of `x`, and add them, weighted, to `hidden`."""

    def to_host(self, x: Rows) -> Floats: ...
