"""A worker's vLLM servers: which are up, asleep or next, and the adapters that each has loaded."""

import asyncio
import hashlib
import itertools
import shutil
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sublet.allocator.slots import Room
from sublet.protocol.slo import RANKS
from sublet.settings import Settings
from sublet.vllm_backend.export import Exports
from sublet.vllm_backend.server import Crashed, Failed, Server
from sublet.vllm_backend.setup import Setup
from sublet.worker.vllm.adapters import LoadedAdapter
from sublet.worker.vllm.background import BackgroundLoop
from sublet.worker.vllm.request_state import VllmRequestState

TURN_S = 30.0  # that a busy server keeps its place while another model of its tier waits for it
ASLEEP_S = 600.0
MOST_ASLEEP = 2  # each keeps a little of the GPUs' memory

State = Literal["starting", "awake", "dozing", "asleep", "stopping"]


class Key(NamedTuple):
    model: str
    tokenizer: str
    merged: str | None = None  # a variant
    owner: str | None = None  # of any weights that are a tenant's


@dataclass(eq=False)
class Host:
    key: Key
    size_bytes: int
    server: Server
    room: Room
    state: State = "starting"
    since_s: float = 0.0
    # True once its adapter, if any, is loaded.
    seats: dict[LoadedAdapter, bool] = field(default_factory=dict)


