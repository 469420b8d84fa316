"""The one request that every route translates to, and its checks against the model."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.routing import Model
from sublet.platform.calls.prompts import Prompt, check_tokens, too_long
from sublet.protocol.requests import Generate, Tenant, pack_tokens
from sublet.protocol.sampling import Restrictions, Sampling
from sublet.protocol.slo import Slo, Tier, Workflow
from sublet.text.chat import Chat, Constraint
from sublet.text.layout import PLAIN, Layout
from sublet.text.prompt_tasks import Truncation

# Dividing by less would overflow, and would choose the likeliest token anyway.
MIN_TEMPERATURE = 1e-5
FRAMING_ROLES = [f"{role}_token" for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    id: str  # also its hold's and its charge's
    model: str
    prompts: list[Prompt]
    add_special_tokens: bool | None = None  # None for a text, and not for a chat
    truncate_prompt_tokens: int | None = None  # -1 for as many as leave room for the answer
    truncation_side: Literal["left", "right"] | None = None
    constraint: Constraint | None = None  # of the answers to texts: a chat has its own
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None  # None for as many as the context and the balance allow
    ceiling_tokens: int | None = None  # and then no more than these
    min_tokens: int = 0
    sampling: dict[str, Any] = {}  # the `SamplingChoices` that the caller made
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = []
    stop: list[str] = []
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None  # None skips all but a fine-tune's own tags
    top_logprobs: int | None = None  # None for no scores at all
    score_prompt: bool = False
    tier: Tier = "default"  # as asked for
    slo: dict[str, Any] = {}  # the fields of `Slo` that the caller set
    workflow: Workflow | None = None
    spellings: dict[str, str] = {}  # its route's names for a chat's parameters, for refusals

    def __post_init__(self) -> None:
        if len(self.prompts) * self.n > limits.MAX_CHOICES:
            message = f"The prompts times n may be {limits.MAX_CHOICES} at most."
            raise InvalidInput(message, param="n")
        most = self.ceiling_tokens if self.max_tokens is None else self.max_tokens
        if most is not None and self.min_tokens > most:
            message = f"min_tokens is {self.min_tokens}, and max_tokens only {most}."
            raise InvalidInput(message, param="min_tokens")

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompts[0], Chat)


def truncation_of(request: Request, model: Model) -> Truncation | None:
    if (tokens := request.truncate_prompt_tokens) is None:
        return None
    if tokens < 0:
        context, ceiling = model.context_tokens, request.ceiling_tokens or 0
        room = max(_least_room(request), ceiling if ceiling < context else context // 2)
        tokens = max(1, context - room)
    return Truncation(tokens, request.truncation_side or "left")


def _least_room(request: Request) -> int:
    """That the context must have for an answer."""
    return max(1, request.min_tokens) if request.max_tokens is None else request.max_tokens


def sampling_of(request: Request, model: Model) -> Sampling:
    check_tokens(model, list(request.logit_bias), "logit_bias")
    check_tokens(model, request.stop_token_ids, "stop_token_ids")
    chosen: dict[str, Any] = model.text.sampling | request.sampling
    if chosen.get("temperature", 1) < MIN_TEMPERATURE or chosen.get("top_p") == 0:
        chosen |= {"temperature": 0.0, "top_p": 1.0}
    chosen["top_k"] = max(0, chosen.get("top_k", 0))
    seed = secrets.randbits(63) if request.seed is None else request.seed
    return Sampling(seed=seed, logit_bias=request.logit_bias, **chosen)


def slo_of(request: Request, model: Model) -> Slo:
    """The function's, with the caller's fields. Its deadline would overrule their token times."""
    streams = {"deadline_ms": None} if request.slo.keys() & {"ttft_ms", "tbt_ms"} else {}
    return msgspec.structs.replace(model.slo, **streams | request.slo)


def answer_limits(request: Request, model: Model, prompts: list[list[int]]) -> list[int]:
    """The most tokens that an answer to each prompt may have."""
    longest = max(map(len, prompts))
    wanted = _least_room(request)
    if longest + wanted > model.context_tokens:
        cause = (
            f"you asked for {longest + wanted}: {longest} in the prompt and {wanted} in the "
            "answer. Shorten the prompt or lower max_tokens"
        )
        raise too_long(model, cause, "messages" if request.is_chat else "prompt")
    most = [wanted] * len(prompts)
    if request.max_tokens is None:
        ceiling = request.ceiling_tokens or model.context_tokens
        most = [min(ceiling, model.context_tokens - len(prompt)) for prompt in prompts]
    if request.top_logprobs is None:
        return most
    scored = limits.MAX_LOGPROB_ENTRIES // (request.n * (request.top_logprobs + 1))
    room = (scored - (sum(map(len, prompts)) if request.score_prompt else 0)) // len(prompts)
    if room < wanted:
        raise InvalidInput(
            f"A call can return {limits.MAX_LOGPROB_ENTRIES:,} log-probabilities at most. "
            "Ask for fewer alternatives, choices, prompts or max_tokens.",
            param="logprobs",
        )
    return [min(tokens, room) for tokens in most]


def inputs_of(
    request: Request,
    model: Model,
    tenant: Tenant,
    tier: Tier,
    sampling: Sampling,
    prompts: list[list[int]],
    most: list[int],
    layout: Layout = PLAIN,
    restrictions: Restrictions | None = None,
) -> Iterator[Generate]:
    """What workers are sent for each prompt."""
    is_endless = request.ignore_eos and not layout.grammar
    text, target = model.text, model.target
    has_own_tokens = target.owns_model or target.model_tokenizer
    framing = [text.special_tokens[role] for role in FRAMING_ROLES if role in text.special_tokens]
    for prompt, max_tokens in zip(prompts, most, strict=True):
        yield Generate(
            tenant=tenant,
            target=target,
            prompt=pack_tokens(prompt),
            tier=tier,
            slo=slo_of(request, model),
            workflow=request.workflow,
            max_tokens=max_tokens,
            open_ended=request.max_tokens is None,
            max_text_bytes=limits.MAX_ANSWER_BYTES // max(8, len(prompts) * request.n),
            sampling=sampling,
            restrictions=restrictions,
            end_tokens=[] if is_endless else text.end_tokens + layout.end_tokens,
            end_texts=[] if is_endless else layout.stop,
            stop_tokens=request.stop_token_ids,
            stop=request.stop,
            includes_stop=request.include_stop_str_in_output,
            continues_text=layout.continues or not request.is_chat,
            top_logprobs=request.top_logprobs,
            score_prompt=request.score_prompt,
            grammar=layout.grammar,
            skip_special_tokens=request.skip_special_tokens,
            markers=list(layout.tokens.values()),
            framing=framing if has_own_tokens else [],
        )
