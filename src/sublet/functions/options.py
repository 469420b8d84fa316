"""A version's options: those that its deploy names, and for the rest those of the live version."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from sublet import limits
from sublet.errors import InvalidInput, SubletError
from sublet.functions.specs import Compression, FunctionSpec, Kind, TaskName
from sublet.protocol.slo import Slo
from sublet_client.folders import Pooling, ProblemType

Form = Literal["adapter", "model", "graph"]  # an encoder becomes a graph


class Contents(NamedTuple):
    """Of a folder."""

    form: Form
    task: TaskName


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the tenant chose. Whatever is None is worked out from the files."""

    backbone: str | None = None
    isolated: bool = False
    keep_alive_s: float = limits.DEFAULT_KEEP_ALIVE_S
    slo: Slo = Slo()
    compression: Compression | None = None
    max_kl: float | None = None
    calibration: bool = False  # whether a file came with it
    pooling: Pooling | None = None
    normalize: bool | None = None
    problem_type: ProblemType | None = None
    truncate_prompt_tokens: int | None = None


class Declared(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a version's files said of the things that its options can overrule.

    An option that carries over overrules only the same words: nobody has vouched for others.
    """

    base_model: str | None = None
    pooling: Pooling | None = None
    normalize: bool | None = None
    problem_type: ProblemType | None = None  # which every classifier has
    text_digest: str | None = None  # of its tokenizer and text settings: see adapter_text.py


class Resolved(NamedTuple):
    kind: Kind
    task: TaskName
    options: Options
    carried: frozenset[str]  # the options that the deploy did not name, and that are not default
    overruled: Declared  # by the live version

    def check_carried(self, declared: Declared) -> None:
        """Refuse an option that carried over, if these files ask for something new."""
        for option in self.carried & {"pooling", "normalize", "problem_type"}:
            own, kept = getattr(declared, option), getattr(self.options, option)
            if own not in (None, kept, getattr(self.overruled, option)):
                raise InvalidInput(
                    f"This model's files ask for {option} {own}, and the live version has {kept}.",
                    param=option,
                )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """A refusal of an option that the tenant did not give says where it came from."""
        try:
            yield
        except SubletError as error:
            if error.param in self.carried:
                flag = error.param.removesuffix("_s").replace("_", "-")
                error.message += (
                    f" The option {error.param} carried over from the live version: name it, or "
                    f"drop it with --reset {flag}."
                )
            raise


DEFAULTS: dict[str, Any] = msgspec.to_builtins(Options())
TUNING = ("max_kl", "calibration")
COMPRESSING = ("compression", *TUNING)
FOR_TASKS = {
    "pooling": (("embed",), "embedding models"),
    "normalize": (("embed",), "embedding models"),
    "problem_type": (("classify",), "classifiers"),
    "truncate_prompt_tokens": (("embed", "classify"), "classifiers and embedding models"),
}


def resolve(spec: FunctionSpec, contents: Contents, live: Options, overruled: Declared) -> Resolved:
    """An option that means nothing for these files is refused if named, and otherwise dropped."""
    named = {name: value for name, value in spec.given().items() if name in DEFAULTS}
    values = msgspec.to_builtins(live)
    if named.get("slo"):
        slo = values["slo"] | named["slo"]
        named["slo"] = {field: value for field, value in slo.items() if value is not None}
    values |= {name: DEFAULTS[name] if value is None else value for name, value in named.items()}
    kind, meaningless = _kind(contents, values)
    for name, cause in meaningless.items():
        if name in named and values[name] != DEFAULTS[name]:
            raise InvalidInput(f"The option {name} {cause}.", param=name)
        values[name] = DEFAULTS[name]
    carried = frozenset(name for name in values.keys() - named if values[name] != DEFAULTS[name])
    if "calibration" in carried:
        raise InvalidInput(
            "The live version was calibrated on a file, which is not kept. Send it again with "
            "--calibration, or do without it with --reset calibration.",
            param="calibration",
        )
    return Resolved(kind, contents.task, msgspec.convert(values, Options), carried, overruled)


def _kind(contents: Contents, values: dict[str, Any]) -> tuple[Kind, dict[str, str]]:
    """What the files become, and why each of some options would mean nothing for that."""
    form, task = contents
    causes = {
        name: f"is for {models}. Leave it out"
        for name, (tasks, models) in FOR_TASKS.items()
        if task not in tasks
    }
    if form == "graph":
        cause = "means nothing for an encoder or an ONNX model. Leave it out"
        kind: Kind = "embedding" if task == "embed" else "classifier"
        return kind, causes | dict.fromkeys(("backbone", *COMPRESSING), cause)
    if form == "adapter":
        cause = "is for full fine-tunes, and this is a LoRA adapter. Leave it out"
        return "lora", causes | dict.fromkeys(COMPRESSING, cause)
    if task != "generate" and values["compression"] != "none":
        cause = "is for models that generate text, and this one is served whole. Leave it out"
        return "model", causes | dict.fromkeys(COMPRESSING, cause)
    if values["compression"] == "none":
        cause = "has no effect when compression is 'none'. Leave it out"
        return "model", causes | dict.fromkeys(TUNING, cause)
    if values["backbone"] is None:
        cause = "needs the backbone that was fine-tuned. Name it with --backbone"
        return "model", causes | dict.fromkeys(COMPRESSING, cause)
    return "delta", causes