class Hosts(dict[Key, Host]):
    def __init__(
        self,
        settings: Settings,
        exports: Exports,
        errands: BackgroundLoop,
        answers: Callable[[Key], list[VllmRequestState]],
        fail: Callable[[VllmRequestState, BaseException], None],
    ) -> None:
        self.setup = Setup(settings)
        self.counters: Counter[str] = Counter()
        self.memory_bytes = settings.memory_bytes
        self.leaving: dict[Host, bool] = {}  # to make way for the next. True if it must stop
        self._next: tuple[Key, int] | None = None  # with its size
        self._exports, self._errands, self._answers, self._fail = exports, errands, answers, fail
        self._without_adapters: set[str] = set()  # models
        self._numbers = itertools.count()
        name = hashlib.sha256((settings.worker_name or "").encode()).hexdigest()[:8]
        self._folder = Path(settings.data).resolve() / "vllm" / name
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, parents=True)

    def key_for(self, answer: VllmRequestState) -> Key | None:
        """Only a grammar needs the server to have the function's own tokenizer."""
        seat, target = answer.seat, answer.seat.target
        if not seat.needs:
            return None
        rank = seat.needs.rank
        is_adapter = rank and rank <= self.setup.max_rank and not seat.must_merge
        if target.owns_model or (
            target.variant and (not is_adapter or target.model in self._without_adapters)
        ):
            return Key(target.model, target.tokenizer, target.variant, seat.instance.tenant)
        shared = None if answer.command.grammar else target.model_tokenizer
        return Key(target.model, shared or target.tokenizer)

    def prepare(self, answer: VllmRequestState) -> Host | None:
        """Its server if all is ready, or else one step towards that."""
        key, seat = self.key_for(answer), answer.seat
        assert key and seat.needs
        host = self.get(key)
        if host and host.state == "awake" and host not in self.leaving:
            if seat not in host.seats:
                self._seat(host, seat)
            return host if host.seats[seat] else None
        if (not host or host.state == "asleep") and not self._next:
            size_bytes = seat.needs.model_bytes + self.setup.process_bytes
            if all(self._gives_way(other, answer) for other in self._obstacles(key, size_bytes)):
                self._next = (key, size_bytes)
                self.follow_up()
        return None

    def follow_up(self) -> None:
        """Clear the way for the next server, and then bring it up."""
        if not self._next or not self._answers(self._next[0]):
            self._next, self.leaving = None, {}
            return
        self.leaving = self._obstacles(*self._next)
        for host, must_stop in self.leaving.items():
            if host.state in ("awake", "asleep") and not host.room.inside:
                self._retire(host, must_stop)
        chosen = self.get(self._next[0])
        if not self.leaving and (not chosen or chosen.state == "asleep"):
            self._bring_up(chosen, *self._next)
            self._next = None

    def review(self) -> None:
        for host in list(self.values()):
            if host.state in ("awake", "asleep") and not host.server.is_running:
                self.crashed(host)
            elif host.state == "asleep" and time.monotonic() > host.since_s + ASLEEP_S:
                self._retire(host, must_stop=True)
            elif host.state == "awake":
                self._unseat(host)

    def crashed(self, host: Host) -> None:
        if host.state != "stopping":
            host.server.log_failure("died or hung")
            self.counters["vllm_crashes"] += 1
            self._retire(host, must_stop=True)
            for answer in self._answers(host.key):
                if answer.request in host.room.inside:
                    self._fail(answer, Crashed())

    def close(self) -> None:
        for host in self.values():
            self._errands.start(host.server.stop(), lambda _: None).result()

    def _obstacles(self, key: Key, size_bytes: int) -> dict[Host, bool]:
        """True for those that must stop. On GPUs, one server is awake at a time."""
        others = [host for host in self.values() if host.key != key]
        others.sort(
            key=lambda host: (host.state != "stopping", bool(host.room.inside), host.since_s)
        )
        has_gpus, obstacles = bool(self.setup.gpus_bytes), {}
        while others and (
            size_bytes + sum(host.size_bytes for host in others) > self.memory_bytes
            or (has_gpus and len(others) > MOST_ASLEEP)
        ):
            obstacles[others.pop(0)] = True
        return obstacles | {host: False for host in others if has_gpus and host.state != "asleep"}

    def _gives_way(self, host: Host, answer: VllmRequestState) -> bool:
        if host.state != "awake":
            return host.state != "starting"
        theirs = min(
            (RANKS[one.request.tier] for one in self._answers(host.key)), default=len(RANKS)
        )
        has_had_turn = time.monotonic() > host.since_s + TURN_S
        return RANKS[answer.request.tier] < theirs + has_had_turn

    def _bring_up(self, host: Host | None, key: Key, size_bytes: int) -> None:
        if host:
            self._change(host, "starting", host.server.wake(), "vllm_wakes")
            return
        server = Server(self.setup, self._folder / str(next(self._numbers)))
        slots = self.setup.max_sequences
        host = self[key] = Host(key, size_bytes, server, Room(slots, self.setup.max_loras))
        wants_adapters = not key.owner and key.model not in self._without_adapters

        async def start() -> None:
            arguments = (key.model, key.merged, key.tokenizer, server.model_folder)
            dtype = await asyncio.to_thread(self._exports.write_model, *arguments)
            modules = await asyncio.to_thread(self._exports.lora_modules, key.model)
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
        self.counters[name] += 1
        self._errands.start(work, partial(self._changed, host, state))

    def _changed(self, host: Host, state: State, error: BaseException | None) -> None:
        if state != host.state:
            return  # it crashed meanwhile
        waiters, now_s = self._answers(host.key), time.monotonic()
        if state == "stopping":
            del self[host.key]
        elif error:
            self._retire(host, must_stop=True)
            for answer in waiters if state == "starting" else ():
                self._fail(answer, error)
        else:
            for answer in waiters if state == "starting" else ():
                answer.load_s += now_s - max(host.since_s, answer.request.arrival_s)
            host.state, host.since_s = "awake" if state == "starting" else "asleep", now_s
            host.room.kv_tokens = host.server.kv_tokens or host.room.kv_tokens
            if not host.key.owner and not host.server.takes_adapters:
                self._without_adapters.add(host.key.model)

    def _seat(self, host: Host, seat: LoadedAdapter) -> None:
        model, variant, server = seat.target.model, seat.target.variant, host.server
        host.seats[seat] = not variant or bool(host.key.merged)
        if host.seats[seat] or not variant:
            return

        async def load() -> None:
            folder = server.folder / seat.adapter
            await asyncio.to_thread(self._exports.write_adapter, model, variant, folder)
            await server.load_adapter(seat.adapter)

        def loaded(error: BaseException | None) -> None:
            if not error:
                host.seats[seat] = True
                return
            del host.seats[seat]
            shutil.rmtree(server.folder / seat.adapter, ignore_errors=True)
            if isinstance(error, Crashed):
                self.crashed(host)
            elif isinstance(error, Failed):
                seat.must_merge = True
            for answer in self._answers(host.key):
                if answer.seat is seat:
                    self._fail(answer, error)

        self.counters["variant_loads"] += 1
        self._errands.start(load(), loaded)

    def _unseat(self, host: Host) -> None:
        gone = [seat for seat, is_ready in host.seats.items() if is_ready and seat.is_expired]
        for seat in gone:
            del host.seats[seat]
            if seat.target.variant and not host.key.merged:
                self.counters["variant_unloads"] += 1
                self._errands.start(host.server.unload_adapter(seat.adapter), lambda _: None)
        if not host.seats and not self._answers(host.key):
            self._retire(host, must_stop=any(seat.instance.is_deleted for seat in gone))
