"""The template process, and the isolated instances that it forks.

The template has the libraries loaded and nothing else: no weights, no secrets, no threads. An
instance is handed its files already open, maps them read-only, and then gives up the right to
open anything. It computes only when the worker sends it a step.
"""

import os
import time
from collections import defaultdict
from typing import Literal

import msgspec

from sublet.cpu_backend.kv import block_bytes
from sublet.cpu_backend.ops import NativeOps, rounds_activations
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import RunnerPass, Sampled, Slice
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.sandbox import forks, privileges
from sublet.sandbox.child import Channel

# The device comes back to the worker this often, in case a `priority` call has come.
TURN_S = 0.01


Reply = list[Sampled] | Literal["unfinished", "failed"]


class Setup(msgspec.Struct, frozen=True):
    isa: str
    threads: int
    blocks: int


class Step(msgspec.Struct, frozen=True, tag=True):
    """Work on a pass for one turn. The reply is its results, "unfinished" or "failed"."""

    id: int
    slices: list[Slice] | None  # given with its first turn
    parked: list[int] = []  # the other passes to keep


class ReleaseBlocks(msgspec.Struct, frozen=True, tag=True):
    blocks: list[int]


def _serve_steps(channel: Channel, descriptors: list[int]) -> None:
    """The files are a model, and perhaps a variant."""
    setup = channel.receive(Setup)
    model, *variant = map(PackedFile, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    ops = NativeOps(setup.isa, setup.threads, rounds_activations(model))
    privileges.confine(setup.blocks * block_bytes(model.index(Model).architecture))
    privileges.forbid_children()
    # Whatever name the worker has for the variant, there is only this one.
    variants = defaultdict[str, LoadedVariant](lambda: LoadedVariant.load(ops, variant[0]))
    engine = ModelRunner(ops, model, setup.blocks, variants)
    channel.send("ready")
    passes: dict[int, RunnerPass[list[Sampled]]] = {}
    while True:
        message = channel.receive(Step | ReleaseBlocks)
        if isinstance(message, ReleaseBlocks):
            engine.release(message.blocks)
            continue
        if message.slices:
            passes = {id: passes[id] for id in message.parked} | {
                message.id: engine.run(message.slices)
            }
        channel.send(_take_turn(passes[message.id]))


def _take_turn(running: RunnerPass[list[Sampled]]) -> Reply:
    end_s = time.monotonic() + TURN_S
    try:
        next(running)
        while time.monotonic() < end_s:
            next(running)
    except StopIteration as end:
        results: list[Sampled] = end.value
        return results
    except Exception:
        return "failed"
    return "unfinished"


if __name__ == "__main__":
    forks.serve(_serve_steps)
