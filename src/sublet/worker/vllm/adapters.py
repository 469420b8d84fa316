"""Instances on a vLLM worker: what each needs of a server, its keep-alive and its tenant's cap."""

import hmac
import itertools
import math
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.errors import Forbidden, InvalidInput
from sublet.loader.packed import PackedFile
from sublet.protocol.messages import Generate, Target
from sublet.store.artifacts import Artifacts
from sublet.text.detokenizer import Vocabulary
from sublet.vllm_backend.export import Exports

# vLLM is not profiled. These are a fast GPU's, so that no SLO is refused as impossible too soon.
COSTS = Costs(
    passes=1e-3,
    experts=0,
    rows=1e-5,
    draws=1e-3,
    pairs=0,
    context=0,
    variant_bytes=0,
    variant_multiplies=0,
)
POOL = BlockPool(1, 0)  # says only that there is KV: vLLM holds it
SECRET = secrets.token_bytes(32)  # lasts as long as any cache that it salts


class Needs(NamedTuple):
    words: Vocabulary
    model_bytes: int
    own_bytes: int  # that count against the tenant's cap
    rank: int | None  # None unless it is an adapter that vLLM can express


@dataclass(eq=False)
class LoadedAdapter:
    instance: Instance
    target: Target
    needs: Needs | None = None  # until its artifacts have been read
    cap_bytes: float = math.inf
    is_counted: bool = False  # against that cap
    must_merge: bool = False  # vLLM has refused it as an adapter
    is_expired: bool = False
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def adapter(self) -> str:
        """Each tenant loads its own, or timing would tell that another has the same bytes."""
        return f"{self.target.variant}-{self.number}"

    @property
    def salt(self) -> str:
        return hmac.digest(SECRET, self.instance.scope, "sha256").hex()


class LoadedAdapters(dict[tuple[str, str], LoadedAdapter]):
    def of(self, command: Generate) -> LoadedAdapter:
        tenant, target = command.tenant, command.target
        if target.isolated:
            raise InvalidInput("A vLLM worker runs no isolated functions. They need a CPU worker.")
        if not (seat := self.get((tenant.id, target.id))):
            model = Item("model", target.model, 0, pool=POOL, latency=Latency(COSTS))
            items = (model, Item("variant", target.variant, 0)) if target.variant else (model,)
            seat = LoadedAdapter(
                Instance(tenant.id, target.id, items, model, target.keep_alive_s), target
            )
            self[tenant.id, target.id] = seat
        seat.instance.keep_alive_s = target.keep_alive_s
        cap_bytes = tenant.max_resident_bytes
        seat.cap_bytes = math.inf if cap_bytes is None else cap_bytes
        return seat

    def count(self, seat: LoadedAdapter) -> bool:
        """Whether its tenant's cap has room for it. If not, an idle one of theirs is ended."""
        assert seat.needs
        room_bytes = seat.cap_bytes - seat.needs.own_bytes
        if room_bytes < 0:
            raise Forbidden(
                "This function alone is over your cap on resident bytes. Ask the operator to "
                "raise it."
            )
        if not seat.is_counted:
            own = {
                other.instance: other.needs.own_bytes
                for other in self.values()
                if other.is_counted and other.needs and other.needs.own_bytes
                if other.instance.tenant == seat.instance.tenant
            }
            seat.is_counted = not seat.needs.own_bytes or sum(own.values()) <= room_bytes
            if not seat.is_counted and (idle := [other for other in own if not other.requests]):
                min(idle, key=lambda other: other.idle_since_s).keep_alive_s = 0
        return seat.is_counted

    def expire(self, now_s: float) -> None:
        for key, seat in list(self.items()):
            one = seat.instance
            if not one.requests and (
                one.is_deleted or now_s >= one.idle_since_s + one.keep_alive_s
            ):
                self.pop(key).is_expired = True


def read_needs(target: Target, artifacts: Artifacts) -> Needs:
    exports = Exports(artifacts)
    words = Vocabulary(PackedFile.open(artifacts.path(target.tokenizer)).verify())
    model_bytes = exports.size_bytes(target.model)
    if not target.variant:
        return Needs(words, model_bytes, model_bytes * target.owns_model, None)
    rank = exports.rank(target.model, target.variant)
    return Needs(words, model_bytes, artifacts.path(target.variant).stat().st_size, rank)
