"""/embeddings."""

import base64
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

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
from sublet.platform.calls.inputs import Inputs, KeptTokens, check_kept
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller

FLOAT_BYTES = 4


class InputsBody(msgspec.Struct, Fields, kw_only=True):
    """What the routes share that generate nothing."""

    harmless: ClassVar = HARMLESS
    neutral: ClassVar = NEUTRAL

    model: str
    prompt_name: Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARS)] | None = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Literal["left", "right"] | None = None
    service_tier: ServiceTier | None = None
    slo: SloFields | None = None
    workflow: WorkflowFields | None = None

    def to_request(self, id: str) -> Request:
        fields = scheduling(self.service_tier, self.slo, self.workflow)
        return Request(id=id, model=self.model, prompts=[], max_tokens=0, **fields)

    def _inputs(self, param: str, **fields: Any) -> Inputs:
        check_kept(self.truncate_prompt_tokens)
        return Inputs(
            param=param,
            prompt_name=self.prompt_name,
            kept_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            **fields,
        )

    def _texts_or_tokens(self, input: str | Sequence[object]) -> Inputs:
        is_one = isinstance(input, str) or set(map(type, input)) == {int}
        items = [input] if is_one else input
        kinds = set(map(type, items))
        if kinds not in ({str}, {list}) or len(items) > limits.MAX_EMBEDDING_INPUTS:
            raise InvalidInput(
                "input must be a text, a list of token ids, or a list of 1 to "
                f"{limits.MAX_EMBEDDING_INPUTS:,} of either.",
                param="input",
            )
        for index, item in enumerate(items):
            if not item:
                raise InvalidInput(f"input[{index}] is empty.", param="input")
        return self._inputs("input", **{"texts" if kinds == {str} else "tokens": items})


class EmbeddingBody(InputsBody, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=limits.MAX_EMBEDDING_DIMENSIONS)] | None = None

    def inputs(self) -> Inputs:
        return self._texts_or_tokens(self.input)


class ListReply(Reply):
    """One with a row for each input."""

    call: EmbeddingCall
    field: ClassVar = "data"

    async def prepare(self, reserve: Reserve) -> None:
        count = len(self.call.inputs) + len(self.call.inputs.queries)
        reserve(count * (self.call.model.dimensions or 0) * FLOAT_BYTES)

    def whole(self) -> Json:
        data = Growing([])  # as Python's floats, the vectors would take eight times their memory
        for row in self._rows():
            data.add([row])
        return self._rest() | {self.field: data.json()}

    def slices(self) -> Iterator[bytes]:
        return sliced(self._rest(), self.field, self._rows())

    @abstractmethod
    def _rows(self) -> Iterator[Json]: ...

    def _rest(self) -> Json:
        tokens = self.call.usage.input_tokens
        return {
            "object": "list",
            "model": self.call.request.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "service_tier": self.call.tier,
            "sublet": self.last_report(),
        }


class EmbeddingReply(ListReply):
    def __init__(
        self, services: Services, caller: Caller, body: EmbeddingBody, record: CallRecord
    ) -> None:
        inputs, request = body.inputs(), body.to_request(record.id)
        super().__init__(EmbeddingCall(services, caller, request, record, inputs, body.dimensions))
        self._format = _base64 if body.encoding_format == "base64" else _floats

    def _rows(self) -> Iterator[Json]:
        for index, vector in enumerate(self.call.vectors()):
            yield {"object": "embedding", "index": index, "embedding": self._format(vector)}


def _base64(vector: Floats) -> object:
    return base64.b64encode(vector.astype("<f4").data).decode()


def _floats(vector: Floats) -> object:
    return vector.tolist()
