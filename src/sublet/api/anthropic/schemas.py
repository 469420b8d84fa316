"""The replies, as /docs describes them."""

from typing import Literal

from msgspec import Struct

from sublet.api.anthropic.content import Text, Thought, ToolUse
from sublet.api.openai.schemas import ServingReport


class OutputDetails(Struct):
    thinking_tokens: int


class Usage(Struct):
    input_tokens: int  # that were not cached
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: OutputDetails
    service_tier: Literal["priority", "standard", "batch"]


class Answer(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Thought | Text | ToolUse]
    stop_reason: Literal[
        "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
    ]
    stop_sequence: str | None
    usage: Usage
    sublet: ServingReport


class TokenCount(Struct):
    input_tokens: int
