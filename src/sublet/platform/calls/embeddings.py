"""A call for each text's vector. It is held, run and charged as any is, with no output tokens."""

from collections.abc import Iterable

import numpy as np

from sublet.errors import InvalidInput
from sublet.functions.specs import TaskName
from sublet.loader.heads import normalized
from sublet.loader.matrix import Floats
from sublet.platform.calls import inputs
from sublet.platform.calls.call import Call, Outputs
from sublet.platform.calls.inputs import Inputs
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request, slo_of
from sublet.platform.calls.stream import Events
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.protocol.events import Embedded
from sublet.protocol.requests import Embed, pack_tokens
from sublet.text.prompt_tasks import Input

# Short texts of like length travel as one request, which a worker schedules at the cost of one.
PACK_TOKENS = 256
PACKS = 128  # a larger call has larger packs, so that it stays well within its tenant's queue


class EmbeddingCall(Call):
    tasks: tuple[TaskName, ...] = ("embed",)

    def __init__(
        self,
        services: Services,
        caller: Caller,
        request: Request,
        record: CallRecord,
        inputs: Inputs,
        dimensions: int | None = None,
    ) -> None:
        super().__init__(services, caller, request, record)
        self.inputs, self._dimensions = inputs, dimensions
        self._awaited: dict[int, list[int]] = {}  # the inputs' indices, by stream

    def vectors(self) -> Floats:
        """Once the call has ended: a row for each input."""
        if self._awaited:
            raise InvalidInput("The call was cancelled.")
        return self._vectors

    def _check_task(self) -> None:
        self.model.check_task(*self.tasks)
        if (self._dimensions or 0) > (self.model.dimensions or 0):
            message = f"dimensions can be {self.model.dimensions} at most for this model."
            raise InvalidInput(message, param="dimensions")

    async def _encode(self, texts: Inputs) -> list[Input]:
        return await inputs.encode(
            self._services.prompts, self._caller.tenant.id, self.model, texts
        )

    async def _inputs(self) -> Iterable[Embed]:
        model, texts = self.model, await self._encode(self.inputs)
        self.prompts = [text.tokens for text in texts]
        await self._hold([0])
        lengths = [len(text.tokens) for text in texts]
        packs = pack(lengths) if model.target.embeds else [[at] for at in range(len(texts))]
        self._awaited = dict(enumerate(packs))
        width = self._dimensions or model.dimensions or 0
        self._vectors = np.empty((len(texts), width), np.float32)
        return [self._embed([texts[index] for index in indices]) for indices in packs]

    def _embed(self, texts: list[Input]) -> Embed:
        return Embed(
            tenant=self._caller.tenant.for_worker(),
            target=self.model.target,
            prompt=pack_tokens(token for text in texts for token in text.tokens),
            lengths=[len(text.tokens) for text in texts],
            typed_from=[text.typed_from for text in texts],
            pooled_from=list(map(self._pooled_from, texts)),
            tier=self.tier,
            slo=slo_of(self.request, self.model),
            workflow=self.request.workflow,
        )

    def _pooled_from(self, text: Input) -> int:
        task, last = self.model.reading, len(text.tokens) - 1
        return (
            last if task.reads_last else 0 if task.pools_prompt else min(text.prompt_tokens, last)
        )

    def _outputs(self, events: Events) -> Outputs:
        for index, event in events:
            if isinstance(event, Embedded):
                indices = self._awaited.pop(index)
                rows = np.frombuffer(event.vectors, np.float32).reshape(len(indices), -1)
                cut = self._dimensions
                self._vectors[indices] = rows if cut is None else normalized(rows[:, :cut])
        return []


def pack(lengths: list[int]) -> list[list[int]]:
    most_tokens = max(PACK_TOKENS, sum(lengths) // PACKS)
    packs: list[list[int]] = []
    room_tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if lengths[index] > room_tokens:
            packs.append([])
            room_tokens = most_tokens
        packs[-1].append(index)
        room_tokens -= lengths[index]
    return packs
