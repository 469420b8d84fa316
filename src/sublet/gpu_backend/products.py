"""A linear layer's product for a whole batch: the model's matrix once, then every segment's patch.

One kernel does them all from tables of jobs. So the LoRAs of a batch take one launch to shrink and
one to expand, whatever their ranks, and its deltas one, whatever their bits.
"""

import struct
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sublet.gpu_backend.kernels import products as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.segments import Segments
from sublet.gpu_backend.weights import Linear, Packed, require
from sublet.models.spec import ROUTER, TABLES

ALIGNMENT = 16  # of the columns that a job reads, so that they are loaded as vectors
ALL_ROWS = 1 << 30
LOOK_UP_TILE = (16, 128)  # rows and columns
# How each layout is multiplied where activations may be rounded. TF32 holds a float16 exactly.
ROUNDED_DOTS = {"f32": "ieee", "bf16": "bf16"} | dict.fromkeys(
    ["f16", "int8", "dense", "sparse"], "tf32"
)


class Tile(NamedTuple):
    height: int  # in the batch's rows
    width: int  # in outputs
    depth: int  # in inputs


SHORT, TALL = Tile(16, 32, 64), Tile(64, 64, 32)


class Job(NamedTuple):
    """A matrix's product with some rows. The kernel reads these fields by their place."""

    address: int
    rows: int
    columns: int
    bits: int
    first: int
    end: int
    x_column: int
    out_column: int
    factor_bits: int
    adds: bool


class Launch(NamedTuple):
    jobs: Tensor
    layout: str
    tile: Tile
    outputs: int  # of the widest job


class Plan(NamedTuple):
    """A batch's patches at one layer, in rounds within which no two jobs write the same output."""

    outputs: int
    ranks: int  # the columns between shrinking and expanding
    dense: list[Launch]
    shrinks: list[Launch]
    expands: list[Launch]


def _job(
    matrix: Packed,
    rows: tuple[int, int],
    columns: tuple[int, int] = (0, 0),
    factor: float = 1.0,
    adds: bool = False,
) -> Job:
    (factor_bits,) = struct.unpack("i", np.float32(factor).tobytes())
    return Job(*matrix[:4], *rows, *columns, factor_bits, adds)


