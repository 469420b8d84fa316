"""One request's answer: its text, its scores, and the counts that its bill is made from."""

from sublet.allocator.request import Request
from sublet.engine.runner import Result, Slice
from sublet.engine.sampler import sampling_metadata
from sublet.errors import SubletError
from sublet.protocol.messages import Failure, Finish, Generate, Output, Reason, Start
from sublet.protocol.sampling import Logprobs
from sublet.text.detokenizer import Detokenizer, Vocabulary


class RequestState:
    def __init__(self, command: Generate, request: Request, is_cold: bool) -> None:
        self.command = command
        self.request = request
        self.crashes = 0
        self.is_cancelled = False
        # A gateway judges a suspect by the tokens that reached it before a crash.
        self.is_urgent = bool(
            command.tier == "priority" or command.slo.tbt_ms or command.is_suspect
        )
        self.load_s = 0.0
        self.mask: bytes | None = None  # for the next token: see masks.py
        request.is_masking = command.grammar is not None
        self._is_cold = is_cold
        self._began_s: float | None = None
        self._has_output = False
        self._prompt_scores: list[Logprobs] = []
        self._text: Detokenizer | None = None

    def slice(self, count: int, variant: str | None, now_s: float) -> Slice:
        """What a runner needs to compute the next `count` tokens."""
        command, request = self.command, self.request
        start, end = request.computed, request.computed + count
        self._began_s = self._began_s or now_s
        part = Slice(request.tokens[start:end], start, request.blocks, variant)
        part.top_logprobs = command.top_logprobs
        if request.unscored_from is not None:
            part.scored = command.prompt[start + 1 : end + 1]
        if end == len(request.tokens) and request.output_tokens < request.max_tokens:
            part.draw = sampling_metadata(
                command.sampling, command.choice, request.tokens, len(command.prompt), self.mask
            )
        return part

    def advance(
        self, part: Slice, result: Result, words: Vocabulary, now_s: float
    ) -> Output | None:
        """Take in a committed result. There is no output while the prompt is still being read."""
        request = self.request
        if request.unscored_from is not None:
            # After a preemption, some positions come a second time.
            self._prompt_scores[part.start : part.start + len(result.scores)] = result.scores
            is_whole = len(self._prompt_scores) == request.prompt_tokens - 1
            request.unscored_from = None if is_whole else len(self._prompt_scores)
        if request.pending and result.token is None:
            return None
        request.is_masking = self.command.grammar is not None
        output = Output(id=self.command.id, token=result.token, score=result.score)
        if not self._has_output:
            self._has_output = True
            output.start, output.prompt_scores = self._start(now_s), self._prompt_scores
        text = self._text = self._text or self._rebuild_text(words)
        output.text_offset = text.offset
        is_end = result.token in self.command.end_tokens
        if result.token is not None and not is_end:
            output.text = text.push(result.token)
        if is_end or text.stopped or request.output_tokens >= request.max_tokens:
            output.text += text.flush()
            output.finish = self.finish("stop" if is_end or text.stopped else "length")
        return output

    def finish(self, reason: Reason, error: SubletError | None = None) -> Finish:
        request = self.request
        return Finish(
            reason,
            input_tokens=min(request.reached, request.prompt_tokens),
            cached_tokens=request.cached_tokens,
            output_tokens=request.output_tokens - len(self.command.generated),
            failure=Failure.of(error) if error else None,
            slo_met=request.is_on_time and reason in ("stop", "length"),
        )

    def _start(self, now_s: float) -> Start:
        began_s = self._began_s or now_s
        queue_s = max(0, began_s - self.request.arrival_s - self.load_s)
        times_ms = (round(1000 * seconds, 2) for seconds in (queue_s, self.load_s, now_s - began_s))
        return Start(self._is_cold, *times_ms)

    def _rebuild_text(self, words: Vocabulary) -> Detokenizer:
        command = self.command
        text = Detokenizer(words, command.stop, command.continues_text, command.markers)
        for token in command.generated:
            text.push(token)
        return text
