"""From prompts to tokens and back, for callers. No model runs, so nothing is charged."""

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.routing import Model
from sublet.platform.calls import inputs
from sublet.platform.calls.prompts import check_tokens
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request, truncation_of
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.text.chat import Chat
from sublet.text.prompt_tasks import EncodeTexts


class ModelTokenizer:
    """A model's tokenizer, in its caller's own process."""

    def __init__(self, services: Services, tenant_id: str, model: Model) -> None:
        self.model, self._prompts, self._tenant_id = model, services.prompts, tenant_id

    async def encode(self, request: Request) -> list[int]:
        """What a call would read for its one chat or text, even if the context is too short."""
        [prompt], model, most = request.prompts, self.model, limits.MAX_PROMPT_TOKENS
        opened, truncation = request.add_special_tokens, truncation_of(request, model)
        if model.task != "generate" and opened is not False:
            is_chat = isinstance(prompt, Chat)
            given = inputs.Inputs(
                param="messages" if is_chat else "prompt",
                texts=[] if is_chat else [str(prompt)],
                messages=prompt.messages if isinstance(prompt, Chat) else [],
                kept_tokens=request.truncate_prompt_tokens,
                truncation_side=request.truncation_side,
            )
            [read] = await inputs.encode(self._prompts, self._tenant_id, model, given, most)
            return read.tokens
        if isinstance(prompt, Chat):
            how = most, bool(opened), truncation
            tokens, _ = await self._prompts.encode_chat(self._tenant_id, model, prompt, *how)
        else:
            task = EncodeTexts(
                texts=[str(prompt)],
                max_tokens=most,
                max_total_tokens=most,
                opened=opened is not False,
                truncation=truncation,
            )
            [tokens] = await self._prompts.ask(
                self._tenant_id, model, lambda own: own.encode_all(task)
            )
        if tokens is None:
            message = f"A prompt may have {most:,} tokens. Send it in parts."
            param = "messages" if request.is_chat else "prompt"
            raise InvalidInput(message, param=param, code="max_tokens_per_request")
        return tokens

    async def decode(self, tokens: list[int]) -> str:
        if self.model.target.embeds:  # whose tokenizer is stored without its decoder
            message = "An encoder's tokens cannot be decoded. /tokenize has return_token_strs."
            raise InvalidInput(message, param="model")
        check_tokens(self.model, tokens, "tokens")
        return await self._prompts.ask(self._tenant_id, self.model, lambda own: own.decode(tokens))

    async def names(self, tokens: list[int]) -> list[str]:
        return await self._prompts.ask(self._tenant_id, self.model, lambda own: own.names(tokens))


async def tokenizer_of(
    services: Services, caller: Caller, name: str, record: CallRecord
) -> ModelTokenizer:
    model = await services.resolve(caller, name, record.user or record.id)
    record.version, record.backbone = model.version, model.backbone or ""
    record.metadata = None  # it explains a bill, and a free call must not fill the disk with it
    await services.fetch(caller.tenant.id, model.text.tokenizer)
    return ModelTokenizer(services, caller.tenant.id, model)
