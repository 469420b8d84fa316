"""The real job process. A build's child is kept busy by a hub that accepts and never answers."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

from sublet.platform.jobs import jobs
from testbed.server import is_gone, wait_until
from tests.support.control import acme, plane, two_adapters

__all__ = ["acme", "plane", "two_adapters"]  # fixtures

MAIN = (
    "import os; from sublet.cli.processes import job_role; from sublet.settings import Settings; "
    "job_role.main(Settings.from_environment(), os.getppid())"
)


@pytest.fixture
def start_jobs(plane):
    started = []
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}

        def start():
            environment = os.environ | plane.settings.environment() | endpoint
            started.append(subprocess.Popen([sys.executable, "-c", MAIN], env=environment))
            return started[-1]

        yield start
        for process in started:
            process.kill()
            process.wait()


def child_of(process, besides=()):
    return wait_until(lambda: set(psutil.Process(process.pid).children()) - set(besides)).pop()


def test_adapters_pass_a_stuck_build_which_fails_after_bounded_kills(
    plane, acme, two_adapters, start_jobs
):
    process = start_jobs()
    stuck = plane.admin.ok("POST", "backbones", json={"name": "big", "source": "ops/big"})
    killed = [child_of(process)]
    url = acme.upload(two_adapters[0], "support").json()["status_url"]
    wait_until(lambda: acme.ok("GET", url)["status"] == "ready")
    wait_until(lambda: len(psutil.Process(process.pid).children()) == 1)
    wait_until(lambda: plane.admin.ok("GET", stuck["status_url"])["stage"] == "downloading")
    for _ in range(jobs.MAX_KILLS - 1):
        killed[-1].kill()
        killed.append(child_of(process, killed))
    killed[-1].kill()
    error = wait_until(lambda: plane.admin.ok("GET", stuck["status_url"])["error"])
    assert error["code"] == "build_killed"
    wait_until(lambda: not list((plane.settings.database_path.parent / "builds").iterdir()))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)  # it waits for a lapse
def test_children_die_with_it_and_its_successor_resumes_their_jobs(
    plane, acme, two_adapters, start_jobs
):
    stuck = acme.ok("POST", "functions", json={"name": "slow", "source": "acme/slow"})
    first = start_jobs()
    child = child_of(first)
    first.kill()
    wait_until(lambda: is_gone(child))
    interrupted = acme.upload(two_adapters[0], "support").json()
    stale = plane.write(jobs.start, interrupted["id"])
    second = start_jobs()
    wait_until(lambda: acme.ok("GET", interrupted["status_url"])["status"] == "ready")
    with pytest.raises(jobs.Superseded):
        plane.write(jobs.succeed, stale, {})
    second.terminate()
    assert second.wait() == 0
    job = plane.read(jobs.find, stuck["id"])
    assert (job.status, job.kills) == ("queued", 1)
