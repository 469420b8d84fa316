"""The names by which files refer to a model: hub ids, their mirrors and twins, and paths."""

import re

MAX_NAME_CHARS = 256  # the end of a path is what counts
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+?)--([^/]+)(?:/snapshots(?:/[^/]+)?)?$")
# A folder inside a model's own, such as a revision's or a format's.
INNER_FOLDER = re.compile(r"\.?|main|master|hf|model|weights|snapshots|v?\d+|[0-9a-f]{7,64}")
# What the name of a quantised or converted copy adds to the original's.
COPY_SUFFIX = re.compile(
    r"[-_.](unsloth|bnb|bitsandbytes|gptq|awq|hqq|mlx|hf|quantized|dynamic|block|sharded"
    r"|safetensors|\d+[-_]?bits?|(int|nf|fp|bf|nvfp|mxfp)\d+|w\d+a\d+|g\d+|\d+g)$"
)
WORD = re.compile(r"[^\W\d_]+|\d+")
SIZE = re.compile(r"\d[bm](?![a-z\d])")
CHECKPOINT = re.compile(r"(checkpoint|global_step)[-_]\d+$|merged")
TUNING_WORDS = {"instruct", "chat", "it", "base", "pt"}


def shorten(reference: str) -> str:
    """A hub id without its revision, or the id that a path in the hub's cache stands for.

    Of any other path, the model's own folder.
    """
    path = _path(reference)
    if cached := HUB_CACHE.search(path):
        return f"{cached[1]}/{cached[2]}"
    if HUB_ID.fullmatch(repository := path.partition("@")[0]):
        return repository
    folders = path.split("/")
    return next((f for f in reversed(folders) if not INNER_FOLDER.fullmatch(f)), folders[-1])


def hub_id(reference: str) -> str | None:
    name = shorten(reference)
    return name if HUB_ID.fullmatch(name) else None


def closeness(reference: str, model: str) -> int:
    """3 for the same id, 2 for a mirror or a folder, 1 for a quantised twin, 0 for another."""
    one, other = shorten(reference).lower(), shorten(model).lower()
    if one == other:
        return 3
    if one.rpartition("/")[2] == other.rpartition("/")[2]:
        return 2
    return int(not _spellings(one).isdisjoint(_spellings(other)))


def is_telling(reference: str, models: list[str]) -> bool:
    """Whether it names a particular model, as a path like /data/base does not."""
    path = _path(reference).lower()
    ending = "/".join(path.split("/")[-2:])
    if hub_id(reference) or SIZE.search(f"{shorten(path)} {ending}") or CHECKPOINT.search(ending):
        return True
    return any(_untuned(reference) & _untuned(model) for model in models)


def _path(reference: str) -> str:
    return reference[-MAX_NAME_CHARS:].strip().replace("\\", "/").rstrip("/")


def _spellings(name: str) -> set[tuple[str, ...]]:
    """Its words, with its owner's and without: a folder may be called owner_name."""
    while suffix := COPY_SUFFIX.search(name):
        name = name[: suffix.start()]
    spellings = (name, name.rpartition("/")[2].removeprefix("meta-"))  # as Llama's once began
    return {tuple(WORD.findall(spelling)) for spelling in spellings} - {()}


def _untuned(reference: str) -> set[tuple[str, ...]]:
    """What a base model and its instruction-tuned sibling have in common."""
    spellings = _spellings(shorten(reference).lower())
    return {tuple(word for word in words if word not in TUNING_WORDS) for words in spellings} - {()}
