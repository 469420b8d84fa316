"""A worker's vLLM servers: which are up, asleep or next, and the adapters that each has loaded."""

import hashlib
import itertools
import shutil
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sublet import limits
from sublet.allocator.residency.memory import Item
from sublet.allocator.slots import TURN_S, Room, SlotScheduler
from sublet.protocol.slo import RANKS
from sublet.settings import Settings
from sublet.store import bucket
from sublet.store.pools import Pool
from sublet.vllm_backend.adapters import LoadedAdapter
from sublet.vllm_backend.background import BackgroundLoop
from sublet.vllm_backend.export import Exports
from sublet.vllm_backend.flight import Flight, reads_text
from sublet.vllm_backend.server import Crashed, Failed, Server
from sublet.vllm_backend.setup import Setup

ASLEEP_S = 600.0
MOST_ASLEEP = 2  # each keeps a little of the GPUs' memory
# Of the wait that ends in a 429. A tier's share does not cover a call that needs another server:
# it is owed too slowly, or is paid by the tier's calls on the server that is up.
STARVING_SHARE = 0.4

State = Literal["starting", "awake", "dozing", "asleep", "stopping"]


class Key(NamedTuple):
    model: str
    tokenizer: str
    merged: str | None = None  # a variant
    owner: str | None = None  # of any weights that are a tenant's


@dataclass(eq=False)
class Host:
    key: Key
    model: Item
    size_bytes: int
    server: Server
    room: Room
    state: State = "starting"
    since_s: float = 0.0
    keeps_turn: bool = False  # against any tier, as it was brought up for a starving call
    # True once it is loaded, or needs no loading.
    adapters: dict[LoadedAdapter, bool] = field(default_factory=dict)


