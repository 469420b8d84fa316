"""The tokenizers that a gateway keeps loaded, and each tenant's own processes for them."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from sublet import limits
from sublet.errors import SubletError, Unavailable
from sublet.functions import routing
from sublet.functions.routing import Model
from sublet.store.artifacts import Artifacts
from sublet.store.database import Database
from sublet.text.encoder import Encoder

PRELOAD_EVERY_S = 1.0
# Saving a backbone's tokenizer again can change its steps, but in the same way for everybody.
# So a few copies serve most of the functions that bring one.
PRELOADED_OF_FUNCTIONS = 3
THREADS = 256  # each serves one tenant, and mostly waits for that tenant's process

Result = TypeVar("Result")


class Loaded(NamedTuple):
    encoder: asyncio.Future[Encoder]
    tenant_id: str | None  # whose call had it loaded


class Kept(NamedTuple):
    encoder: Encoder
    expiry: asyncio.TimerHandle


class Encoders:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._loaded: OrderedDict[str, Loaded] = OrderedDict()  # by digest
        self._of_backbones: set[str] = set()  # digests
        self._kept: dict[tuple[str, str], Kept] = {}  # by tenant id and digest
        self._threads = ThreadPoolExecutor(THREADS, "prompts")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, tenant_id: str, model: Model, work: Callable[[Encoder], Result]) -> Result:
        """Off the event loop, one at a time for each tenant, and waiting for no other tenant."""
        if model.backbone_text:
            self._of_backbones.add(model.backbone_text.tokenizer)
        turn = self._turns.setdefault(tenant_id, asyncio.Lock())
        await turn.acquire()
        # The turn lasts as long as the thread's work, which a caller that leaves does not end.
        task = asyncio.create_task(self._run(tenant_id, model, work))
        task.add_done_callback(lambda _: turn.release())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # none may await it
        return await asyncio.shield(task)

    async def preload(self, database: Database) -> None:
        """Keep spare places filled, so that a function's first call finds its tokenizer loaded."""
        while True:
            with contextlib.suppress(Unavailable):
                await self._fill(*await database.read(routing.tokenizers))
            await asyncio.sleep(PRELOAD_EVERY_S)

    async def _run(self, tenant_id: str, model: Model, work: Callable[[Encoder], Result]) -> Result:
        digest, loop = model.text.tokenizer, asyncio.get_running_loop()
        shared = await self._load(digest, tenant_id)
        if shared.has_changed:
            self._unload(digest)
            shared = await self._load(digest, tenant_id)
        key = tenant_id, digest
        encoder = self._take(key) or shared.hand_over()
        try:
            return await loop.run_in_executor(self._threads, work, encoder)
        finally:
            if digest in self._loaded:
                expiry = loop.call_later(model.target.keep_alive_s, self._take, key)
                self._kept[key] = Kept(encoder, expiry)
            if len(self._kept) > limits.MAX_PROMPT_PROCESSES:
                self._take(next(iter(self._kept)))

    def _take(self, key: tuple[str, str]) -> Encoder | None:
        """A process ends with the last reference to its encoder."""
        if key not in self._kept:
            return None
        encoder, expiry = self._kept.pop(key)
        expiry.cancel()
        return encoder

    async def _fill(self, of_backbones: list[str], of_functions: list[str]) -> None:
        self._of_backbones = set(of_backbones)
        for deleted in self._loaded.keys() - {*of_backbones, *of_functions}:
            self._unload(deleted)
        for digest in of_backbones + of_functions[:PRELOADED_OF_FUNCTIONS]:
            has_room = len(self._rivals(digest)) < limits.MAX_LOADED_TOKENIZERS
            if has_room and digest not in self._loaded:
                with contextlib.suppress(SubletError, OSError):  # callers are told
                    await self._load(digest, None)
        for digest in self._of_backbones & self._loaded.keys():
            with contextlib.suppress(SubletError, OSError):
                await self._warm(digest)

    async def _warm(self, digest: str) -> None:
        """Keep a process ready for the next tenant that has none."""
        if (loaded := self._loaded.get(digest)) and loaded.encoder.done():
            encoder = loaded.encoder.result()
            if not encoder.is_warm:
                await asyncio.get_running_loop().run_in_executor(self._threads, encoder.warm)

    async def _load(self, digest: str, tenant_id: str | None) -> Encoder:
        if digest not in self._loaded:
            loading = asyncio.get_running_loop().run_in_executor(
                self._threads, lambda: Encoder(self._artifacts.path(digest))
            )
            self._loaded[digest] = Loaded(loading, tenant_id)
            while len(rivals := self._rivals(digest)) > limits.MAX_LOADED_TOKENIZERS:
                self._unload(self._spare(rivals))
        self._loaded.move_to_end(digest)
        try:
            return await asyncio.shield(self._loaded[digest].encoder)
        except Exception:
            self._unload(digest)
            raise

    def _rivals(self, digest: str) -> list[str]:
        """Backbones' tokenizers have places of their own, which no function's can take."""
        is_shared = digest in self._of_backbones
        return [other for other in self._loaded if (other in self._of_backbones) == is_shared]

    def _spare(self, digests: list[str]) -> str:
        """The least recently used of the tenant who has most, so that none pushes others' out."""
        places = Counter(self._loaded[digest].tenant_id for digest in digests)
        places[None] = 1
        return max(digests, key=lambda digest: places[self._loaded[digest].tenant_id])

    def _unload(self, digest: str) -> None:
        """It ends when the last call that uses it is done with it."""
        self._loaded.pop(digest, None)
        for key in [key for key in self._kept if key[1] == digest]:
            self._take(key)
