"""The manual names only what exists, and has every setting and limit."""

import re
from pathlib import Path

import pytest
import typer

from sublet import limits
from sublet.cli.main import app
from sublet.settings import Settings

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
UNITS = {"KiB": limits.KIB, "MiB": limits.MIB, "GiB": limits.GIB}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each file and anchor of this repository that the page links to."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_limit_has_a_row_with_its_value():
    text = (DOCS / "limits.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+) ?(\w*) \| .+ \|$", text, re.MULTILINE)
    listed = {name: float(n.replace(",", "")) * UNITS.get(unit, 1) for name, n, unit in rows}
    names = set(filter(str.isupper, vars(limits))) - set(map(str.upper, UNITS))
    assert listed == {name: getattr(limits, name) for name in names}


def test_every_setting_has_a_row_with_its_default():
    text = (DOCS / "settings.md").read_text()
    rows = dict(re.findall(r"^\| `SUBLET_(\w+)` (.+)$", text, re.MULTILINE))
    fields = set(Settings.__struct_fields__) - {"worker_addresses"}  # internal
    read_elsewhere = {"config", "admin_key", "metrics_key", "url", "api_key", "hf_token"}
    read_elsewhere |= {"webhook_url", "webhook_secret"}
    assert set(map(str.lower, rows)) == fields | read_elsewhere
    for name in fields:
        if (default := getattr(Settings(), name)) not in (None, ""):
            assert f"| `{default}` |".lower() in rows[name.upper()].lower(), name


@each_page
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_pages_that_the_source_names_exist():
    for path in (ROOT / "src").rglob("*.py"):
        for name in re.findall(r"\bdocs/([\w-]+\.md)", path.read_text()):
            assert (DOCS / name).exists(), path


@each_page
def test_source_files_that_pages_name_exist(page):
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", prose(page)):
        assert (ROOT / name).exists() or (ROOT / "src" / "sublet" / name).exists(), name


@each_page
def test_commands_and_their_flags_exist(page):
    root = typer.main.get_command(app)
    for line in re.findall(r"(?:^|`)sublet ([^`#\n]+)", page.read_text(), re.MULTILINE):
        command, words = root, line.split()
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        flags = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", line)) <= {*flags, "--help"}, line
