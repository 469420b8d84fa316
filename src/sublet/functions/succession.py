"""What a new version takes from the live one, and what it owes to that one's callers."""

import contextlib

import msgspec

from sublet.errors import DamagedArtifact, InvalidInput
from sublet.functions import options
from sublet.functions.backbones import Backbone
from sublet.functions.options import Contents, Declared, Options, Resolved
from sublet.functions.releases import Built, Version
from sublet.functions.specs import FunctionSpec, TaskName
from sublet.loader.graphs import Graph
from sublet.loader.packed import PackedFile
from sublet.store.artifacts import Artifacts
from sublet.text.config import TextConfig
from sublet_client.folders import examples

MODELS = {"generate": "a language model", "embed": "an embedding model", "classify": "a classifier"}


def resolve(
    spec: FunctionSpec, contents: Contents, live: Version | None, artifacts: Artifacts | None = None
) -> Resolved:
    """`artifacts` has the pooling of a version from before options were stored."""
    if live is None:
        return options.resolve(spec, contents, Options(), Declared())
    chosen = live.chosen()
    if artifacts and live.options is None and live.kind == "embedding":
        with contextlib.suppress(DamagedArtifact):  # which this deploy may be meant to repair
            used = PackedFile.open(artifacts.path(live.digest)).index(Graph).readout
            chosen = msgspec.structs.replace(
                chosen, pooling=used.pooling, normalize=used.normalizes
            )
    return options.resolve(spec, contents, chosen, live.declared or Declared())


def repeats(live: Version, built: Built, backbone: Backbone | None) -> bool:
    """Whether the build has made the live version again."""
    return (
        (live.kind, live.digest, live.chosen()) == (built.kind, built.digest, built.options)
        and live.backbone == (backbone.name if backbone else None)
        and live.context_tokens == built.context_tokens
        and _with_task(msgspec.json.decode(live.text, type=TextConfig), built.text) == built.text
    )


def _with_task(text: TextConfig, built: TextConfig) -> TextConfig:
    """An early embedding model was stored with none, and is the same unless it has prompts."""
    is_plain = text.task is None and built.task and not any(built.task.prompts.values())
    return msgspec.structs.replace(text, task=built.task) if is_plain else text


def check_task(live: Version | None, task: TaskName) -> None:
    if live and live.task != task:
        raise _refusal(live, f"is {MODELS[live.task]}, and this is {MODELS[task]}", "every call")


def check_calls(live: Version | None, text: TextConfig, dimensions: int | None) -> None:
    """Refuse a model of the same task that still could not answer as the live one does."""
    if live is None:
        return
    before = msgspec.json.decode(live.text, type=TextConfig)
    if before.task and text.task and before.task.labels != text.task.labels:
        theirs, ours = (examples(one.labels) for one in (before.task, text.task))
        labels = f"has the labels {theirs}, and this has {ours}"
        raise _refusal(live, labels, "every caller that reads probs by their order")
    if dimensions != live.dimensions:
        sizes = f"has {live.dimensions} dimensions, and this has {dimensions}"
        raise _refusal(live, sizes, "every comparison with its vectors")
    if live.task == "generate" and before.templates and not text.templates:
        raise _refusal(live, "has a chat template, and this has none", "every chat")


def _refusal(live: Version, difference: str, victims: str) -> InvalidInput:
    return InvalidInput(
        f"{live.name}@{live.number} {difference}, so {victims} would fail. Deploy it under another "
        "name, or give --force to replace it all the same.",
        param="force",
        code="task_changed",
    )
