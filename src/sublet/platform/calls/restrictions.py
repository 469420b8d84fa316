"""A request's allowed tokens, bad words and least length, in the model's tokens."""

import numpy as np

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.routing import Model
from sublet.platform.calls.prompts import Prompts, check_tokens
from sublet.platform.calls.requests import Request
from sublet.protocol.sampling import Restrictions
from sublet.text.prompt_tasks import EncodeTexts


async def restrictions_of(
    request: Request, model: Model, prompts: Prompts, tenant_id: str
) -> Restrictions | None:
    if not (request.allowed_token_ids or request.bad_words or request.min_tokens):
        return None
    bad_tokens = await _spellings(request.bad_words, model, prompts, tenant_id)
    allowed = None
    if request.allowed_token_ids:
        check_tokens(model, request.allowed_token_ids, "allowed_token_ids")
        is_allowed = np.zeros(model.vocab_size, bool)
        is_allowed[request.allowed_token_ids] = True
        is_allowed[bad_tokens.get((), [])] = False
        if not is_allowed.any():
            raise InvalidInput("bad_words has all of allowed_token_ids.", param="bad_words")
        allowed = np.packbits(is_allowed, bitorder="little").tobytes()
    return Restrictions(
        vocab_size=model.vocab_size,
        allowed=allowed,
        bad_words=request.bad_words,
        bad_tokens=bad_tokens,
        min_tokens=request.min_tokens,
    )


async def _spellings(
    words: list[str], model: Model, prompts: Prompts, tenant_id: str
) -> dict[tuple[int, ...], list[int]]:
    """Each word's tokens at the start of a text, and after a space."""
    if not words:
        return {}
    texts = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
    most = limits.MAX_BAD_WORD_TOKENS
    task = EncodeTexts(
        texts=texts, max_tokens=most, max_total_tokens=most * len(texts), opened=False
    )
    endings: dict[tuple[int, ...], set[int]] = {}
    for index, tokens in enumerate(
        await prompts.ask(tenant_id, model, lambda own: own.encode_all(task))
    ):
        if not tokens:
            param = f"bad_words[{index // 2}]"
            raise InvalidInput(f"{param} must have from 1 to {most} tokens.", param=param)
        check_tokens(model, tokens, "bad_words")
        endings.setdefault(tuple(tokens[:-1]), set()).add(tokens[-1])
    return {before: sorted(last) for before, last in endings.items()}
