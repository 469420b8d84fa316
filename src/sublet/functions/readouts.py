"""Which of an ONNX graph's outputs becomes a text's vector, and by what pooling."""

import tempfile
from pathlib import Path

from sublet.errors import InvalidInput, SubletError
from sublet.functions import matching
from sublet.functions.options import Declared, Resolved
from sublet.loader import files, graphs
from sublet.loader.graphs import Readout, Recipe
from sublet_client import model_names

TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
# Neither is trained to tell texts apart: a classifier's or a language model's head, and BERT's.
UNFIT_OUTPUTS = ("logits", "pooler_output")
RECIPE_PATHS = {files.MODULES: files.MODULES, files.POOLING_CONFIG: "1_Pooling/config.json"}


def choose(
    folder: Path, ranks: dict[str, int], recipe: Recipe, resolved: Resolved, scratch: Path
) -> tuple[Readout, Declared]:
    """A vector that the graph has pooled is preferred, unless the options name a pooling."""
    options, base = resolved.options, matching.base_model(folder)
    fit = [name for name in ranks if name not in UNFIT_OUTPUTS]
    fit.sort(key=lambda name: name not in ("sentence_embedding", *TOKEN_OUTPUTS))
    of_tokens = [name for name in fit if ranks[name] != 2]
    pooled = [name for name in fit if ranks[name] == 2 and ("embed" in name or not of_tokens)]
    if pooled and not options.pooling:
        output, pooling = pooled[0], None
    elif of_tokens:
        recipe = _completed(recipe, base, resolved, scratch)
        output, pooling = of_tokens[0], options.pooling or recipe.pooling
    elif pooled:
        raise InvalidInput(
            "The graph pools its output itself, and takes no pooling.", param="pooling"
        )
    else:
        raise InvalidInput(
            f"The graph's outputs are {files.quoted(ranks)}, so it is no embedding model."
        )
    declared = Declared(base_model=base, pooling=recipe.pooling, normalize=recipe.normalizes)
    for option in resolved.carried & {"pooling", "normalize"}:
        own, kept = getattr(declared, option), getattr(options, option)
        if own not in (None, kept, getattr(resolved.overruled, option)):
            message = f"This model's files ask for {option} {own}, and the live version has {kept}."
            raise InvalidInput(message, param=option)
    normalizes = recipe.normalizes if options.normalize is None else options.normalize
    return Readout(output, pooling, normalizes is not False), declared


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
            normalizes = theirs.normalizes if recipe.normalizes is None else recipe.normalizes
            obstacle = theirs.obstacle and f"It is exported from {repository}. {theirs.obstacle}"
            recipe = recipe._replace(
                pooling=theirs.pooling, obstacle=obstacle, normalizes=normalizes
            )
            unknown = f"Nor has {repository}, which it was exported from"
        except SubletError as error:
            unknown = f"It was exported from {repository}. {error.message.rstrip('.')}"
    if chosen or recipe.pooling:
        return recipe
    if recipe.obstacle:
        raise InvalidInput(
            f"{recipe.obstacle}. Export the whole model, so that the graph gives "
            "sentence_embedding, or choose a plain pooling with --pooling."
        )
    raise InvalidInput(
        f"The export has no 1_Pooling/config.json. {unknown}. Give the pooling that its model card "
        "names: --pooling mean, cls, last or max.",
        param="pooling",
        code="pooling_unknown",
    )


def _fetch_recipe(repository: str, scratch: Path) -> Recipe:
    from sublet.loader import hub  # here, as most processes never need its 7 MB

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        hub.fetch_settings(repository, RECIPE_PATHS, Path(folder))
        return graphs.read_recipe(Path(folder))
