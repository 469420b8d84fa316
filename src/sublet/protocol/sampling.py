"""How a request's tokens are chosen, and their log-probabilities."""

import msgspec


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    seed: int = 0  # any signed 64-bit integer
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the answer, as in transformers
    frequency_penalty: float = 0.0  # this and the next are over the answer, as at OpenAI
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class Restrictions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which tokens may not be drawn, whatever a grammar allows."""

    vocab_size: int
    allowed: bytes | None = None  # a bit for each token, the lowest first
    bad_words: list[str] = []  # as the caller wrote them
    # The last token of each of their spellings, by the tokens that come before it.
    bad_tokens: dict[tuple[int, ...], list[int]] = {}
    min_tokens: int = 0  # before anything but a limit ends the answer


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at a position, before any sampling setting."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, in falling order
    rank: int | None = None  # 1 for the likeliest token. vLLM tells it only of those in `top`
