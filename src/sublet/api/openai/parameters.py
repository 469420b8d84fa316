"""The parameters that the routes share, and what is done about those that we lack."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.api.common.bodies import convert
from sublet.api.common.slo import SloFields, WorkflowFields
from sublet.errors import InvalidInput
from sublet.loader.files import NAME_CHARS_SHOWN
from sublet.platform.calls.requests import Request
from sublet.protocol.slo import Tier, Workflow
from sublet.text.config import SamplingChoices

# These cannot change an answer. The last has no effect without tools.
HARMLESS = {
    "user",
    "metadata",
    "store",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "parallel_tool_calls",
}
# The values, besides null, with which a parameter that we lack asks for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "background": [False],
    "truncation": ["disabled"],
    "top_logprobs": [0],
}
UNKNOWN_KIND = re.compile(r"Invalid enum value ('\w{1,64}')")

ServiceTier = Literal[Tier, "auto", "scale", "fast"]
# Any other spelling is the default tier.
TIER_OF: dict[ServiceTier | None, Tier] = {
    "priority": "priority",
    "fast": "priority",
    "flex": "flex",
}

MaxTokens = Annotated[int, Meta(ge=0, lt=1 << 31)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
TokenText = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")]
Biases = dict[TokenText, Annotated[float, Meta(ge=-100, le=100)]]
Metadata = Annotated[
    dict[
        Annotated[str, Meta(max_length=limits.MAX_METADATA_KEY_CHARS)],
        Annotated[str, Meta(max_length=limits.MAX_METADATA_VALUE_CHARS)],
    ],
    Meta(max_length=limits.MAX_METADATA_PAIRS),
]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's, which guidellm always sends
    include_obfuscation: bool | None = None  # padding, which we never send


class CallBody(SamplingChoices, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    logit_bias: Annotated[Biases, Meta(max_length=limits.MAX_LOGIT_BIASES)] | None = None
    ignore_eos: bool | None = None
    service_tier: ServiceTier | None = None
    slo: SloFields | None = None
    workflow: WorkflowFields | None = None

    def _request(self, id: str, max_tokens: int | None, **fields: Any) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Request(
            id=id,
            model=self.model,
            max_tokens=max_tokens,
            sampling=self.chosen(),
            seed=self.seed,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            stop=[stop for stop in stops if stop],
            ignore_eos=bool(self.ignore_eos),
            **scheduling(self.service_tier, self.slo, self.workflow),
            **fields,
        )


class ChoicesBody(CallBody, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] | None = None
    max_completion_tokens: MaxTokens | None = None

    def _request(self, id: str, max_tokens: int | None, **fields: Any) -> Request:
        newer = self.max_completion_tokens
        return super()._request(id, max_tokens if newer is None else newer, n=self.n or 1, **fields)


Body = TypeVar("Body", bound=msgspec.Struct)


def scheduling(
    tier: ServiceTier | None, slo: SloFields | None, workflow: WorkflowFields | None
) -> dict[str, Any]:
    """The fields of a `Request` that say when it must run."""
    return {
        "tier": TIER_OF.get(tier, "default"),
        "slo": slo.chosen() if slo else {},
        "workflow": Workflow(workflow.id, workflow.deadline_ms) if workflow else None,
    }


def to_body(fields: dict[str, Any], type: type[Body]) -> Body:
    for name, value in fields.items():
        known = name in type.__struct_fields__ or name in HARMLESS
        if not known and value is not None and value not in NEUTRAL.get(name, ()):
            raise unsupported(name[:NAME_CHARS_SHOWN])
    try:
        return convert(fields, type)
    except InvalidInput as error:
        # An image, or a built-in tool, is no mistake at OpenAI.
        if (error.param or "").endswith("].type") and (kind := UNKNOWN_KIND.match(error.message)):
            message = f"Sublet takes only text and functions, and {error.param} is {kind[1]}."
            raise InvalidInput(message, param=error.param, code="unsupported_parameter") from None
        raise


def unsupported(param: str) -> InvalidInput:
    message = f"Sublet does not support the parameter {param!r}. Leave it out."
    return InvalidInput(message, param=param, code="unsupported_parameter")
