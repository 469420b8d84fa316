"""/embeddings."""

import base64
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, cast

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.api.common.slo import SloFields, WorkflowFields
from sublet.api.openai.fields import Fields
from sublet.api.openai.parameters import HARMLESS, NEUTRAL, ServiceTier, scheduling
from sublet.api.openai.replies import Growing, Json, Reply, Reserve, sliced
from sublet.errors import InvalidInput
from sublet.loader.matrix import Floats
from sublet.platform.calls.embeddings import EmbeddingCall
from sublet.platform.calls.prompts import Inputs
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller

FLOAT_BYTES = 4


class EmbeddingBody(msgspec.Struct, Fields, kw_only=True):
    harmless: ClassVar = HARMLESS
    neutral: ClassVar = NEUTRAL

    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=limits.MAX_EMBEDDING_DIMENSIONS)] | None = None
    service_tier: ServiceTier | None = None
    slo: SloFields | None = None
    workflow: WorkflowFields | None = None

    def to_request(self, id: str) -> Request:
        fields = scheduling(self.service_tier, self.slo, self.workflow)
        return Request(id=id, model=self.model, prompts=[], max_tokens=0, **fields)

    def inputs(self) -> Inputs:
        kinds = {str} if isinstance(self.input, str) else set(map(type, self.input))
        if isinstance(self.input, str) or kinds == {int}:
            return cast(Inputs, [self.input])
        if len(kinds) != 1 or len(self.input) > limits.MAX_EMBEDDING_INPUTS:
            raise InvalidInput(
                "input must be a text, a list of token ids, or a list of 1 to "
                f"{limits.MAX_EMBEDDING_INPUTS:,} of either.",
                param="input",
            )
        return cast(Inputs, self.input)


class EmbeddingReply(Reply):
    call: EmbeddingCall

    def __init__(
        self, services: Services, caller: Caller, body: EmbeddingBody, record: CallRecord
    ) -> None:
        inputs = body.inputs()
        request = body.to_request(record.id)
        super().__init__(EmbeddingCall(services, caller, request, record, inputs, body.dimensions))
        self._inputs = len(inputs)
        self._format = _base64 if body.encoding_format == "base64" else _floats

    async def prepare(self, reserve: Reserve) -> None:
        reserve(self._inputs * (self.call.model.dimensions or 0) * FLOAT_BYTES)

    def whole(self) -> Json:
        data = Growing([])  # as Python's floats, the vectors would take eight times their memory
        for row in self._rows():
            data.add([row])
        return self._rest() | {"data": data.json()}

    def slices(self) -> Iterator[bytes]:
        return sliced(self._rest(), "data", self._rows())

    def _rows(self) -> Iterator[Json]:
        for index, vector in enumerate(self.call.vectors()):
            yield {"object": "embedding", "index": index, "embedding": self._format(vector)}

    def _rest(self) -> Json:
        tokens = self.call.usage.input_tokens
        return {
            "object": "list",
            "model": self.call.request.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "service_tier": self.call.tier,
            "sublet": self.last_report(),
        }


def _base64(vector: Floats) -> object:
    return base64.b64encode(vector.astype("<f4").data).decode()


def _floats(vector: Floats) -> object:
    return vector.tolist()
