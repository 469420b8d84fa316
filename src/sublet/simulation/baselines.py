"""Schedulers without one of Sublet's mechanisms, for the simulator and the benchmarks."""

import importlib
import math
import pkgutil
from collections.abc import Callable

from sublet.allocator.admission import ACCEPT, Decision
from sublet.allocator.batch_builder import BatchBuilder
from sublet.allocator.policy import by_key
from sublet.allocator.request import Request
from sublet.allocator.scheduler import Scheduler
from sublet.allocator.step_plan import StepPlan
from sublet.errors import InvalidInput
from sublet.protocol.slo import Tier
from sublet.simulation import policies

GOODPUT = "goodput"


class WholePasses(Scheduler):
    """A `priority` call waits for the running pass to end."""

    def interrupts(self, batch: StepPlan, now_s: float) -> bool:
        return False


class NoDeferral(Scheduler):
    def add(
        self, request: Request, weight: float, now_s: float, decision: Decision = ACCEPT
    ) -> None:
        super().add(request, weight, now_s)

    def _review(self, now_s: float) -> None:
        """Everything stays admitted."""


class OneModelAtATime(NoDeferral):
    """A model keeps the device until it has no request."""

    def _eligible(self, requests: list[Request]) -> list[Request]:
        first = next(iter(self.admission.runners), None)
        return [r for r in super()._eligible(requests) if r.instance.runner is first]


def policy_names() -> list[str]:
    return [GOODPUT, *(module.name for module in pkgutil.iter_modules(policies.__path__))]


def by_policy(name: str) -> type[Scheduler]:
    """Any but Sublet's own has one queue, with no tiers and no shares."""
    if name not in policy_names():
        raise InvalidInput(f"{name!r} is not a policy. Choose from {', '.join(policy_names())}.")
    if name == GOODPUT:
        return Scheduler
    key: Callable[[Request], float] = importlib.import_module(f"{policies.__name__}.{name}").key
    rank = by_key(key)

    class OneQueue(NoDeferral, WholePasses):
        def _fill(self, tiers: list[Tier], now_s: float, is_ahead: bool = False) -> StepPlan | None:
            builder = BatchBuilder(self.kv, None, now_s, is_ahead=is_ahead)
            builder.offer("default", rank(self._eligible(list(self.queues)), now_s), math.inf)
            return self._conclude(builder, now_s)

    return OneQueue


def scheduler_for(policy: str, preemption: str, sharing: str) -> type[Scheduler]:
    """The one that a worker's baseline settings name."""
    if policy != GOODPUT:
        return by_policy(policy)
    if sharing == "none":
        return OneModelAtATime
    return WholePasses if preemption == "passes" else Scheduler
