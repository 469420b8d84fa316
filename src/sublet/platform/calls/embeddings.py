"""A call for embeddings. It is held, run and charged as any call is, with no output tokens."""

import numpy as np

from sublet.errors import InvalidInput
from sublet.loader.graphs import normalized
from sublet.loader.matrix import Floats
from sublet.platform.calls.call import Call, Outputs
from sublet.platform.calls.prompts import Inputs as Inputs
from sublet.platform.calls.requests import Request, slo_of
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.protocol.messages import Generate
from sublet.worker import tracing

# Short texts of like length travel as one request, which a worker schedules at the cost of one.
PACK_TOKENS = 256
PACKS = 128  # a larger call has larger packs, so that it stays well within its tenant's queue


class EmbeddingCall(Call):
    def __init__(
        self,
        services: Services,
        caller: Caller,
        request: Request,
        inputs: Inputs,
        dimensions: int | None,
    ) -> None:
        super().__init__(services, caller, request)
        self._inputs, self._dimensions = inputs, dimensions
        self._packs: list[list[int]] = []  # the inputs' indices, by request

    def vectors(self, batch: Outputs) -> Floats:
        """From all of the call's outputs: a row for each input."""
        vectors = np.empty((len(self._inputs), self.model.dimensions or 0), np.float32)
        for index, output in batch:
            rows = np.frombuffer(output.vectors, np.float32)
            if not rows.size:
                raise InvalidInput("The call was cancelled.")
            vectors[self._packs[index]] = rows.reshape(-1, vectors.shape[1])
        return vectors if self._dimensions is None else normalized(vectors[:, : self._dimensions])

    async def _commands(self) -> list[Generate]:
        model = self.model
        if model.dimensions is None:
            message = f"The model {model.name!r} generates text. It gives no embeddings."
            raise InvalidInput(message, param="model")
        if (self._dimensions or 0) > model.dimensions:
            message = f"dimensions can be {model.dimensions} at most for this model."
            raise InvalidInput(message, param="dimensions")
        prompts, tenant_id = self._services.prompts, self._caller.tenant.id
        texts = self.prompts = await prompts.prepare_inputs(tenant_id, model, self._inputs)
        await self._hold([0])
        self._packs = pack([len(text) for text in texts])
        tenant, slo = self._caller.tenant.for_worker(), slo_of(self.request, model)
        return [
            Generate(
                id=f"{self.request.id}.{number}",
                tenant=tenant,
                target=model.target,
                prompt=[token for index in indices for token in texts[index]],
                text_tokens=[len(texts[index]) for index in indices],
                max_tokens=0,
                tier=self.tier,
                slo=slo,
                workflow=self.request.workflow,
                trace_parent=tracing.parent(),
            )
            for number, indices in enumerate(self._packs)
        ]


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
