"""A real `sublet serve` on a free loopback port, and its operator and tenants.

    def test_answer(server, adapter_folder):
        tenant = server.tenant()
        tenant.deploy(adapter_folder, "support")
        tenant.openai.completions.create(model="support", prompt="Hello")

Refusals of `call`, `get`, `deploy` and the like are raised as SubletError, with `code` and
`message`. For statuses and headers, use `tenant.http` or `server.admin.http`.
"""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import psutil

from sublet_client import builds
from sublet_client.cli.backbones import folder_origin
from sublet_client.credentials import Credentials
from sublet_client.local import holder_url
from sublet_client.rest import RestClient, given

SUBLET = str(Path(sys.executable).with_name("sublet"))
TIMEOUT_S = 300  # a compression runs only on cores that nothing else wants


def wait_until(condition, timeout_s=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s} s for {condition}.")
        time.sleep(0.02)
    return value


def is_gone(process: psutil.Process) -> bool:
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Tenant(RestClient):
    def __init__(self, url, name, key):
        super().__init__(Credentials(url, key))
        self.name, self.key, self.base_url = name, key, f"{url}/t/{name}/v1"

    @functools.cached_property
    def openai(self):
        """The official client, without the retries that would hide a failure."""
        from openai import OpenAI

        return OpenAI(base_url=self.base_url, api_key=self.key, max_retries=0, timeout=TIMEOUT_S)

    def deploy(self, source, name, hf_token=None, calibration=None, **fields) -> dict:
        """The finished build. `fields` are those of a deploy over REST."""
        fields["name"] = name
        return builds.build(
            self, "/v1/functions", str(source), fields, _unseen, hf_token, calibration
        )

    def function(self, name) -> dict:
        return self.get(f"/v1/functions/{name}")

    def usage(self) -> dict:
        return self.get("/v1/usage")


class Server:
    """Keeps its data, its log and the CLI's login in `folder`. Use it in a `with` block.

    `flags` go to `sublet serve`, and `environment` to it and to every command. After `stop` or
    `kill` it can `start` again on the same port, so that its clients go on working.
    """

    defaults: ClassVar = {
        "SUBLET_OVERHEAD": "0",  # so that a budget can be as tiny as the models
        # Answers to random prompts loop, which would flatter timings and cut streams short.
        "SUBLET_SPECULATION": "off",
    }

    def __init__(self, folder, *flags, **environment):
        self.folder, self.data = Path(folder), Path(folder) / "data"
        self.flags, self.port = flags, 0
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("SUBLET_")}
        self.environment |= {
            "SUBLET_DATA": str(self.data.absolute()),
            "XDG_CONFIG_HOME": str(self.folder.absolute() / "config"),
            **self.defaults,
            **environment,
        }
        self._tenant_numbers = itertools.count(1)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Returns when the server is ready."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "server.log").open("a") as log:
            command = [SUBLET, "serve", "--port", str(self.port), *self.flags]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        self.pid = self.process.pid
        try:
            wait_until(lambda: self.process.poll() is not None or holder_url(self.data))
            self.url = holder_url(self.data)
            assert self.url, f"The server did not start:\n{self.log}"
        except BaseException:
            self.kill()
            raise
        self.port = int(self.url.rpartition(":")[2])
        key = self.environment.get("SUBLET_ADMIN_KEY") or (self.data / "admin-key").read_text()
        self.admin_key = key.strip()
        self.admin = RestClient(Credentials(self.url, self.admin_key))
        return self

    def stop(self) -> int:
        """SIGTERM. Gives the exit status."""
        self.process.terminate()
        return self.process.wait(TIMEOUT_S)

    def kill(self):
        """`kill -9` of the supervisor alone. Returns when all its processes have followed it."""
        if self.process.poll() is None:
            descendants = psutil.Process(self.pid).children(recursive=True)
            self.process.kill()
            self.process.wait()
            wait_until(lambda: all(map(is_gone, descendants)))

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text()

    def child(self, role) -> psutil.Process:
        """The live "gateway", "worker" or "jobs" process, once there is one."""

        def find():
            for process in psutil.Process(self.pid).children():
                with contextlib.suppress(psutil.Error):
                    if role in process.cmdline():
                        return process
            return None

        return wait_until(find)

    def cli(self, *arguments, tenant=None, stdin="", **environment) -> subprocess.CompletedProcess:
        """Run `sublet`, as the operator on this machine or else as `tenant`."""
        login = {"SUBLET_URL": self.url, "SUBLET_API_KEY": tenant.key} if tenant else {}
        return subprocess.run(
            [SUBLET, *map(str, arguments)],
            env=self.environment | login | environment,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )

    def cli_json(self, *arguments, **options):
        """What a command that must succeed prints with --json."""
        done = self.cli(*arguments, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def add_backbone(self, name, source, **fields) -> dict:
        """As the command does. `fields` are those of POST /admin/backbones."""
        fields = given(name=name, origin=folder_origin(str(source))) | fields
        builds.build(self.admin, "/admin/backbones", str(source), fields, _unseen)
        return self.admin.get(f"/admin/backbones/{name}")

    def tenant(self, name=None, credit="10", **allowance) -> Tenant:
        """A new tenant. `allowance` has the fields of sublet.platform.tenants.tenants.Allowance."""
        name = name or f"tenant-{next(self._tenant_numbers)}"
        made = self.admin.call(
            "POST", "/admin/tenants", json={"name": name, "credit": credit, **allowance}
        )
        return Tenant(self.url, name, made["api_key"])

    def worker_status(self) -> dict | None:
        """The fields of sublet.protocol.control.Status, or None while the worker is down."""
        return self.admin.get("/admin/workers")["data"][0]["status"]


def _unseen(stage, done):
    pass
