import os
import subprocess
import tomllib
from pathlib import Path

from testbed.server import SUBLET

ROOT = Path(__file__).parents[2]


def bash(script, **environment):
    path = f"{Path(SUBLET).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | environment | {"PATH": path}
    return subprocess.check_output(["bash", "-ec", script], env=environment, text=True)


def test_the_version_is_the_projects_and_the_charts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert bash("sublet --version") == f"sublet {project['version']}\n"
    assert f"appVersion: {project['version']}\n" in (ROOT / "deploy/chart/Chart.yaml").read_text()


def test_help_imports_only_what_is_quick():
    log = bash("sublet --help 2>&1 >/dev/null", PYTHONPROFILEIMPORTTIME="1")
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in modules
    slow = {"asyncio", "grpc", "httpx", "numpy", "pydantic", "rich", "sqlalchemy"}
    assert not modules & {*slow, "sublet.allocator.scheduler"}


def test_bash_completes_commands_flags_and_choices():
    script = """
    eval "$(sublet --show-completion)"
    offer() {
        COMP_WORDS=(sublet "$@") COMP_CWORD=$#
        $(complete -p sublet | awk '{print $(NF - 1)}') sublet
        echo "${COMPREPLY[@]}"
    }
    offer function ro
    offer deploy . --keep-
    offer serve --device c
    """
    assert bash(script).splitlines() == ["rollback", "--keep-alive", "cpu cuda"]


def test_env_gives_openais_client_its_settings(server):
    tenant = server.tenant()
    script = 'eval "$(sublet env)"; printenv OPENAI_BASE_URL OPENAI_API_KEY'
    printed = bash(script, SUBLET_URL=server.url, SUBLET_API_KEY=tenant.key)
    assert printed.split() == [tenant.base_url, tenant.key]
