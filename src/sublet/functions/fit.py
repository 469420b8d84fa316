"""Refuses, while it is being built, what no worker would ever have the memory to run."""

from collections import defaultdict
from typing import NamedTuple, Self

from sqlalchemy import Connection, select

from sublet.allocator.placement.router import POOLS
from sublet.cpu_backend.kv import block_bytes
from sublet.engine.cache import cache_layout
from sublet.errors import Forbidden, InvalidInput, Unavailable
from sublet.functions.backbones import Backbone
from sublet.models.spec import Architecture, Foreign
from sublet.store.tables.tenancy import tenants

# The KV that a compression leaves for calls, unless the backbone's context is shorter.
SERVING_TOKENS = 8192


class Caps(NamedTuple):
    max_resident_bytes: int | None
    max_isolated: int | None


class Capacities(NamedTuple):
    """The memory of the largest worker of each sort, or 0 where there is none."""

    cpu_bytes: int
    engine_bytes: int  # those that run our own engine, on a CPU or a GPU
    vllm_bytes: int

    @classmethod
    def of(cls, workers: list[tuple[str, int]], memory_bytes: int) -> Self:
        """With no worker up, one on this machine's CPU is to be expected."""
        rising = sorted(workers or [("cpu", memory_bytes)], key=lambda worker: worker[1])
        sizes = defaultdict(int, {POOLS[device]: size for device, size in rising})
        return cls(sizes["cpu"], max(sizes["cpu"], sizes["cuda"]), sizes["vllm"])

    def without_vllm(self) -> Self:
        if not self.engine_bytes:
            raise InvalidInput("Only vLLM workers are up, and there a model only generates text.")
        return self._replace(vllm_bytes=0)

    def for_model(self, architecture: Architecture | Foreign) -> int:
        if not isinstance(architecture, Foreign):
            return max(self)
        if not self.vllm_bytes:
            raise Unavailable("Only vLLM runs this backbone, and no vLLM worker is up.")
        return self.vllm_bytes


def caps_of(connection: Connection, tenant_id: str) -> Caps:
    query = select(*tenants.c[Caps._fields]).filter_by(id=tenant_id)
    return Caps(*connection.execute(query).one())


def check_backbone(backbone: Backbone, capacities: Capacities) -> None:
    memory_bytes = capacities.for_model(backbone.architecture)
    needed_bytes = _serving_bytes(backbone, tokens=1)
    if needed_bytes > memory_bytes:
        raise _refusal(
            f"This backbone needs at least {needed_bytes:,} bytes of memory, and the server has "
            f"{memory_bytes:,}. Raise --memory, make it smaller with --precision int8 or int4, or "
            "spread it over several GPUs with a vLLM worker (docs/vllm.md)."
        )


def check_version(
    own_bytes: int,
    shared_bytes: int,
    architecture: Architecture | Foreign,
    isolated: bool,
    caps: Caps,
    capacities: Capacities,
) -> None:
    """Counts as the worker does. The tokenizer and backbone are shared, and outside the caps."""
    memory_bytes = capacities.for_model(architecture)
    if isolated:
        from sublet.worker.isolation import (
            runner,  # here, so that the idle job process does without it
        )

        if caps.max_isolated == 0:  # lowered since the deploy was accepted
            raise Forbidden("The operator allows you no isolated instances.", param="isolated")
        if isinstance(architecture, Foreign) or not capacities.cpu_bytes:
            raise InvalidInput(
                "Isolated functions run on CPU workers, and here none can run this one. "
                "Deploy it with --no-isolated.",
                param="isolated",
            )
        memory_bytes = capacities.cpu_bytes
        own_bytes += runner.PROCESS_BYTES
        shared_bytes += runner.TEMPLATE_BYTES
    _check_function(own_bytes, shared_bytes + _kv_bytes(architecture, tokens=1), caps, memory_bytes)


def check_graph(process_bytes: int, caps: Caps, capacities: Capacities) -> None:
    if caps.max_isolated == 0:
        raise Forbidden(
            "An encoder or an ONNX model runs isolated, and the operator allows you none."
        )
    if not capacities.cpu_bytes:
        raise InvalidInput("Encoders and ONNX models run on CPU workers, and none is up.")
    _check_function(process_bytes, 0, caps, capacities.cpu_bytes)


def _check_function(own_bytes: int, other_bytes: int, caps: Caps, memory_bytes: int) -> None:
    _check_cap("This function", own_bytes, caps)
    needed_bytes = own_bytes + other_bytes
    if needed_bytes > memory_bytes:
        raise _refusal(
            f"This function needs at least {needed_bytes:,} bytes of memory, with all that it runs "
            f"on, and the server has {memory_bytes:,}. Ask the operator to raise --memory."
        )


def compression_share(job_bytes: int, backbone: Backbone, caps: Caps, memory_bytes: int) -> float:
    """The part of the memory that the job takes, with what it must leave for its backbone's calls.

    A busy server starves a compression, which keeps its memory all the while.
    """
    _check_cap("Compressing this model", job_bytes, caps)
    left_bytes = _serving_bytes(backbone, min(SERVING_TOKENS, backbone.context_tokens))
    if job_bytes + left_bytes > memory_bytes:
        raise _refusal(
            f"Compressing this model needs {job_bytes:,} bytes of memory and must leave "
            f"{left_bytes:,} for calls to its backbone, but the server has {memory_bytes:,}. Ask "
            "the operator to raise --memory, or deploy it with --compression none."
        )
    return (job_bytes + left_bytes) / memory_bytes


def check_quantising(job_bytes: int, memory_bytes: int) -> None:
    if job_bytes > memory_bytes:
        raise _refusal(
            f"Quantising this model needs {job_bytes:,} bytes of memory, and the server has "
            f"{memory_bytes:,}. Raise --memory, or add a checkpoint that has 4 bits already."
        )


def _serving_bytes(backbone: Backbone, tokens: int) -> int:
    return backbone.size_bytes + backbone.text.size_bytes + _kv_bytes(backbone.architecture, tokens)


def _kv_bytes(architecture: Architecture | Foreign, tokens: int) -> int:
    if isinstance(architecture, Foreign):
        return 0  # only vLLM knows
    return cache_layout(architecture).peak_blocks(tokens) * block_bytes(architecture)


def _check_cap(what: str, needed_bytes: int, caps: Caps) -> None:
    if caps.max_resident_bytes is not None and needed_bytes > caps.max_resident_bytes:
        raise _refusal(
            f"{what} needs {needed_bytes:,} bytes of memory, and your cap on resident bytes is "
            f"{caps.max_resident_bytes:,}. Ask the operator to raise it."
        )


def _refusal(message: str) -> InvalidInput:
    return InvalidInput(message, code="not_enough_memory")
