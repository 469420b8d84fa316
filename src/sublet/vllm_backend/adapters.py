"""Instances on a vLLM worker: what each needs of a server, its keep-alive and its tenant's cap."""

import hmac
import itertools
import math
import secrets
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sublet.allocator.prediction.latency import Latency, Shape
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.errors import Forbidden, InvalidInput
from sublet.loader.packed import PackedFile
from sublet.protocol.requests import Input, Target
from sublet.store.artifacts import Artifacts
from sublet.text.detokenizer import Vocabulary
from sublet.vllm_backend.export import Exports

# Until its steps have been measured, a model is taken to run on a fast GPU, so that no SLO is
# refused as impossible too soon.
GUESSED_SPEED = 1000
SECRET = secrets.token_bytes(32)  # lasts as long as any cache that it salts


@dataclass(eq=False)
class LoadedAdapter:
    instance: Instance
    target: Target
    words: list[Vocabulary]  # of `Target.tokenizers`
    own_bytes: int  # that count against the tenant's cap
    rank: int | None  # None unless it is an adapter that vLLM can express
    cap_bytes: float = math.inf
    is_counted: bool = False  # against the cap
    must_merge: bool = False  # vLLM has refused it as an adapter
    is_expired: bool = False
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def name(self) -> str:
        """Each tenant loads its own, or timing would tell that another has the same bytes."""
        return f"{self.target.variant}-{self.number}"

    @property
    def salt(self) -> str:
        return hmac.digest(SECRET, self.instance.scope, "sha256").hex()


class LoadedAdapters(dict[tuple[str, str], LoadedAdapter]):
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._models: WeakValueDictionary[str, Item] = WeakValueDictionary()
        self._vocabularies: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()

    def of(self, input: Input) -> LoadedAdapter:
        tenant, target = input.tenant, input.target
        if target.isolated or target.embeds:
            raise InvalidInput(
                "A vLLM worker runs no isolated or embedding functions. They need a CPU worker."
            )
        if not (adapter := self.get((tenant.id, target.id))):
            adapter = self[tenant.id, target.id] = self._describe(tenant.id, target)
        adapter.instance.keep_alive_s = target.keep_alive_s
        cap_bytes = tenant.max_resident_bytes
        adapter.cap_bytes = math.inf if cap_bytes is None else cap_bytes
        return adapter

    def count(self, adapter: LoadedAdapter) -> bool:
        """Whether its tenant's cap has room for it. If not, an idle one of theirs is ended."""
        room_bytes = adapter.cap_bytes - adapter.own_bytes
        if room_bytes < 0:
            raise Forbidden(
                "This function alone is over your cap on resident bytes. Ask the operator to "
                "raise it."
            )
        if not adapter.is_counted:
            own = {
                other.instance: other.own_bytes
                for other in self.values()
                if other.is_counted and other.own_bytes
                if other.instance.tenant == adapter.instance.tenant
            }
            adapter.is_counted = not adapter.own_bytes or sum(own.values()) <= room_bytes
            if not adapter.is_counted and (idle := [other for other in own if not other.requests]):
                min(idle, key=lambda other: other.idle_since_s).keep_alive_s = 0
        return adapter.is_counted

    def expire(self, now_s: float) -> None:
        for key, adapter in list(self.items()):
            one = adapter.instance
            if not one.requests and (
                one.is_deleted or now_s >= one.idle_since_s + one.keep_alive_s
            ):
                self.pop(key).is_expired = True

    def _describe(self, tenant_id: str, target: Target) -> LoadedAdapter:
        """From the files' indexes."""
        exports, words = Exports(self._artifacts), [*map(self._vocabulary, target.tokenizers)]
        if not (model := self._models.get(target.model)):
            size_bytes = exports.size_bytes(target.model)
            weights = size_bytes // 2  # of which the head has about a tenth
            latency = Latency.guess(Shape(size_bytes, weights, weights // 10, 0, 0), GUESSED_SPEED)
            model = Item("model", target.model, size_bytes, latency=latency)
            self._models[target.model] = model
        items, own_bytes, rank = [model], model.size_bytes * target.owns_model, None
        if target.variant:
            own_bytes = self._open(target.variant).size_bytes
            items.append(Item("variant", target.variant, own_bytes, tenant_id))
            rank = exports.rank(target.model, target.variant)
        instance = Instance(tenant_id, target.id, tuple(items), model, target.keep_alive_s)
        return LoadedAdapter(instance, target, words, own_bytes, rank)

    def _vocabulary(self, digest: str) -> Vocabulary:
        if not (words := self._vocabularies.get(digest)):
            words = self._vocabularies[digest] = Vocabulary(self._open(digest).verify())
        return words

    def _open(self, digest: str) -> PackedFile:
        return PackedFile.open(self._artifacts.path(digest))
