"""The texts of a call for embeddings or scores as tokens, checked against the model."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.routing import Model
from sublet.platform.calls.prompts import Prompts, check_tokens, check_total, too_long
from sublet.text.chat import Message
from sublet.text.encoder import Encoder, Framing
from sublet.text.prompt_tasks import EncodeInputs, Input, Truncation
from sublet_client.folders import quoted

WINDOW = -1
KeptTokens = Annotated[int, Meta(ge=WINDOW, lt=1 << 31)]


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    param: str  # the route's name for the texts
    texts: list[str] = []
    queries: list[str] = []  # these make pairs: one for all the texts, or one for each
    tokens: list[list[int]] = []  # this and the next are in place of those
    messages: list[Message] = []
    prompt_name: str | None = None
    kept_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_query_tokens: int | None = None
    max_text_tokens: int | None = None

    def __len__(self) -> int:
        return len(self.texts) or len(self.tokens) or 1

    def name(self, index: int) -> str:
        if self.messages:
            return "the conversation"
        return f"{self.param}[{index}]{' with its query' if self.queries else ''}"


def check_kept(tokens: object) -> None:
    if tokens == 0:
        message = "truncate_prompt_tokens is 1 or more, or -1 for as many as fit."
        raise InvalidInput(message, param="truncate_prompt_tokens")


async def encode(
    prompts: Prompts, tenant_id: str, model: Model, inputs: Inputs, max_tokens: int = 0
) -> list[Input]:
    """`max_tokens` is for texts that no model will read, in place of its context."""
    truncation = _truncation(model, inputs)
    if inputs.messages and not model.text.templates:
        message = f"The model {model.name!r} has no chat template. Send input instead."
        raise InvalidInput(message, param="messages")
    if inputs.tokens:
        framing = await prompts.ask(tenant_id, model, Encoder.framing)
        encoded = _from_tokens(model, inputs, framing, truncation)
    else:
        order = EncodeInputs(
            text=model.text,
            texts=inputs.texts,
            queries=inputs.queries,
            messages=inputs.messages,
            prompt=_prompt(model, inputs.prompt_name),
            max_tokens=max_tokens or model.context_tokens,
            max_total_tokens=limits.MAX_EMBEDDING_TOKENS,
            truncation=truncation,
            max_query_tokens=inputs.max_query_tokens,
            max_text_tokens=inputs.max_text_tokens,
        )
        encoded = await prompts.ask(tenant_id, model, lambda own: own.encode_inputs(order))
    checked = [_checked(model, inputs, *each, truncation) for each in enumerate(encoded)]
    check_total([input.tokens for input in checked], limits.MAX_EMBEDDING_TOKENS, "input")
    return checked


def _truncation(model: Model, inputs: Inputs) -> Truncation | None:
    if (kept := inputs.kept_tokens or model.reading.truncate_tokens) is None:
        return None
    kept = model.context_tokens if kept == WINDOW else min(kept, model.context_tokens)
    return Truncation(kept, inputs.truncation_side or model.reading.truncation_side)


def _prompt(model: Model, name: str | None) -> str:
    task = model.reading
    if name is not None and name not in task.prompts:
        known = quoted(task.prompts) or "none"
        message = f"The model {model.name!r} has no prompt {quoted([name])}. It has {known}."
        raise InvalidInput(message, param="prompt_name")
    name = task.default_prompt if name is None else name
    return "" if name is None else task.prompts[name]


def _from_tokens(
    model: Model, inputs: Inputs, framing: Framing, truncation: Truncation | None
) -> list[Input | None]:
    """Another tokenizer's ids would give vectors too, and only their framing tells them apart."""
    head, tail = framing
    cure = "Send text."
    if inputs.prompt_name is not None:
        raise InvalidInput(f"Token ids get no prompt. {cure}", param="prompt_name")
    if model.task == "embed":
        cure += (
            " LangChain's OpenAIEmbeddings does so when it is given "
            "check_embedding_ctx_length=False, and otherwise sends OpenAI's token ids."
        )
        if not head + tail:
            cause = (
                "This model's tokenizer frames no text, so its ids cannot be told from another's."
            )
            raise InvalidInput(f"{cause} {cure}", param="input")
    encoded: list[Input | None] = []
    for index, tokens in enumerate(inputs.tokens):
        end = len(tokens) - len(tail)
        if tokens[: len(head)] != head or tokens[end:] != tail:
            shape = ", ".join(map(str, [*head[:4], "...", *tail[-4:]]))
            cause = f"input[{index}] is not from this model's tokenizer, which gives [{shape}]."
            raise InvalidInput(f"{cause} {cure}", param="input")
        if truncation and len(head + tail) < truncation.tokens < len(tokens):
            tokens = head + truncation.cut(tokens[len(head) : end], len(head + tail)) + tail
        most = truncation.tokens if truncation else model.context_tokens
        encoded.append(Input(tokens) if len(tokens) <= most else None)
    return encoded


def _checked(
    model: Model, inputs: Inputs, index: int, input: Input | None, truncation: Truncation | None
) -> Input:
    name, param = inputs.name(index), inputs.param
    if input is None and truncation:
        raise InvalidInput(
            f"{name} cannot be cut to {truncation.tokens:,} tokens: it is far too long, or the "
            "tokens that frame it leave no room.",
            param="truncate_prompt_tokens",
        )
    if input is None:
        cause = (
            f"{name} is longer. Shorten it, or have it cut: send truncate_prompt_tokens as -1, or "
            "deploy the function with --truncate-prompt-tokens -1"
        )
        raise too_long(model, cause, param)
    if not input.tokens:
        raise InvalidInput(f"{name} is empty.", param=param)
    check_tokens(model, input.tokens, param)
    # transformers reads a classifier's last token that is not padding, and none sees later ones.
    while len(input.tokens) > 1 and input.tokens[-1] == model.reading.pad_token:
        input.tokens.pop()
    return input
