"""/classify and /score as vLLM has them, and /rerank as vLLM and Cohere have it."""

import time
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct

from sublet import limits
from sublet.api.openai.embeddings import InputsBody, ListReply
from sublet.api.openai.fields import Fields, Said
from sublet.api.openai.parameters import NEUTRAL
from sublet.api.openai.replies import Json
from sublet.api.openai.tools import ContentPart, text_of
from sublet.errors import InvalidInput
from sublet.platform.calls.inputs import Inputs
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.scores import ClassifyCall, ScoreCall
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller

SOME = Meta(min_length=1, max_length=limits.MAX_EMBEDDING_INPUTS)
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]  # 0 sets no limit
Texts = str | Annotated[list[str], SOME]


class Pair(Struct):
    """As transformers' pipeline takes one."""

    text: str
    text_pair: str


class Turn(Struct, Said):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentPart]

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"


class Document(Struct, Fields):
    harmless: ClassVar = {"id", "metadata"}

    text: str


class ClassifyBody(InputsBody, kw_only=True):
    neutral: ClassVar = NEUTRAL | {"add_generation_prompt": [False]}

    input: str | Pair | list[str | int | list[int] | Pair] | None = None
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)] | None = (
        None
    )
    use_activation: bool | None = None

    def inputs(self) -> Inputs:
        if self.input is None and self.messages:
            said = [{"role": one.role, "content": text_of(one.content)} for one in self.messages]
            return self._inputs("messages", messages=said)
        if self.input is None or self.messages:
            raise InvalidInput("Send either input or messages.", param="input")
        items = [self.input] if isinstance(self.input, Pair) else self.input
        pairs = [] if isinstance(items, str) else [one for one in items if isinstance(one, Pair)]
        if 0 < len(pairs) == len(items) <= limits.MAX_EMBEDDING_INPUTS:
            queries, texts = [pair.text for pair in pairs], [pair.text_pair for pair in pairs]
            return self._inputs("input", queries=queries, texts=texts)
        return self._texts_or_tokens(items)


class PairsBody(InputsBody, kw_only=True):
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    use_activation: bool | None = None

    def _pairs(self, param: str, queries: list[str], texts: list[str]) -> Inputs:
        return self._inputs(
            param,
            queries=queries,
            texts=texts,
            max_query_tokens=self.max_tokens_per_query,
            max_text_tokens=self.max_tokens_per_doc,
        )


class ScoreBody(PairsBody, kw_only=True):
    """vLLM has had several names for each side."""

    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def inputs(self) -> Inputs:
        _, queries = self._side("queries", "text_1", "data_1")
        param, texts = self._side("documents", "text_2", "data_2", "items")
        if len(queries) not in (1, len(texts)):
            message = f"Send one query for all {len(texts):,} of {param}, or one for each."
            raise InvalidInput(message, param=param)
        return self._pairs(param, queries, texts)

    def _side(self, *names: str) -> tuple[str, list[str]]:
        if len(given := [name for name in names if getattr(self, name) is not None]) != 1:
            raise InvalidInput(f"Send one of {', '.join(names)}.", param=names[0])
        texts = getattr(self, given[0])
        return given[0], [texts] if isinstance(texts, str) else texts


class RerankBody(PairsBody, kw_only=True):
    neutral: ClassVar = NEUTRAL | {"rank_fields": [[], ["text"]], "max_chunks_per_doc": [1]}

    query: Annotated[str, Meta(min_length=1)]
    documents: str | Annotated[list[str | Document], SOME]
    top_n: Count | None = None
    return_documents: bool | None = None

    def inputs(self) -> Inputs:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        texts = [one if isinstance(one, str) else one.text for one in documents]
        return self._pairs("documents", [self.query], texts)


class ScoresReply(ListReply):
    call_type: ClassVar[type[ClassifyCall]] = ScoreCall

    def __init__(
        self,
        services: Services,
        caller: Caller,
        body: ClassifyBody | ScoreBody | RerankBody,
        record: CallRecord,
    ) -> None:
        inputs, request = body.inputs(), body.to_request(record.id)
        super().__init__(self.call_type(services, caller, request, record, inputs))
        self._activates = body.use_activation is not False

    def _rest(self) -> Json:
        return {"id": self.call.request.id, "created": int(time.time())} | super()._rest()


class ClassifyReply(ScoresReply):
    call: ClassifyCall
    call_type = ClassifyCall

    def _rows(self) -> Iterator[Json]:
        labels = self.call.model.reading.labels
        best = self.call.vectors().argmax(1)  # as several probabilities may round to 1
        for index, probs in enumerate(self.call.probabilities(self._activates)):
            label = labels[best[index]]
            yield {
                "index": index,
                "label": label,
                "probs": probs.tolist(),
                "num_classes": len(labels),
            }


class ScoreReply(ScoresReply):
    call: ScoreCall

    def _rows(self) -> Iterator[Json]:
        for index, score in enumerate(self.call.scores(self._activates).tolist()):
            yield {"index": index, "object": "score", "score": score}


class RerankReply(ScoresReply):
    call: ScoreCall
    field = "results"

    def __init__(
        self, services: Services, caller: Caller, body: RerankBody, record: CallRecord
    ) -> None:
        super().__init__(services, caller, body, record)
        self._top_n, self._echoes = body.top_n or None, body.return_documents is not False

    def _rows(self) -> Iterator[Json]:
        scores, texts = self.call.scores(self._activates).tolist(), self.call.inputs.texts
        # By the raw ones, as several sigmoids may round to 1.
        for index in np.argsort(-self.call.scores(False), kind="stable")[: self._top_n].tolist():
            document = {"document": {"text": texts[index]}} if self._echoes else {}
            yield {"index": index, "relevance_score": scores[index]} | document
