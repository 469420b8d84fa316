"""Versions of a function through a running server, and what becomes of their files."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sublet.errors import SubletError
from sublet.platform.jobs.jobs import MAX_KILLS
from sublet_client import builds
from testbed import models
from testbed.hub import MockHub
from testbed.server import Server, is_gone, wait_until
from tests.support.streams import LONG_TOKENS, answer, frozen_stream, with_brake

OPERATORS_TOKEN, TENANTS_TOKEN = "hf_of_the_operator", "hf_of_the_tenant"


class StallingHub(MockHub):
    """Answers nobody while `is_open` is clear, which holds a build in its download."""

    def __init__(self):
        super().__init__()
        self.is_open = threading.Event()
        self.is_open.set()

    def finish_request(self, *arguments):
        self.is_open.wait(60)
        super().finish_request(*arguments)


@pytest.fixture(scope="module")
def hub():
    with StallingHub() as running:
        yield running


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_llama, hub):
    folder = tmp_path_factory.mktemp("releases")
    environment = with_brake(folder) | {"HF_ENDPOINT": hub.url, "HF_TOKEN": OPERATORS_TOKEN}
    with Server(folder, **environment) as running:
        running.add_backbone("tiny", tiny_llama)
        yield running


@pytest.fixture(scope="module")
def new_adapter(tmp_path_factory, tiny_llama):
    """No two are alike, so each has an artifact of its own."""
    seeds = itertools.count()
    return lambda: models.tiny_adapter(tmp_path_factory.mktemp("a"), tiny_llama, seed=next(seeds))


@pytest.fixture
def tenant(own):
    return own.tenant()


def deploy_artifact(server, tenant, adapter, name):
    """Deploy, and give the file that this added."""
    before = set((server.data / "artifacts").iterdir())
    tenant.deploy(adapter, name)
    [artifact] = set((server.data / "artifacts").iterdir()) - before
    artifact.chmod(0o600)  # for a test to damage
    return artifact


def model_names(tenant):
    return {model.id for model in tenant.openai.models.list()}


def files_holding(server, text):
    files = [path for path in server.folder.rglob("*") if path.is_file()]
    return [path for path in files if text.encode() in path.read_bytes()]


def test_versions_are_immutable_and_rollback_switches_between_them(tenant, new_adapter):
    assert tenant.deploy(new_adapter(), "f")["version"] == 1
    first = answer(tenant, "f")
    assert tenant.deploy(new_adapter(), "f")["version"] == 2
    second = answer(tenant, "f")
    assert first != second
    assert (answer(tenant, "f@1"), answer(tenant, "f@2")) == (first, second)

    tenant.call("POST", "/v1/functions/f/rollback")
    assert (answer(tenant, "f"), answer(tenant, "f@2")) == (first, second)
    assert tenant.deploy(new_adapter(), "f")["version"] == 3
    with pytest.raises(openai.NotFoundError):
        answer(tenant, "f@4")


def test_every_call_during_a_deploy_gets_one_version_or_the_other(tenant, new_adapter):
    tenant.deploy(new_adapter(), "f")
    answers = [answer(tenant, "f")]
    with ThreadPoolExecutor() as background:
        deploy = background.submit(tenant.deploy, new_adapter(), "f")
        while not deploy.done():
            answers.append(answer(tenant, "f"))
    answers.append(answer(tenant, "f"))
    in_turn = [each for each, _ in itertools.groupby(answers)]
    assert in_turn == [answer(tenant, "f@1"), answer(tenant, "f@2")]


def test_a_running_stream_finishes_on_its_version(own, tenant, new_adapter):
    tenant.deploy(new_adapter(), "f")
    with frozen_stream(own, tenant, "f") as stream:
        tenant.deploy(new_adapter(), "f")
    assert answer(tenant, "f") == answer(tenant, "f@2") != answer(tenant, "f@1")
    assert stream.finish() == answer(tenant, "f@1", LONG_TOKENS)


def test_a_deleted_function_ends_its_stream_and_only_then_is_collected(own, tenant, new_adapter):
    twin, shared = own.tenant(), new_adapter()
    artifact = deploy_artifact(own, tenant, new_adapter(), "f")
    unused = deploy_artifact(own, tenant, new_adapter(), "unused")
    kept = deploy_artifact(own, tenant, shared, "shared")
    twin.deploy(shared, "shared")
    expected = answer(tenant, "f", LONG_TOKENS)

    with ThreadPoolExecutor() as background, frozen_stream(own, tenant, "f") as stream:
        for name in ("f", "shared", "unused"):  # each waits for the worker, but commits first
            background.submit(tenant.call, "DELETE", f"/v1/functions/{name}")
            wait_until(lambda name=name: name not in model_names(tenant))
        with pytest.raises(openai.NotFoundError):
            answer(tenant, "f")
        wait_until(lambda: not unused.exists())
        assert artifact.exists()
    assert stream.finish() == expected
    wait_until(lambda: not artifact.exists())
    assert kept.exists()
    assert answer(twin, "shared")


def test_deleting_a_streaming_function_frees_its_instance_at_the_end(own, tenant, new_adapter):
    def targets():
        return {instance["target"] for instance in own.worker_status()["instances"]}

    target = tenant.deploy(new_adapter(), "f", keep_alive_s=3600)["id"]
    with ThreadPoolExecutor() as background, frozen_stream(own, tenant, "f") as stream:
        background.submit(tenant.call, "DELETE", "/v1/functions/f")
        wait_until(lambda: "f" not in model_names(tenant))
    assert stream.finish().output_tokens == LONG_TOKENS
    wait_until(lambda: target not in targets())
    assert tenant.usage()["output_tokens"] == LONG_TOKENS


def test_a_failed_deploy_leaves_the_old_version_serving(tenant, new_adapter):
    tenant.deploy(new_adapter(), "f")
    before = answer(tenant, "f")
    broken = new_adapter()
    weights = broken / "adapter_model.safetensors"
    os.truncate(weights, weights.stat().st_size - 100)
    with pytest.raises(SubletError, match=r"adapter_model\.safetensors"):
        tenant.deploy(broken, "f")
    assert answer(tenant, "f") == before
    assert [version["version"] for version in tenant.function("f")["versions"]] == [1]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x01
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: os.truncate(path, 5000), os.remove])
def test_a_damaged_artifact_fails_only_its_function_until_redeployed(
    own, tenant, new_adapter, damage
):
    adapter = new_adapter()
    damage(deploy_artifact(own, tenant, adapter, "damaged"))
    tenant.deploy(new_adapter(), "healthy")
    with pytest.raises(openai.InternalServerError) as refusal:
        answer(tenant, "damaged")
    assert refusal.value.code == "damaged_artifact"
    assert tenant.usage()["requests"] == 0
    assert answer(tenant, "healthy") != answer(tenant, "tiny")
    tenant.deploy(adapter, "damaged")
    assert answer(tenant, "damaged") == answer(tenant, "damaged@1") != answer(tenant, "tiny")


def test_the_storage_quota_refuses_a_deploy_until_room_is_made(own, new_adapter):
    adapter = new_adapter()
    size_bytes = (adapter / "adapter_model.safetensors").stat().st_size
    tenant = own.tenant(max_storage_bytes=int(1.8 * size_bytes))
    tenant.deploy(adapter, "first")
    with pytest.raises(SubletError) as refusal:
        tenant.deploy(adapter, "second")
    assert refusal.value.code == "storage_quota_exceeded"
    assert not any((own.data / "uploads").iterdir())
    tenant.call("DELETE", "/v1/functions/first")
    assert tenant.deploy(adapter, "second")["status"] == "ready"


def test_a_private_repository_is_read_with_the_tenants_token_alone(own, hub, tenant, new_adapter):
    hub.add("acme/private", new_adapter(), token=TENANTS_TOKEN)
    hub.add("operator/private", new_adapter(), token=OPERATORS_TOKEN)
    hub.requests.clear()
    deploy = ("deploy", "acme/private", "--name", "f")
    assert own.cli_json(*deploy, tenant=tenant, SUBLET_HF_TOKEN=TENANTS_TOKEN)["version"] == 1
    assert answer(tenant, "f") != answer(tenant, "tiny")

    for source in ("acme/private", "operator/private"):
        with pytest.raises(SubletError, match="no hub token"):
            tenant.deploy(source, "f")
    assert {token for _, token in hub.requests} == {TENANTS_TOKEN, None}
    assert not files_holding(own, TENANTS_TOKEN)


@pytest.fixture
def stalled(own, hub, tenant, new_adapter):
    """A build that is waiting for the hub, over a version 1 that serves."""
    tenant.deploy(new_adapter(), "f")
    hub.add("acme/slow", new_adapter(), token=TENANTS_TOKEN)
    hub.is_open.clear()
    fields = {"name": "f", "source": "acme/slow", "hf_token": TENANTS_TOKEN}
    job = tenant.call("POST", "/v1/functions", json=fields)
    wait_until(lambda: tenant.get(job["status_url"])["stage"] == "downloading")
    yield job
    hub.is_open.set()


def kill_build(server):
    def running():
        return [build for build in server.child("jobs").children() if not is_gone(build)]

    for build in wait_until(running):
        build.kill()
        wait_until(lambda build=build: is_gone(build))


def kill_everything(server):
    server.kill()
    server.start()


@pytest.mark.parametrize("kill", [kill_build, kill_everything])
def test_a_killed_build_is_resumed(own, hub, tenant, stalled, kill):
    kill(own)
    hub.is_open.set()
    assert builds.wait(tenant, stalled, lambda *_: None)["version"] == 2
    assert answer(tenant, "f") != answer(tenant, "f@1")
    assert not files_holding(own, TENANTS_TOKEN)


def test_a_build_that_is_always_killed_fails_cleanly(own, tenant, stalled):
    for _ in range(MAX_KILLS):
        kill_build(own)
    with pytest.raises(SubletError) as failure:
        builds.wait(tenant, stalled, lambda *_: None)
    assert failure.value.code == "build_killed"
    assert answer(tenant, "f") == answer(tenant, "f@1")
    wait_until(lambda: not any((own.data / "builds").iterdir()))
    assert not files_holding(own, TENANTS_TOKEN)
