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


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at a position, before any sampling setting."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, in falling order
