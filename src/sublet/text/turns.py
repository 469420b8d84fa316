"""How a chat template ends the assistant's turn.

A base model that was trained on ChatML ends its turns with <|im_end|>, while its files still name
<|endoftext|>. So the template is asked, by having it render an answer.
"""

import contextlib
import functools
import re
from typing import NamedTuple

from sublet.errors import InvalidInput
from sublet.text import templates
from sublet.text.config import TextConfig
from sublet.text.tokenizer import Tokenizer

ANSWER, QUESTION = "Xanswer", "Xquestion"
TAG = re.compile(r"\s*(<[^\s<>]{1,64}>|\[[^\s\[\]]{1,64}\])")
MAX_END_CHARS = 1024


class TurnEnd(NamedTuple):
    """What is needed besides the model's own end tokens."""

    tokens: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()  # a tag that the tokenizer has no token for


def turn_end(text: TextConfig, tokenizer: Tokenizer) -> TurnEnd:
    variables = tuple(text.special_tokens.items())
    return _turn_end(text.templates["default"], variables, frozenset(text.end_tokens), tokenizer)


@functools.lru_cache(16)
def _turn_end(
    source: str, variables: tuple[tuple[str, str], ...], known: frozenset[int], tokenizer: Tokenizer
) -> TurnEnd:
    last, inner = (_after_answer(source, dict(variables), goes_on) for goes_on in (False, True))
    if not known.isdisjoint(tokenizer.tokens_from(ANSWER + inner, len(ANSWER))):
        return TurnEnd()
    # Some templates end a turn only by beginning the next one.
    end = last if last.strip() else inner
    token = next(tokenizer.tokens_from(ANSWER + end, len(ANSWER)), None)
    if token in tokenizer.added:
        return TurnEnd(tokens=() if token in known else (token,))
    return TurnEnd(stop=(tag[1],) if (tag := TAG.match(end)) else ())


def _after_answer(source: str, variables: dict[str, str], goes_on: bool) -> str:
    """Up to the user's next words if the chat `goes_on`, and else to its end."""
    turns = [("user", "Hello"), ("assistant", ANSWER), *[("user", QUESTION)] * goes_on]
    for opening in ([], [("system", "Hello")]):  # a template may insist on one, or forbid it
        messages = [{"role": role, "content": content} for role, content in opening + turns]
        with contextlib.suppress(InvalidInput):
            text = templates.render(source, messages, variables | {"add_generation_prompt": False})
            return text.partition(ANSWER)[2].partition(QUESTION)[0][:MAX_END_CHARS]
    return ""
