"""A tenant's commands for its functions."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from sublet_client import builds
from sublet_client.builds import Preset
from sublet_client.cli import output
from sublet_client.cli.options import Json, Newest, Since, past_s
from sublet_client.cli.progress import progress
from sublet_client.errors import InvalidInput
from sublet_client.folders import Pooling, ProblemType
from sublet_client.rest import RestClient, as_operator, as_tenant, given, item_path
from sublet_client.sizes import format_size

PATH = "/v1/functions"
COLUMNS = ("name", "version", "kind", "backbone", "state", "isolated", "size_bytes")
VERSION_COLUMNS = (
    "version",
    "live",
    "traffic_percent",
    "state",
    "kind",
    "backbone",
    "isolated",
    "size_bytes",
    "created_at",
    "labels",
)
STATS_COLUMNS = (
    *("version", "traffic_percent", "calls", "refused", "failed"),
    *("ttft_p50_ms", "ttft_p95_ms", "slo_attainment", "cost"),
)
BUILD_COLUMNS = ("id", "name", "status", "stage", "version", "created_at", "cause")
SHARE = re.compile(r"([0-9]{1,9})=([0-9]{1,3})%?")
DEPLOY_FIELDS = ("name", "version", "kind", "status", "size_bytes")
# The REST field of each option that carries over.
RESETS = {
    "keep-alive": "keep_alive_s",
    "max-kl": "max_kl",
    **{name: name for name in ("backbone", "isolated", "slo", "compression", "calibration")},
    **{name: name for name in ("pooling", "normalize")},
    "problem-type": "problem_type",
    "truncate-prompt-tokens": "truncate_prompt_tokens",
}
SLO_RESETS = {
    f"slo-{field.replace('_', '-')}": field
    for field in ("ttft_ms", "tbt_ms", "deadline_ms", "strict")
}

app = typer.Typer(name="function", help="List, inspect, release and delete your functions.")
builds_app = typer.Typer(name="build", help="List and cancel builds.")

Due = Annotated[float | None, Option(metavar="MS", help="For calls that set no such SLO.")]
OfBackbones = Annotated[bool, Option("--backbones", help="As the operator, those of backbones.")]


def deploy(
    source: Annotated[str, Argument(help="A local folder, a hub id or an s3:// prefix.")],
    name: Annotated[str, Option(help="The function: what calls give as their model.")],
    backbone: Annotated[
        str | None, Option(help="What it was trained on. An adapter needs it only if several fit.")
    ] = None,
    compression: Annotated[
        Literal[Preset, "none"] | None, Option(help="For a full fine-tune.  [default: balanced]")
    ] = None,
    max_kl: Annotated[
        float | None, Option(metavar="NATS", help="Fail if compressing loses more a token.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE.jsonl", help="Chats like those that it will answer.")
    ] = None,
    pooling: Annotated[
        Pooling | None, Option(help="For an embedding model.  [default: its own]")
    ] = None,
    normalize: Annotated[
        bool | None, Option("--normalize/--no-normalize", help="Its vectors, to length 1.")
    ] = None,
    problem_type: Annotated[
        ProblemType | None,
        Option(
            metavar="TYPE",
            help="A classifier's, where no config.json says: single_label_classification, "
            "multi_label_classification or regression.",
        ),
    ] = None,
    truncate_prompt_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Cut texts to classify, rank or embed. -1 is the model's window."),
    ] = None,
    isolated: Annotated[
        bool | None, Option("--isolated/--no-isolated", help="Run it in its own process.")
    ] = None,
    keep_alive: Annotated[
        float | None, Option(metavar="SECONDS", help="How long it stays warm after a call.")
    ] = None,
    slo_ttft_ms: Due = None,
    slo_tbt_ms: Due = None,
    slo_deadline_ms: Due = None,
    slo_strict: Annotated[
        bool | None,
        Option("--slo-strict/--no-slo-strict", help="Refuse calls rather than start them late."),
    ] = None,
    reset: Annotated[
        list[str] | None,
        Option(metavar="OPTION", help="Give one its default, such as slo or keep-alive; or all."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Even if it has no effect, or breaks the function's calls.")
    ] = False,
    promote: Annotated[
        bool, Option("--promote/--no-promote", help="Or only calls to NAME@VERSION reach it.")
    ] = True,
    label: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Such as commit=4f1c; repeat it for more."),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="N|all", help="How many versions to keep, from now on.")
    ] = None,
    hf_token: Annotated[
        str | None,
        Option(envvar="SUBLET_HF_TOKEN", help="For a private hub repository. It is not kept."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Deploy a new version of a function.

    The source holds an adapter, a full fine-tune, a whole model, a classifier or an embedding
    model. Options that you leave out carry over from the live version.
    """
    slo = given(ttft_ms=slo_ttft_ms, tbt_ms=slo_tbt_ms, deadline_ms=slo_deadline_ms)
    fields = _resets(reset or [], slo | given(strict=slo_strict))
    fields |= given(name=name, backbone=backbone, compression=compression, max_kl=max_kl)
    fields |= given(isolated=isolated, keep_alive_s=keep_alive, force=force or None)
    fields |= given(pooling=pooling, normalize=normalize, problem_type=problem_type)
    fields |= given(truncate_prompt_tokens=truncate_prompt_tokens)
    fields |= given(promote=None if promote else False, labels=_labels(label) if label else None)
    fields |= {} if keep is None else {"keep_versions": _count(keep)}
    with progress(name) as on_progress:
        built = builds.build(as_tenant(), PATH, source, fields, on_progress, hf_token, calibration)
    result = {field: built[field] for field in DEPLOY_FIELDS}
    result |= given(report=built["report"], hint=built["hint"])
    result |= given(live=None if built["live"] else False, unchanged=built["unchanged"] or None)
    result |= given(removed=built["removed"] or None)
    result |= given(carried_over=built["carried_over"] or None)
    output.result(result, as_json, _summary(built))


