"""A call's prompts as tokens, checked against the model."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.routing import Model
from sublet.platform.calls.encoders import Encoders
from sublet.store.artifacts import Artifacts
from sublet.store.database import Database
from sublet.text.chat import Chat
from sublet.text.encoder import Encoded, Encoder
from sublet.text.layout import PLAIN, Layout
from sublet.text.prompt_tasks import EncodeTexts, Truncation

Prompt = Chat | str | list[int]
Result = TypeVar("Result")


class Prompts:
    def __init__(self, artifacts: Artifacts) -> None:
        self._encoders = Encoders(artifacts)

    async def preload(self, database: Database) -> None:
        await self._encoders.preload(database)

    async def prepare(
        self,
        tenant_id: str,
        model: Model,
        prompts: list[Prompt],
        opened: bool | None = None,
        truncation: Truncation | None = None,
    ) -> tuple[list[list[int]], Layout]:
        """Each prompt's tokens, and the answers' layout, which only a chat has. It comes alone.

        Unless `opened` says otherwise, a text gets the tokenizer's start token and a chat does not.
        """
        if isinstance(chat := prompts[0], Chat):
            how = model.context_tokens, bool(opened), truncation
            tokens, layout = await self.encode_chat(tenant_id, model, chat, *how)
            return [_checked(model, tokens, "messages")], layout
        most = max(limits.MAX_PROMPT_TOKENS, model.context_tokens)
        encoded = await self._encode(
            tenant_id, model, prompts, most, opened is not False, truncation
        )
        checked = [_checked(model, tokens, "prompt") for tokens in encoded]
        check_total(checked, most, "prompt")
        return checked, PLAIN

    async def ask(self, tenant_id: str, model: Model, work: Callable[[Encoder], Result]) -> Result:
        """Other work for the model's tokenizer, in the tenant's process."""
        return await self._encoders.run(tenant_id, model, work)

    async def encode_chat(
        self,
        tenant_id: str,
        model: Model,
        chat: Chat,
        most: int,
        opened: bool,
        truncation: Truncation | None,
    ) -> Encoded:
        if not model.text.templates:
            raise InvalidInput(
                f"The model {model.name!r} has no chat template. Call /completions, or deploy it "
                "with a chat_template.jinja.",
                param="model",
            )
        return await self._encoders.run(
            tenant_id,
            model,
            lambda own: own.encode_chat(chat, model.text, most, opened, truncation),
        )

    async def _encode(
        self,
        tenant_id: str,
        model: Model,
        prompts: Sequence[Prompt],
        most: int,
        opened: bool,
        truncation: Truncation | None,
    ) -> Sequence[list[int] | None]:
        """All are text or all are tokens. They end early where they pass a limit."""
        if not (texts := [prompt for prompt in prompts if isinstance(prompt, str)]):
            given = [prompt for prompt in prompts if isinstance(prompt, list)]
            return list(map(truncation.cut, given)) if truncation else given
        task = EncodeTexts(
            texts=texts,
            max_tokens=model.context_tokens,
            max_total_tokens=most,
            opened=opened,
            truncation=truncation,
        )
        return await self._encoders.run(tenant_id, model, lambda own: own.encode_all(task))


def check_total(texts: list[list[int]], most: int, param: str) -> None:
    if sum(map(len, texts)) > most:
        message = f"The {param}s of a call may have {most:,} tokens together. Send fewer at a time."
        raise InvalidInput(message, param=param, code="max_tokens_per_request")


def _checked(model: Model, tokens: list[int] | None, param: str) -> list[int]:
    """At least one token, all of them the model's, and no more than its context holds."""
    if tokens is None or len(tokens) > model.context_tokens:
        raise too_long(model, "the prompt alone is longer. Shorten it", param)
    if not tokens:
        raise InvalidInput("The prompt is empty.", param=param)
    check_tokens(model, tokens, param)
    return tokens


def check_tokens(model: Model, tokens: list[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            last = model.vocab_size - 1
            message = f"{param} has the token {token}, and this model's are 0 to {last}."
            raise InvalidInput(message, param=param)


def too_long(model: Model, cause: str, param: str) -> InvalidInput:
    # Client libraries recognise this error by its first words.
    message = f"This model's maximum context length is {model.context_tokens} tokens, and {cause}."
    return InvalidInput(message, param=param, code="context_length_exceeded")
