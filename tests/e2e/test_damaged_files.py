"""Files that change under a running server are never served from, and a redeploy repairs them."""

import contextlib
import itertools
import os
import shutil

import openai
import pytest

from testbed import finetunes, graphs, models
from testbed.server import Server, wait_until
from tests.support.streams import LONG_TOKENS, answer, frozen_stream, with_brake

PROMPT = "The user wants to know " * 4  # long enough for the prefix cache


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("damaged")
    with Server(folder, **with_brake(folder)) as running:
        running.add_backbone("tiny", tiny_llama)
        running.backbone_files = sorted(artifacts(running), key=lambda path: path.stat().st_size)
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="module")
def new_adapter(tmp_path_factory, tiny_llama):
    seeds = itertools.count()
    return lambda: models.tiny_adapter(tmp_path_factory.mktemp("a"), tiny_llama, seed=next(seeds))


def artifacts(server):
    return {path for path in (server.data / "artifacts").iterdir() if path.is_file()}


def deploy(server, tenant, source, **options):
    """Gives the files that this added, the smallest first."""
    before = artifacts(server)
    tenant.deploy(source, "f", **options)
    return sorted(artifacts(server) - before, key=lambda path: path.stat().st_size)


def overwrite(path):
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x3c" * 2000)


def overwrite_keeping_times(path):
    found = path.stat()
    overwrite(path)
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))


def truncate(path):
    path.chmod(0o600)
    os.truncate(path, 100)


def complete(tenant):
    reply = tenant.openai.completions.create(model="f", prompt=PROMPT, max_tokens=16, temperature=0)
    return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens


def embed(tenant):
    return tenant.openai.embeddings.create(model="f", input="one two").data[0].embedding


@contextlib.contextmanager
def refused_and_free(server, tenant):
    worker, charged = server.child("worker").pid, tenant.usage()["requests"]
    with pytest.raises(openai.InternalServerError) as refusal:
        yield
    assert refusal.value.code == "damaged_artifact"
    assert tenant.usage()["requests"] == charged
    assert server.child("worker").pid == worker


@pytest.mark.parametrize(
    ("damage", "options"),
    [
        (overwrite, {}),
        (overwrite_keeping_times, {}),
        (truncate, {}),
        (os.remove, {}),
        (overwrite, {"isolated": True}),
    ],
)
def test_a_warm_adapter(own, new_adapter, damage, options):
    tenant, adapter = own.tenant(), new_adapter()
    [path] = deploy(own, tenant, adapter, **options)
    assert not path.stat().st_mode & 0o222
    right, _ = complete(tenant)
    assert complete(tenant)[1] > 0
    damage(path)
    for _ in range(2):
        with refused_and_free(own, tenant):
            complete(tenant)
    assert answer(tenant, "tiny").text
    tenant.deploy(adapter, "f", **options)
    assert complete(tenant) == (right, 0)
    assert answer(tenant, "f@1") == answer(tenant, "f") != answer(tenant, "tiny")


def test_a_preloaded_adapter_with_another_in_its_place(own, new_adapter):
    tenant, adapter = own.tenant(), new_adapter()
    [other] = deploy(own, own.tenant(), new_adapter())
    [path] = deploy(own, tenant, adapter, keep_alive_s=0)
    right, _ = complete(tenant)
    complete(tenant)
    wait_until(lambda: str(path) in {one.path for one in own.child("worker").memory_maps()})
    shutil.copy2(other, own.folder / "copy").replace(path)
    with refused_and_free(own, tenant):
        complete(tenant)
    tenant.deploy(adapter, "f")
    assert complete(tenant)[0] == right


def test_a_warm_delta(own, tiny_llama, tmp_path):
    tenant, tuned = own.tenant(), finetunes.perturbed(tmp_path / "tuned", tiny_llama)
    options = {"backbone": "tiny", "max_kl": 10}
    [path] = deploy(own, tenant, tuned, **options)
    right, _ = complete(tenant)
    overwrite(path)
    with refused_and_free(own, tenant):
        complete(tenant)
    tenant.deploy(tuned, "f", **options)
    assert complete(tenant)[0] == right


def test_a_warm_graph_and_its_tokenizer(own, tmp_path):
    tenant, folder = own.tenant(), graphs.save_graph(tmp_path)
    paths = deploy(own, tenant, folder)
    right = embed(tenant)
    assert len(paths) == 2
    # The graph first: its file records measured memory, so a new deploy may give it another name.
    for path in reversed(paths):
        overwrite(path)
        with refused_and_free(own, tenant):
            embed(tenant)
        tenant.deploy(folder, "f")
        assert embed(tenant) == right


def test_a_warm_backbone_and_its_tokenizer(own, new_adapter, tiny_llama):
    tenant = own.tenant()
    tenant.deploy(new_adapter(), "f")
    right, _ = complete(tenant)
    for path, damage in zip(own.backbone_files, (truncate, overwrite), strict=True):
        damage(path)
        with refused_and_free(own, tenant):
            complete(tenant)
        own.add_backbone("again", tiny_llama)
        own.admin.call("DELETE", "/admin/backbones/again")
        assert complete(tenant) == (right, 0)


def test_a_stream_outlives_a_harmless_change_and_gives_no_token_from_a_damaged_file(
    own, new_adapter
):
    tenant = own.tenant()
    [path] = deploy(own, tenant, new_adapter())
    right = answer(tenant, "f", LONG_TOKENS)
    with frozen_stream(own, tenant, "f") as stream:
        for one in artifacts(own):
            one.touch()
    assert stream.finish() == right
    with frozen_stream(own, tenant, "f") as stream:
        overwrite(path)
    texts = []
    with pytest.raises(openai.APIError, match="Deploy it again"):
        texts.extend(chunk.choices[0].text for chunk in stream._chunks)
    assert right.text.startswith("".join(texts))
