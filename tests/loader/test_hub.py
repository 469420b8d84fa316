import os
import shutil

import pytest

from sublet import limits
from sublet.errors import InvalidInput, TooLarge, Unavailable
from sublet.loader.hub import check_id, fetch
from testbed import models
from testbed.folders import edit_json
from tests.support.hub import MockHub

REPO, WEIGHTS = "acme/tiny", "model.safetensors"


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "published")


@pytest.fixture
def get(tmp_path):
    def get(source=REPO, token=None, progress=lambda _: None):
        fetch(source, tmp_path / "fetched", token, progress)
        return contents(tmp_path / "fetched")

    return get


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "source",
    ["/srv/a", "./a", "../a", "~/a", "a", "a/b/c", "a/..", "a/b@../c", "a/b@", "a/b?c", "x://a/b"],
)
def test_a_path_or_a_url_is_no_hub_id(source):
    with pytest.raises(InvalidInput, match="not a hub id"):
        check_id(source)


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_only_one_commits_wanted_files_are_fetched(hub, get, tmp_path, lists_sizes):
    folder, progress = models.tiny_model(tmp_path / "published", sharded=True), []
    wanted = contents(folder)
    (folder / "onnx").mkdir()
    for name in ("README.md", "pytorch_model.bin", "old-1-of-1.safetensors", "onnx/config.json"):
        (folder / name).write_text("unwanted")
    repo = hub.add(REPO, folder, lists_sizes=lists_sizes)

    assert get(progress=progress.append) == wanted
    assert all(repo.commit in path for path, _ in hub.requests[1:])
    assert progress == sorted(progress)
    assert 0 < progress[0] < progress[-1] == 1
    assert get(f"{REPO}@{repo.commit}") == wanted


def test_a_private_adapter_is_read_with_its_owners_token_alone(hub, get, tiny_llama, tmp_path):
    folder = models.tiny_adapter(tmp_path / "adapter", tiny_llama)
    hub.add(REPO, folder, token="hf_owner")

    assert set(get(token="hf_owner")) == {"adapter_config.json", "adapter_model.safetensors"}
    with pytest.raises(InvalidInput, match="the token has no access"):
        get(token="hf_other")


def test_the_environments_token_is_never_sent(hub, get, folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_operator")
    hub.add(REPO, folder, token="hf_operator")

    with pytest.raises(InvalidInput, match=r"has no model.*no hub token was given"):
        get()
    assert [token for _, token in hub.requests] == [None]


@pytest.mark.parametrize(
    ("source", "token", "message"),
    [
        (REPO, None, "is gated, and no hub token"),
        (REPO, "hf_other", "is gated, and the token's account"),
        (REPO, "hf_a\nb", "characters"),
        (f"{REPO}@v2", "hf_owner", "no branch, tag or commit called v2"),
        ("acme/unknown", "hf_owner", "has no model acme/unknown"),
    ],
)
def test_each_failure_has_its_own_message(hub, get, folder, source, token, message):
    hub.add(REPO, folder, token="hf_owner", gated=True)

    with pytest.raises(InvalidInput, match=message) as refusal:
        get(source, token)
    assert "hf_" not in refusal.value.message


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"quantization_config": {"quant_method": "awq"}}, "AWQ"), ({"model_type": "gpt2"}, "gpt2")],
)
def test_an_unsupported_model_is_refused_before_its_weights(hub, get, folder, edit, message):
    edit_json(folder / "config.json", **edit)
    hub.add(REPO, folder)

    with pytest.raises(InvalidInput, match=message):
        get()
    assert WEIGHTS not in hub.downloaded()


def test_gguf_is_refused_from_the_listing(hub, get, folder):
    (folder / WEIGHTS).rename(folder / "tiny-Q8_0.gguf")
    hub.add(REPO, folder)

    with pytest.raises(InvalidInput, match="GGUF"):
        get()
    assert hub.downloaded() == []


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_the_size_is_limited(hub, get, folder, monkeypatch, lists_sizes):
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 100_000)
    hub.add(REPO, folder, lists_sizes=lists_sizes)

    with pytest.raises(TooLarge):
        get()
    assert (WEIGHTS in hub.downloaded()) != lists_sizes


def test_a_broken_download_carries_on(hub, get, folder):
    (folder / WEIGHTS).write_bytes(os.urandom(3 * limits.MIB))
    hub.add(REPO, folder)
    hub.cut_once.add(WEIGHTS)

    assert get() == contents(folder)
    assert hub.downloaded().count(WEIGHTS) == 2


def test_a_file_that_arrives_changed_is_refused(hub, get, folder):
    repo = hub.add(REPO, folder)
    repo.files[WEIGHTS] = repo.files[WEIGHTS][::-1]

    with pytest.raises(Unavailable, match="arrived damaged"):
        get()
