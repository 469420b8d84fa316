"""The whole replies of calls, for /openapi.json. A test holds the real ones to these."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from sublet.api.openai.chat import ToolCall
from sublet.api.openai.responses import Item
from sublet.api.openai.tools import Effort, Mode
from sublet.protocol.slo import Tier


class ServingReport(Struct):
    """How the call was served. The x-sublet- headers have the same."""

    cold: bool
    queue_ms: float
    load_ms: float
    prefill_ms: float
    slo_met: bool | None
    version: int | UnsetType = UNSET  # of a function
    affordable_tokens: int | UnsetType = UNSET  # if the balance limited the answer


class Served(Struct):
    model: str
    service_tier: Tier
    sublet: ServingReport


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class ChatUsage(Usage):
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int] | None


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[ScoredToken]
    refusal: None


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class RankedToken(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]  # each by the tokens' ids


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Served):
    id: str
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: ChatUsage
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Served):
    id: str
    object: Literal["text_completion"]
    created: int
    choices: list[CompletionChoice]
    usage: Usage


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Served):
    object: Literal["list"]
    data: list[Embedding]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Score(Struct):
    index: int
    object: Literal["score"]
    score: float


class Ranked(Struct):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] | UnsetType = UNSET


class Judged(Served):
    id: str
    object: Literal["list"]
    created: int
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Classifications(Judged):
    data: list[Classification]


class Scores(Judged):
    data: list[Score]


class Ranking(Judged):
    results: list[Ranked]


class OutputItem(Item, kw_only=True):
    id: str
    status: Literal["completed", "incomplete"]


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Response(Served):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], str] | None
    error: None
    access_programs: None
    output: list[OutputItem]
    usage: ResponseUsage
    store: bool
    # The rest repeats the request.
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    metadata: dict[str, str]
    tools: list[dict[str, Any]]  # without those that were left out
    tool_choice: Mode | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[Literal["format", "verbosity"], Any]
    reasoning: dict[Literal["effort", "summary"], Effort | None]
    truncation: Literal["disabled"]
