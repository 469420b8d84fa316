"""The README's commands, typed as they stand into two terminals.

The model is the real one, from a hub on loopback. The checkout counts as installed, and the server
takes a free port. The login goes to a home folder of the test's own.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from testbed import models
from testbed.hub import MockHub
from testbed.server import SUBLET, TIMEOUT_S, wait_until

ROOT = Path(__file__).parents[2]
GREETING = "Kettle & Co. support here!"  # only the example adapter says this


@pytest.fixture
def checkout(tmp_path):
    """The repository, with a .venv that stands for the one that runs the tests and has no pip."""
    folder = tmp_path / "sublet"
    programs = folder / ".venv" / "bin"
    programs.mkdir(parents=True)
    for entry in ROOT.glob("[!.]*"):
        (folder / entry.name).symlink_to(entry)
    for name, program in {"sublet": SUBLET, "python": sys.executable, "pip": "false"}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec "{program}" "$@"\n')
        (programs / name).chmod(0o755)
    (programs / "activate").write_text(f'PATH="{programs}:$PATH"\n')
    (folder / ".venv" / ".installed").touch()
    return folder


@contextlib.contextmanager
def terminal(script, log, **options):
    """Runs the script while the block lasts."""
    with log.open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-ec", script], stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        yield shell
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        shell.wait(TIMEOUT_S)


def test_the_readme_leads_to_a_billed_answer(checkout, tmp_path, smol_instruct):
    first, *rest = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    foreign = ("SUBLET_", "OPENAI_", "XDG_", "MAKE", "ARGS")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
    log = tmp_path / "first-terminal"

    with MockHub() as hub:
        hub.add(models.SMOL_INSTRUCT, smol_instruct)
        environment |= {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        with terminal(first, log, cwd=checkout, env=environment | {"SUBLET_PORT": "0"}) as server:
            ends = re.compile("You are logged in|could not be set up")
            wait_until(lambda: server.poll() is not None or ends.search(log.read_text()), 200)
            assert "You are logged in" in log.read_text(), log.read_text()
            second = subprocess.run(
                ["bash", "-ec", "".join(rest)],
                cwd=checkout,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert "Traceback" not in log.read_text()

    assert second.returncode == 0, second.stderr
    assert second.stdout.count(GREETING) == 2  # to the command, and to OpenAI's client
    usage = dict(re.findall(r"^(requests|cost|balance)\W+([\d.]+)", second.stdout, re.MULTILINE))
    assert usage["requests"] == "1"
    assert 0 < Decimal(usage["cost"]) == 10 - Decimal(usage["balance"])
