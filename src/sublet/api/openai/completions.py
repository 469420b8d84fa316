"""/completions."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import msgspec

from sublet import limits
from sublet.api.openai.parameters import Alternatives, ChoicesBody, MaxTokens
from sublet.api.openai.replies import (
    LEAST_LOGPROB,
    ChoicesReply,
    Growing,
    Json,
    Reserve,
    finish_reason,
    stop_reason,
)
from sublet.api.openai.tools import Format
from sublet.errors import InvalidInput
from sublet.platform.calls.call import Output, Outputs
from sublet.platform.calls.generation import GenerationCall
from sublet.platform.calls.prompts import Prompt, check_tokens
from sublet.platform.calls.requests import Request
from sublet.protocol.sampling import Logprobs
from sublet.text.chat import Constraint
from sublet.text.detokenizer import Detokenizer

DECODED_AT_ONCE = 256  # tokens
LOGPROBS_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: MaxTokens | None = 16  # OpenAI's default; null for no limit
    logprobs: Alternatives | None = None
    echo: bool | None = None
    response_format: Format | None = None  # vLLM takes it here too

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def to_request(self, id: str) -> Request:
        scores = (bool(self.echo) and self.logprobs is not None) or self.prompt_logprobs is not None
        schema = self.response_format.enforced("response_format") if self.response_format else None
        constraint = self._constraint(None if schema is None else Constraint(schema))
        fields = {"score_prompt": scores, "constraint": constraint}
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
    json: bytes  # its text as a JSON string, but for the last quote
    chars: int


NO_ECHO = Echo(b'"', 0)


class Scored(NamedTuple):
    token: int
    offset: int
    score: Logprobs | None  # nothing predicts a prompt's first token


class CompletionAnswer:
    """One choice of a whole reply, without its echo."""

    def __init__(self) -> None:
        self.text = Growing("")
        self.logprobs = {field: Growing([]) for field in LOGPROBS_FIELDS}
        self.tokens = Growing([])
        self.ending: Json = {}


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: GenerationCall, body: CompletionBody) -> None:
        super().__init__(call, body)
        self._echoes = bool(body.echo)
        self._scores = body.logprobs is not None
        self._echoed = [NO_ECHO] * len(call.request.prompts)
        self._answers: dict[int, CompletionAnswer] = defaultdict(CompletionAnswer)
        self._about_prompts: dict[int, Json] = {}

    async def prepare(self, reserve: Reserve) -> None:
        call, n = self.call, self.call.request.n
        if self._returns_ids or (self._echoes and call.request.truncate_prompt_tokens):
            await call.encode()
        if self._echoes:
            self._echoed = await asyncio.to_thread(self._echo_all)
        size_bytes = sum(len(echo.json) for echo in self._echoed) * n if self._echoes else 0
        if self._returns_ids:
            if (ids := sum(map(len, call.prompts)) * n) > limits.MAX_RETURNED_PROMPT_TOKENS:
                raise InvalidInput(
                    "With return_token_ids, the prompts times n may have "
                    f"{limits.MAX_RETURNED_PROMPT_TOKENS:,} tokens. Ask for fewer.",
                    param="return_token_ids",
                )
            size_bytes += ids * len(f"{call.model.vocab_size},")
        reserve(size_bytes)

    def take(self, batch: Outputs) -> None:
        for index, output in batch:
            answer = self._answers[index]
            answer.text.add(output.text)
            answer.tokens.add(self.ids_of(output))
            answer.ending = _ending(output)
            if output.start:
                self._about(index, output)
            for field, values in (self._logprobs(index, output) or {}).items():
                answer.logprobs[field].add(values)

    def choice(self, index: int) -> Json:
        answer = self._answers.pop(index)
        logprobs = {field: values.json() for field, values in answer.logprobs.items()}
        return {
            "index": index,
            "text": self._after_echo(index, bytes(answer.text.json())),
            "logprobs": logprobs if self._scores else None,
            **answer.ending,
            **self.about_tokens(answer.tokens.json()),
            **self._about_prompts.get(index // self.call.request.n, {}),  # unless it never began
        }

    def pieces(self, index: int, output: Output) -> list[Json]:
        echoes = output.start and self._echoes
        about, ids = self._about(index, output) if output.start else {}, self.ids_of(output)
        is_scored = self._scores and output.score
        if not (output.text or is_scored or output.finish or echoes or about or ids):
            return []
        text = self._after_echo(index, msgspec.json.encode(output.text)) if echoes else output.text
        piece = {"index": index, "text": text, "logprobs": self._logprobs(index, output)}
        return [piece | _ending(output) | self.about_tokens(ids) | about]

    def _about(self, index: int, start: Output) -> Json:
        """Written once for all the choices of a prompt."""
        n = self.call.request.n
        if (prompt := index // n) not in self._about_prompts:
            self._about_prompts[prompt] = self.about_prompt(prompt, start.prompt_scores, n)
        return self._about_prompts[prompt]

    def _after_echo(self, index: int, json: bytes) -> msgspec.Raw:
        return msgspec.Raw(self._echoed[index // self.call.request.n].json + json[1:])

    def _logprobs(self, index: int, output: Output) -> Json | None:
        if not self._scores:
            return None
        prompt = index // self.call.request.n
        scored: list[Scored] = []
        if output.start and self._echoes:
            scores = [None, *output.prompt_scores]
            scored += map(Scored, self.call.prompts[prompt], self._offsets(prompt), scores)
        if output.token is not None:
            offset = self._echoed[prompt].chars + output.text_offset
            scored.append(Scored(output.token, offset, output.score))
        tokens = [self.spell(item.token)[0] for item in scored]
        return {
            "tokens": tokens,
            "token_logprobs": [s.score and max(LEAST_LOGPROB, s.score.logprob) for s in scored],
            "top_logprobs": [s.score and self._top(s.token, s.score) for s in scored],
            "text_offset": [item.offset for item in scored],
        }

    def _top(self, token: int, score: Logprobs) -> dict[str, float]:
        """With the token itself, as at OpenAI. Of two that read alike, the likelier counts."""
        top: dict[str, float] = {}
        for alternative, logprob in (*score.top[: self._alternatives], (token, score.logprob)):
            top.setdefault(self.spell(alternative)[0], max(LEAST_LOGPROB, logprob))
        return top

    def _echo_all(self) -> list[Echo]:
        """A text comes back as it was sent. Tokens are decoded only as far as there is room."""
        echoes, room_bytes = [], limits.MAX_ECHO_BYTES // self.call.request.n
        for prompt in self._echoed_prompts():
            json, chars = Growing(""), 0
            for text in (
                [prompt] if isinstance(prompt, str) else self._decode(cast(list[int], prompt))
            ):
                json.add(text)
                chars += len(text)
                if len(json) > room_bytes:
                    raise InvalidInput(
                        f"With echo, the prompts times n may have {limits.MAX_ECHO_BYTES:,} bytes. "
                        "Leave echo out, or ask for fewer choices or prompts.",
                        param="echo",
                    )
            room_bytes -= len(json)
            echoes.append(Echo(bytes(json.json())[:-1], chars))
        return echoes

    def _echoed_prompts(self) -> Sequence[Prompt]:
        """With truncation, they are the tokens that the model reads."""
        request = self.call.request
        return self.call.prompts if request.truncate_prompt_tokens else request.prompts

    def _decode(self, tokens: list[int]) -> Iterator[str]:
        check_tokens(self.call.model, tokens, "prompt")
        detokenizer = Detokenizer(self.vocabulary, [], continues_text=False)
        for start in range(0, len(tokens), DECODED_AT_ONCE):
            yield "".join(map(detokenizer.push, tokens[start : start + DECODED_AT_ONCE]))
        yield detokenizer.flush()

    def _offsets(self, prompt: int) -> list[int]:
        """Where each token starts in the echo, which has any control tokens that a text spells."""
        given = self._echoed_prompts()[prompt]
        detokenizer = Detokenizer(self.vocabulary, [], continues_text=False)
        offsets, spelled = [], 0
        for token in self.call.prompts[prompt]:
            offsets.append(detokenizer.offset + spelled)
            detokenizer.push(token)
            if isinstance(given, str) and self.vocabulary.is_control(token):
                control = self.vocabulary.spelling(token).decode(errors="replace")
                spelled += len(control) if given.startswith(control, offsets[-1]) else 0
        return offsets


def _ending(output: Output) -> Json:
    return {"finish_reason": finish_reason(output)} | stop_reason(output)
