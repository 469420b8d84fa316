"""The head of a decoder that classifies or embeds, be that an adapter or a whole model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from sublet.deltas import lora_files
from sublet.errors import InvalidInput
from sublet.functions import pipeline, readouts, tasks
from sublet.functions.options import Resolved
from sublet.functions.readouts import Choice
from sublet.functions.tasks import Described
from sublet.loader import files, recipes
from sublet.loader.checkpoint import SCORE_TENSOR, Checkpoint
from sublet.loader.config import refuse_own_code
from sublet.loader.encoders import Tensors
from sublet.loader.graphs import STATES
from sublet.loader.heads import Head, Layer
from sublet.loader.matrix import Floats
from sublet.loader.models import EMBED_TENSOR, HEAD_TENSOR
from sublet.loader.packed import Count, PackedFile
from sublet.loader.recipes import Recipe
from sublet.models.spec import Architecture
from sublet.store.artifacts import Artifacts
from sublet.text import tokenizer_build
from sublet.text.config import TextConfig
from sublet_client.folders import MODEL_CONFIG, SENTENCE_CONFIG


class Padding(Struct):
    pad_token_id: int | None = None


class Padded(Padding):
    text_config: Padding | None = None


class LogitScore(Struct):
    """sentence-transformers' module, for a language model that answers yes or no."""

    true_token_id: Count
    false_token_id: Count | None = None


class DecoderHead(NamedTuple):
    choice: Choice
    dimensions: int
    described: Described
    skips_padding: bool

    def text(
        self, folder: Path, text: TextConfig, resolved: Resolved, artifacts: Artifacts
    ) -> TextConfig:
        """With its task."""
        task = replace(self.described.task, reads_last=self.choice.pooling == "last")
        if task.message_format and not text.templates:
            raise InvalidInput(f"{SENTENCE_CONFIG} asks for a chat template. There is none.")
        if self.skips_padding:
            task = replace(task, pad_token=_pad_token(folder, text, resolved, artifacts))
        return replace(text, task=task)


def read(folder: Path, shape: Architecture, resolved: Resolved) -> DecoderHead:
    recipe, is_adapter = recipes.read_recipe(folder), resolved.kind == "lora"
    if recipe.lowercases:
        raise InvalidInput(f"{SENTENCE_CONFIG}: a decoder's do_lower_case is not implemented.")
    has_score = resolved.task == "classify" and not recipe.modules[1:]
    if has_score or recipe.module("LogitScore"):
        weight = (_score if has_score else _logit_score)(folder, shape, recipe, is_adapter)
        choice = Choice(STATES, "last", Head((Layer(weight),)), recipe)
    else:
        if not is_adapter:
            refuse_own_code(files.read_json(folder / MODEL_CONFIG), "AutoModel'", "decoder")
        choice = readouts.of_states(folder, recipe, resolved)
        if choice.pooling not in ("last", "mean"):
            message = f"A decoder is pooled by last or mean, and this one by {choice.pooling}."
            raise InvalidInput(message, param="pooling")
    dimensions = choice.head.width(shape.hidden_size)
    described = tasks.describe(folder, choice, dimensions, resolved)
    return DecoderHead(choice, dimensions, described, has_score)


def _score(folder: Path, shape: Architecture, recipe: Recipe, is_adapter: bool) -> Floats:
    checkpoint = lora_files.open_adapter(folder) if is_adapter else Checkpoint.of_model(folder)
    name = lora_files.score_tensor(checkpoint) if is_adapter else SCORE_TENSOR
    return Tensors(checkpoint).read(name, None, shape.hidden_size)


def _logit_score(folder: Path, shape: Architecture, recipe: Recipe, is_adapter: bool) -> Floats:
    """The logit of yes, less that of no."""
    module = recipe.module("LogitScore")
    assert module
    if is_adapter or shape.logit_cap or recipe.obstacle:
        raise InvalidInput(
            f"{recipe.obstacle or 'LogitScore needs a whole model whose logits have no cap'}."
        )
    path = module.file(folder, MODEL_CONFIG)
    config = files.parse(path.name, files.read_json(path), LogitScore)
    checkpoint = Checkpoint.of_model(folder)
    name = HEAD_TENSOR if HEAD_TENSOR in checkpoint.shapes else EMBED_TENSOR
    tokens = [one for one in (config.true_token_id, config.false_token_id) if one is not None]
    table = (shape.vocab_size, shape.hidden_size)
    if checkpoint.shapes.get(name) != table or max(tokens) >= shape.vocab_size:
        raise InvalidInput(f"{path.name} names a token that the model's head has no row for.")
    rows = checkpoint.read(name)[tokens].astype(np.float32)
    weight: Floats = (rows[:1] - rows[1:].sum(0)) * np.float32(shape.multipliers.logits)
    return weight


def _pad_token(
    folder: Path, text: TextConfig, resolved: Resolved, artifacts: Artifacts
) -> int | None:
    """An adapter is saved without its model's config, where a trainer puts its tokenizer's."""
    config = files.read_optional(folder / MODEL_CONFIG, Padded, {})
    token = (config.text_config or config).pad_token_id
    if token is not None or resolved.kind != "lora" or "pad_token" not in text.special_tokens:
        return token
    with pipeline.tokenizer_limits():
        tokenizer = tokenizer_build.unpack_tokenizer(
            PackedFile.open(artifacts.path(text.tokenizer))
        )
    found: int | None = tokenizer.token_to_id(text.special_tokens["pad_token"])
    return found
