"""Texts, pairs and conversations as the tokens that a classifier or an embedding model reads.

They are framed and cut as transformers and sentence-transformers do it.
"""

import functools
import itertools
import time
from collections.abc import Iterator

from sublet import limits
from sublet.errors import InvalidInput
from sublet.text import templates
from sublet.text.chat import Message
from sublet.text.config import TaskConfig
from sublet.text.controls import kept_apart
from sublet.text.prompt_tasks import EncodeInputs, Input, Truncation
from sublet.text.tokenizer import Tokenizer


class InputEncoder:
    def __init__(self, tokenizer: Tokenizer, order: EncodeInputs) -> None:
        self._tokenizer, self._order = tokenizer, order
        self._task = order.text.task or TaskConfig(name="embed")
        self._most = order.truncation.tokens if order.truncation else order.max_tokens
        self._side = order.truncation.side if order.truncation else None
        self._query = functools.lru_cache(1)(self._tokens)  # which most pairs share

    def encode(self) -> list[Input | None]:
        inputs: list[Input | None] = []
        total_tokens, began_s = 0, time.process_time()
        for input in self._each():
            # Each rendering has a limit of its own, which the tokenizer's does not count.
            if self._task.message_format and time.process_time() > began_s + limits.TEMPLATES_CPU_S:
                raise InvalidInput("The model's template is too slow for so many texts.")
            inputs.append(input)
            total_tokens += len(input.tokens) if input else 0
            if input is None or total_tokens > self._order.max_total_tokens:
                break
        return inputs

    def _each(self) -> Iterator[Input | None]:
        order = self._order
        texts = (self._beginning(text, order.max_text_tokens) for text in order.texts)
        queries = [self._beginning(query, order.max_query_tokens) for query in order.queries]
        queries *= len(order.texts) if len(queries) == 1 else 1
        if order.messages:
            yield self._chat(order.messages)
        elif self._task.message_format and queries:
            for query, text in zip(queries, texts, strict=True):
                yield self._chat_pair(query, text)
        elif self._task.message_format:
            yield from (self._chat([_said("user", text)]) for text in texts)
        else:
            yield from self._pairs(queries, texts) if queries else self._singles(texts)

    def _singles(self, texts: Iterator[str]) -> Iterator[Input | None]:
        prompt, (head, tail) = self._order.prompt, self._tokenizer.framing()
        room = self._most - len(head) - len(tail)
        prompt_tokens = len(head) + len(self._tokens(prompt) or []) if prompt else 0
        for text in texts:
            tokens = self._tokens(prompt + text)
            if tokens is None or not self._fits(len(tokens), room):
                yield None
            else:
                yield Input(head + self._cut(tokens, room) + tail, None, prompt_tokens)

    def _pairs(self, queries: list[str], texts: Iterator[str]) -> Iterator[Input | None]:
        head, middle, tail, typed_tokens = self._tokenizer.pair_framing()
        room = self._most - len(head) - len(middle) - len(tail)
        for query, text in zip(queries, texts, strict=True):
            first, second = self._query(self._order.prompt + query), self._tokens(text)
            if first is None or second is None or not self._fits(len(first) + len(second), room):
                yield None
                continue
            first, second = map(self._cut, (first, second), shares(len(first), len(second), room))
            input = Input(head + first + middle + second + tail)
            if self._task.has_token_types and typed_tokens is not None:
                input.typed_from = len(head) + len(first) + len(middle) - typed_tokens
            yield input

    def _chat_pair(self, query: str, text: str) -> Input | None:
        """`_chat` cuts one end, so the text at the other must first keep to its share."""
        pair = [query, text]
        tokens = self._rendered(_paired(*pair))
        if tokens is None or len(tokens) <= self._most:
            return None if tokens is None else Input(tokens)
        room = self._most - len(self._rendered(_paired("", "")) or ())
        first, second = (len(self._tokens(one) or ()) for one in pair)
        at = int(self._side == "left")
        pair[at] = self._beginning(pair[at], max(1, shares(first, second, room)[at]))
        return self._chat(_paired(*pair))

    def _chat(self, messages: list[Message]) -> Input | None:
        """One that is cut keeps what its template writes at that end, which a head may read."""
        most, tokens = self._most, self._rendered(messages)
        if tokens is None or len(tokens) <= most:
            return None if tokens is None else Input(tokens)
        step = 1 if self._side == "left" else -1
        one, other = (
            (self._rendered([said | {"content": word} for said in messages]) or [])[::step]
            for word in "a7"
        )
        alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        fixed = [token for token, _ in alike][::step]
        if not self._fits(len(tokens), most - len(fixed)):
            return None
        kept = self._cut(tokens, most - len(fixed))
        return Input(fixed + kept if step == 1 else kept + fixed)

    def _rendered(self, messages: list[Message]) -> list[int] | None:
        text, task, prompt = self._order.text, self._task, self._order.prompt
        template = text.templates["default"]
        messages = kept_apart(self._tokenizer.controls.hide(messages), template)
        messages = [_said("system", prompt), *messages] if prompt else messages
        if task.message_format == "structured":
            messages = [
                one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages
            ]
        variables = {"add_generation_prompt": False} | task.template_kwargs | text.special_tokens
        return self._tokens(templates.render(template, messages, variables))

    def _tokens(self, text: str) -> list[int] | None:
        return self._tokenizer.encode(text, limits.MAX_PROMPT_TOKENS if self._side else self._most)

    def _beginning(self, text: str, max_tokens: int | None) -> str:
        return self._tokenizer.beginning(text, max_tokens) if max_tokens else text

    def _fits(self, count: int, room: int) -> bool:
        return count <= room or (self._side is not None and room > 0)

    def _cut(self, tokens: list[int], count: int) -> list[int]:
        return Truncation(count, self._side).cut(tokens) if self._side else tokens


def shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text of a pair may keep. The longer one loses its own first."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _paired(query: str, text: str) -> list[Message]:
    return [_said("query", query), _said("document", text)]


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
