"""A linear layer's product for a whole batch: the model's matrix once, then every tile's patch.

The LoRAs of a batch take one launch to shrink and one to expand, whatever their ranks, and its
deltas one, whatever their bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv  # type: ignore[import-untyped]

from sublet.gpu_backend.kernels import products as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.segments import SHORT, TALL, Segments, height_for
from sublet.gpu_backend.tables import ALIGNMENT, Need, Sort
from sublet.gpu_backend.weights import ROW_MAJOR, Linear, Packed, require


class Tile(NamedTuple):
    height: int  # in the batch's rows
    width: int  # in outputs
    depth: int  # in inputs
    warps: int = 4
    stages: int = 3

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# Only tensor cores are fast enough to need a tile that reuses more of what it reads.
EXACT_TILE = Tile(SHORT, 32, 64)
MODEL_TILES = {SHORT: Tile(SHORT, 64, 128), TALL: Tile(TALL, 128, 64)}
PATCH_TILES = {
    ("dense", SHORT): Tile(SHORT, 32, 64),
    ("dense", TALL): Tile(TALL, 64, 32),
    ("shrink", SHORT): Tile(SHORT, 16, 128),
    ("shrink", TALL): Tile(TALL, 16, 64),
    ("expand", SHORT): Tile(SHORT, 256, 16),
    ("expand", TALL): Tile(TALL, 64, 16),
}
VECTOR_TILE = (SHORT, 256)
# A narrow product's inputs are split, so that it fills the GPU.
MOST_PARTS = {SHORT: 16, TALL: 4}
LEAST_PART_COLUMNS = 256


def dot(layout: str, rounds: bool) -> str:
    """TF32 holds a float16 exactly."""
    return "ieee" if not rounds else "tf32" if layout in ("f32", "f16") else "bf16"


class Products:
    def __init__(self, runtime: Runtime, rounds: bool) -> None:
        """`rounds` lets tensor cores multiply, which take fewer bits than float32 has."""
        self._runtime, self._rounds = runtime, rounds
        self.operand = torch.bfloat16 if rounds else torch.float32

    def linear(self, x: Tensor, layer: Linear, segments: Segments) -> Tensor:
        matrix, needs = layer.matrix, segments.plan.get(layer.name, [])
        fits = x.shape == (segments.size.rows, matrix.columns)
        require(fits, "the rows do not fit the layer and the segments")
        inputs = self.inputs(x)
        out = self._multiply(
            inputs if layer.order is None else self.inputs(x[:, layer.order]), matrix
        )
        outputs = max((need.outputs for need in needs if need.sort != "shrink"), default=0)
        if outputs > matrix.rows:  # a larger vocabulary
            out = functional.pad(out, (0, outputs - matrix.rows))
        number = self._runtime.numbers[layer.name]
        self.patch(inputs, out, matrix.columns, needs, segments.tiles, segments.height, number)
        if layer.bias is not None:
            out[:, : len(layer.bias)].add_(layer.bias)
        return out

    def inputs(self, x: Tensor) -> Tensor:
        """As the kernels read them."""
        spare = -x.shape[1] % ALIGNMENT
        return (functional.pad(x, (0, spare)) if spare else x).to(self.operand).contiguous()

    def patch(
        self,
        inputs: Tensor,
        out: Tensor,
        columns: int,
        needs: list[Need],
        tiles: Tensor,
        height: int,
        number: int,
    ) -> None:
        """Do the tiles' jobs at a param of this number, whose matrix has these columns."""
        shrunk = None
        for need in needs:
            fits = need.inputs in (0, columns) and (
                need.sort == "shrink" or need.outputs <= out.shape[1]
            )
            require(fits, "a patch does not fit its layer")
            if need.sort in ("scale", "bias"):
                self.patch_vector(out, tiles, number, need.sort, combines=True)
            elif need.sort == "dense":
                self._patch(inputs[None], out[None], need, tiles, height, number)
            else:
                if shrunk is None:
                    ranks = max(one.outputs for one in needs if one.sort == "shrink")
                    parts = self._parts(len(tiles) * cdiv(ranks, ALIGNMENT), columns, height)
                    shrunk = self._runtime.empty(parts, len(out), ranks + -ranks % ALIGNMENT)
                ends = (inputs[None], shrunk) if need.sort == "shrink" else (shrunk, out[None])
                self._patch(*ends, need, tiles, height, number)

    def patch_vector(
        self, out: Tensor, tiles: Tensor, number: int, sort: Sort, combines: bool
    ) -> None:
        """Unless it `combines` with a row, a vector takes its place."""
        kind, width = self._runtime.kinds[sort, "f32"], out.shape[1]
        how = int(combines and sort == "scale"), int(combines and sort == "bias")
        grid = len(tiles), cdiv(width, VECTOR_TILE[1])
        kernels.patch_vector[grid](tiles, number, kind, out, width, *how, *VECTOR_TILE)

    def by_row(self, weight: Tensor, param: str, segments: Segments) -> Tensor:
        """Each row has its variant's weight, or else the model's. One row may stand for all."""
        if param not in segments.plan:
            return weight[None]
        rows = weight.repeat(segments.size.rows, 1)
        self.patch_vector(rows, segments.tiles, self._runtime.numbers[param], "scale", False)
        return rows

    def compile_matrix(self, layout: str) -> None:
        def launch_nothing() -> None:
            x, out = self._runtime.empty(0, 0, dtype=self.operand), self._runtime.empty(1, 0, 0)
            for height in (SHORT, TALL):
                self._launch(x, out, Packed(0, 0, 0, layout, x), self._model_tile(height))

        if layout != ROW_MAJOR:
            self._runtime.compile((layout, self._rounds), launch_nothing)

    def compile_patch(self, sort: Sort, layout: str) -> None:
        def launch_nothing() -> None:
            out, tiles = self._runtime.empty(1, 0, 0), self._runtime.empty(0, dtype=torch.int64)
            if sort in ("scale", "bias"):
                return self.patch_vector(out[0], tiles, 0, sort, combines=True)
            x = out if sort == "expand" else out.to(self.operand)
            for height in (SHORT, TALL):
                self._patch(x, out, Need(sort, layout, 0, 1, 0, 0), tiles, height, 0)
            return None

        self._runtime.compile((sort, layout, self._rounds), launch_nothing)

    def _multiply(self, inputs: Tensor, matrix: Packed) -> Tensor:
        if matrix.layout == ROW_MAJOR:
            return self._runtime.multiply(inputs, matrix.tensor.T)
        tile = self._model_tile(height_for(len(inputs), 1))
        programs = cdiv(len(inputs), tile.height) * cdiv(matrix.rows, tile.width)
        parts = self._parts(programs, matrix.columns, SHORT)
        out = self._runtime.empty(parts, len(inputs), matrix.rows)
        self._launch(inputs, out, matrix, tile)
        return out[0] if parts == 1 else out.sum(0)

    def _launch(self, x: Tensor, out: Tensor, matrix: Packed, tile: Tile) -> None:
        grid = cdiv(len(x), tile.height), cdiv(matrix.rows, tile.width), len(out)
        how = dot(matrix.layout, self._rounds)
        kernels.multiply[grid](x, out, len(x), *matrix[:4], how, *tile[:3], **tile.options)

    def _patch(
        self, x: Tensor, out: Tensor, need: Need, tiles: Tensor, height: int, number: int
    ) -> None:
        """`x` and `out` are [part, row, column]."""
        sort, layout = need[:2]
        tile, kind = PATCH_TILES[sort, height], self._runtime.kinds[sort, layout]
        sizes = x.shape[1], len(x), x.shape[2], out.shape[2]
        how = sort, layout, dot(layout, self._rounds), *tile[:3]
        grid = len(tiles), cdiv(need.rows, tile.width) + need.jobs - 1, len(out)
        parts = MOST_PARTS[height] if sort == "expand" else 1
        kernels.patch[grid](tiles, number, kind, x, out, *sizes, *how, parts, **tile.options)

    def _model_tile(self, height: int) -> Tile:
        return MODEL_TILES[height] if self._rounds else EXACT_TILE

    def _parts(self, programs: int, columns: int, height: int) -> int:
        wanted = self._runtime.programs // max(1, programs)
        return max(1, min(wanted, columns // LEAST_PART_COLUMNS, MOST_PARTS[height]))
