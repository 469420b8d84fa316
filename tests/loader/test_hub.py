import os
import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from sublet import limits
from sublet.errors import InvalidInput, TooLarge, Unavailable
from sublet.loader import retries
from sublet.loader.hub import DEADLINES, check_id, fetch, fetch_settings
from testbed import models
from testbed.folders import edit_json
from testbed.hub import LISTING_FAULTS, MockHub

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


@pytest.fixture
def waits(monkeypatch):
    """Each wait between tries, which moves the clock at once."""
    waits = []
    clock = SimpleNamespace(
        sleep=waits.append, monotonic=lambda: time.monotonic() + sum(waits), time=lambda: 1e9
    )
    monkeypatch.setattr(retries, "time", clock)
    return waits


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
    [({"quantization_config": {"quant_method": "hqq"}}, "hqq"), ({"model_type": "gpt2"}, "gpt2")],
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


@pytest.mark.parametrize("size_bytes", [100_000, 3 * limits.MIB])
def test_a_download_carries_on_however_often_it_breaks(hub, get, folder, waits, size_bytes):
    (folder / WEIGHTS).write_bytes(os.urandom(size_bytes))
    hub.add(REPO, folder)
    hub.faults[WEIGHTS] = ["cut", (503, {})] * 10

    assert get() == contents(folder)
    assert (hub.sent_bytes[WEIGHTS], len(waits)) == (size_bytes + 10, 20)


def test_a_mirror_that_ignores_ranges_sends_it_all_again(hub, get, folder, waits):
    hub.add(REPO, folder)
    hub.faults.update({WEIGHTS: ["cut", "ranges ignored"], LISTING_FAULTS: ["cut"]})

    assert get() == contents(folder)


@pytest.mark.parametrize("next_commit", [None, os.urandom(100), os.urandom(200_000)], ids=range(3))
def test_a_later_attempt_carries_on_if_the_file_is_the_same(hub, get, folder, waits, next_commit):
    (folder / WEIGHTS).write_bytes(os.urandom(100_000))
    hub.add(REPO, folder)
    hub.faults[WEIGHTS] = ["cut", (400, {})]
    with pytest.raises(InvalidInput):
        get()
    if next_commit:
        (folder / WEIGHTS).write_bytes(next_commit)
        (folder / "generation_config.json").unlink()
        hub.add(REPO, folder)

    assert get() == contents(folder)
    assert next_commit or hub.sent_bytes[WEIGHTS] == 100_001


@pytest.mark.parametrize("name", [LISTING_FAULTS, "config.json", WEIGHTS])
def test_a_busy_hub_is_asked_again_when_it_says(hub, get, folder, waits, name):
    hub.add(REPO, folder)
    hub.faults[name] = [
        (408, {"Retry-After": "soon"}),
        (429, {"Retry-After": "120"}),
        (503, {"Retry-After": formatdate(1e9 + 7, usegmt=True)}),
        (429, {"RateLimit": '"api";r=0;t=55'}),
        (502, {"RateLimit": '"api";r=9;t=55'}),
    ]

    assert get() == contents(folder)
    assert waits == [0.1, 120, 7, 55, 4]


@pytest.mark.parametrize(
    ("fault", "message", "waited_s"),
    [
        ((408, {}), r"HTTP 408\). Try again later", sum(DEADLINES.delays_s)),
        ((429, {"Retry-After": "200"}), "Try again in 200 s", 200),
        ((429, {"Retry-After": "3600"}), "Try again in 3,600 s", 0),
    ],
)
def test_a_hub_that_stays_busy_is_given_up(hub, get, folder, waits, fault, message, waited_s):
    hub.add(REPO, folder)
    hub.faults[WEIGHTS] = [fault] * 20

    with pytest.raises(Unavailable, match=message):
        get()
    assert sum(waits) == waited_s


@pytest.mark.parametrize("name", [LISTING_FAULTS, WEIGHTS])
@pytest.mark.parametrize("fault", ["silence", "trickle"])
def test_a_hung_hub_is_given_up(hub, get, folder, monkeypatch, name, fault):
    brief = DEADLINES._replace(silence_s=0.2, stall_s=0.4)
    monkeypatch.setattr("sublet.loader.hub.DEADLINES", brief)
    hub.add(REPO, folder)
    hub.faults[name] = [fault] * 20

    with pytest.raises(Unavailable, match="stopped answering for acme/tiny"):
        get()


def test_single_settings_come_without_the_weights(hub, folder, tmp_path):
    hub.add(REPO, folder)

    fetch_settings(REPO, {"a.json": "config.json", "b.json": "absent.json"}, tmp_path / "few")

    assert contents(tmp_path / "few") == {"a.json": (folder / "config.json").read_bytes()}


def test_old_weights_beside_new_shards_are_refused_from_the_listing(hub, get, folder):
    (folder / "model-00001-of-00001.safetensors").touch()
    hub.add(REPO, folder)

    with pytest.raises(InvalidInput, match=r"ambiguous.*'model\.safetensors'.*model-00001"):
        get()
    assert hub.downloaded() == []


def test_a_file_that_arrives_changed_is_refused(hub, get, folder):
    repo = hub.add(REPO, folder)
    repo.files[WEIGHTS] = repo.files[WEIGHTS][::-1]

    with pytest.raises(Unavailable, match="arrived damaged"):
        get()
