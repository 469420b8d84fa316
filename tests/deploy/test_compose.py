"""The Compose file before Compose, and its S3 server and first step as plain processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from load import services
from load.services import HOST, free_port
from sublet import limits
from sublet.errors import SubletError
from sublet.settings import KEYS, Settings
from sublet.store.bucket import Bucket
from tests.support import kubernetes
from tests.support.kubernetes import DEPLOY
from tests.support.services import required

FILE = DEPLOY / "compose" / "compose.yaml"
SECRETS = ("SUBLET_ADMIN_KEY", "SUBLET_CLUSTER_TOKEN", "POSTGRES_PASSWORD", "REDIS_PASSWORD")


def configured(**secrets):
    flags = ("-f", FILE, "--env-file", "/dev/null", "--profile", "*", "config")
    secrets |= dict.fromkeys(SECRETS, "0" * 32)
    return yaml.safe_load(kubernetes.run("docker-compose", *flags, **secrets))["services"]


class ComposedS3(services.Service):
    """With Compose's command and variables, but on free ports of loopback."""

    program = "weed"

    def _command(self):
        service = self.service = configured(S3_PASSWORD=self.password)["s3"]
        self.url = f"http://{HOST}:{self.port}"
        self._options["env"] = service["environment"] | {"HOME": str(self.folder)}
        ports = [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
        self._grpc = {part: free_port() for part in ("master", "volume", "filer", "s3")}
        ports += [f"-{part}.port.grpc={port}" for part, port in self._grpc.items()]
        sockets = [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
        here = [f"-dir={self.folder}", f"-s3.ip.bind={HOST}", f"-s3.port={self.port}"]
        return [self.path, *service["command"], *ports, *sockets, *here]

    def __exit__(self, *_):
        super().__exit__()
        for part, port in self._grpc.items():  # no flag moves these
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def _answers(self):
        check = httpx.URL(self.service["healthcheck"]["test"][-1]).copy_with(port=self.port)
        try:
            return httpx.get(check, trust_env=False).is_success
        except httpx.TransportError:
            return False


def test_the_file_is_valid_and_sets_only_settings():
    found = configured(S3_PASSWORD="new")
    names = {name for service in found.values() for name in service.get("environment", ())}
    variables = {f"SUBLET_{name.upper()}" for name in (*Settings.__struct_fields__, *KEYS)}
    assert {name for name in names if name.startswith("SUBLET_")} <= variables
    stages = re.findall(r"^FROM .* AS (\S+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    assert {s["build"]["target"] for s in found.values() if "build" in s} <= set(stages)
    for worker in (found["worker"], found["gpu-worker"]):
        assert not worker["environment"].keys() & {"SUBLET_DATABASE_URL", "SUBLET_ADMIN_KEY"}
        assert "database" not in worker["networks"]
    assert all(":" in each["image"] for each in found.values() if "profiles" not in each)
    assert configured(MINIO_PASSWORD="new") == found
    with pytest.raises(RuntimeError, match=r"Set S3_PASSWORD in \.env"):
        configured()


def test_its_s3_server_takes_over_from_minio_and_keeps_what_it_is_given(tmp_path, monkeypatch):
    large = tmp_path / "large"
    large.write_bytes(os.urandom(17 * limits.MIB))  # which goes in parts
    with required():
        s3, minio = ComposedS3(), services.Minio()
    minio.password = s3.password
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)

    def first_step(**more):
        command = [sys.executable, FILE.with_name("bucket.py"), minio.folder / "data", minio.url]
        environment = os.environ | {"SUBLET_S3_ENDPOINT": s3.url} | more
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with s3, minio:
        assert first_step().stderr == ""  # as for a new cluster
        minio.client().create_bucket(Bucket="sublet")
        Bucket("s3://sublet/cluster", minio.url).upload(large, "artifacts/old")
        minio.kill()
        refused = first_step(AWS_MAX_ATTEMPTS="1")
        assert refused.returncode and "--profile from-minio" in refused.stderr
        minio.start()
        assert first_step().stderr == ""
        minio.kill()
        assert first_step().stderr == ""

        bucket = Bucket("s3://sublet/cluster", s3.url)
        bucket.upload(large, "artifacts/new")
        for key in ("artifacts/old", "artifacts/new"):
            bucket.get(key, tmp_path / "back")
            assert (tmp_path / "back").read_bytes() == large.read_bytes()
        bucket.delete("artifacts/old")
        assert [blob.key for blob in bucket.list("")] == ["artifacts/new"]
        assert httpx.get(f"{s3.url}/sublet", trust_env=False).status_code == 403
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(SubletError) as denial:
            list(Bucket("s3://sublet/cluster", s3.url).list(""))
        assert denial.value.code == "storage_denied"
