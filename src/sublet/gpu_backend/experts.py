"""A layer's experts. Rows are routed on the GPU, in tables whose shapes follow from the batch's."""

import torch
from torch import Tensor

from sublet.gpu_backend import rowwise
from sublet.gpu_backend.products import Products
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.segments import Segments, height_for
from sublet.gpu_backend.tables import Job, Table, plan_for, plan_name
from sublet.gpu_backend.weights import Linear, Norm, require
from sublet.models.spec import Experts


class Stack:
    """The same layer of every expert. The model's own matrices are a table of jobs too."""

    def __init__(self, runtime: Runtime, products: Products, layers: list[Linear]) -> None:
        self._products, self._name = products, plan_name(layers[0].name)
        self._rows, self._columns = layers[0].matrix[1:3]
        jobs = {}
        for name, (address, rows, columns, layout, _), bias, _ in layers:
            require((rows, columns) == (self._rows, self._columns), "the experts' shapes differ")
            jobs[name] = [Job(("dense", layout), address, rows, columns, adds=False)]
            if bias is not None:
                jobs[name].append(Job(("bias", "f32"), bias.data_ptr(), len(bias)))
        self._table = Table(runtime, jobs, layers)
        needs = plan_for([self._table.needs])[self._name]
        self._matrices = [need for need in needs if need.sort == "dense"]
        self._biases = [need for need in needs if need.sort == "bias"]
        for need in needs:
            products.compile_patch(need.sort, need.layout)
        self._numbers, self._orders = runtime.send([runtime.numbers[name] for name in jobs]), None
        if any(layer.order is not None for layer in layers):
            plain = torch.arange(self._columns, device=runtime.device)
            self._orders = torch.stack(
                [plain if one.order is None else one.order for one in layers]
            )

    def linear(self, x: Tensor, queues: "Queues", segments: Segments) -> Tensor:
        products, experts = self._products, queues.experts
        require(x.shape[1] == self._columns, "the rows do not fit the experts")
        inputs, out = products.inputs(x), x.new_empty(len(x), self._rows, dtype=torch.float32)
        shuffled = (
            inputs if self._orders is None else products.inputs(x.gather(1, self._orders[experts]))
        )
        first, end = queues.tiles
        own = (first < end) * self._table.address
        tiles = torch.stack([first, end, own, self._numbers[experts[first]]], 1)
        products.patch(shuffled, out, self._columns, self._matrices, tiles, queues.height, 0)
        if needs := segments.plan.get(self._name):
            first, end, own = queues.patched_tiles(segments)
            patched = torch.stack([first, end, own, self._numbers[experts[first]]], 1)
            products.patch(inputs, out, self._columns, needs, patched, queues.height, 0)
        products.patch(inputs, out, self._columns, self._biases, tiles, queues.height, 0)
        return out


class Queues:
    """Each pair of a row and one of its experts, sorted by expert and then by row."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self.experts, self.pairs = chosen.flatten().sort(stable=True)
        self.rows = self.pairs // chosen.shape[1]
        self.height, self._count = height_for(len(self.pairs), count), count
        self.tiles = self._cut(self.experts, count)
        self._patched: tuple[Tensor, Tensor, Tensor] | None = None

    def patched_tiles(self, segments: Segments) -> tuple[Tensor, Tensor, Tensor]:
        """Their first pairs, their ends and their tables. Each lies within one segment."""
        if self._patched is None:
            firsts, ends, tables, _ = segments.tiles.T[:, None]
            inside = (self.rows[:, None] >= firsts) & (self.rows[:, None] < ends)
            own = (inside * tables).sum(1)
            changes = (own != own.roll(1)) | (self.experts != self.experts.roll(1))
            first, end = self._cut(changes.cumsum(0), self._count * (segments.size.sequences + 1))
            self._patched = first, end, (first < end) * own[first]
        return self._patched

    def _cut(self, keys: Tensor, most_keys: int) -> tuple[Tensor, Tensor]:
        """Tiles of pairs with equal keys, which are sorted. Spare tiles are empty."""
        at = torch.arange(len(keys), device=keys.device)
        is_within = (at - torch.searchsorted(keys, keys)) % self.height != 0
        first = is_within.int().argsort(stable=True)[: most_keys + len(keys) // self.height]
        end = torch.searchsorted(keys, keys[first], right=True).minimum(first + self.height)
        return first, torch.where(is_within[first], first, end)


class Mixture:
    def __init__(
        self,
        runtime: Runtime,
        products: Products,
        spec: Experts,
        mlps: list[tuple[Linear, Linear]],
        factors: Norm | None,
    ) -> None:
        self._products, self._spec, self._factors = products, spec, factors
        self._gate_up = Stack(runtime, products, [gate_up for gate_up, _ in mlps])
        self._down = Stack(runtime, products, [down for _, down in mlps])

    def add(
        self, hidden: Tensor, x: Tensor, scores: Tensor, factor: float, segments: Segments
    ) -> None:
        spec, products = self._spec, self._products
        require(scores.shape == (len(x), spec.count), "the scores do not fit the experts")
        best, chosen = (
            one[:, : spec.per_token] for one in scores.sort(stable=True, descending=True)
        )
        weights = best.softmax(1) if spec.normalised else scores.softmax(1).gather(1, chosen)
        if factors := self._factors:
            own = products.by_row(factors.weight, factors.name, segments)
            weights = weights * own.expand(len(x), -1).gather(1, chosen)
        queues = Queues(chosen, spec.count)
        inner = self._gate_up.linear(x.to(products.operand)[queues.rows], queues, segments)
        inner = rowwise.gate(inner, spec.activation, products.operand)
        outputs = self._down.linear(inner, queues, segments)
        by_row = torch.empty_like(outputs).index_copy_(0, queues.pairs, outputs)
        by_row = by_row.view(*chosen.shape, outputs.shape[1])
        hidden.add_(by_row.mul_(weights[..., None]).sum(1), alpha=factor)
