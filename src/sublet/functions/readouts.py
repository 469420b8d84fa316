"""Which of a model's outputs becomes a text's vector, by what pooling, and through what head."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from sublet.errors import InvalidInput, SubletError
from sublet.functions import matching
from sublet.functions.options import Declared, Resolved
from sublet.loader.graphs import LOGITS, STATES, VECTOR
from sublet.loader.heads import Head
from sublet.loader.recipes import Recipe, read_recipe
from sublet_client import model_names
from sublet_client.folders import MODULES, POOLING_CONFIG, SENTENCE_MODEL_CONFIG, Pooling, quoted

# Neither is trained to tell texts apart: a classifier's or a language model's head, and BERT's.
UNFIT_OUTPUTS = (LOGITS, "pooler_output")
RECIPE_PATHS = {
    MODULES: MODULES,
    SENTENCE_MODEL_CONFIG: SENTENCE_MODEL_CONFIG,
    POOLING_CONFIG: "1_Pooling/config.json",
}


class Choice(NamedTuple):
    output: str
    pooling: Pooling | None  # None if the graph has pooled it
    head: Head
    recipe: Recipe
    declared: Declared = Declared()


def of_states(folder: Path, recipe: Recipe, resolved: Resolved) -> Choice:
    """For a checkpoint that gives a state for each token, and leaves the rest to its modules."""
    if recipe.obstacle:
        raise InvalidInput(
            f"{recipe.obstacle}. Export the whole model to ONNX, so that the graph gives {VECTOR}."
        )
    if not (pooling := resolved.options.pooling or recipe.pooling):
        raise _unknown_pooling("The folder has no 1_Pooling/config.json")
    return _choice(folder, STATES, pooling, recipe, resolved, has_layers=True)


def of_export(
    folder: Path, ranks: dict[str, int], recipe: Recipe, resolved: Resolved, scratch: Path
) -> Choice:
    """A vector that the graph has pooled is preferred, unless the options name a pooling."""
    if resolved.task == "classify" and not recipe.pooling:
        if ranks.get(LOGITS) != 2:
            raise InvalidInput(
                f"The graph's outputs are {quoted(ranks)}, and a classifier gives {LOGITS} "
                "for each text. Export it for text-classification."
            )
        return Choice(LOGITS, None, Head(), recipe)
    chosen = resolved.options.pooling
    fit = [name for name in ranks if name not in UNFIT_OUTPUTS]
    fit.sort(key=lambda name: name not in (VECTOR, STATES, "token_embeddings"))
    of_tokens = [name for name in fit if ranks[name] != 2]
    pooled = [name for name in fit if ranks[name] == 2 and ("embed" in name or not of_tokens)]
    skips_prompt = not recipe.pools_prompt and any((recipe.model.prompts or {}).values())
    if pooled and not chosen and not skips_prompt:
        return _choice(folder, pooled[0], None, recipe, resolved, has_layers=False)
    if of_tokens:
        recipe = _completed(recipe, matching.base_model(folder), resolved, scratch)
        pooling = chosen or recipe.pooling
        return _choice(folder, of_tokens[0], pooling, recipe, resolved, has_layers=not chosen)
    if pooled and chosen:
        message = "The graph pools its output itself, and takes no pooling."
        raise InvalidInput(message, param="pooling")
    if pooled:
        raise InvalidInput(
            "The graph pools every token, and this model must leave out its prompt's. Deploy its "
            "safetensors instead."
        )
    raise InvalidInput(f"The graph's outputs are {quoted(ranks)}, so it is no embedding model.")


def _choice(
    folder: Path,
    output: str,
    pooling: Pooling | None,
    recipe: Recipe,
    resolved: Resolved,
    has_layers: bool,
) -> Choice:
    base, asked = matching.base_model(folder), resolved.options.normalize
    declared = Declared(base_model=base, pooling=recipe.pooling, normalize=recipe.normalizes)
    normalizes = recipe.normalizes is not False if asked is None else asked
    head = Head(recipe.layers(folder) if has_layers else (), normalizes, recipe.model.truncate_dim)
    return Choice(output, pooling, head, recipe, declared)


def _completed(recipe: Recipe, base: str | None, resolved: Resolved, scratch: Path) -> Recipe:
    """With the pooling of the model that it was exported from, if it has none of its own."""
    chosen, repository = resolved.options.pooling, base and model_names.hub_id(base)
    is_vouched = chosen and (
        "pooling" not in resolved.carried or base == resolved.overruled.base_model
    )
    unknown = "It names no model on the hub that it was exported from"
    if repository and not (recipe.pooling or recipe.obstacle or is_vouched):
        try:
            theirs = _fetch_recipe(repository, scratch)
            recipe = recipe._replace(
                pooling=theirs.pooling,
                obstacle=theirs.obstacle and f"It is exported from {repository}. {theirs.obstacle}",
                normalizes=theirs.normalizes if recipe.normalizes is None else recipe.normalizes,
                model=recipe.model if recipe.model.prompts else theirs.model,
                pools_prompt=theirs.pools_prompt,
            )
            unknown = f"Nor has {repository}, which it was exported from"
        except SubletError as error:
            unknown = f"It was exported from {repository}. {error.message.rstrip('.')}"
    if chosen or recipe.pooling:
        return recipe
    if recipe.obstacle:
        raise InvalidInput(
            f"{recipe.obstacle}. Export the whole model, so that the graph gives "
            f"{VECTOR}, or choose a plain pooling with --pooling."
        )
    raise _unknown_pooling(f"The export has no 1_Pooling/config.json. {unknown}")


def _unknown_pooling(cause: str) -> InvalidInput:
    return InvalidInput(
        f"{cause}. Give the pooling that its model card names: --pooling mean, cls, last or max.",
        param="pooling",
        code="pooling_unknown",
    )


def _fetch_recipe(repository: str, scratch: Path) -> Recipe:
    from sublet.loader import hub  # here, as most processes never need its 7 MB

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        hub.fetch_settings(repository, RECIPE_PATHS, Path(folder))
        return read_recipe(Path(folder))
