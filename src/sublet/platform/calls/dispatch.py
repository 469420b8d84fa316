"""Finds each request a worker, and another whenever that one declines it, sends it away or dies."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from sublet.allocator.placement.quarantine import MOST_CRASHES, TRIAL_TOKENS, CrashQuarantine
from sublet.allocator.placement.router import ANY_POOL, Need, Placement, Pool, Search
from sublet.errors import SubletError, Unavailable
from sublet.platform.calls.generation import Delivery, Generation
from sublet.protocol.messages import Cancel, Command, Generate, LoadReport, Message, Output, Target

PREFIX_TOKENS = 64  # prompts that agree this far are likely to share cached KV


@dataclass(eq=False)
class Dispatched:
    generation: Generation
    progress: Delivery
    need: Need
    arrival_s: float
    worker: str | None = None
    search: Search | None = None
    pending_s: float = 0.0  # since when it has waited for any worker
    crashes: int = 0
    trial_end: int = 0  # it is on trial until it has this many tokens
    is_cancelled: bool = False


class Dispatcher:
    def __init__(self, send: Callable[[str, Command], None], wait_s: float) -> None:
        """`wait_s` is how long a request is held while no worker can run it."""
        self.placement = Placement()
        self.choices: dict[str, Dispatched] = {}
        self.pending: dict[str, Dispatched] = {}
        self.failovers = 0
        self.heard: set[str] = set()  # workers that did work for us since `Demand` last looked
        self._send = send
        self._wait_s = wait_s
        self._suspicion = CrashQuarantine()

    def generate(self, commands: list[Generate]) -> Generation:
        """Each request ends with a `Finish`, whatever becomes of the workers."""
        generation, now_s = Generation([c.id for c in commands], self._cancel), time.monotonic()
        for command in commands:
            self.choices[command.id] = Dispatched(
                generation, Delivery(command), _need(command), now_s
            )
            self._place(command.id)
        return generation

    def receive(self, worker: str, message: Message) -> None:
        if isinstance(message, LoadReport):
            self.placement.update(worker, message)
            for id in list(self.pending):
                self._place(id)
            return
        for output in message:
            choice = self.choices[output.id]
            if output.on_trial:
                choice.trial_end = len(choice.progress.tokens) + TRIAL_TOKENS
            elif output.harm_s is not None:
                self._returned(output.id, worker, output.harm_s)
            else:
                choice.generation.worker, choice.search = worker, None
                self.heard.add(worker)
                self._deliver(output)

    def lost(self, worker: str, has_crashed: bool) -> None:
        self.placement.update(worker, None)
        orphans = {id: choice for id, choice in self.choices.items() if choice.worker == worker}
        if has_crashed:
            tried = (c for c in orphans.values() if len(c.progress.tokens) < c.trial_end)
            present = {choice.need.version for choice in orphans.values()}
            self._suspicion.crashed(present, {c.need.version for c in tried}, time.monotonic())
        self.failovers += len(orphans)
        for id, choice in orphans.items():
            choice.crashes, choice.search = choice.crashes + has_crashed, None
            self._place(id)

    def review(self) -> None:
        """Refuse those that have waited too long for a worker."""
        for id, choice in list(self.pending.items()):
            if time.monotonic() - choice.pending_s > self._wait_s:
                self._end(id, _no_worker(choice.need))

    def _returned(self, id: str, worker: str, harm_s: float) -> None:
        if search := self.choices[id].search:
            search.declined(worker, harm_s)
        self._place(id)

    def _place(self, id: str) -> None:
        choice, now_s = self.choices[id], time.monotonic()
        choice.worker, choice.trial_end = None, 0
        if choice.is_cancelled:
            self._end(id)
        elif left_s := self._suspicion.quarantine_left_s(choice.need.version, now_s):
            self._end(id, _quarantined(left_s))
        elif choice.crashes >= MOST_CRASHES:
            self._end(id, Unavailable("Workers kept stopping in mid-answer. Try again."))
        else:
            self._offer(id, choice, now_s)

    def _offer(self, id: str, choice: Dispatched, now_s: float) -> None:
        offer = choice.search.next() if choice.search else None
        if offer is None:
            choice.search = self.placement.search(choice.need)
            offer = choice.search.next()
        if offer is None:
            if id not in self.pending:
                self.pending[id], choice.pending_s = choice, now_s
            return
        self.pending.pop(id, None)
        choice.worker = offer.worker
        command = replace(
            choice.progress.command(),
            waited_s=now_s - choice.arrival_s,
            may_decline=not offer.is_final,
            may_evict=offer.may_evict,
            is_suspect=self._suspicion.is_suspect(choice.need.version, choice.crashes),
        )
        self._send(offer.worker, command)

    def _cancel(self, ids: list[str]) -> None:
        for id in ids:
            choice = self.choices[id]
            choice.is_cancelled = True
            if choice.worker:
                self._send(choice.worker, Cancel(id))
            else:
                self._end(id)

    def _end(self, id: str, error: SubletError | None = None) -> None:
        self.pending.pop(id, None)
        self._deliver(self.choices[id].progress.end(error))

    def _deliver(self, output: Output) -> None:
        choice = self.choices[output.id]
        if output.finish:
            del self.choices[output.id]
            if output.finish.reason in ("stop", "length"):
                self._suspicion.finished(choice.need.version, time.monotonic())
        choice.generation.deliver(choice.progress.take(output))


def pools_for(target: Target) -> tuple[Pool, ...]:
    return ("vllm",) if target.needs_vllm else ("cpu",) if target.isolated else ANY_POOL


def _need(command: Generate) -> Need:
    target, version = command.target, (command.tenant.id, command.target.id)
    prefix = hash((version, *command.prompt[:PREFIX_TOKENS]))
    return Need(target.model, hash(version), prefix, pools_for(target))


def _quarantined(left_s: float) -> Unavailable:
    return Unavailable(
        "This model crashed a worker that ran nothing else, so your calls to it are refused for "
        f"{left_s:.0f} s more. Deploy another version, or tell the operator.",
        code="quarantined",
        retry_after_s=left_s,
    )


def _no_worker(need: Need) -> Unavailable:
    if need.pools == ANY_POOL:
        return Unavailable("No worker is running. Try again shortly.", code="no_worker")
    message = f"This model needs a {need.pools[0]} worker, and none is running."
    return Unavailable(message, code="no_worker")
