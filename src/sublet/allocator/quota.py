"""How much each tenant may have in a worker's queue: of choices, and of their prompts' bytes."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from sublet import limits
from sublet.allocator.request import Request

# Of prompts, as much as a worker's overhead allows for. More is lent from its memory budget.
UNBUDGETED_BYTES = 32 * limits.MIB


class Lender(Protocol):
    def fits_alone(self, request: Request, less_bytes: int) -> bool: ...

    def reserve(self, size_bytes: int, now_s: float) -> bool: ...

    def unreserve(self, size_bytes: int) -> None: ...


class Tally:
    def __init__(self, most: int, most_each: int) -> None:
        self.total = 0
        self.held: Counter[str] = Counter()
        self._most, self._most_each = most, most_each

    def has_room(self, tenant: str, amount: int) -> bool:
        if self.total + amount > self._most:
            return self.is_modest(tenant, amount, self._most)
        return self.held[tenant] + amount <= self._most_each

    def is_modest(self, tenant: str, amount: int, whole: int) -> bool:
        """A full queue still takes a tenant that has little in it: floods must not lock it out."""
        return self.held[tenant] + amount <= whole // max(1, len(self.held)) // 2

    def add(self, tenant: str, amount: int) -> None:
        self.total += amount
        self.held[tenant] += amount
        if not self.held[tenant]:
            del self.held[tenant]


class QueueQuota:
    """`flex` counts apart, so that a tenant's batches never shut out its other calls."""

    def __init__(self, lender: Lender | None) -> None:
        """With no `lender`, the budget is not of the memory that prompts are in."""
        self._lender = lender
        self._lent_bytes = 0
        self._choices = [Tally(limits.MAX_QUEUED, limits.MAX_QUEUED_PER_TENANT) for _ in range(2)]
        self._bytes = [
            Tally(limits.MAX_QUEUED_BYTES, limits.MAX_QUEUED_BYTES_PER_TENANT) for _ in range(2)
        ]

    def take(self, request: Request, queued: Iterable[Request], now_s: float) -> str | None:
        """Count it in, or else say why not."""
        tenant, is_flex = request.instance.tenant, request.tier == "flex"
        choices, held = self._choices[is_flex], self._bytes[is_flex]
        size_bytes = 0 if request.prompt.requests else request.prompt.size_bytes
        if not request.output_tokens:  # or a stream would break
            if not choices.has_room(tenant, 1):
                return f"You have {choices.held[tenant]} requests queued."
            if size_bytes and not (
                held.has_room(tenant, size_bytes)
                and (
                    self._borrow(size_bytes, chain(queued, [request]), now_s)
                    or held.is_modest(tenant, size_bytes, UNBUDGETED_BYTES // 8)
                )
            ):
                return "The worker has no memory for more of your prompts."
        self._count(request, 1, size_bytes)
        return None

    def give_back(self, request: Request) -> None:
        self._count(request, -1, -request.prompt.size_bytes * (request.prompt.requests == 1))
        if self._lender and (spare_bytes := self._lent_bytes - self._excess_bytes(0)) > 0:
            self._lent_bytes -= spare_bytes
            self._lender.unreserve(spare_bytes)

    def _count(self, request: Request, choices: int, size_bytes: int) -> None:
        tenant, is_flex = request.instance.tenant, request.tier == "flex"
        request.prompt.requests += choices
        self._choices[is_flex].add(tenant, choices)
        self._bytes[is_flex].add(tenant, size_bytes)

    def _borrow(self, size_bytes: int, queued: Iterable[Request], now_s: float) -> bool:
        """Never so much that a queued request could not run: nothing would give it back."""
        lack_bytes = self._excess_bytes(size_bytes) - self._lent_bytes
        if self._lender and lack_bytes > 0:
            fit = all(self._lender.fits_alone(request, lack_bytes) for request in queued)
            if not fit or not self._lender.reserve(lack_bytes, now_s):
                return False
            self._lent_bytes += lack_bytes
        return True

    def _excess_bytes(self, more_bytes: int) -> int:
        return max(0, sum(tally.total for tally in self._bytes) + more_bytes - UNBUDGETED_BYTES)
