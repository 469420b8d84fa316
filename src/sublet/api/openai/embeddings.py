"""/embeddings."""

import base64
from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.api.common.slo import SloFields, WorkflowFields
from sublet.api.openai.parameters import ServiceTier, scheduling
from sublet.api.openai.replies import Json, Reply
from sublet.errors import InvalidInput
from sublet.loader.matrix import Floats
from sublet.platform.calls.call import Outputs
from sublet.platform.calls.embeddings import EmbeddingCall, Inputs
from sublet.platform.calls.requests import Request
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller

INLINE_INPUTS = 64


class EmbeddingBody(msgspec.Struct, kw_only=True):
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

    def __init__(self, services: Services, caller: Caller, body: EmbeddingBody, id: str) -> None:
        inputs = body.inputs()
        request = body.to_request(id)
        super().__init__(EmbeddingCall(services, caller, request, inputs, body.dimensions))
        self.is_bulky = len(inputs) > INLINE_INPUTS
        self._format = _base64 if body.encoding_format == "base64" else _floats

    def whole(self, batch: Outputs) -> Json:
        tokens = self.call.usage.input_tokens
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": self._format(vector)}
                for index, vector in enumerate(self.call.vectors(batch))
            ],
            "model": self.call.request.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "service_tier": self.call.tier,
            "sublet": self.last_report(),
        }


def _base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").data).decode()


def _floats(vector: Floats) -> msgspec.Raw:
    """Written here, where a thread may do it, rather than with the rest of the body."""
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))
