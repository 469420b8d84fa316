"""The loop of a worker whose runners are vLLM servers."""

import time

from sublet import system
from sublet.protocol.messages import Generate, InstanceStatus, LoadReport, Status
from sublet.settings import Settings
from sublet.store.artifacts import Store
from sublet.worker.base_loop import WorkerLoop
from sublet.worker.intake import make_request
from sublet.worker.request_table import Session
from sublet.worker.vllm.hosts import TURN_S
from sublet.worker.vllm.request_state import VllmRequestState
from sublet.worker.vllm.scheduler import VllmScheduler

DEVICE = "vllm"
REVIEW_EVERY_S = 0.25


class VllmLoop(WorkerLoop):
    def __init__(self, artifacts: Store, settings: Settings) -> None:
        super().__init__(artifacts)
        scheduler = self._scheduler = VllmScheduler(artifacts, settings, self.post, self.timeline)
        self._answers = scheduler.answers
        self._hosts = scheduler.hosts
        self._seats = scheduler.seats
        self._review_s = 0.0

    def run(self) -> None:
        try:
            while self._answers or not self._is_stopping:
                self._turn()
        finally:
            self._hosts.close()

    def release(self, targets: list[str], tenant: str | None) -> None:
        for (owner, target), seat in self._seats.items():
            seat.instance.is_deleted |= target in targets or owner == tenant
        if tenant:
            self._scheduler.forget(tenant)

    def report(self) -> LoadReport:
        models = {h.key.model: 0 for h in self._hosts.values() if h.state in ("starting", "awake")}
        for request in self._answers:
            name = request.instance.model.name
            models[name] = models.get(name, 0) + 1
        requests, slots = len(self._answers), self._hosts.setup.max_sequences
        load, spare = round(requests / slots, 2), max(0, slots - requests)
        return LoadReport(
            device=DEVICE, requests=requests, load=load, spare=spare, places=spare, models=models
        )

    def status(self, targets: list[str] | None) -> Status:
        hosts, slots, gpus_bytes = self._hosts, self._scheduler.slots, self._hosts.setup.gpus_bytes
        awake = [host for host in hosts.values() if host.state == "awake"]
        pids = {seat: h.server.pid for h in awake for seat, is_ready in h.seats.items() if is_ready}
        return Status(
            device=DEVICE,
            isa="cuda" if gpus_bytes else "cpu",
            threads=system.usable_cores(),
            kernels=[DEVICE],
            memory_bytes=sum(gpus_bytes) or hosts.memory_bytes,
            resident_bytes=sum(host.size_bytes for host in awake),
            preloaded_bytes=0,
            reserved_bytes=0,
            kv_bytes=0,
            swap_bytes=0,
            waiting=len(self._answers) - len(slots.rooms),
            running=len(slots.rooms),
            counters=dict(self._counters + hosts.counters),
            latency_error=None,
            length_coverage=None,
            device_s=dict(slots.device_s),
            instances=[
                InstanceStatus(
                    *key,
                    "warm" if seat in pids else "loading",
                    seat.instance.requests,
                    pids.get(seat),
                )
                for key, seat in self._seats.items()
                if (targets is None or key[1] in targets)
                and (seat in pids or seat.instance.requests)
            ],
            load=self.report().load,
        )

    def _turn(self) -> None:
        scheduler, now_s = self._scheduler, time.monotonic()
        scheduler.record(now_s)
        if now_s >= self._review_s:
            self._review_s, scheduler.has_news = now_s + REVIEW_EVERY_S, True
            for request, error in scheduler.slots.queues.overdue(now_s):
                # A large model's start is slow, and has a limit of its own.
                if request.slo.strict or not scheduler.is_starting_for(request):
                    self._answers.end(request, "error", error)
            self._seats.expire(now_s)
            self._hosts.review()
            self._downloads.review(now_s)
        if scheduler.has_news:
            scheduler.plan(now_s)
        self._wait(0 if scheduler.has_news else self._review_s - now_s)
        self._listen()

    def _has_files(self, command: Generate) -> bool:
        return (command.tenant.id, command.target.id) in self._seats

    def _accept(self, session: Session, command: Generate) -> float | None:
        if command.may_decline and not (report := self.report()).spare:
            return report.load * TURN_S
        now_s, seat = time.monotonic(), self._seats.of(command)
        request = make_request(command, seat.instance, command.max_tokens, now_s)
        is_warm = any(h.state == "awake" and h.seats.get(seat) for h in self._hosts.values())
        self._scheduler.add(session, VllmRequestState(command, request, seat, not is_warm), now_s)
        return None
