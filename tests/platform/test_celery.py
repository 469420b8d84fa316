"""Real job workers and a gateway, each with a folder of its own, on PostgreSQL, Redis and S3."""

import os
import subprocess
import sys
import threading

import psutil
import pytest
from redis import Redis

from sublet.platform.jobs import broker, jobs, runner
from sublet.store.opening import open_blobs
from testbed import hub as mock_hub
from testbed.server import is_gone, wait_until
from tests.support.control import open_plane, two_adapters

__all__ = ["two_adapters"]  # a fixture

MAIN = """
from sublet.cli.processes import job_role
from sublet.platform.jobs import chores, job_process, runner
from sublet.settings import Settings
import os
runner.BEAT_EVERY_S = runner.OUTAGE_DELAY_S = 0.2
job_process.SWEEP_EVERY_S = 0.3
chores.CLAIM_S = 5  # a kill or an outage may come in the middle of one
job_role.main(Settings.from_environment(), os.getppid())
"""
TOKEN = "hf_tenant_secret"


@pytest.fixture
def plane(tmp_path, postgres_url, redis, bucket):
    folder = tmp_path / "gateway"
    with open_plane(folder, database_url=postgres_url, redis_url=redis.url, **bucket) as opened:
        yield opened


@pytest.fixture
def hub(monkeypatch):
    """It answers nothing until it `opens`."""
    with mock_hub.MockHub() as hub:
        hub.opens, serve = threading.Event(), hub.finish_request
        hub.finish_request = lambda *request: hub.opens.wait() and serve(*request)
        hub.handle_error = lambda *_: None  # its client was killed
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub
        hub.opens.set()


@pytest.fixture
def start_worker(plane, hub, tmp_path):
    started = []

    def start():
        own = {"SUBLET_DATA": str(tmp_path / f"jobs-{len(started)}")}
        environment = os.environ | plane.settings.environment() | own
        started.append(subprocess.Popen([sys.executable, "-c", MAIN], env=environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def reaches(account, build, **fields):
    def look():
        latest = account.ok("GET", build["status_url"])
        assert latest["error"] is None or "status" in fields, latest
        return fields.items() <= latest.items() and latest

    return wait_until(look, 60)


def test_builds_complete_once_through_every_failure(
    plane, hub, start_worker, redis, postgres, minio, tiny_llama, two_adapters, tmp_path
):
    blobs, acme = open_blobs(plane.settings), plane.tenant()
    base = plane.admin.upload(tiny_llama, "base").json()
    with Redis.from_url(redis.url) as client:  # the gateway's own announcement
        wait_until(lambda: client.llen("sublet-jobs"))
    first = start_worker()
    reaches(plane.admin, base, status="ready")

    # A worker is killed in mid-build, and another finishes it with the tenant's token.
    hub.add("acme/private", two_adapters[0], token=TOKEN)
    private = {"name": "private", "source": "acme/private", "hf_token": TOKEN}
    build = acme.ok("POST", "functions", json=private)
    reaches(acme, build, stage="downloading")
    with blobs.open(f"uploads/{build['id']}/token") as staged:
        assert TOKEN.encode() not in staged.read()
    descendants = psutil.Process(first.pid).children(recursive=True)
    first.kill()
    wait_until(lambda: all(map(is_gone, descendants)))
    lapses = runner.Lapses(plane.database)  # as every job process has, but with no wait
    for now_s in (0, runner.LAPSE_S):
        lapses.interrupt(now_s)
    second = start_worker()
    wait_until(lambda: plane.read(jobs.find, build["id"]).attempts == 2)
    for _ in range(3):
        broker.send(broker.open_app(redis.url), build["id"])

    # The database restarts under that build, and S3 is down when it comes to store its result.
    postgres.restart()
    minio.kill()
    hub.opens.set()
    wait_until(lambda: plane.read(jobs.find, build["id"]).attempts > 2)
    minio.start()
    assert reaches(acme, build, status="ready")["version"] == 1
    job = plane.read(jobs.find, build["id"])
    assert (job.kills, job.token_pad) == (1, None)

    redis.kill()
    build = acme.upload(two_adapters[1], "private").json()
    assert build["status"] == "queued"
    redis.start()
    assert reaches(acme, build, status="ready")["version"] == 2

    # Deleting a function kills its build, and stopping a worker costs a build nothing.
    hub.opens.clear()
    idle = len(psutil.Process(second.pid).children(recursive=True))
    stuck = [acme.ok("POST", "functions", json=private | {"name": name}) for name in "ab"]
    for build in stuck:
        reaches(acme, build, stage="downloading")
    acme.ok("DELETE", "functions/a")
    wait_until(lambda: len(psutil.Process(second.pid).children(recursive=True)) <= idle + 1)
    wait_until(lambda: [b.key.split("/")[1] for b in blobs.list("uploads")] == [stuck[1]["id"]])
    second.terminate()
    assert second.wait() == 0
    job = plane.read(jobs.find, stuck[1]["id"])
    assert (job.status, job.kills) == ("queued", 0)