@app.command("list")
def list_all(as_json: Json = False) -> None:
    """List your functions, each with its live version."""
    output.table(list(as_tenant().items(PATH)), COLUMNS, as_json)


@app.command()
def show(name: str, as_json: Json = False) -> None:
    """Show a function, whether it is cold or warm, and its versions."""
    function = as_tenant().get(item_path(PATH, name))
    if as_json:
        output.result(function, as_json)
        return
    versions, slo, report = (function.pop(field) for field in ("versions", "slo", "report"))
    function |= {f"slo_{name}": value for name, value in slo.items()}
    options, hint = function.pop("options"), function.pop("hint")
    shown = ("max_kl", "pooling", "normalize", "problem_type", "truncate_prompt_tokens")
    function |= given(**{name: options.get(name) for name in shown})
    if report:
        function["compression"] = _quality(report)
    output.result(function | given(hint=hint), as_json)
    print()
    output.table(versions, VERSION_COLUMNS, as_json)
    for version in versions:
        if version["hint"] and version["hint"] != hint:
            print(output.plain(f"{name}@{version['version']}: {version['hint']}"))


@app.command()
def promote(name: str, version: int, as_json: Json = False) -> None:
    """Make a version the live one, with all the traffic."""
    path = f"{item_path(PATH, name)}/promote"
    function = as_tenant().call("POST", path, json={"version": version})
    output.result(function, as_json, f"{name}@{version} is live.")


@app.command()
def split(
    name: str,
    shares: Annotated[list[str], Argument(metavar="VERSION=PERCENT...", help="Like 1=80 2=20.")],
    as_json: Json = False,
) -> None:
    """Divide the traffic among versions. Calls with one `user` reach one version."""
    percents: dict[int, int] = {}
    for share in " ".join(shares).replace(",", " ").split():
        if not (found := SHARE.fullmatch(share)) or int(found[1]) in percents:
            raise InvalidInput(
                f"Give each version once, with a whole percent, like 2=20: {share!r}."
            )
        percents[int(found[1])] = int(found[2])
    function = as_tenant().call("POST", f"{item_path(PATH, name)}/split", json={"split": percents})
    parts = (f"{name}@{number} takes {percent}%" for number, percent in percents.items())
    output.result(function, as_json, f"{', '.join(parts)}.")


@app.command()
def stats(name: str, since: Since = None, as_json: Json = False) -> None:
    """Set the versions side by side, by default over the last 24 hours."""
    found = as_tenant().get(f"{item_path(PATH, name)}/stats", since=past_s(since))
    output.table(found["data"], STATS_COLUMNS, as_json)


@app.command("keep")
def keep_versions(
    name: str, count: Annotated[str, Argument(metavar="N|all")], as_json: Json = False
) -> None:
    """Keep only the newest versions, and any that takes traffic: now, and after each deploy."""
    fields = {"keep_versions": _count(count)}
    function = as_tenant().call("PATCH", item_path(PATH, name), json=fields)
    output.result(function, as_json, f"{name} has {len(function['versions'])} version(s).")


