"""The text that calibrates a fine-tune, and other text that judges the result."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from sublet import limits
from sublet.allocator.cache.layout import CacheLayout
from sublet.cpu_backend.kv import block_bytes
from sublet.cpu_backend.ops import NativeOps
from sublet.deltas import large, prompts
from sublet.deltas.conversations import refusal
from sublet.deltas.feedback import MAX_BAND_COLUMNS, OVERFLOW
from sublet.deltas.records import Conversation, Example, Text
from sublet.engine.cache import cache_layout
from sublet.engine.ops import Ops
from sublet.engine.runner import ModelRunner
from sublet.engine.sampler import sampling_metadata
from sublet.engine.step import Slice, finish
from sublet.errors import InvalidInput
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import Architecture
from sublet.protocol.sampling import Sampling
from sublet.store.artifacts import Artifacts, Progress
from sublet.text.chat import Chat
from sublet.text.config import TextConfig
from sublet.text.encoder import Encoder

SAMPLE_TOKENS = 512  # a longer conversation is cut, so that many are seen
ANSWER_TOKENS = 160  # of a generated answer
BATCH_SAMPLES = 32
TOKENS_PER_INPUT = 8
STAGE_BYTES = 1536 * limits.MIB  # for a batch's cache, or for all the text's activations
HELD_OUT_TOKENS, LARGE_HELD_OUT_TOKENS = 4096, 1024
HELD_OUT_EVERY, MIN_LINES_TO_SPARE = 8, 32  # of a file's conversations
# No token is shorter than a byte, so this bound refuses only a runaway tokenizer.
MAX_TEXT_TOKENS = 2 * limits.MAX_CALIBRATION_LINE_BYTES
SAMPLING = Sampling(temperature=0.8, top_p=0.95)
# For templates that print the date: the same files must give the same bytes on any day.
DATE = datetime(2026, 1, 15, 12)


class Sample(NamedTuple):
    tokens: list[int]
    prompt_tokens: int  # the rest are the answer


class Samples(NamedTuple):
    calibration: list[Sample]
    held_out: list[Sample]


def calibration_tokens(shape: Architecture) -> int:
    """Enough to see how the widest band of inputs vary together, as far as memory allows."""
    wanted = TOKENS_PER_INPUT * min(widest_input(shape), MAX_BAND_COLUMNS)
    return min(wanted, STAGE_BYTES // token_bytes(shape))


def token_bytes(shape: Architecture) -> int:
    """Of one token's activations, in a pass over all the text."""
    hidden = shape.hidden_size
    mixers = (layer.mixer.modules(hidden, shape.names).values() for layer in shape.layers)
    mixed = max(module.start + module.shape[0] for modules in mixers for module in modules)
    # Copies of an expert's input, and the router's scores with their order.
    routing = max((2 * hidden + 4 * experts.count for experts in shape.experts), default=0)
    return 4 * (3 * widest_input(shape) + 2 * mixed + 5 * hidden + routing)


def sample_bytes(shape: Architecture) -> int:
    """Of one sample's cache, while it is answered."""
    layout = cache_layout(shape)
    return (layout.blocks_for(SAMPLE_TOKENS) + 2 * layout.state_blocks) * block_bytes(shape)


