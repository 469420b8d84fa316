"""An answer that vLLM computes. It may take several requests there, each going on from the last."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from sublet.allocator.request import Request
from sublet.allocator.slo_tracker import note_token
from sublet.engine.runner import Result, Slice
from sublet.errors import InvalidInput, Unavailable
from sublet.protocol.messages import Generate, Output
from sublet.protocol.slo import RANKS
from sublet.vllm_backend import completions
from sublet.vllm_backend.completions import Chunk
from sublet.worker.request_state import RequestState
from sublet.worker.vllm.adapters import LoadedAdapter


class VllmRequestState(RequestState):
    def __init__(
        self, command: Generate, request: Request, seat: LoadedAdapter, is_cold: bool
    ) -> None:
        super().__init__(command, request, is_cold)
        self.seat = seat
        self.stream: Future[None] | None = None
        self.streams = 0  # given up so far, which tells a stale one's chunks
        self._replayed: list[int] = []
        self._is_first = True
        # vLLM starts these afresh with each request, so such an answer is drawn again to resume it.
        sampling = command.sampling
        self.has_state = bool(
            command.grammar or sampling.frequency_penalty or sampling.presence_penalty
        )

    @property
    def can_resume(self) -> bool:
        """For certain."""
        return not (self.has_state and self.request.output_tokens)

    def body(self, model: str, most_tokens: int, now_s: float) -> dict[str, Any]:
        command, request = self.command, self.request
        spare_tokens = most_tokens - request.prompt_tokens
        if command.open_ended:
            request.max_tokens = min(request.max_tokens, max(spare_tokens, 1))
        if max(request.max_tokens, request.output_tokens + 1) > spare_tokens:
            raise InvalidInput(
                f"vLLM has room for {most_tokens} tokens with this model, and the prompt and the "
                "answer need more. Ask for fewer.",
                code="context_length_exceeded",
            )
        self._began_s = self._began_s or now_s
        self._is_first = not request.reached
        kept = request.prompt_tokens if self.has_state else len(request.tokens)
        self._replayed = request.tokens[kept:][::-1]
        return {
            "model": model,
            "prompt": request.tokens[:kept],
            "max_tokens": max(1, request.prompt_tokens + request.max_tokens - kept),
            "priority": RANKS[request.tier],
            "cache_salt": self.seat.salt,
            **completions.sampling_fields(command.sampling, command.choice, kept),
            **completions.ending_fields(command.end_tokens, command.grammar),
            **completions.stream_fields(
                command.top_logprobs, command.score_prompt and self._is_first
            ),
        }

    def take(self, chunk: Chunk, now_s: float) -> Iterator[Output]:
        request, needs = self.request, self.seat.needs
        assert needs
        if chunk.cached_tokens is not None and self._is_first:
            request.cached_tokens = min(chunk.cached_tokens, request.prompt_tokens)
        if chunk.prompt_scores:
            self._prompt_scores = chunk.prompt_scores[: request.prompt_tokens - 1]
        request.unscored_from = None
        request.reached = request.computed = len(request.tokens)
        for index, token in enumerate(chunk.tokens):
            if self._replayed:
                if token != self._replayed.pop():
                    raise Unavailable(
                        "This answer was interrupted, and vLLM cannot resume one that has a "
                        "schema, tools, frequency_penalty or presence_penalty. Send it again."
                    )
                continue
            result = Result()
            if request.output_tokens < request.max_tokens:
                note_token(request, now_s)
                request.tokens.append(token)
                is_scored = self.command.top_logprobs is not None
                result = Result(token=token, score=chunk.scores[index] if is_scored else None)
            output = self.advance(Slice([], 0, [], None), result, needs.words, now_s)
            assert output
            yield output
            if output.finish:
                return
