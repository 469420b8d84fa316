"""Codes a fine-tune's changes param by param, while the engine runs the calibration text.

It is one pass of the backbone over all the text. Before each product the param's delta is coded and
patched in, so every param is calibrated on the inputs that it will really get: those of the
compressed layers before it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sublet.cpu_backend import _native
from sublet.cpu_backend.ops import rounds_activations
from sublet.deltas.changes import Pair, Piece
from sublet.deltas.feedback import DAMPING, feedback_for, no_inputs
from sublet.deltas.quantize import quantize
from sublet.deltas.rows import narrowed
from sublet.deltas.samples import Sample
from sublet.deltas.watch import watched_pass
from sublet.engine.runner import LoadedVariant
from sublet.engine.step import finish
from sublet.loader.matrix import CodedFormat, Floats, Matrix, pack_exact
from sublet.loader.packed import PackedWriter
from sublet.loader.weights import Patch, Term
from sublet.models.spec import EMBED, HEAD, LAYER_EMBED, Experts
from sublet.store.artifacts import Progress

TABLE_DAMPING = 0.3  # a tied head's errors are also the embedding's, where all directions count
TABLE_SAMPLE_STEP = 3  # the head has few inputs, so a third of the text shows them


class Sweep:
    def __init__(
        self,
        pair: Pair,
        formats: dict[Piece, CodedFormat],
        exact: list[Piece],
        writer: PackedWriter,
    ) -> None:
        self._pair, self._formats, self._writer = pair, formats, writer
        self._coded, self._exact = _by_param(formats), _by_param(exact)
        self._seen: set[str] = set()
        self._sparse = any(format.startswith("sparse") for format in formats.values())
        self._patches: dict[str, Patch] = {}

    def run(self, samples: list[Sample], progress: Progress) -> dict[str, Patch]:
        # Only vectors and embeddings are held throughout. Other patches go after one product.
        variant, store = _native.Variant(), self._writer.array
        for param, weight in self._pair.changed_vectors().items():
            bias = self._pair.bias_change(param)
            variant.add(param, [], weight, bias)
            self._patches[param] = Patch((), store(weight), None if bias is None else store(bias))
        self._write(EMBED, self._code(EMBED, self._table_inputs(samples), TABLE_DAMPING), variant)
        size = self._pair.shape.layer_input_size or 0
        for index in range(len(self._pair.shape.layers) if size else 0):
            param = f"{index}.{LAYER_EMBED}"
            self._write(param, self._code(param, no_inputs(size)), variant)
        variants = {"delta": LoadedVariant(variant, self._pair.shape.vocab_size)}
        shape, backbone = self._pair.shape, self._pair.backbone
        stops = watched_pass(self._patch, backbone, samples, variants, rounds_activations(backbone))
        total = 2 * len(shape.layers) + sum(experts.count - 1 for experts in shape.experts)
        for done, _ in enumerate(itertools.chain(stops, self._patch_idle_experts()), 1):
            progress(done / total)
        if self._pair.tied and EMBED in self._patches:
            self._patches[HEAD] = self._patches[EMBED]
        return self._patches

    def _patch_idle_experts(self) -> Iterator[None]:
        """Nothing is known of the inputs of those that no token chose, so all count alike."""
        shape = self._pair.shape
        for index, layer in enumerate(shape.layers):
            if not isinstance(experts := layer.mlp, Experts):
                continue
            for expert in (f"{index}.{number}" for number in range(experts.count)):
                if f"{expert}.down" in self._seen:
                    continue
                for kind, width in (("gate_up", shape.hidden_size), ("down", experts.size)):
                    self._patch(f"{expert}.{kind}", no_inputs(width), _native.Variant())
                yield

    def _patch(self, param: str, x: Floats, variant: _native.Variant) -> None:
        self._seen.add(param)
        self._write(param, self._code(param, x), variant)

    def _code(self, param: str, x: Floats, damping: float = DAMPING) -> dict[Piece, Matrix]:
        coded = {}
        if pieces := self._coded[param]:
            feedback = feedback_for(x, self._sparse, damping)
            for piece in pieces:
                backbone, tuned = self._pair.read(piece)
                coded[piece] = quantize(tuned - backbone, self._formats[piece], feedback)
        return coded

    def _write(self, param: str, coded: dict[Piece, Matrix], variant: _native.Variant) -> None:
        """Store the param's patch, and add it to `variant`."""
        matrices = [(piece.start, matrix, False) for piece, matrix in coded.items()] + [
            (piece.start, pack_exact(narrowed(self._pair.read(piece)[1])), True)
            for piece in self._exact[param]
        ]
        bias = self._pair.bias_change(param)
        if matrices or bias is not None:
            variant.add(param, [(at, m, None, 1, exact) for at, m, exact in matrices], None, bias)
            self._patches[param] = Patch(
                tuple(
                    Term(at, self._writer.matrix(m), replaces=exact) for at, m, exact in matrices
                ),
                bias=None if bias is None else self._writer.array(bias),
            )

    def _table_inputs(self, samples: list[Sample]) -> Floats:
        """A tied embedding is calibrated as the head, on the fine-tune's own last hidden states."""
        inputs = [no_inputs(self._pair.shape.hidden_size)]

        def watch(param: str, x: Floats, _: _native.Variant) -> None:
            if param == HEAD:
                inputs.append(x.copy())

        if self._pair.tied and self._coded[EMBED]:
            finish(watched_pass(watch, self._pair.tuned, samples[::TABLE_SAMPLE_STEP], {}))
        return inputs[-1]


def _by_param(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    grouped = defaultdict(list)
    for piece in pieces:
        grouped[piece.param].append(piece)
    return grouped
