"""What a backbone or a version knows about text. It is stored as JSON on its row."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from sublet.errors import DamagedArtifact

FORMAT_VERSION = 1
TOKEN_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class SamplingChoices(msgspec.Struct, kw_only=True):
    """The fields of `Sampling` that a call may set, and a generation config may set for it."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None

    def chosen(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in SamplingChoices.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class TaskConfig(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model that generates nothing reads its inputs, and what its outputs mean."""

    name: Literal["embed", "classify"]
    labels: list[str] = []
    activation: Literal["softmax", "sigmoid", "none"] = "none"
    reads_last: bool = False  # it is a decoder that is pooled at its last token
    pad_token: int | None = None  # which never counts as that last token
    has_token_types: bool = False
    prompts: dict[str, str] = {}  # sentence-transformers', by name
    default_prompt: str | None = None  # one of those names
    pools_prompt: bool = True
    # If texts go through the chat template: whether a content is a string or a list of parts.
    message_format: Literal["flat", "structured"] | None = None
    template_kwargs: dict[str, Any] = {}
    truncate_tokens: int | None = None  # for calls that do not say
    truncation_side: Literal["left", "right"] = "right"


class TextConfig(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    tokenizer: str  # the digest of an artifact; see `detokenizer.TokenizerIndex`
    size_bytes: int  # of that artifact
    templates: dict[str, str] = {}  # chat templates, by transformers' names: "default", "tool_use"
    special_tokens: dict[str, str] = {}  # a template's variables, such as "bos_token"
    end_tokens: list[int] = []
    model_type: str | None = None  # config.json's, on which a tokenizer's settings depend
    sampling: dict[str, int | float] = {}  # `SamplingChoices`, for calls that leave them out
    task: TaskConfig | None = None  # None for a language model, and for an early embedding model

    def checked(self) -> Self:
        """For those who use it. Listing a model needs no check."""
        if self.format > FORMAT_VERSION:
            raise DamagedArtifact(
                f"This model's text settings have format {self.format}: it needs a newer Sublet."
            )
        return self
