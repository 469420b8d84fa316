"""A variant as a table of jobs on the GPU, which is filled once, when it is loaded.

A table is 64-bit words: the length of its directory, the directory, then the jobs. For each param's
number the directory has the place of its first job, or 0. A job of zeros ends a param's jobs.
The host keeps only a table's `Needs`, which say what to launch, so a batch needs no planning.
"""

import itertools
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, get_args
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import layout_of, require
from sublet.loader.packed import ArrayRef, MatrixRef, PackedFile
from sublet.loader.weights import Patch, Term

Sort = Literal["dense", "shrink", "expand", "scale", "bias"]  # in the order in which they are done
ALIGNMENT = 16  # of a matrix's address, and of the columns that a job reads
EXPERT = re.compile(r"(?<=\d\.)\d+(?=\.)")


class Job(NamedTuple):
    """A product with a matrix, or a vector of `rows` values. Kernels read the fields by place."""

    kind: tuple[Sort, str]  # with its layout
    address: int
    rows: int
    columns: int = 0
    bits: int = 0
    input: int = 0  # the first column that it reads, and the first that it writes
    output: int = 0
    factor: float = 1.0
    adds: bool = True


class Need(NamedTuple):
    """The most that any table asks of one launch at one param."""

    sort: Sort
    layout: str
    inputs: int  # the layer's columns, or 0 if the jobs do not read them
    jobs: int
    rows: int  # of them all
    outputs: int  # the end of the last


Plan = dict[str, list[Need]]  # by `plan_name`, and in the order of their sorts


@dataclass(frozen=True, eq=False)
class Needs:
    """One object serves all tables of the same shapes."""

    items: frozenset[tuple[str, Need]]


_known_needs = WeakValueDictionary[frozenset[tuple[str, Need]], Needs]()


class Table:
    def __init__(self, runtime: Runtime, jobs: dict[str, list[Job]], data: object) -> None:
        """It keeps `data`, to which the jobs point."""
        numbers = runtime.numbers
        directory = [0] * (1 + max((numbers[param] for param in jobs), default=0))
        words = [len(directory), *directory]
        for param, own in jobs.items():
            words[1 + numbers[param]] = len(words)
            for kind, *sizes, factor, adds in own:
                (factor_bits,) = struct.unpack("i", np.float32(factor).tobytes())
                words += (runtime.kinds[kind], *sizes, factor_bits, adds)
            words += [0] * len(Job._fields)
        self._data, self._words = data, runtime.upload(np.array(words, np.int64))
        self.address = self._words.data_ptr()
        items = frozenset(_merged(need for item in jobs.items() for need in _needs(*item)))
        self.needs = _known_needs.setdefault(items, Needs(items))

    @classmethod
    def load(cls, runtime: Runtime, file: PackedFile, patches: dict[str, Patch]) -> Self:
        """The whole file goes in one piece, as a LoRA has hundreds of small matrices."""
        data = runtime.upload(file.array(ArrayRef("uint8", 0, file.size_bytes)))
        jobs = {param: list(_jobs(file, data, patch)) for param, patch in patches.items()}
        return cls(runtime, jobs, data)


def plan_name(param: str) -> str:
    """A layer's experts share their launches."""
    return EXPERT.sub("expert", param)


def plan_for(needs: Iterable[Needs]) -> Plan:
    plan, merged = defaultdict(list), _merged(item for one in needs for item in one.items)
    for name, need in sorted(merged, key=lambda item: get_args(Sort).index(item[1].sort)):
        plan[name].append(need)
    return dict(plan)


def _needs(param: str, jobs: list[Job]) -> Iterator[tuple[str, Need]]:
    alike = defaultdict(list)
    for job in jobs:
        alike[*job.kind, 0 if job.kind[0] == "expand" else job.columns].append(job)
    for kind, some in alike.items():
        rows, outputs = sum(job.rows for job in some), max(job.output + job.rows for job in some)
        yield plan_name(param), Need(*kind, len(some), rows, outputs)


def _merged(items: Iterable[tuple[str, Need]]) -> list[tuple[str, Need]]:
    most: dict[object, tuple[str, Need]] = {}
    for name, need in items:
        _, other = most.get((name, need[:3]), (name, need))
        most[name, need[:3]] = name, Need(*need[:3], *map(max, need[3:], other[3:]))
    return list(most.values())


def _jobs(file: PackedFile, data: Tensor, patch: Patch) -> Iterator[Job]:
    def job(sort: Sort, ref: MatrixRef) -> Job:
        file.matrix(ref)  # which checks its size
        require(ref.rows > 0 and ref.columns > 0, "a matrix of an impossible shape")
        require(ref.data.offset_bytes % ALIGNMENT == 0, "a matrix's bytes are misaligned")
        layout, bits = layout_of(ref.format)
        address = data.data_ptr() + ref.data.offset_bytes
        return Job((sort, layout), address, ref.rows, ref.columns, bits)

    rank = 0
    for term in _checked(patch.terms):
        own = job("expand" if term.down else "dense", term.matrix)
        own = own._replace(output=term.start, factor=term.factor, adds=not term.replaces)
        if term.down:
            yield job("shrink", term.down)._replace(output=rank)
            own = own._replace(input=rank)
            rank += term.down.rows + -term.down.rows % ALIGNMENT
        yield own
    vectors: dict[Sort, ArrayRef | None] = {"scale": patch.scale, "bias": patch.bias}
    for sort, ref in vectors.items():
        if ref:
            fits = ref.dtype == "float32" and ref.offset_bytes % ALIGNMENT == 0
            require(fits, "a vector's bytes are misaligned")
            yield Job((sort, "f32"), data.data_ptr() + ref.offset_bytes, len(file.array(ref)))


def _checked(terms: Iterable[Term]) -> list[Term]:
    terms = sorted(terms, key=lambda term: (bool(term.down), term.start))
    for term in terms:
        require(term.start >= 0, "a term starts outside its layer")
        halves_match = not term.down or (
            term.down.rows == term.matrix.columns and not term.replaces
        )
        require(halves_match, "a low-rank term's halves do not match")
    for one, after in itertools.pairwise(terms):  # those of one sort run at the same time
        is_apart = one.start + one.matrix.rows <= after.start
        require(bool(one.down) != bool(after.down) or is_apart, "terms overlap")
    return terms