@app.command()
def rollback(
    name: str,
    to: Annotated[int | None, Option(metavar="VERSION", help="Else the one live before.")] = None,
    as_json: Json = False,
) -> None:
    """Undo the last release: end a split, or make an earlier version the live one."""
    function = as_tenant().call("POST", f"{item_path(PATH, name)}/rollback", json={"version": to})
    output.result(function, as_json, f"{name}@{function['version']} is live.")


@app.command()
def delete(name: Annotated[str, Argument(metavar="NAME[@VERSION]")], as_json: Json = False) -> None:
    """Delete a function, or one old version. Running calls finish."""
    function, at, version = name.partition("@")
    if at and not version.isdecimal():
        raise InvalidInput(f"A version is a number, as in {function}@2.")
    path = item_path(PATH, function) + (f"/versions/{version}" if at else "")
    output.result(as_tenant().call("DELETE", path), as_json, f"Deleted {name}.")


@builds_app.command("list")
def list_builds(backbones: OfBackbones = False, limit: Newest = 100, as_json: Json = False) -> None:
    """List the last week's builds, newest first."""
    found = list(itertools.islice(_builds(backbones)[1], limit))
    causes = [build | {"cause": (build["error"] or {}).get("message")} for build in found]
    output.table(found if as_json else causes, BUILD_COLUMNS, as_json)


@builds_app.command()
def cancel(id: str, backbones: OfBackbones = False, as_json: Json = False) -> None:
    """Stop a build. What is live stays so."""
    server, found = _builds(backbones)
    if (build := next((each for each in found if each["id"] == id), None)) is None:
        raise InvalidInput(f"There is no build {id!r}.")
    output.result(server.call("POST", f"{build['status_url']}/cancel"), as_json, f"Cancelled {id}.")


def _builds(of_backbones: bool) -> tuple[RestClient, Iterator[dict[str, Any]]]:
    server, root = (as_operator(), "/admin") if of_backbones else (as_tenant(), "/v1")
    return server, server.items(f"{root}/builds", "id")


def _labels(pairs: list[str]) -> dict[str, str]:
    if bare := [pair for pair in pairs if "=" not in pair]:
        raise InvalidInput(f"A label is written KEY=VALUE, not {bare[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs)


def _count(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise InvalidInput(f"Keep 1 or more versions, or all, not {text!r}.")
    return None if text == "all" else int(text)


def _resets(options: list[str], slo: dict[str, Any]) -> dict[str, Any]:
    """The fields that give options their defaults, with those of the SLO that are named."""
    known = [*RESETS, *SLO_RESETS, "all"]
    if unknown := [option for option in options if option not in known]:
        raise InvalidInput(f"--reset takes one of {', '.join(known)}, not {unknown[0]!r}.")
    fields: dict[str, Any] = {RESETS[name]: None for name in RESETS if {name, "all"} & {*options}}
    cleared = [SLO_RESETS[name] for name in SLO_RESETS if name in options or "slo" in fields]
    return fields | given(slo=dict.fromkeys(cleared) | slo or None)


def _summary(built: dict[str, Any]) -> str:
    name, size = built["name"], format_size(built["size_bytes"])
    what = f"a {built['kind']} of {size} on {built['backbone']}"
    if built["kind"] == "model":
        what = f"a whole model of {size}"
    elif built["kind"] == "embedding":
        what = f"an embedding model of {size}"
    elif built["kind"] == "classifier":
        what = f"a classifier of {size}"
    version = f"{name}@{built['version']}"
    first = f'{version} is live: {what}. Call it as model "{name}".'
    if built["unchanged"]:
        first = f"{version} is live, and has these files and options already. There is no new one."
    elif not built["live"]:
        first = f'{version} is ready: {what}. Only calls to model "{version}" reach it.'
    lines = [
        first,
        built["removed"] and f"Removed old versions: {', '.join(map(str, built['removed']))}.",
        built["report"] and f"Compression: {_quality(built['report'])}.",
        built["carried_over"] and f"Carried over: {', '.join(built['carried_over'])}.",
        built["hint"],
    ]
    return "\n".join(filter(None, lines))


def _quality(report: dict[str, Any]) -> str:
    return (
        f"{report['preset']}, {report['ratio']:.1f} times smaller, KL {report['kl']:.4f}, top-1 "
        f"agreement {report['top1_agreement']:.1%} on {report['held_out_tokens']:,} held-out tokens"
    )
