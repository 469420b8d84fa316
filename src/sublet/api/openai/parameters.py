"""The parameters that the routes share."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.api.common.slo import SloFields, WorkflowFields
from sublet.api.openai.fields import Fields
from sublet.api.openai.structured import Choice, StructuredOutputs, only_one
from sublet.errors import InvalidInput
from sublet.platform.calls.requests import Request
from sublet.protocol.slo import Tier, Workflow
from sublet.text.chat import Constraint
from sublet.text.config import SamplingChoices

RANDOM_SEED = NO_LIMIT = -1  # to llama.cpp and its clients

# These cannot change an answer.
HARMLESS = {
    *("user", "metadata", "store", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    "parallel_tool_calls",  # without tools
    "max_tool_calls",  # of built-in tools
    "client_metadata",  # Codex's
    *("request_id", "guided_decoding_backend"),  # vLLM's
    "cache_prompt",  # llama.cpp's
    "keep_alive",  # Ollama's
    "usage",  # OpenRouter's
}
# The values, besides null, with which a parameter that we lack asks for nothing. For any that is
# not listed, they are [] and {}.
NEUTRAL: dict[str, list[Any]] = {
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "n": [1],
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "background": [False],
    "truncation": ["disabled"],
    "logprobs": [False],
    "top_logprobs": [0],
    "web_search_options": [],
    # vLLM's
    "add_generation_prompt": [True],
    "add_special_tokens": [True],
    "continue_final_message": [False],
    "early_stopping": [False],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "priority": [0],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "spaces_between_special_tokens": [True, False],  # it has no effect on a tokenizer.json
    "use_beam_search": [False],
    # llama.cpp's
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "mirostat": [0],
    "n_probs": [0],
    "repeat_penalty": [1],
    "tfs_z": [1],
    "timings_per_token": [False],
    "typical_p": [1],
    "xtc_probability": [0],
}
# A chat's template writes its own special tokens, so there vLLM's default is to add none.
NEUTRAL_IN_CHATS = NEUTRAL | {"add_special_tokens": [False]}

ServiceTier = Literal[Tier, "auto", "scale", "fast"]
# Any other spelling is the default tier.
TIER_OF: dict[ServiceTier | None, Tier] = {
    "priority": "priority",
    "fast": "priority",
    "flex": "flex",
}

MaxTokens = Annotated[int, Meta(ge=NO_LIMIT, lt=1 << 31)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
TokenText = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
StopTokens = Annotated[list[TokenId], Meta(max_length=limits.MAX_STOP_TOKENS)]
BadWords = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_CHARS)]],
    Meta(max_length=limits.MAX_BAD_WORDS),
]
Biases = dict[TokenText, Annotated[float, Meta(ge=-100, le=100)]]
Metadata = Annotated[
    dict[
        Annotated[str, Meta(max_length=limits.MAX_METADATA_KEY_CHARS)],
        Annotated[str, Meta(max_length=limits.MAX_METADATA_VALUE_CHARS)],
    ],
    Meta(max_length=limits.MAX_METADATA_PAIRS),
]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's, which guidellm always sends
    include_obfuscation: bool | None = None  # padding, which we never send


class CallBody(SamplingChoices, Fields, kw_only=True):
    harmless: ClassVar = HARMLESS
    neutral: ClassVar = NEUTRAL

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    logit_bias: Annotated[Biases, Meta(max_length=limits.MAX_LOGIT_BIASES)] | None = None
    stop_token_ids: StopTokens | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    bad_words: BadWords | None = None
    allowed_token_ids: list[TokenId] | None = None
    truncate_prompt_tokens: MaxTokens | None = None
    truncation_side: Literal["left", "right"] | None = None
    skip_special_tokens: bool | None = None
    service_tier: ServiceTier | None = None
    slo: SloFields | None = None
    workflow: WorkflowFields | None = None

    def _request(self, id: str, max_tokens: int | None, **fields: Any) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens is 1 or more, or -1 for as many as fit."
            raise InvalidInput(message, param="truncate_prompt_tokens")
        return Request(
            id=id,
            model=self.model,
            max_tokens=None if max_tokens == NO_LIMIT else max_tokens,
            min_tokens=self.min_tokens or 0,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            sampling=self.chosen(),
            seed=None if self.seed == RANDOM_SEED else self.seed,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            allowed_token_ids=self.allowed_token_ids or None,
            bad_words=self.bad_words or [],
            stop=[stop for stop in stops if stop],
            stop_token_ids=self.stop_token_ids or [],
            include_stop_str_in_output=bool(self.include_stop_str_in_output),
            ignore_eos=bool(self.ignore_eos),
            skip_special_tokens=self.skip_special_tokens,
            **scheduling(self.service_tier, self.slo, self.workflow),
            **fields,
        )


class ChoicesBody(CallBody, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] | None = None
    max_completion_tokens: MaxTokens | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Choice | None = None
    guided_grammar: str | None = None

    @property
    def alternatives(self) -> int | None:
        """How many come with the log-probability of each token. None if that is not asked for."""
        raise NotImplementedError

    def _constraint(self, of_format: Constraint | None) -> Constraint | None:
        guided = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        given = (self.structured_outputs or StructuredOutputs()).constraints("structured_outputs.")
        given += StructuredOutputs(*guided).constraints("guided_")
        return only_one([of_format, *given] if of_format else given)

    def _request(self, id: str, max_tokens: int | None, **fields: Any) -> Request:
        newer = self.max_completion_tokens
        tops = [top for top in (self.alternatives, self.prompt_logprobs) if top is not None]
        return super()._request(
            id,
            max_tokens if newer is None else newer,
            n=self.n or 1,
            add_special_tokens=self.add_special_tokens,
            top_logprobs=max(tops, default=None),  # the reply cuts each list to its own length
            **fields,
        )


def scheduling(
    tier: ServiceTier | None, slo: SloFields | None, workflow: WorkflowFields | None
) -> dict[str, Any]:
    """The fields of a `Request` that say when it must run."""
    return {
        "tier": TIER_OF.get(tier, "default"),
        "slo": slo.chosen() if slo else {},
        "workflow": Workflow(workflow.id, workflow.deadline_ms) if workflow else None,
    }
