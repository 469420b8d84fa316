"""A call for embeddings. It is held, run and charged as any call is, with no output tokens."""

from collections.abc import Iterable

import numpy as np

from sublet.errors import InvalidInput
from sublet.loader.graphs import normalized
from sublet.loader.matrix import Floats
from sublet.platform.calls.call import Call, Outputs
from sublet.platform.calls.prompts import Inputs
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request, slo_of
from sublet.platform.calls.stream import Events
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.protocol.events import Embedded
from sublet.protocol.requests import Embed, Input, pack_tokens

# Short texts of like length travel as one request, which a worker schedules at the cost of one.
PACK_TOKENS = 256
PACKS = 128  # a larger call has larger packs, so that it stays well within its tenant's queue


class EmbeddingCall(Call):
    def __init__(
        self,
        services: Services,
        caller: Caller,
        request: Request,
        record: CallRecord,
        inputs: Inputs,
        dimensions: int | None,
    ) -> None:
        super().__init__(services, caller, request, record)
        self._texts, self._dimensions = inputs, dimensions
        self._awaited: dict[int, list[int]] = {}  # the inputs' indices, by stream

    def vectors(self) -> Floats:
        """Once the call has ended: a row for each input."""
        if self._awaited:
            raise InvalidInput("The call was cancelled.")
        return self._vectors

    def _check_task(self) -> None:
        model = self.model
        if model.dimensions is None:
            message = f"The model {model.name!r} generates text. It gives no embeddings."
            raise InvalidInput(message, param="model")
        if (self._dimensions or 0) > model.dimensions:
            message = f"dimensions can be {model.dimensions} at most for this model."
            raise InvalidInput(message, param="dimensions")

    async def _inputs(self) -> Iterable[Input]:
        model, tenant = self.model, self._caller.tenant
        prompts = self._services.prompts
        texts = self.prompts = await prompts.prepare_inputs(tenant.id, model, self._texts)
        await self._hold([0])
        self._awaited = dict(enumerate(pack([len(text) for text in texts])))
        width = self._dimensions or model.dimensions or 0
        self._vectors = np.empty((len(texts), width), np.float32)
        return [
            Embed(
                tenant=tenant.for_worker(),
                target=model.target,
                prompt=pack_tokens(token for index in indices for token in texts[index]),
                lengths=[len(texts[index]) for index in indices],
                tier=self.tier,
                slo=slo_of(self.request, model),
                workflow=self.request.workflow,
            )
            for indices in self._awaited.values()
        ]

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
