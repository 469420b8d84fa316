"""Each model's latency on this device: a first guess, then a profile that is kept on disk."""

import contextlib
import itertools
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from sublet.allocator.cache.layout import ABSENT, BLOCK_TOKENS
from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.prediction.latency import Costs, Latency, RequestWork, Shape
from sublet.allocator.request import Prompt, Request
from sublet.allocator.residency.instances import Instance, Instances
from sublet.allocator.residency.memory import Item
from sublet.engine.runner import ModelRunner
from sublet.engine.sampler import SamplingMetadata
from sublet.engine.step import Slice
from sublet.loader.graphs import Graph
from sublet.models.spec import Architecture
from sublet.protocol.control import DeviceProfile
from sublet.protocol.sampling import Sampling

FORMAT_VERSION = 1
MOST_KEPT, MOST_EXPORTED = 4096, 32
CHUNK_S, CHUNK_ROWS = 0.15, (16, 128)
CHUNKS, ROUNDS = 4, 2
IDLE_S = 0.5  # before the device is used for a profile
SAVE_EVERY_S = 10.0
GREEDY = SamplingMetadata(Sampling(temperature=0), 0.0, [], [])


class Profiles:
    def __init__(self, folder: Path, device: str) -> None:
        self._folder = folder
        self._device = device
        self._models: dict[str, Item] = {}

    def export(self, device: str, memory_bytes: int) -> dict[str, DeviceProfile]:
        return {
            name: DeviceProfile(
                FORMAT_VERSION,
                model.timing.costs._asdict(),
                device,
                memory_bytes,
                model.size_bytes,
                model.kv.layout.blocks_for(1) * model.kv.block_bytes,
                model.timing.expert_share or None,
            )
            for name, model in self._models.items()
            if model.timing.is_profiled
        }

    def latency(self, model: Item, architecture: Architecture) -> Latency:
        self._models[model.name] = model
        if len(self._models) > MOST_EXPORTED:
            del self._models[next(iter(self._models))]
        shape = Shape(
            size_bytes=model.size_bytes,
            multiplies=architecture.active_parameters(),
            head_multiplies=architecture.vocab_size * architecture.hidden_size,
            attention_multiplies=architecture.attention_multiplies(),
            kv_bytes=model.kv.layout.blocks_for(1) * model.kv.block_bytes // BLOCK_TOKENS,
            expert_share=max(
                (one.per_token / one.count for one in architecture.experts), default=0
            ),
        )
        return self._latency(model, shape)

    def graph_latency(self, process: Item, graph: Graph, size_bytes: int) -> Latency:
        """A graph is never run but for a request, so its steps alone correct the guess."""
        weights = size_bytes // 4  # if they are float32
        width = graph.pooled_size or graph.dimensions
        multiplies = max(weights - graph.vocab_size * width, weights // 10)
        latency = self._latency(process, Shape(4 * multiplies, multiplies, graph.dimensions, 0, 0))
        latency.is_profiled = True
        return latency

    def _latency(self, model: Item, shape: Shape) -> Latency:
        latency = Latency.guess(shape)
        # It is only a cache: one that cannot be read is made again.
        with contextlib.suppress(OSError, msgspec.DecodeError, TypeError):
            saved = msgspec.json.decode(self._path(model).read_bytes(), type=DeviceProfile)
            if saved.format == FORMAT_VERSION:
                latency.adopt(Costs(**saved.costs))
                latency.is_profiled = True
        return latency

    def save(self, model: Item) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            costs, share = model.timing.costs._asdict(), model.timing.expert_share or None
            saved = DeviceProfile(FORMAT_VERSION, costs, expert_share=share)
            self._path(model).write_bytes(msgspec.json.encode(saved))
            for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-MOST_KEPT]:
                old.unlink()

    def _path(self, model: Item) -> Path:
        return self._folder / f"{model.name}-{self._device}.json"


@dataclass
class Job:
    steps: list[list[RequestWork]]
    samples: list[tuple[Costs, float]] = field(default_factory=list)
    done: Future[bool] = field(default_factory=Future)


