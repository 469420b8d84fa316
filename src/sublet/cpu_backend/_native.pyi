from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sublet.errors import SubletError
from sublet.loader.matrix import Floats, Matrix
from sublet.models.rope import Rotation

class Misfit(SubletError, ValueError):
    """Shapes or indices that do not fit each other."""

def instruction_sets() -> list[str]: ...

class Linear:
    def __init__(
        self, name: str, matrix: Matrix, bias: Floats | None, rounds: bool = False
    ) -> None: ...
    def delegate(
        self,
        staging: NDArray[np.uint8],
        rounds: bool,
        run: Callable[[int], Floats],
        lends: bool,
        least_rows: int,
    ) -> None:
        """`run(rows)` multiplies the staged rows. Its result must last until its next call.

        With `lends`, `linear` may give that very memory.
        """

class Norm:
    def __init__(self, name: str, weight: Floats, epsilon: float, offset: float, /) -> None: ...

class Filter:
    def __init__(self, name: str, weight: Floats, bias: Floats | None) -> None: ...

class Variant:
    def add(
        self,
        param: str,
        terms: Sequence[tuple[int, Matrix, Matrix | None, float, bool]],
        scale: Floats | None,
        bias: Floats | None,
    ) -> None: ...

class Rows:
    def __init__(self, values: Floats, /) -> None: ...
    def numpy(self) -> Floats: ...

class Segments:
    def append(self, rows: int, variant: Variant | None) -> None: ...

class Queue:
    def scale(self, factors: Norm, expert: int, batch: Segments, /) -> None: ...

class AttentionMetadata:
    def __init__(
        self,
        cache: NDArray[np.uint16],
        layers_per_block: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        window: int,
        rotation: Rotation,
        bits: int,
    ) -> None: ...
    def append(self, start: int, rows: int, tables: list[list[int]], is_long: bool, /) -> None: ...

class StateMetadata:
    def __init__(self, cache: NDArray[np.uint16], rows_per_block: int, width: int) -> None: ...
    def append(self, start: int, rows: int, states: list[tuple[int, list[int]]], /) -> None: ...

class Device:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def embed(self, tokens: list[int], layer: Linear, segments: Segments, /) -> Rows: ...
    def linear(self, x: Rows, layer: Linear, segments: Segments, /) -> Rows: ...
    def norm(self, hidden: Rows, update: Rows | None, norm: Norm, segments: Segments) -> Rows: ...
    def add(self, hidden: Rows, update: Rows, /) -> None: ...
    def norm_heads(
        self, qkv: Rows, column: int, count: int, norm: Norm, segments: Segments, /
    ) -> None: ...
    def attend(
        self,
        qkv: Rows,
        layer: int,
        metadata: AttentionMetadata,
        sinks: Norm | None = None,
        segments: Segments | None = None,
        /,
    ) -> Rows: ...
    def convolve(
        self,
        gated: Rows,
        filter: Filter,
        layer: int,
        metadata: StateMetadata,
        segments: Segments,
        /,
    ) -> Rows: ...
    def delta_rule(
        self,
        x: Rows,
        filter: Filter,
        rate: Norm,
        step: Norm,
        key_heads: int,
        layer: int,
        metadata: StateMetadata,
        segments: Segments,
        /,
    ) -> Rows: ...
    def split_gates(self, qkv: Rows, heads: int, size: int, /) -> tuple[Rows, Rows]: ...
    def modulate(self, x: Rows, gates: Rows, activation: str, /) -> None: ...
    def gate(self, gate_up: Rows, activation: str, /) -> Rows: ...
    def select(self, x: Rows, rows: list[int], /) -> Rows: ...
    def scale(self, x: Rows, factor: float, columns: int | None = None) -> None: ...
    def columns(self, x: Rows, spans: list[tuple[int, int]], /) -> Rows: ...
    def scale_by(self, x: Rows, factor: Norm, segments: Segments, /) -> None: ...
    def cap(self, x: Rows, limit: float, /) -> None: ...
    def route(
        self, scores: Rows, per_row: int, normalises: bool, factor: float, /
    ) -> list[tuple[int, Queue]]: ...
    def add_expert(
        self,
        hidden: Rows,
        x: Rows,
        queue: Queue,
        gate_up: Linear,
        down: Linear,
        segments: Segments,
        activation: str = "silu",
        /,
    ) -> None: ...
    def sample_rows(
        self, rows: list[tuple[Floats, float, int, float, float, float]], /
    ) -> list[int]: ...
    def rank(
        self, logits: Floats, token: int, top: int, /
    ) -> tuple[float, list[tuple[int, float]]]: ...
    def burn(self, rounds: int, /) -> float: ...
    def read(self, values: Floats, /) -> float: ...
