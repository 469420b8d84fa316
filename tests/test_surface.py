"""What a release has offered stays: every route, command, flag and setting in surface.txt.

Before a release, `python -m tests.test_surface` adds what is new. It never removes anything.
"""

import re
from pathlib import Path

import typer
from fastapi.routing import iter_route_contexts

import sublet_client
from sublet import settings
from sublet.api.app import create_app
from sublet.cli.main import app

RECORD = Path(__file__).with_name("surface.txt")
SOURCES = [Path(module.__file__).parent for module in (settings, sublet_client)]
# These are read where they are used, and are no fields of Settings.
OTHER_VARIABLES = ("ADMIN_KEY", "API_KEY", "CONFIG", "HF_TOKEN", "METRICS_KEY", "URL")
OTHER_VARIABLES += ("WEBHOOK_SECRET", "WEBHOOK_URL")


def routes():
    for route in iter_route_contexts(create_app(settings.Settings()).routes):
        path = re.sub(r"{[^}]+}", "{}", route.path)  # no client sees a parameter's name
        yield from (f"{path} {method}" for method in route.methods or ["GET"])


def commands(command, words):
    yield words
    for parameter in command.params:
        flags = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{words} {flag}" for flag in flags if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def variables():
    names = {*settings.Settings.__struct_fields__} - {*settings.BASELINES, "worker_addresses"}
    yield from (f"SUBLET_{name.upper()}" for name in names)
    source = "".join(path.read_text() for source in SOURCES for path in source.rglob("*.py"))
    yield from (f"SUBLET_{name}" for name in OTHER_VARIABLES if f'"SUBLET_{name}"' in source)


def offered():
    names = (f"sublet_client.{name}" for name in sublet_client.__all__)
    return {*routes(), *names, *commands(typer.main.get_command(app), "sublet"), *variables()}


def recorded():
    return set(RECORD.read_text().splitlines())


def test_nothing_that_was_released_is_gone():
    assert {"/v1/completions POST", "sublet deploy --name", "SUBLET_PORT"} <= recorded()
    assert sorted(recorded() - offered()) == []


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | offered())))
