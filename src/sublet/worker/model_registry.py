"""What the allocator's items really are: mapped files, engines and processes, and their loading."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item, Kind, Memory
from sublet.engine.cache import cache_layout
from sublet.engine.device import Device
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import Runner
from sublet.errors import DamagedArtifact, SubletError, Unavailable
from sublet.loader.graphs import Graph
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Variant
from sublet.models.spec import HEAD, TABLES
from sublet.protocol.requests import Target
from sublet.store.artifacts import Store
from sublet.text.detokenizer import Vocabulary
from sublet.worker.embedding.embedder import TOKEN_BYTES, Embedder
from sublet.worker.isolation.process import Setup
from sublet.worker.isolation.runner import PROCESS_BYTES, TEMPLATE_BYTES, IsolatedRunner, Template
from sublet.worker.profiles import Profiles

LOADER_THREADS = 4

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """The end of a load, as a message to the step loop."""

    item: Item
    started_s: float
    ended_s: float
    error: SubletError | None


class ModelRegistry:
    def __init__(
        self,
        device: Device,
        artifacts: Store,
        memory: Memory,
        profiles: Profiles,
        post: Callable[[Loaded], None],
        post_release: Callable[[int], None],
    ) -> None:
        self.counters: Counter[str] = Counter()
        self._device = device
        self._artifacts = artifacts
        self._memory = memory
        self._profiles = profiles
        self._post = post
        self._post_release = post_release
        self._releaser = ThreadPoolExecutor(1, "releaser")
        self._loader = ThreadPoolExecutor(LOADER_THREADS, "loader")
        # For loads whose files must first be fetched or checked, so that no other waits for S3.
        self._fetcher = ThreadPoolExecutor(LOADER_THREADS, "fetcher")
        self._items: WeakValueDictionary[tuple[Kind, str, str | None], Item] = WeakValueDictionary()
        self._loads: dict[Item, Future[Any]] = {}
        self._files: dict[Item, list[PackedFile]] = {}  # as they were when each load began
        self._variants: dict[str, LoadedVariant] = {}
        self.template = Item("template", "template", TEMPLATE_BYTES)

    def describe(self, tenant: str, target: Target) -> Instance:
        """What an instance of the target needs. Nothing is loaded."""
        if target.embeds:
            process = self._graph_item(target.model, tenant)
            return Instance(tenant, target.id, (process,), process, target.keep_alive_s)
        model = self.model(target.model, tenant if target.owns_model else None)
        # Each tenant loads its own, or timing would tell that another has the same bytes.
        variant = (self._file_item("variant", target.variant, tenant),) if target.variant else ()
        words = (self._file_item("vocabulary", digest, None) for digest in target.tokenizers)
        items = (*words, model, *variant)
        runner = model
        if target.isolated:
            requires = (self.template, model, *variant)
            pool = BlockPool(
                model.kv.block_bytes,
                self._memory.capacity_bytes,
                swaps=False,
                layout=model.kv.layout,
            )
            runner = Item(
                "process", target.id, PROCESS_BYTES, tenant, requires, pool, model.latency
            )
            items += (self.template, runner)
        return Instance(tenant, target.id, items, runner, target.keep_alive_s)

    def model(self, digest: str, owner: str | None) -> Item:
        return self._file_item("model", digest, owner)

    def runner(self, item: Item) -> Runner[Any, Any]:
        runner: Runner[Any, Any] = self._loads[item].result()
        return runner

    def model_runner(self, model: Item) -> ModelRunner:
        runner: ModelRunner = self._loads[model].result()
        return runner

    def vocabularies(self, instance: Instance) -> list[Vocabulary]:
        """In the order of `Target.tokenizers`."""
        return [self._loads[i].result() for i in instance.items if i.kind == "vocabulary"]

    def pid(self, instance: Instance) -> int | None:
        runner = self.runner(instance.runner) if instance.runner.state == "ready" else None
        return runner.pid if isinstance(runner, IsolatedRunner | Embedder) else None

    def changed(self, instances: Iterable[Instance]) -> set[Item]:
        """Those of their items, all loaded, whose files have changed. It costs a `stat` each."""
        items = {item for instance in instances for item in instance.items}
        return {item for item in items if any(file.has_changed for file in self._files[item])}

    def follow_decisions(self) -> None:
        """Do what the allocator decided since the last call. Memory goes before more is taken."""
        memory = self._memory
        memory.settle()
        for item, size_bytes in memory.unloads:
            self._unload(item, size_bytes)
        for item, pool in memory.pools.items():
            if pool.released and item.state == "ready":
                self._loads[item].result().release(pool.collect_released())
        for item in memory.loads:
            self.counters[f"{item.kind}_loads"] += 1
            template = self._loads.get(self.template) if self.template in item.requires else None
            is_local = all(map(self._artifacts.has, _digests(item)))
            threads = self._loader if is_local else self._fetcher
            self._loads[item] = threads.submit(self._load, item, template)
            self._loads[item].add_done_callback(self._reporter(item))
        memory.unloads.clear()
        memory.loads.clear()

    def close(self) -> None:
        self._loader.shutdown()
        self._fetcher.shutdown()
        for item in list(self._loads):
            self._unload(item, 0)
        self._releaser.shutdown()

    def _file_item(self, kind: Kind, digest: str, owner: str | None) -> Item:
        if item := self._items.get((kind, digest, owner)):
            return item
        file = PackedFile.open(self._artifacts.path(digest))
        item = Item(
            kind,
            digest,
            file.size_bytes if kind == "vocabulary" else self._device.size_bytes(file),
            owner,
        )
        if kind == "model":
            architecture = file.index(Model).architecture
            item.pool = BlockPool(
                self._device.block_bytes(architecture),
                self._memory.capacity_bytes,
                layout=cache_layout(architecture),
            )
            item.latency = self._profiles.latency(item, architecture)
        elif kind == "variant":
            item.multiplies = _multiplies(file.index(Variant))
        self._items[kind, digest, owner] = item
        return item

    def _graph_item(self, digest: str, owner: str) -> Item:
        """A process that holds its own weights."""
        file = PackedFile.open(self._artifacts.path(digest))
        graph = file.index(Graph)
        pool = BlockPool(
            BLOCK_TOKENS * TOKEN_BYTES, self._memory.capacity_bytes, swaps=False, has_kv=False
        )
        item = Item("process", digest, graph.memory_bytes, owner, pool=pool)
        item.latency = self._profiles.graph_latency(item, graph, file.size_bytes)
        return item

    def _load(self, item: Item, template: Future[Template] | None) -> object:
        paths = [self._artifacts.path(digest) for digest in _digests(item)]
        self._files[item] = [PackedFile.open(path) for path in paths]
        if item.kind == "template":
            return Template()
        blocks = item.pool.size if item.pool else 0
        if self.template in item.requires:
            if template is None:  # it failed to load while this one waited for memory
                raise Unavailable("The instance's process could not be started.")
            setup = Setup(self._device.isa, self._device.threads, blocks)
            return IsolatedRunner(template.result(), setup, paths)
        if item.kind == "process":
            return Embedder(paths[0], self._device.threads)
        file = PackedFile.open(paths[0]).verify()
        if item.kind == "model":
            return ModelRunner(self._device.ops_for(file), file, blocks, self._variants)
        if item.kind == "variant":
            self._variants[variant_name(item)] = LoadedVariant.load(self._device.ops, file)
            return None
        return Vocabulary(file)

    def _reporter(self, item: Item) -> Callable[[Future[Any]], None]:
        started_s = time.monotonic()

        def report(load: Future[Any]) -> None:
            error = load.exception()
            if not isinstance(error, SubletError | None):
                log.error("Loading %s %s failed", item.kind, item.name, exc_info=error)
                error = DamagedArtifact(f"The {item.kind} could not be loaded.", code="load_failed")
            self._post(Loaded(item, started_s, time.monotonic(), error))

        return report

    def _unload(self, item: Item, size_bytes: int) -> None:
        self.counters[f"{item.kind}_unloads"] += 1
        load = self._loads.pop(item)
        last: list[object] = [] if load.exception() else [load.result()]
        if item.kind == "variant":
            last.append(self._variants.pop(variant_name(item), None))
        last.append(self._files.pop(item, None))
        del load
        self._releaser.submit(self._release, last, size_bytes)

    def _release(self, last: list[object], size_bytes: int) -> None:
        """A file is unmapped with its last reference, and sinks to the page cache, then to disk."""
        try:
            if last and isinstance(last[0], Template | IsolatedRunner | Embedder):
                last[0].close()
            last.clear()
        finally:
            self._post_release(size_bytes)


def variant_name(item: Item) -> str:
    return f"{item.owner}/{item.name}"


def _digests(item: Item) -> list[str]:
    """Of the files that it maps. An isolated instance maps those of the items that it requires."""
    return [one.name for one in item.requires or (item,) if one.kind != "template"]


def _multiplies(variant: Variant) -> int:
    """For one row of a prompt, which needs no logits."""
    skipped = (*TABLES, HEAD)
    patches = (patch for param, patch in variant.patches.items() if not param.endswith(skipped))
    matrices = (
        m for patch in patches for term in patch.terms for m in (term.matrix, term.down) if m
    )
    return sum(matrix.rows * matrix.columns for matrix in matrices)
