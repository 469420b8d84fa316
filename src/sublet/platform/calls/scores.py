"""Calls for a classifier's probabilities, and for the scores of pairs of texts."""

import numpy as np
from msgspec.structs import replace

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.specs import TaskName
from sublet.loader.heads import ACTIVATIONS, normalized
from sublet.loader.matrix import Floats
from sublet.platform.calls.embeddings import EmbeddingCall
from sublet.platform.calls.inputs import Inputs
from sublet.platform.calls.prompts import check_total
from sublet.text.prompt_tasks import Input

# The names under which sentence-transformers looks for each side's prompt.
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")


class ClassifyCall(EmbeddingCall):
    tasks: tuple[TaskName, ...] = ("classify",)

    def probabilities(self, activates: bool) -> Floats:
        logits = self.vectors()
        activation = self.model.reading.activation if activates else "none"
        if activation != "softmax":
            return ACTIVATIONS["sigmoid"](logits) if activation == "sigmoid" else logits
        weights: Floats = np.exp(logits - logits.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        return weights


class ScoreCall(ClassifyCall):
    """A cross-encoder reads each pair. An embedding model gives the cosine of its two vectors."""

    tasks = ("classify", "embed")

    def scores(self, activates: bool) -> Floats:
        if self.model.task == "classify":
            return self.probabilities(activates)[:, 0]
        queries, texts = np.split(normalized(self.vectors()), [len(self.inputs.queries)])
        cosines: Floats = (queries * texts).sum(1)
        return cosines

    def _check_task(self) -> None:
        super()._check_task()
        if self.model.task == "classify" and self.model.dimensions != 1:
            raise InvalidInput(
                f"The model {self.model.name!r} has {self.model.dimensions} labels, and so no one "
                'score. Send its pairs to /classify, each as {"text": ..., "text_pair": ...}.',
                param="model",
            )

    async def _encode(self, texts: Inputs) -> list[Input]:
        if self.model.task == "classify":
            return await super()._encode(texts)
        documents = replace(texts, queries=[], prompt_name=self._prompt(DOCUMENT_PROMPTS))
        queries = replace(
            documents,
            param="query",
            texts=texts.queries,
            prompt_name=texts.prompt_name or self._prompt(QUERY_PROMPTS),
            max_text_tokens=texts.max_query_tokens,
        )
        encoded = await super()._encode(queries) + await super()._encode(documents)
        check_total([input.tokens for input in encoded], limits.MAX_EMBEDDING_TOKENS, "input")
        return encoded

    def _prompt(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self.model.reading.prompts), None)