def batch_samples(shape: Architecture) -> int:
    return max(min(BATCH_SAMPLES, STAGE_BYTES // sample_bytes(shape)), 1)


def widest_input(shape: Architecture) -> int:
    return max(module.shape[-1] for module in shape.modules().values())


def slices(
    samples: Iterable[Sample], layout: CacheLayout, variant: str | None = None
) -> list[Slice]:
    """One batch that asks for the logits at every position."""
    used, batch = 0, []
    for tokens, _ in samples:
        blocks = list(range(used, used := used + layout.blocks_for(len(tokens))))
        batch.append(Slice(tokens, 0, blocks, variant, scored=tokens))
    return batch


class Sampler:
    """Conversations as tokens. Where one has no answer, the fine-tune writes it."""

    def __init__(self, ops: Ops, model: PackedFile, text: TextConfig, artifacts: Artifacts) -> None:
        self._ops, self._model, self._text = ops, model, text
        self._scratch, self._is_large = artifacts.scratch, model.size_bytes > large.LARGE_BYTES
        self._shape = model.index(Model).architecture
        self._room = min(SAMPLE_TOKENS, self._shape.max_positions)
        self._encoder = Encoder(artifacts.path(text.tokenizer))
        self._end_tokens = set(text.end_tokens)
        self._seeds = itertools.count()

    def collect(self, lines: list[tuple[int, Example]], progress: Progress) -> Samples:
        """Without a file's `lines`, or enough of them to spare, the built-in prompts serve."""
        calibration: Iterator[Sample] = itertools.cycle(self._built_in(prompts.CALIBRATION))
        held_out = self._built_in(prompts.HELD_OUT)
        if len(lines) >= MIN_LINES_TO_SPARE:
            spared = min(len(lines) // HELD_OUT_EVERY, BATCH_SAMPLES)
            held_out, lines = itertools.starmap(self._from_line, lines[:spared]), lines[spared:]
        if lines:
            calibration = itertools.starmap(self._from_line, lines)
        wanted = calibration_tokens(self._shape)
        taken: list[Sample] = []
        while (count := sum(len(sample.tokens) for sample in taken)) < wanted:
            progress(0.8 * count / wanted)
            if not (batch := self._answered(_take(calibration, wanted - count))):
                break
            taken += batch
        wanted = LARGE_HELD_OUT_TOKENS if self._is_large else HELD_OUT_TOKENS
        return Samples(taken, self._answered(_take(held_out, wanted)))

    @cached_property
    def _author(self) -> tuple[Ops, PackedFile]:
        if self._is_large:
            return NativeOps(rounds=True), large.rough_copy(self._model, self._scratch)
        return self._ops, self._model

    def _built_in(self, questions: list[str]) -> Iterator[Sample]:
        for question, system in zip(questions, itertools.cycle(_system_prompts()), strict=False):
            user = [{"role": "user", "content": question}]
            try:
                yield self._encode(system + user)
            except InvalidInput:  # some templates refuse a system message
                yield self._encode(user)

    def _from_line(self, number: int, example: Example) -> Sample:
        try:
            return self._from_text(example) if isinstance(example, Text) else self._encode(example)
        except InvalidInput as error:
            raise refusal(f"cannot be used. {error.message.removesuffix('.')}", number) from None

    def _from_text(self, text: Text) -> Sample:
        """Control tokens count, as trainers' text is often a chat that has been rendered."""
        tokens = self._tokens(text.prompt + text.completion, framed=True)
        start = max(len(self._tokens(text.prompt, framed=True)), 1)
        if not tokens:
            raise InvalidInput("The tokenizer gives it no tokens.")
        return self._fitted(tokens[:start], tokens[start:])

    def _encode(self, messages: Conversation) -> Sample:
        answer = []
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            *messages, last = messages
            answer = self._tokens(last["content"], framed=False, plain=True)
        if self._text.templates:
            chat = Chat(messages, now=DATE)
            tokens, layout = self._encoder.encode_chat(chat, self._text, MAX_TEXT_TOKENS)
            prompt = self._checked(tokens)
            self._end_tokens.update(layout.end_tokens)
        else:
            text = "".join(f"{message['content']}\n\n" for message in messages)
            prompt = self._tokens(text, framed=True, plain=True)
        if not prompt:
            raise InvalidInput("The model's chat template gives an empty prompt.")
        return self._fitted(prompt, answer)

    def _fitted(self, prompt: list[int], answer: list[int]) -> Sample:
        if len(prompt) > 2 * (end := max(self._room // 3, 1)):
            prompt = prompt[:end] + prompt[-end:]
        return Sample((prompt + answer)[: self._room], len(prompt))

    def _tokens(self, text: str, *, framed: bool, plain: bool = False) -> list[int]:
        return self._checked(
            self._encoder.encode(text, MAX_TEXT_TOKENS, framed=framed, plain=plain)
        )

    def _checked(self, tokens: list[int] | None) -> list[int]:
        if tokens is None or max(tokens, default=0) >= self._shape.vocab_size:
            raise InvalidInput("The tokenizer gives tokens that the model has no room for.")
        return tokens

    def _answered(self, samples: list[Sample]) -> list[Sample]:
        step = batch_samples(self._shape)
        batches = (samples[at : at + step] for at in range(0, len(samples), step))
        return [sample for batch in batches for sample in self._answered_together(batch)]

    def _answered_together(self, samples: list[Sample]) -> list[Sample]:
        samples = [Sample(list(tokens), prompt) for tokens, prompt in samples]
        layout = cache_layout(self._shape)
        each = layout.blocks_for(self._room) + 2 * layout.state_blocks
        running = [
            (sample, list(range(at * each, (at + 1) * each)), next(self._seeds))
            for at, sample in enumerate(samples)
            if len(sample.tokens) == sample.prompt_tokens
        ]
        if not running:
            return samples
        engine = ModelRunner(*self._author, each * len(samples), {})
        while running:
            results = finish(
                engine.run([_next_slice(*one, layout.state_blocks) for one in running])
            )
            for (sample, _, _), result in zip(running, results, strict=True):
                if not result.finite:
                    raise InvalidInput(OVERFLOW)
                sample.tokens.extend(result.tokens)
            running = [one for one in running if not self._has_ended(one[0])]
        return samples

    def _has_ended(self, sample: Sample) -> bool:
        longest = min(sample.prompt_tokens + ANSWER_TOKENS, self._room)
        return len(sample.tokens) >= longest or sample.tokens[-1] in self._end_tokens


def _system_prompts() -> list[Conversation]:
    return [[], [], *([{"role": "system", "content": content}] for content in prompts.SYSTEM)]


def _take(samples: Iterator[Sample], tokens: int) -> list[Sample]:
    """A batch that, once answered, has about this many tokens or fewer."""
    batch = []
    for sample in samples:
        batch.append(sample)
        tokens -= len(sample.tokens) + ANSWER_TOKENS * (len(sample.tokens) == sample.prompt_tokens)
        if tokens <= 0 or len(batch) == BATCH_SAMPLES:
            break
    return batch


def _next_slice(sample: Sample, blocks: list[int], seed: int, state_blocks: int) -> Slice:
    """The first of the blocks are two states, which the steps write in turn."""
    tokens, prompt_tokens = sample
    start = 0 if len(tokens) == prompt_tokens else len(tokens) - 1
    states = {
        at: blocks[at % 2 * state_blocks :][:state_blocks] for at in (start, len(tokens)) if at
    }
    draw = sampling_metadata(SAMPLING, seed, tokens, [])
    return Slice(tokens[start:], start, blocks[2 * state_blocks :], draw=draw, states=states)
