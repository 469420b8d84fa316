"""A request's way through vLLM. It may take several requests there, each going on from the last."""

from concurrent.futures import Future
from typing import Any

from sublet.engine.generation import GenerationState
from sublet.engine.step import Sampled
from sublet.errors import InvalidInput, Unavailable
from sublet.protocol.requests import Generate
from sublet.protocol.slo import RANKS
from sublet.vllm_backend import completions
from sublet.vllm_backend.adapters import LoadedAdapter
from sublet.vllm_backend.completions import Chunk


def reads_text(input: Generate) -> bool:
    """Whether vLLM is to match the answer with a text, through its own tokenizer."""
    return bool(input.grammar or (input.restrictions and input.restrictions.bad_words))


def can_resume(input: Generate) -> bool:
    """vLLM starts these afresh with each request, so such an answer must be drawn again."""
    sampling = input.sampling
    return not (reads_text(input) or sampling.frequency_penalty or sampling.presence_penalty)


class Flight:
    def __init__(self, state: GenerationState, adapter: LoadedAdapter) -> None:
        self.state, self.request, self.adapter = state, state.request, adapter
        self.stream: Future[None] | None = None
        self.streams = 0  # given up so far, which tells a stale one's chunks
        self.sent_s, self.waiting_since_s = 0.0, state.request.arrival_s
        self.is_first = True  # of its requests to vLLM
        self._replayed: list[int] = []

    def body(self, model: str, most_tokens: int, now_s: float) -> dict[str, Any]:
        input, request = self.state.input, self.request
        spare_tokens = most_tokens - request.prompt_tokens
        if input.open_ended:
            request.max_tokens = min(request.max_tokens, max(spare_tokens, 1))
        if max(request.max_tokens, request.output_tokens + 1) > spare_tokens:
            raise InvalidInput(
                f"vLLM has room for {most_tokens} tokens with this model, and the prompt and the "
                "answer need more. Ask for fewer.",
                code="context_length_exceeded",
            )
        self.sent_s, self.is_first = now_s, not request.reached
        kept = request.total_tokens if request.can_resume else request.prompt_tokens
        self._replayed = request.span(kept, request.total_tokens)
        max_tokens = max(1, request.prompt_tokens + request.max_tokens - kept)
        min_tokens = input.restrictions.min_tokens if input.restrictions else 0
        min_tokens = min(max_tokens, request.prompt_tokens + min_tokens - kept)
        return {
            "model": model,
            "prompt": request.span(0, kept),
            "max_tokens": max_tokens,
            "priority": RANKS[request.tier],
            "cache_salt": self.adapter.salt,
            **completions.sampling_fields(input.sampling, self.state.offer.choice, kept),
            **completions.ending_fields(input.end_tokens, input.grammar),
            **completions.restriction_fields(input, min_tokens),
            **completions.stream_fields(input.top_logprobs, request.unscored_from is not None),
        }

    def output(self, chunk: Chunk) -> Sampled | None:
        """What is new in it. None if it only repeats what has been delivered."""
        count = min(len(self._replayed), len(chunk.tokens))
        if chunk.tokens[:count] != self._replayed[:count]:
            raise Unavailable(
                "This answer was interrupted, and vLLM cannot resume one that has a "
                "schema, tools, bad_words, frequency_penalty or presence_penalty. Send it again."
            )
        del self._replayed[:count]
        if count == len(chunk.tokens):
            return None
        logprobs = [] if self.state.input.top_logprobs is None else chunk.scores[count:]
        prompt_logprobs = chunk.prompt_scores[: self.request.prompt_tokens - 1]
        return Sampled(chunk.tokens[count:], logprobs, prompt_logprobs)