class Hosts(dict[Key, Host]):
    def __init__(
        self,
        setup: Setup,
        settings: Settings,
        exports: Exports,
        background: BackgroundLoop,
        scheduler: SlotScheduler,
        flights: Callable[[Key], list[Flight]],
        fail: Callable[[Flight, BaseException], None],
    ) -> None:
        self.setup = setup
        self._scheduler = scheduler
        self.memory_bytes = settings.memory_bytes
        self.leaving: dict[Host, bool] = {}  # to make way for the next. True if it must stop
        self._next: tuple[Key, Item] | None = None  # with its model
        self._exports, self._background, self._flights, self._fail = (
            exports,
            background,
            flights,
            fail,
        )
        # An export may have to fetch a checkpoint's shards.
        self._writers = Pool(
            "The store of models", threads=8, share=4, wait_s=600, code=bucket.OUTAGE
        )
        self._without_adapters: set[str] = set()  # models
        self._numbers = itertools.count()
        name = hashlib.sha256((settings.worker_name or "").encode()).hexdigest()[:8]
        self._folder = Path(settings.data).resolve() / "vllm" / name
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, parents=True)

    def key_for(self, flight: Flight) -> Key:
        """Only a grammar and bad words need the server to have the function's own tokenizer."""
        adapter, target = flight.adapter, flight.adapter.target
        rank = adapter.rank
        is_adapter = rank and rank <= self.setup.max_rank and not adapter.must_merge
        if target.owns_model or (
            target.variant and (not is_adapter or target.model in self._without_adapters)
        ):
            return Key(target.model, target.tokenizer, target.variant, adapter.instance.tenant)
        shared = None if reads_text(flight.state.input) else target.model_tokenizer
        return Key(target.model, shared or target.tokenizer)

    def prepare(self, flight: Flight) -> Host | None:
        """Its server if that is awake, or else one step towards that."""
        key = self.key_for(flight)
        host = self.get(key)
        if host and host.state == "awake" and host not in self.leaving:
            return host
        if (not host or host.state == "asleep") and not self._next:
            model = flight.adapter.instance.model
            if all(self._gives_way(other, flight) for other in self._obstacles(key, model)):
                self._next = (key, model)
                self.follow_up()
        return None

    def has_loaded(self, host: Host, adapter: LoadedAdapter) -> bool:
        """If not, it is on its way."""
        if adapter not in host.adapters:
            self._load_adapter(host, adapter)
        return host.adapters[adapter]

    def follow_up(self) -> None:
        """Clear the way for the next server, and then bring it up."""
        if not self._next or not self._flights(self._next[0]):
            self._next, self.leaving = None, {}
            return
        self.leaving = self._obstacles(*self._next)
        for host, must_stop in self.leaving.items():
            if host.state in ("awake", "asleep") and not host.room.inside:
                self._retire(host, must_stop)
        chosen = self.get(self._next[0])
        if not self.leaving and (not chosen or chosen.state == "asleep"):
            self._bring_up(chosen, *self._next)
            self[self._next[0]].keeps_turn = self._is_starving(self._next[0])
            self._next = None

    def review(self) -> None:
        for host in list(self.values()):
            if host.state in ("awake", "asleep") and not host.server.is_running:
                self.crashed(host)
            elif host.state == "asleep" and time.monotonic() > host.since_s + ASLEEP_S:
                self._retire(host, must_stop=True)
            elif host.state == "awake":
                self._unload_adapters(host)

    def crashed(self, host: Host) -> None:
        if host.state != "stopping":
            host.server.log_failure("died or hung")
            self._scheduler.counters["vllm_crashes"] += 1
            self._retire(host, must_stop=True)
            for flight in self._flights(host.key):
                if flight.request in host.room.inside:
                    self._fail(flight, Crashed())

    def close(self) -> None:
        for host in self.values():
            self._background.start(host.server.stop(), lambda _: None).result()

    def _obstacles(self, key: Key, model: Item) -> dict[Host, bool]:
        """True for those that must stop. On GPUs, one server is awake at a time."""
        others = [host for host in self.values() if host.key != key]
        others.sort(
            key=lambda host: (host.state != "stopping", bool(host.room.inside), host.since_s)
        )
        size_bytes = model.size_bytes + self.setup.process_bytes
        has_gpus, obstacles = bool(self.setup.gpus_bytes), {}
        while others and (
            size_bytes + sum(host.size_bytes for host in others) > self.memory_bytes
            or (has_gpus and len(others) > MOST_ASLEEP)
        ):
            obstacles[others.pop(0)] = True
        return obstacles | {host: False for host in others if has_gpus and host.state != "asleep"}

    def _gives_way(self, host: Host, flight: Flight) -> bool:
        if host.state != "awake":
            return host.state != "starting"
        rank, flights = self._scheduler.rank, self._flights(host.key)
        theirs = min((rank(one.request) for one in flights), default=len(RANKS))
        if time.monotonic() <= host.since_s + TURN_S:
            return rank(flight.request) < theirs and not (host.keeps_turn and flights)
        return rank(flight.request) <= theirs or self._is_starving(self.key_for(flight))

    def _is_starving(self, key: Key) -> bool:
        """Whether a call has waited too long for this server, which is not awake."""
        now_s = time.monotonic()
        for flight in self._flights(key):
            most_s = limits.MAX_FLEX_WAIT_S if flight.request.tier == "flex" else limits.MAX_WAIT_S
            if now_s - flight.waiting_since_s > STARVING_SHARE * most_s:
                return True
        return False

    def _bring_up(self, host: Host | None, key: Key, model: Item) -> None:
        if host:
            self._change(host, "starting", host.server.wake(), "vllm_wakes")
            return
        server = Server(self.setup, self._folder / str(next(self._numbers)))
        slots = self.setup.max_sequences
        size_bytes = model.size_bytes + self.setup.process_bytes
        host = self[key] = Host(key, model, size_bytes, server, Room(slots, self.setup.max_loras))
        wants_adapters = not key.owner and key.model not in self._without_adapters

        async def start() -> None:
            arguments = (key.model, key.merged, key.tokenizer, server.model_folder)
            dtype = await self._writers.run(key.model, self._exports.write_model, *arguments)
            modules = await self._writers.run(key.model, self._exports.lora_modules, key.model)
            await server.start(dtype, modules if wants_adapters else [])

        self._change(host, "starting", start(), "model_loads")

    def _retire(self, host: Host, must_stop: bool) -> None:
        host.room.blocks.clear()
        if must_stop or not self.setup.gpus_bytes:
            self._change(host, "stopping", host.server.stop(), "model_unloads")
        else:
            self._change(host, "dozing", host.server.sleep(), "vllm_sleeps")

    def _change(self, host: Host, state: State, work: Coroutine[Any, Any, None], name: str) -> None:
        host.state, host.since_s = state, time.monotonic()
        self._scheduler.counters[name] += 1
        self._background.start(work, partial(self._changed, host, state))

    def _changed(self, host: Host, state: State, error: BaseException | None) -> None:
        if state != host.state:
            return  # it crashed meanwhile
        waiters, now_s = self._flights(host.key), time.monotonic()
        if state == "stopping":
            del self[host.key]
        elif error:
            self._retire(host, must_stop=True)
            for flight in waiters if state == "starting" else ():
                self._fail(flight, error)
        else:
            for flight in waiters if state == "starting" else ():
                flight.state.load_s += now_s - max(host.since_s, flight.request.arrival_s)
            if state == "starting":
                host.model.load_s = now_s - host.since_s
            host.state, host.since_s = "awake" if state == "starting" else "asleep", now_s
            host.room.kv_tokens = host.server.kv_tokens or host.room.kv_tokens
            if not host.key.owner and not host.server.takes_adapters:
                self._without_adapters.add(host.key.model)

    def _load_adapter(self, host: Host, adapter: LoadedAdapter) -> None:
        model, variant, server = adapter.target.model, adapter.target.variant, host.server
        host.adapters[adapter] = not variant or bool(host.key.merged)
        if host.adapters[adapter] or not variant:
            return

        async def load() -> None:
            folder = server.folder / adapter.name
            await self._writers.run(
                adapter.instance.tenant, self._exports.write_adapter, model, variant, folder
            )
            await server.load_adapter(adapter.name)

        def loaded(error: BaseException | None) -> None:
            if not error:
                host.adapters[adapter] = True
                return
            del host.adapters[adapter]
            shutil.rmtree(server.folder / adapter.name, ignore_errors=True)
            if isinstance(error, Crashed):
                self.crashed(host)
            elif isinstance(error, Failed):
                adapter.must_merge = True
            for flight in self._flights(host.key):
                if flight.adapter is adapter:
                    self._fail(flight, error)

        self._scheduler.counters["variant_loads"] += 1
        self._background.start(load(), loaded)

    def _unload_adapters(self, host: Host) -> None:
        gone = [
            adapter
            for adapter, is_ready in host.adapters.items()
            if is_ready and adapter.is_expired
        ]
        for adapter in gone:
            del host.adapters[adapter]
            if adapter.target.variant and not host.key.merged:
                self._scheduler.counters["variant_unloads"] += 1
                self._background.start(host.server.unload_adapter(adapter.name), lambda _: None)
        if not host.adapters and not self._flights(host.key):
            self._retire(host, must_stop=any(adapter.instance.is_deleted for adapter in gone))
