"""The gateway in the test's own process, with no worker. Builds run when the test says so."""

import contextlib
import json
import shutil
import time

import pytest
from starlette.testclient import TestClient

from sublet.api.app import create_app
from sublet.functions import collection, routing
from sublet.platform import data_folder
from sublet.platform.building import builds
from sublet.platform.jobs import jobs
from sublet.platform.tenants import admin_key, tenants
from sublet.settings import Settings
from testbed import models


class Account:
    """The requests of one key, under one prefix."""

    def __init__(self, plane, key, prefix):
        self.plane, self.key, self.prefix = plane, key, prefix

    def send(self, method, path, headers=None, **options):
        url = path if path.startswith("/") else f"{self.prefix}/{path}"
        headers = {"authorization": f"Bearer {self.key}"} | (headers or {})
        return self.plane.client.request(method, url, headers=headers, **options)

    def ok(self, method, path, **options):
        response = self.send(method, path, **options)
        assert response.is_success, response.text
        return response.json()

    def upload(self, folder, name, extra=(), headers=None, **fields):
        files = [(path.name, path.read_bytes()) for path in sorted(folder.iterdir())]
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()}
        return self.send(
            "POST",
            "backbones" if self.prefix == "/admin" else "functions",
            headers,
            data={"name": name, **texts},
            files=[("file", file) for file in [*files, *extra]],
        )

    def finish(self, accepted):
        assert accepted.status_code == 202, accepted.text
        self.plane.run_builds()
        return self.ok("GET", accepted.json()["status_url"])

    def deploy(self, folder, name, **fields):
        return self.finish(self.upload(folder, name, **fields))


class Plane:
    def __init__(self, settings, client):
        self.settings, self.client = settings, client
        self.services = client.app.state.services
        self.database = self.services.database
        self.admin = Account(self, admin_key.current(settings), "/admin")

    def tenant(self, name="acme", **fields):
        created = self.admin.ok("POST", "tenants", json={"name": name, **fields})
        return Account(self, created["api_key"], f"/t/{name}/v1")

    def read(self, query, *args):
        with self.database.reading() as connection:
            return query(connection, *args)

    def write(self, change, *args):
        with self.database.writing() as connection:
            return change(connection, *args)

    def resolve(self, model, tenant="acme"):
        found = self.read(tenants.get, tenant)
        prices = self.services.whole_prices
        return self.read(routing.resolve, found.id, model, found.max_keep_alive_s, prices)

    def attempt(self, job):
        builds.attempt(self.settings, self.database, self.services.artifacts, job)

    def run_builds(self):
        while ready := self.read(jobs.startable):
            self.attempt(self.write(jobs.start, ready[0].id))

    def collect(self):
        """The artifacts that are left once every grace period has passed."""
        for now in (time.time(), time.time() + 2 * collection.GRACE_S):
            collection.collect(self.database, self.services.artifacts, now)
        return {path.name for path in self.settings.artifacts_folder.iterdir() if path.is_file()}

    def staged_files(self):
        data = self.settings.database_path.parent
        return [
            p for name in ("uploads", "builds") for p in (data / name).rglob("*") if p.is_file()
        ]


@contextlib.contextmanager
def open_plane(data, **fields):
    settings = Settings(data=str(data), **fields)
    data_folder.prepare(settings)
    with TestClient(create_app(settings)) as client:
        yield Plane(settings, client)


@pytest.fixture
def plane(tmp_path_factory, monkeypatch, database_url, sqlite_template):
    """On each database in turn."""
    monkeypatch.delenv(admin_key.VARIABLE, raising=False)
    data = tmp_path_factory.mktemp("data")
    if database_url is None:  # migrating would take as long as all the rest
        shutil.copy(sqlite_template, data / "sublet.db")
    with open_plane(data, database_url=database_url) as opened:
        yield opened


@pytest.fixture
def acme(plane, tiny_llama):
    """A tenant of a plane that has the backbone `base`."""
    assert plane.admin.deploy(tiny_llama, "base")["error"] is None
    return plane.tenant("acme", credit="1")


@pytest.fixture(scope="session")
def two_adapters(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("two-adapters")
    return [models.tiny_adapter(folder / str(seed), tiny_llama, seed=seed) for seed in (1, 2)]
