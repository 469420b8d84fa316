"""/completions."""

from typing import NamedTuple, cast

from sublet import limits
from sublet.api.openai.parameters import Alternatives, ChoicesBody, MaxTokens
from sublet.api.openai.replies import LEAST_LOGPROB, ChoicesReply, Json, finish_reason
from sublet.errors import InvalidInput
from sublet.platform.calls.call import Call
from sublet.platform.calls.prompts import Prompt
from sublet.platform.calls.requests import Request
from sublet.protocol.messages import Output
from sublet.protocol.sampling import Logprobs
from sublet.text.detokenizer import Detokenizer


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: MaxTokens | None = 16  # OpenAI's default; null for no limit
    logprobs: Alternatives | None = None
    echo: bool | None = None

    def to_request(self, id: str) -> Request:
        scores = bool(self.echo) and self.logprobs is not None
        fields = {"top_logprobs": self.logprobs, "score_prompt": scores}
        return self._request(id, self.max_tokens, prompts=self._prompts(), **fields)

    def _prompts(self) -> list[Prompt]:
        kinds = {str} if isinstance(self.prompt, str) else set(map(type, self.prompt))
        if isinstance(self.prompt, str) or kinds <= {int}:
            return [cast(Prompt, self.prompt)]
        if len(kinds) > 1 or len(self.prompt) > limits.MAX_PROMPTS:
            raise InvalidInput(
                "prompt must be a text, a list of token ids, or a list of at most "
                f"{limits.MAX_PROMPTS} of either.",
                param="prompt",
            )
        return cast(list[Prompt], self.prompt)


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # where each token starts in it


class Scored(NamedTuple):
    token: int
    offset: int
    score: Logprobs | None  # nothing predicts a prompt's first token


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: Call, body: CompletionBody) -> None:
        super().__init__(call, body)
        self.echoes = bool(body.echo)
        self._echoed: dict[int, Echo] = {}  # by prompt

    def choice(self, index: int, outputs: list[Output]) -> Json:
        prompt = index // self.call.request.n
        echo = self._echo(prompt)
        text = "".join(output.text for output in outputs)
        return {
            "index": index,
            "text": echo.text + text if outputs[0].start else text,
            "logprobs": self._logprobs(prompt, echo, outputs),
            "finish_reason": finish_reason(outputs[-1]),
        }

    def pieces(self, index: int, output: Output) -> list[Json]:
        if output.text or output.score or output.finish or (output.start and self.echoes):
            return [self.choice(index, [output])]
        return []

    def _logprobs(self, prompt: int, echo: Echo, outputs: list[Output]) -> Json | None:
        if self.call.request.top_logprobs is None:
            return None
        scored: list[Scored] = []
        for output in outputs:
            if output.start and self.echoes:
                scores = [None, *output.prompt_scores]
                scored += map(Scored, self.call.prompts[prompt], echo.offsets, scores)
            if output.token is not None:
                scored.append(
                    Scored(output.token, len(echo.text) + output.text_offset, output.score)
                )
        return {
            "tokens": [self.token_text(item.token) for item in scored],
            "token_logprobs": [s.score and max(LEAST_LOGPROB, s.score.logprob) for s in scored],
            "top_logprobs": [s.score and self._top(s.token, s.score) for s in scored],
            "text_offset": [item.offset for item in scored],
        }

    def _top(self, token: int, score: Logprobs) -> dict[str, float]:
        """With the token itself, as at OpenAI. Of two that read alike, the likelier counts."""
        top: dict[str, float] = {}
        for alternative, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(self.token_text(alternative), max(LEAST_LOGPROB, logprob))
        return top

    def _echo(self, prompt: int) -> Echo:
        if prompt not in self._echoed:
            self._echoed[prompt] = self._decode(prompt) if self.echoes else Echo("", [])
        return self._echoed[prompt]

    def _decode(self, prompt: int) -> Echo:
        """A text comes back as it was sent, with any control tokens that it spells."""
        given = self.call.request.prompts[prompt]
        detokenizer = Detokenizer(self.vocabulary, [], continues_text=False)
        parts, offsets, spelled = [], [], 0
        for token in self.call.prompts[prompt]:
            offsets.append(detokenizer.offset + spelled)
            parts.append(detokenizer.push(token))
            if isinstance(given, str) and self.vocabulary.is_control(token):
                control = self.token_text(token)
                spelled += len(control) if given.startswith(control, offsets[-1]) else 0
        text = given if isinstance(given, str) else "".join(parts) + detokenizer.flush()
        return Echo(text, offsets)