class Products:
    def __init__(self, runtime: Runtime, rounds: bool) -> None:
        self._runtime = runtime
        self._rounds = rounds

    def load(self, name: str, matrix: Packed, bias: Tensor | None) -> Linear:
        self.compile(matrix.layout, self._rounds_at(name), looks_up=name.endswith(TABLES))
        return Linear(name, matrix, bias, self._runtime.send([_job(matrix, (0, ALL_ROWS))]))

    def compile(self, layout: str, rounds: bool, looks_up: bool) -> None:
        def multiply() -> None:
            x, jobs = runtime.empty(0, ALIGNMENT), runtime.empty(0, dtype=torch.int64)
            for tile in {_tile(layout, rounds, rows) for rows in (1, ALL_ROWS)}:
                _launch(Launch(jobs, layout, tile, 0), x, x, rounds)

        runtime = self._runtime
        runtime.compile((layout, rounds), multiply)
        if looks_up:
            nothing = Packed(0, 0, 0, 0, layout, runtime.empty(0))
            runtime.compile(layout, lambda: self._look_up(nothing, []))

    def linear(self, x: Tensor, layer: Linear, segments: Segments) -> Tensor:
        matrix, count, rounds = layer.matrix, segments.rows, self._rounds_at(layer.name)
        require(
            x.shape == (count, matrix.columns), "the rows do not fit the layer and the segments"
        )
        if layer.name not in segments.plans:
            segments.plans[layer.name] = self._plan(layer, segments, rounds)
        plan: Plan = segments.plans[layer.name]
        out = self._runtime.empty(count, max(matrix.rows, plan.outputs))
        if plan.outputs > matrix.rows:
            out[:, matrix.rows :] = 0
        if spare := -matrix.columns % ALIGNMENT:
            x = torch.nn.functional.pad(x, (0, spare))
        x, tile = x.contiguous(), _tile(matrix.layout, rounds, count)
        tiles = -(-count // tile.height)
        _launch(Launch(layer.job, matrix.layout, tile, matrix.rows), x, out, rounds, tiles)
        for launch in plan.dense:
            _launch(launch, x, out, rounds)
        if plan.ranks:
            shrunk = x.new_zeros(count, plan.ranks)
            for launch in plan.shrinks:
                _launch(launch, x, shrunk, rounds)
            for launch in plan.expands:
                _launch(launch, shrunk, out, rounds)
        for first, end, patch in segments.patched(layer.name):
            if patch.scale is not None:
                out[first:end, : len(patch.scale)].mul_(patch.scale)
            if patch.bias is not None:
                out[first:end, : len(patch.bias)].add_(patch.bias)
        if layer.bias is not None:
            out[:, : len(layer.bias)].add_(layer.bias)
        return out

    def embed(self, tokens: list[int], layer: Linear, segments: Segments) -> Tensor:
        require(len(tokens) == segments.rows, "the segments do not cover the tokens")
        ids, limits = np.array(tokens, np.int64), np.full(len(tokens), layer.matrix.rows)
        patched = list(segments.patched(layer.name))
        for first, end, patch in patched:
            patch.check(layer)
            limits[first:end] = max([layer.matrix.rows, *(term.end for term in patch.terms)])
        require(((ids >= 0) & (ids < limits)).all(), "a token lies outside the vocabulary")
        out, send = self._look_up(layer.matrix, tokens), self._runtime.send
        for first, end, patch in patched:
            own, rows = ids[first:end], out[first:end]
            for term in patch.terms:
                (inside,) = np.nonzero((own >= term.start) & (own < term.end))
                if not len(inside):
                    continue
                change = self._look_up(term.matrix, own[inside] - term.start) * term.factor
                if term.down:
                    change = change @ self._look_up(term.down, range(term.down.rows))
                (rows.index_copy_ if term.replaces else rows.index_add_)(0, send(inside), change)
            if patch.scale is not None:
                (inside,) = np.nonzero(own < len(patch.scale))
                rows[send(inside)] *= patch.scale[send(own[inside])][:, None]
        return out

    def _look_up(self, matrix: Packed, rows: ArrayLike) -> Tensor:
        indices = self._runtime.send(rows)
        out = self._runtime.empty(len(indices), matrix.columns)
        grid = tuple(-(-size // tile) for size, tile in zip(out.shape, LOOK_UP_TILE, strict=True))
        kernels.look_up[grid](indices, out, len(out), *matrix[:4], matrix.layout, *LOOK_UP_TILE)
        return out

    def _plan(self, layer: Linear, segments: Segments, rounds: bool) -> Plan:
        dense, shrinks, expands = (defaultdict[str, list[Job]](list) for _ in range(3))
        outputs = ranks = 0
        for first, end, patch in segments.patched(layer.name):
            patch.check(layer)
            rows, column = (first, end), 0
            for start, matrix, down, factor, replaces in patch.terms:
                job = _job(matrix, rows, (column, start), factor, not replaces)
                (expands if down else dense)[matrix.layout].append(job)
                if down:
                    shrinks[down.layout].append(_job(down, rows, (0, column)))
                    column += down.rows + -down.rows % ALIGNMENT
                outputs, ranks = max(outputs, start + matrix.rows), max(ranks, column)

        def launch(layout: str, jobs: list[Job]) -> Launch:
            tile = _tile(layout, rounds, max(job.end - job.first for job in jobs))
            table = [
                job._replace(first=first)
                for job in jobs
                for first in range(job.first, job.end, tile.height)
            ]
            return Launch(self._runtime.send(table), layout, tile, max(job.rows for job in jobs))

        launches = ([launch(*item) for item in one.items()] for one in (dense, shrinks, expands))
        return Plan(outputs, ranks, *launches)

    def _rounds_at(self, param: str) -> bool:
        # A router's rounding would send tokens to other experts.
        return self._rounds and not param.endswith(ROUTER)


def dot(layout: str, rounds: bool) -> str:
    return ROUNDED_DOTS[layout] if rounds else "ieee"


def _tile(layout: str, rounds: bool, rows: int) -> Tile:
    """Only tensor cores are fast enough to need a tile that reuses more of what it reads."""
    return TALL if dot(layout, rounds) != "ieee" and rows > 2 * SHORT.height else SHORT


def _launch(launch: Launch, x: Tensor, out: Tensor, rounds: bool, tiles: int = 1) -> None:
    jobs, layout, tile, outputs = launch
    grid = (len(jobs) * tiles, -(-outputs // tile.width))
    kernels.multiply[grid](
        jobs, x, out, len(x), tiles, x.shape[1], out.shape[1], layout, dot(layout, rounds), *tile
    )
