"""Turns an adapter's changes into the patches that the engine applies."""

from typing import Any

import numpy as np
import xxhash
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from sublet.deltas.lora_experts import Stack
from sublet.deltas.lora_tensors import Change, Role
from sublet.deltas.rows import Rows, narrowed
from sublet.errors import InvalidInput
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.matrix import Floats, pack_exact
from sublet.loader.packed import ArrayRef, MatrixRef, PackedFile, PackedWriter
from sublet.loader.weights import Model, Patch, Term
from sublet.models.spec import EMBED
from sublet_client.folders import quoted

Values = dict[Role, NDArray[Any]]


class PatchWriter:
    def __init__(self, writer: PackedWriter, adapter: Checkpoint, backbone: PackedFile) -> None:
        self._writer = writer
        self._adapter = adapter
        self._backbone = backbone
        self._model = backbone.index(Model)
        self._written: dict[tuple[Any, ...], MatrixRef] = {}

    def write(self, param: str, changes: list[Change]) -> Patch:
        if param in self._model.vectors:
            return self._vector_patch(param, self._read(changes[0]))
        backbone = self._backbone.matrix(self._model.matrices[param])
        width = max(backbone.rows, changes[0].module.shape[0])
        scale, bias = np.ones(width, np.float32), np.zeros(width, np.float32)
        terms = []
        for change in changes:
            module, values = change.module, self._read(change)
            span = slice(module.start, module.start + module.shape[0])
            tokens = dict(zip(change.tokens, values.get(Role.TOKEN_ROWS, ()), strict=True))
            rows = Rows(module, backbone, values.get(Role.WEIGHT), tokens)
            terms += self._terms(change, rows, values)
            if Role.MAGNITUDE in values and param != EMBED:
                scale[span] = _dora_scale(rows, values, change.factor)
            if Role.BIAS in values:
                original = self._backbone.array(self._model.biases[param])[span]
                bias[span] = values[Role.BIAS].astype(np.float32) - original
            if Role.B_BIAS in values:
                bias[span] += values[Role.B_BIAS].astype(np.float32) * change.factor * scale[span]
        return Patch(
            tuple(terms),
            scale=self._array(param, scale) if (scale != 1).any() else None,
            bias=self._array(param, bias) if bias.any() else None,
        )

    def write_stack(self, stack: Stack) -> dict[str, Patch]:
        parts = stack.split(self._adapter.read(stack.a), self._adapter.read(stack.b))
        return {
            param: Patch((Term(0, self._half(up), self._half(down), stack.low_rank.factor),))
            for param, up, down in parts
        }

    def _vector_patch(self, param: str, values: Values) -> Patch:
        scale = self._array(param, values[Role.WEIGHT]) if Role.WEIGHT in values else None
        if Role.BIAS not in values:
            return Patch(scale=scale)
        original = self._backbone.array(self._model.biases[param])
        change = values[Role.BIAS].astype(np.float32) - original
        return Patch(scale=scale, bias=self._array(param, change))

    def _terms(self, change: Change, rows: Rows, values: Values) -> list[Term]:
        start = change.module.start
        if Role.MAGNITUDE in values and change.module.param == EMBED:
            merged = _finite(EMBED, _dora_embedding(rows, values, change.factor))
            return [Term(start, self._matrix(merged), replaces=True)]
        terms = [
            Term(start + run.start, self._matrix(narrowed(rows.read(run))), replaces=True)
            for run in rows.changed_runs()
        ]
        if Role.A in values or Role.EMBEDDING_A in values:
            up, down = _low_rank(values)
            terms.append(Term(start, self._half(up), self._half(down), change.factor))
        return terms

    def _read(self, change: Change) -> Values:
        values = {}
        for role, (first, *copies) in change.tensors.items():
            values[role] = self._adapter.read(first)
            for copy in copies:
                if not np.array_equal(self._adapter.read(copy), values[role]):
                    raise InvalidInput(
                        f"{quoted([first, copy])} differ, but are one tensor in this backbone. "
                        "Was the adapter trained on another?"
                    )
        return values

    def _half(self, weights: NDArray[Any]) -> MatrixRef:
        """PEFT saves float32, and reading that would cost a batch more than a small backbone does.
        Beside a quantised one's rounding, that to bfloat16 is nothing."""
        if weights.dtype == np.float32 and self._model.precision in ("int8", "int4"):
            weights = weights.astype(bfloat16)
        return self._matrix(weights)

    def _matrix(self, weights: NDArray[Any]) -> MatrixRef:
        """Equal matrices are stored once, as those of a tied embedding and head are."""
        matrix = pack_exact(weights)
        key = (matrix.format, weights.shape, xxhash.xxh3_128_digest(matrix.data.data))
        if key not in self._written:
            self._written[key] = self._writer.matrix(matrix)
        return self._written[key]

    def _array(self, param: str, values: NDArray[Any]) -> ArrayRef:
        return self._writer.array(_finite(param, values.astype(np.float32)))


def _low_rank(values: Values) -> tuple[NDArray[Any], NDArray[Any]]:
    """The two matrices whose product is added. An embedding's are stored the other way round."""
    if Role.A in values:
        return values[Role.B], values[Role.A]
    return values[Role.EMBEDDING_A].T, values[Role.EMBEDDING_B].T


def _merged(rows: Rows, span: slice, values: Values, factor: float) -> Floats:
    up, down = _low_rank(values)
    merged = rows.read(span)
    merged += factor * (up[span].astype(np.float32) @ down.astype(np.float32))
    return merged


def _dora_scale(rows: Rows, values: Values, factor: float) -> Floats:
    """DoRA gives each output's merged weights a learned length."""
    norms = [np.linalg.norm(_merged(rows, span, values, factor), axis=1) for span in rows.chunks()]
    return _rescaling(values[Role.MAGNITUDE], np.concatenate(norms))


def _dora_embedding(rows: Rows, values: Values, factor: float) -> Floats:
    """In an embedding the lengths are those of columns, which a patch cannot scale."""
    merged = np.concatenate([_merged(rows, span, values, factor) for span in rows.chunks()])
    merged *= _rescaling(values[Role.MAGNITUDE], np.linalg.norm(merged, axis=0))
    return merged


def _rescaling(lengths: NDArray[Any], norms: Floats) -> Floats:
    # Rows that pad a vocabulary are all zero, and stay so.
    return (lengths.astype(np.float32) / np.where(norms == 0, 1, norms)).astype(np.float32)


def _finite(param: str, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise InvalidInput(f"The adapter's weights at {param} are so large that they overflow.")
    return values
