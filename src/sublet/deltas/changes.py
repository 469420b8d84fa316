"""Where a fine-tune differs from its backbone: what is kept exactly, and what is to be coded."""

from typing import NamedTuple

import numpy as np

from sublet.deltas.rows import Rows
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.matrix import Floats
from sublet.loader.models import EMBED_TENSOR, HEAD_TENSOR
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import HEAD, ROUTER, TABLES, Module

EXACT_SHARE = 1 / 16  # if no more of a matrix's rows changed, keeping them is as small as any code
# Tokenizers number tokens from common to rare, and often put control tokens last. So a table is
# cut into bands that double in size, and a short last one, each with its own number of bits.
FIRST_BAND_ROWS, MAX_BAND_ROWS, LAST_BAND_ROWS = 1024, 16_384, 512


class Piece(NamedTuple):
    """Rows of a param that become one term."""

    param: str
    start: int
    rows: int
    columns: int

    @property
    def weights(self) -> int:
        return self.rows * self.columns


class Pair:
    """A backbone and its fine-tune, each a mapped model."""

    def __init__(self, backbone: PackedFile, tuned: PackedFile) -> None:
        self.backbone, self.tuned = backbone, tuned
        self._backbone, self._tuned = backbone.index(Model), tuned.index(Model)
        self.shape = self._tuned.architecture
        self.tied = self.shape.tied_head and self._backbone.architecture.tied_head

    def read(self, piece: Piece) -> tuple[Floats, Floats]:
        """The backbone's weights, and the fine-tune's."""
        module, span = Module(piece.param, piece.start, piece[2:]), slice(0, piece.rows)
        backbone = self.backbone.matrix(self._backbone.matrices[piece.param])
        tuned = self.tuned.matrix(self._tuned.matrices[piece.param])
        ours, theirs = (Rows(module, one, None, {}).read(span) for one in (backbone, tuned))
        self.backbone.release()
        self.tuned.release()
        return ours, theirs

    def changed_vectors(self) -> dict[str, Floats]:
        """The norms and filters whose weights or biases differ, with the fine-tune's weights."""
        vectors = {param: self.tuned.array(ref) for param, ref in self._tuned.vectors.items()}
        return {
            param: weight
            for param, weight in vectors.items()
            if not np.array_equal(weight, self.backbone.array(self._backbone.vectors[param]))
            or self.bias_change(param) is not None
        }

    def bias_change(self, param: str) -> Floats | None:
        if param not in self._tuned.biases:
            return None
        tuned: Floats = self.tuned.array(self._tuned.biases[param])
        change = tuned - self.backbone.array(self._backbone.biases[param])
        return change if change.any() else None

    def changed_rows(self, checkpoint: Checkpoint) -> tuple[list[Piece], list[Piece]]:
        """Those to code, and those to keep. A tied head is left out, as it is the embedding."""
        coded, exact = [], []
        for name, module in self.shape.modules().items():
            param, (count, *columns) = module.param, module.shape
            if not module.is_matrix or (param == HEAD and self.tied):
                continue
            tensor = f"{name}.weight"
            if tensor not in checkpoint.shapes:  # only one of a tied pair is saved
                tensor = EMBED_TENSOR if param == HEAD else HEAD_TENSOR
            backbone = self.backbone.matrix(self._backbone.matrices[param])
            runs = Rows(module, backbone, checkpoint.read(tensor), {}).changed_runs()
            self.backbone.release()
            shared = min(count, backbone.rows)  # the rest are added tokens
            changed = sum(len(range(shared)[run]) for run in runs)
            # A router's rounding would choose other experts.
            if changed > EXACT_SHARE * shared and not param.endswith(ROUTER):
                coded += _pieces(module, shared)
                runs = [slice(shared, count)] if count > shared else []
            exact += [
                Piece(param, module.start + r.start, r.stop - r.start, *columns) for r in runs
            ]
        return coded, exact


def _pieces(module: Module, rows: int) -> list[Piece]:
    edges = [0]
    if module.param.endswith((*TABLES, HEAD)) and rows > 2 * FIRST_BAND_ROWS:
        last = rows - LAST_BAND_ROWS
        while edges[-1] < last:
            edges.append(min(edges[-1] + min(edges[-1] or FIRST_BAND_ROWS, MAX_BAND_ROWS), last))
    return [
        Piece(module.param, module.start + start, stop - start, module.shape[1])
        for start, stop in zip(edges, [*edges[1:], rows], strict=True)
    ]
