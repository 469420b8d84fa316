"""An embedding's rows for a whole batch: the model's, then every tile's patch."""

import torch
from torch import Tensor
from triton import cdiv  # type: ignore[import-untyped]

from sublet.gpu_backend.kernels import embeddings as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.segments import Segments
from sublet.gpu_backend.tables import ALIGNMENT, Sort
from sublet.gpu_backend.weights import Linear, Packed, require

ROWS, COLUMNS = 16, 128  # of a tile
SORTS: tuple[Sort, ...] = ("dense", "expand", "shrink", "scale")  # as they are done here


class Embeddings:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def embed(self, tokens: Tensor, layer: Linear, segments: Segments) -> Tensor:
        require(len(tokens) == segments.size.rows, "the segments do not cover the tokens")
        out, needs = self._look_up(tokens, layer.matrix), segments.plan.get(layer.name, [])
        ranks = max((need.outputs for need in needs if need.sort == "shrink"), default=0)
        shrunk = out.new_zeros(len(out), ranks + -ranks % ALIGNMENT) if ranks else out
        for need in (need for sort in SORTS for need in needs if need.sort == sort):
            require(need.inputs in (0, layer.matrix.columns), "a patch does not fit its layer")
            ends = shrunk, shrunk if need.sort == "expand" else out
            self._patch(tokens, *ends, segments.tiles, layer.name, need.sort, need.layout)
        return out

    def compile_matrix(self, layout: str) -> None:
        tokens = self._runtime.empty(0, dtype=torch.int64)
        nothing = Packed(0, 0, 0, layout, tokens)
        self._runtime.compile(("look up", layout), lambda: self._look_up(tokens, nothing))

    def compile_patch(self, sort: Sort, layout: str) -> None:
        none, out = self._runtime.empty(0, dtype=torch.int64), self._runtime.empty(0, 0)
        if sort in SORTS:
            self._runtime.compile(
                ("look up", sort, layout),
                lambda: self._patch(none, out, out, none, "", sort, layout),
            )

    def _look_up(self, tokens: Tensor, matrix: Packed) -> Tensor:
        out = self._runtime.empty(len(tokens), matrix.columns)
        grid = cdiv(len(out), ROWS), cdiv(matrix.columns, COLUMNS)
        kernels.look_up[grid](tokens, out, len(out), *matrix[:4], ROWS, COLUMNS)
        return out

    def _patch(
        self,
        tokens: Tensor,
        shrunk: Tensor,
        out: Tensor,
        tiles: Tensor,
        param: str,
        sort: Sort,
        layout: str,
    ) -> None:
        number, kind = self._runtime.numbers[param], self._runtime.kinds[sort, layout]
        widths = shrunk.shape[1], out.shape[1]
        kernels.patch_rows[len(tiles), cdiv(widths[1], COLUMNS)](
            tiles, number, kind, tokens, shrunk, out, *widths, sort, layout, ROWS, COLUMNS
        )
