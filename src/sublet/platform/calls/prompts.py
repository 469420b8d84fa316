"""A call's prompts as tokens. The work is done off the event loop, and tenants take turns."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast
from weakref import WeakValueDictionary

import msgspec

from sublet import limits
from sublet.errors import DamagedArtifact, InvalidInput, Unavailable
from sublet.functions import routing
from sublet.functions.routing import Model
from sublet.store.artifacts import Artifacts
from sublet.store.database import Database
from sublet.text import chat_prompt
from sublet.text.chat import Chat
from sublet.text.encoder import Encoder
from sublet.text.grammar import Checker
from sublet.text.templates import Renderer
from sublet.text.tool_formats import PLAIN, Layout

PRELOAD_EVERY_S = 1.0
# Saving a backbone's tokenizer again can change its steps, but in the same way for everybody.
# So a few copies serve most of the functions that bring one.
PRELOADED_OF_FUNCTIONS = 3
THREADS = 32  # each serves one tenant, and mostly waits for a confined process

Prompt = Chat | str | list[int]
Inputs = list[str] | list[list[int]]  # of a call for embeddings
Encoded = tuple[list[int] | None, Layout]  # no tokens if they are too many
Result = TypeVar("Result")


class Prompts:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._shared_renderer = Renderer()
        self._checker = Checker()
        self._renderers: dict[str, tuple[Renderer, asyncio.TimerHandle]] = {}  # by tenant id
        self._encoders: OrderedDict[str, asyncio.Future[Encoder]] = OrderedDict()
        self._of_backbones: set[str] = set()  # tokenizers' digests
        self._threads = ThreadPoolExecutor(THREADS, "prompts")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def prepare(
        self, tenant_id: str, model: Model, prompts: list[Prompt]
    ) -> tuple[list[list[int]], Layout]:
        """Each prompt's tokens, and the answers' layout, which only a chat has."""
        encoded, layout = [], PLAIN
        for prompt in prompts:
            tokens = prompt if isinstance(prompt, list) else None
            if not isinstance(prompt, list):
                tokens, layout = await self._encode(tenant_id, model, prompt)
            encoded.append(
                _checked(model, tokens, "messages" if isinstance(prompt, Chat) else "prompt")
            )
        return encoded, layout

    async def prepare_inputs(self, tenant_id: str, model: Model, inputs: Inputs) -> list[list[int]]:
        encoded = cast(list[list[int] | None], inputs)
        if isinstance(inputs[0], str):
            encoded = await self._encode_all(tenant_id, model, inputs)
        texts = []
        for index, tokens in enumerate(encoded):
            if tokens is None or len(tokens) > model.context_tokens:
                raise too_long(model, f"input[{index}] is longer. Shorten or split it", "input")
            if not tokens or not inputs[index]:
                raise InvalidInput(f"input[{index}] is empty.", param="input")
            texts.append(tokens)
        if (total := sum(map(len, texts))) > limits.MAX_EMBEDDING_TOKENS:
            raise InvalidInput(
                f"The inputs have {total:,} tokens, and a call may have "
                f"{limits.MAX_EMBEDDING_TOKENS:,}. Send fewer at a time.",
                param="input",
                code="max_tokens_per_request",
            )
        for tokens in texts:
            check_tokens(model, tokens, "input")
        return texts

    async def _encode_all(
        self, tenant_id: str, model: Model, texts: list[str]
    ) -> list[list[int] | None]:
        """Many texts in one turn, unchecked. One that is too long has no tokens."""
        async with self._turns.setdefault(tenant_id, asyncio.Lock()):
            encoder, most = await self._encoder(model.text.tokenizer), model.context_tokens
            return await self._in_thread(lambda: encoder.encode_all(texts, most, framed=True))

    async def preload(self, database: Database) -> None:
        """Keep spare places filled, so that a function's first call finds its tokenizer loaded."""
        while True:
            with contextlib.suppress(Unavailable):
                await self._fill(*await database.read(routing.tokenizers))
            await asyncio.sleep(PRELOAD_EVERY_S)

    async def _fill(self, of_backbones: list[str], of_functions: list[str]) -> None:
        self._of_backbones = set(of_backbones)
        for deleted in self._encoders.keys() - {*of_backbones, *of_functions}:
            del self._encoders[deleted]
        for digest in of_backbones + of_functions[:PRELOADED_OF_FUNCTIONS]:
            has_room = len(self._rivals(digest)) < limits.MAX_LOADED_TOKENIZERS
            if has_room and digest not in self._encoders:
                with contextlib.suppress(DamagedArtifact, OSError, Unavailable):  # callers are told
                    await self._encoder(digest)

    def _rivals(self, digest: str) -> list[str]:
        """Backbones' tokenizers have places of their own, which no function's can take."""
        is_shared = digest in self._of_backbones
        return [other for other in self._encoders if (other in self._of_backbones) == is_shared]

    async def _encoder(self, digest: str) -> Encoder:
        """One that leaves the cache ends when the last call that uses it is done with it."""
        if digest not in self._encoders:
            self._encoders[digest] = self._in_thread(lambda: Encoder(self._artifacts.path(digest)))
            for oldest in self._rivals(digest)[: -limits.MAX_LOADED_TOKENIZERS]:
                del self._encoders[oldest]
        self._encoders.move_to_end(digest)
        try:
            return await asyncio.shield(self._encoders[digest])
        except Exception:
            self._encoders.pop(digest, None)
            raise

    async def _renderer(self, tenant_id: str, model: Model, chat: Chat) -> Renderer:
        """What could run long gets its tenant's own process, which lasts for the keep-alive."""
        shared = model.backbone_text.templates if model.backbone_text else {}
        is_small = len(msgspec.json.encode(chat)) <= limits.MAX_SHARED_CHAT_BYTES
        if is_small and chat_prompt.template_of(chat, model.text) in shared.values():
            return self._shared_renderer
        renderer = self._take_renderer(tenant_id) or await self._in_thread(Renderer)
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(model.target.keep_alive_s, self._take_renderer, tenant_id)
        self._renderers[tenant_id] = renderer, expiry
        if len(self._renderers) > limits.MAX_TENANT_RENDERERS:
            self._take_renderer(next(iter(self._renderers)))
        return renderer

    def _take_renderer(self, tenant_id: str) -> Renderer | None:
        if tenant_id not in self._renderers:
            return None
        renderer, expiry = self._renderers.pop(tenant_id)
        expiry.cancel()
        return renderer

    async def _encode(self, tenant_id: str, model: Model, prompt: Chat | str) -> Encoded:
        if isinstance(prompt, Chat) and not model.text.templates:
            raise InvalidInput(
                f"The model {model.name!r} has no chat template. Call /completions, or deploy it "
                "with a chat_template.jinja.",
                param="model",
            )
        if model.backbone_text:
            self._of_backbones.add(model.backbone_text.tokenizer)
        async with self._turns.setdefault(tenant_id, asyncio.Lock()):
            encoder, most = await self._encoder(model.text.tokenizer), model.context_tokens
            if isinstance(prompt, str):
                return await self._in_thread(
                    lambda: (encoder.encode(prompt, most, framed=True), PLAIN)
                )
            renderer = await self._renderer(tenant_id, model, prompt)
            return await self._in_thread(
                lambda: self._encode_chat(renderer, encoder, model, prompt)
            )

    def _encode_chat(
        self, renderer: Renderer, encoder: Encoder, model: Model, chat: Chat
    ) -> Encoded:
        text, layout = chat_prompt.render(chat, model.text, renderer, encoder)
        if layout.grammar:
            grammar = self._checker.check(layout.grammar, chat)
            layout = msgspec.structs.replace(layout, grammar=grammar)
        return encoder.encode(text, model.context_tokens, framed=False), layout

    def _in_thread(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)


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