class Profiler:
    """Times passes while the device is idle. It lets go of everything when a request comes."""

    def __init__(self, profiles: Profiles, instances: Instances, admission: KVCacheManager) -> None:
        self.jobs: dict[Item, Job] = {}
        self.busy_s = 0.0  # when the device last had a request
        self._saved_s = 0.0
        self._profiles = profiles
        self._instances = instances
        self._admission = admission
        self._holder: Request | None = None  # holds the model and some KV, as any request does

    def want(self, model: Item) -> Future[bool]:
        if model in self.jobs:
            return self.jobs[model].done
        job = Job(list(_steps(model.timing)) * ROUNDS)
        if model.timing.is_profiled:
            job.done.set_result(True)
        else:
            self.jobs[model] = job
        return job.done

    def advance(
        self, engine_of: Callable[[Item], ModelRunner], listen: Callable[[], None], now_s: float
    ) -> bool:
        """Time one pass, unless `listen` brings a request. False if it can only wait."""
        if not self.jobs or now_s < self.busy_s + IDLE_S:
            return False
        model, job = next(iter(self.jobs.items()))
        if self._holder is None:
            self._hold(model, job)
            return True
        if not self._holder.is_ready:
            return False
        parts, engine = job.steps[len(job.samples)], engine_of(model)
        slices = [_slice(part, self._holder, engine.vocab_size) for part in parts]
        started_s = time.monotonic()
        for _ in engine.run(slices):
            listen()
            if self._holder is None:
                return True
        job.samples.append((model.timing.counts(parts), time.monotonic() - started_s))
        if len(job.samples) == len(job.steps):
            # A step's first run may also wake the threads, or record a CUDA graph.
            count = len(job.steps) // ROUNDS
            model.timing.fit([min(job.samples[step::count]) for step in range(count)])
            self._profiles.save(model)
            self.give_up(model)
        return True

    def save_corrections(self, runners: Iterable[Item], now_s: float) -> None:
        """Every step corrects its model's costs, which the next start should know."""
        if self.busy_s > self._saved_s and now_s > self._saved_s + SAVE_EVERY_S:
            self._saved_s = now_s
            for runner in runners:
                if not runner.requires and runner.timing.is_profiled:
                    self._profiles.save(runner)

    def pause(self) -> None:
        if holder := self._holder:
            if holder.blocks:
                self._admission.stop(holder, time.monotonic())
            self._instances.leave(holder.instance, time.monotonic())
            self._holder = None

    def give_up(self, model: Item) -> None:
        if job := self.jobs.pop(model, None):
            self.pause()
            job.done.set_result(model.timing.is_profiled)

    def _hold(self, model: Item, job: Job) -> None:
        now_s, tokens = time.monotonic(), max(p.start + p.rows for step in job.steps for p in step)
        instance = Instance("", "profile", (model,), model, keep_alive_s=0, is_deleted=True)
        self._holder = Request("profile", instance, Prompt([0] * tokens), 1, now_s)
        self._instances.enter(instance, now_s)
        if self._admission.start(self._holder, now_s):
            self.give_up(model)


def _slice(part: RequestWork, holder: Request, vocab_size: int) -> Slice:
    """Only its time counts, so it uses the holder's blocks wherever it needs some."""
    held = itertools.cycle(block for block in holder.blocks if block != ABSENT)
    blocks = [next(held) if block == ABSENT else block for block in holder.blocks]
    ends = (part.start, part.start + part.rows) if holder.next_state else ()
    tokens = random.choices(range(vocab_size), k=part.rows)  # experts are chosen by them
    states = dict.fromkeys(ends, holder.next_state)
    return Slice(tokens, part.start, blocks, draw=GREEDY, states=states)


def _steps(latency: Latency) -> Iterator[list[RequestWork]]:
    rows = min(max(latency.rows_within(CHUNK_S, 0, 0), CHUNK_ROWS[0]), CHUNK_ROWS[1])
    yield [RequestWork(0, 1)]
    yield from ([RequestWork(chunk * rows, rows)] for chunk in range(CHUNKS))
    yield from ([RequestWork(start, 1) for start in range(streams)] for streams in (1, 4, 16))
    yield [RequestWork(0, 16)]
    yield [RequestWork(CHUNKS * rows + stream, 1) for stream in range(8)]
