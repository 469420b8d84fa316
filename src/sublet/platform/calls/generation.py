"""A call that generates text."""

from collections.abc import Iterable

from sublet.errors import InvalidInput
from sublet.loader.packed import PackedFile
from sublet.platform.calls.call import Call, Output, Outputs
from sublet.platform.calls.requests import answer_limits, inputs_of, sampling_of, truncation_of
from sublet.platform.calls.restrictions import restrictions_of
from sublet.platform.calls.stream import Events
from sublet.protocol.events import Generated, Outcome
from sublet.protocol.requests import Input
from sublet.text.detokenizer import Vocabulary
from sublet.text.layout import Layout


class GenerationCall(Call):
    layout: Layout
    _is_encoded = False
    _vocabulary: Vocabulary | None = None

    def vocabulary(self) -> Vocabulary:
        """Ask first soon after `check`, while the tokenizer is sure to be on this machine."""
        if self._vocabulary is None:
            path = self._services.artifacts.path(self.model.text.tokenizer)
            self._vocabulary = Vocabulary(PackedFile.open(path))
        return self._vocabulary

    async def encode(self) -> None:
        """Set `prompts` and `layout`, after `check`. A reply that repeats them asks early."""
        if self._is_encoded:
            return
        request, model, tenant_id = self.request, self.model, self._caller.tenant.id
        prompts, how = (
            self._services.prompts,
            (request.add_special_tokens, truncation_of(request, model)),
        )
        self.prompts, self.layout = await prompts.prepare(tenant_id, model, request.prompts, *how)
        if constraint := request.constraint:
            grammar = await prompts.ask(tenant_id, model, lambda own: own.grammar(constraint))
            self.layout = Layout(grammar=grammar)
        if self.layout.grammar and not model.text.end_tokens + self.layout.end_tokens:
            message = "This model has no end token, so its answers cannot be kept to a schema."
            raise InvalidInput(message, param="model")
        self._is_encoded = True

    def _check_task(self) -> None:
        self.model.check_task("generate")

    async def _inputs(self) -> Iterable[Input]:
        request, model, tenant = self.request, self.model, self._caller.tenant
        sampling = sampling_of(request, model)
        if request.top_logprobs is not None:
            self.vocabulary()
        await self.encode()
        restrictions = await restrictions_of(request, model, self._services.prompts, tenant.id)
        most = await self._hold(answer_limits(request, model, self.prompts))
        return inputs_of(
            request,
            model,
            tenant.for_worker(),
            self.tier,
            sampling,
            self.prompts,
            most,
            self.layout,
            restrictions,
        )

    def _outputs(self, events: Events) -> Outputs:
        return [(index, output) for index, event in events for output in outputs_of(event)]


def outputs_of(event: Outcome) -> list[Output]:
    if not isinstance(event, Generated):
        return [Output(finish=event.finish)]
    outputs = [
        Output(token=one.id, score=one.logprobs, text_offset=one.text_offset, text=one.text)
        for one in event.tokens
    ] or [Output()]
    outputs[0].start, outputs[0].prompt_scores = event.start, event.prompt_logprobs
    outputs[-1].finish = event.finish
    return outputs
