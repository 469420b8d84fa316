"""What every engine's scheduler has: one admission control, and one queue policy.

Requests go by tier (QLLM), then by their tenants' shares, then in the policy's order (JITServe).
Lower tiers keep a share of the device, and late requests age.
"""

from collections import Counter
from collections.abc import Sequence

from sublet.allocator import policy
from sublet.allocator.admission import ACCEPT, AdmissionController, Decision
from sublet.allocator.fairness import DeviceShares
from sublet.allocator.feasibility import Capacity
from sublet.allocator.queues import Queues
from sublet.allocator.quota import Lender
from sublet.allocator.request import Request
from sublet.allocator.slo_tracker import SloTracker, look_ahead, note_token
from sublet.protocol.slo import Tier


class BaseScheduler:
    def __init__(self, capacity: Capacity, lender: Lender | None = None) -> None:
        self.capacity = capacity
        self.queues = Queues(lender)
        self.shares = DeviceShares()
        self.slos = SloTracker()
        self.admission = AdmissionController(self.queues, capacity, self.shares, self.slos)
        self.counters: Counter[str] = Counter()

    def add(
        self, request: Request, weight: float, now_s: float, decision: Decision = ACCEPT
    ) -> None:
        """Raises if its tenant has too much queued."""
        self.queues.add(request, now_s)
        self.shares.tenants[request.tier].weights[request.instance.tenant] = weight
        self.slos.make(request, now_s)
        self.admission.add(request, decision, now_s)

    def commit(self, request: Request, rows: int, tokens: Sequence[int], now_s: float) -> None:
        """Take in what a step did for it. Nothing else changes its tokens."""
        if rows == request.pending:
            note_token(request, now_s)
        request.advance(rows, tokens)
        request.served_s = now_s
        look_ahead(request, now_s)

    def remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        self.queues.remove(request)
        self.admission.remove(request)
        self.slos.settle(request, is_complete, now_s)

    def is_only_queued(self, request: Request) -> bool:
        """Whether it has neither a promise nor any work here, so that a move would lose nothing."""
        is_promised = request.is_admitted and request.tier != "flex"
        return not (is_promised or request.reached or request in self.capacity.running)

    def forget(self, tenant: str) -> None:
        """It has been deleted."""
        self.shares.device_s.pop(tenant, None)
        self.slos.forget(tenant)

    def _review(self, now_s: float) -> None:
        """Before each plan."""
        self.admission.review(now_s)

    def _rank(self, tier: Tier, requests: list[Request], now_s: float) -> policy.Ranking:
        if tier == "flex":
            return policy.oldest_first(requests, now_s)
        return policy.goodput(requests, now_s, self.shares.tenants[tier].used_s)
