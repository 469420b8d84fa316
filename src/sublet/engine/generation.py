"""A request that generates: its sampling, its text, and what ends it."""

from array import array
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.speculation import Proposal
from sublet.engine.drafter import Drafter
from sublet.engine.request_state import Arrival, RequestState
from sublet.engine.restrictions import TokenFilter
from sublet.engine.sampler import SamplingMetadata, sampling_metadata
from sublet.engine.step import Sampled, Slice
from sublet.errors import InvalidInput
from sublet.protocol.events import Aborted, Generated, Reason, Token
from sublet.protocol.requests import Generate
from sublet.protocol.sampling import Logprobs
from sublet.text.detokenizer import Detokenizer, Vocabulary

NO_TOKEN_LEFT = (
    "No token can come next: allowed_token_ids, bad_words and the answer's format together "
    "exclude them all."
)


class GenerationState(RequestState[Slice, Sampled]):
    input: Generate

    def __init__(
        self,
        arrival: Arrival,
        instance: Instance,
        max_tokens: int,
        vocabularies: Callable[[], list[Vocabulary]],
        is_cold: bool,
        now_s: float,
    ) -> None:
        """`vocabularies` gives those of `Target.tokenizers`, once the instance is loaded."""
        input, offer = arrival.input, arrival.offer
        assert isinstance(input, Generate)
        ends, restrictions = input.end_tokens + input.stop_tokens, input.restrictions
        self._min_tokens = restrictions.min_tokens if restrictions else 0
        can_stop = (ends or input.stop or input.end_texts) and self._min_tokens < max_tokens
        request = Request(
            offer.id,
            instance,
            arrival.prompt,
            max_tokens,
            now_s - offer.waited_s,
            input.tier,
            input.slo,
            input.workflow,
            output=list(offer.generated),
            known_length=None if can_stop else max_tokens,
            unscored_from=0 if input.score_prompt and not offer.generated else None,
            is_constrained=input.grammar is not None,
        )
        super().__init__(arrival, request, is_cold)
        self._vocabularies = vocabularies
        self.masks: list[bytes] = []  # its grammar's: for its next token, and on along a draft
        self._filter = TokenFilter(restrictions, ends) if restrictions else None
        self._drafter: Drafter | None = None
        self._was_void = False
        self._prompt_logprobs: list[Logprobs] = []
        self._text: Detokenizer | None = None
        self._text_bytes = 0
        self._unsent: list[Token] = []
        self._reason: Reason | None = None
        self._stop_reason: str | int | None = None
        self._has_started = False

    def allow(self, masks: list[bytes]) -> None:
        """Its grammar has said which tokens may come next."""
        self.masks, self.request.is_masking = masks, False

    def propose(self, history: "array[int] | None") -> Proposal:
        request = self.request
        if self.masks or self._was_void:  # masks that are already there know nothing of a draft
            return Proposal([], [])
        self._drafter = self._drafter or Drafter(request.prompt.tokens)
        self._drafter.extend(request.span(len(self._drafter), request.total_tokens))
        return self._drafter.propose(history)

    def work(self, rows: int, variant: str | None, draft: list[int]) -> Slice:
        input, request = self.input, self.request
        start, end = request.computed, request.computed + rows
        part = Slice(request.span(start, end) + draft, start, request.blocks, variant)
        part.top_logprobs, part.states = input.top_logprobs, request.step_states(len(part.tokens))
        part.is_long = request.is_long
        if request.unscored_from is not None:
            part.scored = list(request.prompt.tokens[start + 1 : end + 1])
        if end == request.total_tokens and request.output_tokens < request.max_tokens:
            part.draw, *part.draft_draws = (self._draw(draft[:n]) for n in range(len(draft) + 1))
        if request.is_constrained:
            part.masks = self.masks
        return part

    def accept(self, output: Sampled) -> list[int]:
        """Tokens past the end of the answer are dropped."""
        input, request = self.input, self.request
        if scored := output.prompt_logprobs:  # after a preemption, some positions come again
            self._prompt_logprobs[request.computed : request.computed + len(scored)] = scored
        self._was_void = output.is_void
        if output.tokens:
            self.masks = []
        kept = self._unsent = []
        for at, id in enumerate(output.tokens[: request.max_tokens - request.output_tokens]):
            text = self._text = self._text or self._rebuild_text()
            token = Token(id, "", text.offset, output.logprobs[at] if output.logprobs else None)
            kept.append(token)
            is_end = id in input.end_tokens or id in input.stop_tokens
            text.may_stop = request.output_tokens + len(kept) > self._min_tokens
            is_hidden = is_end and not self._shows_end(id)
            token.text = text.skip(id) if is_hidden else self._counted(text.push(id))
            if is_end or text.matched:
                self._reason = "stop"
                if text.matched and text.matched in input.stop:
                    self._stop_reason = text.matched
                    token.text += text.matched if input.includes_stop else ""
                elif is_end and id not in input.end_tokens:
                    self._stop_reason = id
            elif (
                request.output_tokens + len(kept) >= request.max_tokens
                or self._text_bytes > input.max_text_bytes
            ):
                self._reason = "length"
            if self._reason:
                token.text += text.flush()
                break
        return [token.id for token in kept]

    def event(self, now_s: float) -> Generated | Aborted | None:
        request = self.request
        if not self._unsent and request.pending:
            return None
        if not self._unsent and request.output_tokens < request.max_tokens:
            error = InvalidInput(NO_TOKEN_LEFT, code="no_token_allowed")
            return Aborted(request.id, self.finish("error", error))
        event = Generated(request.id, self._unsent, is_late=not request.is_on_time)
        if not self._has_started:
            self._has_started = True
            event.start, event.prompt_logprobs = self._start(now_s), self._prompt_logprobs
            self._prompt_logprobs = []
        if self._reason or not self._unsent:  # or it only scores its prompt
            finish = self.finish(self._reason or "length")
            event.finish = replace(finish, stop_reason=self._stop_reason)
        return event

    def _draw(self, drafted: list[int]) -> SamplingMetadata:
        sampling, prompt, answer = self.input.sampling, self.request.prompt, self.request.output
        draw = sampling_metadata(sampling, self.offer.choice, prompt.tokens, answer, drafted)
        return self._filter.apply(draw, answer, drafted) if self._filter else draw

    def _shows_end(self, token: int) -> bool:
        """The model's own end is shown only to a caller who wants every special token."""
        input = self.input
        is_wanted = token not in input.end_tokens or input.skip_special_tokens is False
        return input.includes_stop and is_wanted

    def _counted(self, text: str) -> str:
        self._text_bytes += len(msgspec.json.encode(text)) - len('""')
        return text

    def _rebuild_text(self) -> Detokenizer:
        input, vocabularies = self.input, self._vocabularies()
        spells = _spelling_rule(input, vocabularies)
        stop = input.stop + input.end_texts
        text = Detokenizer(vocabularies[0], stop, input.continues_text, spells)
        text.may_stop = False  # none of these ended it
        for token in self.offer.generated:
            self._counted(text.push(token))
        return text


def _spelling_rule(input: Generate, vocabularies: list[Vocabulary]) -> Callable[[int], bool]:
    """Which special tokens the text has. A tag is one that the backbone does not know."""
    own, backbone = vocabularies[0], None if input.target.owns_model else vocabularies[-1]

    def spells(token: int) -> bool:
        if token in input.markers:
            return True
        if input.skip_special_tokens is not None:
            return not input.skip_special_tokens
        spelling = own.spelling(token)
        if backbone and backbone.is_control(token) and backbone.spelling(token) == spelling:
            return False
        return spelling.decode(errors="replace") not in input.framing

    return spells
