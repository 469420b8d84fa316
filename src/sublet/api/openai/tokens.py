"""/tokenize and /detokenize, as vLLM has them."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field

from sublet import limits
from sublet.api.openai.chat import ChatBody, Message
from sublet.api.openai.fields import Fields
from sublet.api.openai.parameters import HARMLESS, TokenId
from sublet.errors import InvalidInput
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request
from sublet.platform.calls.tokens import tokenizer_of
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller


class TokenizeBody(ChatBody, kw_only=True):
    """Any chat's body, or one with a `prompt` in place of `messages`."""

    messages: Annotated[list[Message], Meta(max_length=limits.MAX_MESSAGES)] = field(
        default_factory=list
    )
    prompt: str | None = None
    return_token_strs: bool | None = None

    def to_request(self, id: str) -> Request:
        if bool(self.messages) == (self.prompt is not None):
            raise InvalidInput("Send either prompt or messages.", param="prompt")
        if self.prompt is None:
            return super().to_request(id)
        return self._request(id, self.max_tokens, prompts=[self.prompt])


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeBody(Struct, Fields):
    harmless: ClassVar = HARMLESS

    model: str
    tokens: list[TokenId]


class Detokenized(Struct):
    prompt: str


async def tokenize(
    services: Services, caller: Caller, body: TokenizeBody, record: CallRecord
) -> Tokenized:
    request = body.to_request(record.id)
    tokenizer = await tokenizer_of(services, caller, body.model, record)
    tokens = await tokenizer.encode(request)
    names = await tokenizer.names(tokens) if body.return_token_strs else None
    return Tokenized(len(tokens), tokenizer.model.context_tokens, tokens, names)


async def detokenize(
    services: Services, caller: Caller, body: DetokenizeBody, record: CallRecord
) -> Detokenized:
    tokenizer = await tokenizer_of(services, caller, body.model, record)
    return Detokenized(await tokenizer.decode(body.tokens))
