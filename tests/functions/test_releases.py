import errno
import itertools
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest

from sublet import limits
from sublet.billing import holds
from sublet.billing.holds import Ending, Hold
from sublet.errors import NotFound
from sublet.functions import collection, releases
from sublet.platform.jobs import jobs
from sublet.platform.tenants import tenants
from sublet.protocol.control import InstanceStatus
from testbed import folders, models
from testbed.hub import MockHub


def test_versions_switch_pin_and_roll_back(plane, acme, two_adapters):
    builds = [acme.deploy(adapter, "support") for adapter in two_adapters]
    assert [(b["version"], b["kind"], b["status"], b["backbone"]) for b in builds] == [
        (1, "lora", "ready", "base"),
        (2, "lora", "ready", "base"),
    ]
    first, second = plane.resolve("support@1"), plane.resolve("support@2")
    assert first.target.variant != second.target.variant
    assert plane.resolve("support") == second
    assert second.prices == plane.resolve("base").prices
    assert acme.ok("POST", "functions/support/rollback")["version"] == 1
    assert plane.resolve("support") == first
    assert acme.send("POST", "functions/support/rollback").status_code == 409
    assert acme.send("POST", "functions/support/rollback", json={"version": 9}).status_code == 404
    assert acme.send("DELETE", "functions/support/versions/1").status_code == 409
    acme.ok("DELETE", "functions/support/versions/2")
    assert acme.deploy(two_adapters[1], "support")["version"] == 3
    shown = acme.ok("GET", "functions/support")
    assert [(v["version"], v["live"]) for v in shown["versions"]] == [(1, False), (3, True)]
    for missing in ("support@2", "support@", "support@" + "9" * 30, "base@1", "\0", "x" * 10**6):
        with pytest.raises(NotFound):
            plane.resolve(missing)


def test_a_rollback_goes_to_the_version_that_was_live_before(acme, two_adapters):
    seconds = itertools.count()

    def deploy():
        return acme.deploy(two_adapters[0], "f", keep_alive_s=next(seconds))["version"]

    def back(version=None):
        return acme.ok("POST", "functions/f/rollback", json={"version": version})["version"]

    assert [deploy(), deploy(), back(), deploy(), back()] == [1, 2, 1, 3, 1]
    assert [back(2), back(3), back(), back(3), deploy()] == [2, 3, 2, 3, 4]
    acme.ok("DELETE", "functions/f/versions/3")
    assert [back(), back()] == [2, 1]


def test_a_deleted_names_numbers_are_not_reused(plane, acme, two_adapters):
    acme.deploy(two_adapters[0], "f")
    acme.ok("DELETE", "functions/f")
    for method, path in [("DELETE", ""), ("POST", "/rollback"), ("DELETE", "/versions/1")]:
        assert acme.send(method, f"functions/f{path}").status_code == 404
    assert not plane.read(releases.exists, plane.read(tenants.get, "acme").id, "f")
    assert acme.deploy(two_adapters[1], "f")["version"] == 2
    assert acme.send("POST", "functions/f/rollback").status_code == 409
    with pytest.raises(NotFound):
        plane.resolve("f@1")


def test_a_failed_deploy_changes_nothing(plane, acme, two_adapters, tmp_path):
    acme.deploy(two_adapters[0], "support")
    before, artifacts = plane.resolve("support"), plane.collect()
    broken = shutil.copytree(two_adapters[1], tmp_path / "broken")
    (broken / "chat_template.jinja").write_text("{% if %}")
    assert acme.deploy(broken, "support")["status"] == "failed"
    assert plane.resolve("support") == before
    assert [f["name"] for f in acme.ok("GET", "functions")["data"]] == ["support"]
    assert (plane.collect(), plane.staged_files()) == (artifacts, [])
    assert acme.deploy(two_adapters[1], "support")["version"] == 2


def test_a_full_disk_fails_the_build_cleanly(plane, acme, two_adapters, monkeypatch):
    def put(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(plane.services.artifacts, "put", put)
    assert "disk is full" in acme.deploy(two_adapters[0], "support")["error"]["message"]
    assert plane.staged_files() == []


def test_a_name_used_again_is_another_target_and_workers_hear_of_deletes(
    plane, acme, two_adapters, monkeypatch
):
    acme.deploy(two_adapters[0], "support")
    old, released = plane.resolve("support").target.id, []

    async def statuses(_, targets):
        return {
            "w": SimpleNamespace(instances=[InstanceStatus("", id, "warm", 0) for id in targets])
        }

    async def release(_, targets):
        released.extend(targets)

    assert acme.ok("GET", "functions/support")["state"] == "cold"
    monkeypatch.setattr("sublet.platform.calls.nodes.Nodes.statuses", statuses)
    monkeypatch.setattr("sublet.platform.calls.nodes.Nodes.release", release)
    assert acme.ok("GET", "functions/support")["state"] == "warm"
    acme.ok("DELETE", "functions/support")
    assert released == [old]
    assert acme.send("GET", "functions/support").status_code == 404
    acme.deploy(two_adapters[0], "support")
    assert plane.resolve("support").target.id != old


def test_tenants_do_not_see_each_other(plane, acme, two_adapters):
    build, other = acme.deploy(two_adapters[0], "support"), plane.tenant("other")
    assert other.ok("GET", "functions")["data"] == []
    assert [model["id"] for model in other.ok("GET", "models")["data"]] == ["base"]
    for method, path in [
        ("GET", ""),
        ("DELETE", ""),
        ("POST", "/rollback"),
        ("GET", f"/builds/{build['id']}"),
        ("DELETE", "/versions/2"),
    ]:
        assert other.send(method, f"functions/support{path}").status_code == 404
    with pytest.raises(NotFound):
        plane.resolve("support", "other")


def test_settings_reach_the_target_under_the_tenants_caps(plane, acme, two_adapters):
    acme.deploy(two_adapters[0], "plain")
    acme.deploy(two_adapters[0], "own", isolated=True, keep_alive_s=500)
    plain, own = plane.resolve("plain").target, plane.resolve("own").target
    assert (plain.isolated, plain.keep_alive_s, own.isolated, own.keep_alive_s) == (0, 60, 1, 500)
    plane.admin.ok("PATCH", "tenants/acme", json={"max_keep_alive_s": 100, "max_isolated": 0})
    assert plane.resolve("own").target.keep_alive_s == 100
    assert acme.ok("GET", "functions/own")["keep_alive_s"] == 100
    assert acme.upload(two_adapters[0], "own", isolated=True).status_code == 403


def test_listing_is_paged(acme, two_adapters):
    for name in "cab":
        acme.deploy(two_adapters[0], name)
    pages = [acme.ok("GET", f"functions?limit=2&after={after}") for after in ("", "b")]
    assert [([f["name"] for f in p["data"]], p["has_more"]) for p in pages] == [
        (["a", "b"], True),
        (["c"], False),
    ]


def test_the_backbone_is_found_or_the_choices_are_named(
    plane, acme, tiny_llama, two_adapters, tmp_path
):
    adapter = shutil.copytree(two_adapters[0], tmp_path / "adapter")
    plane.admin.deploy(models.tiny_model(tmp_path / "wide", hidden_size=80), "wide")
    assert acme.deploy(adapter, "f")["backbone"] == "base"
    mismatch = acme.deploy(adapter, "f", backbone="wide")["error"]["message"]
    assert "80" in mismatch and "would fit: base" in mismatch
    assert "base, wide" in acme.upload(adapter, "f", backbone="nope").json()["error"]["message"]
    plane.admin.deploy(tiny_llama, "twin")
    assert "several backbones: base, twin" in acme.deploy(adapter, "f")["error"]["message"]
    folders.edit_json(adapter / "adapter_config.json", base_model_name_or_path="/models/Twin/")
    assert acme.deploy(adapter, "f")["backbone"] == "twin"
    assert acme.deploy(adapter, "f", backbone="base")["backbone"] == "base"


def test_backbones(plane, acme, tiny_llama, two_adapters, monkeypatch):
    admin = plane.admin
    assert plane.resolve("base").context_tokens == models.CONTEXT_TOKENS
    monkeypatch.setattr(limits, "DEFAULT_CONTEXT_TOKENS", 100)
    admin.deploy(tiny_llama, "short", price_input="0.0375", precision="int8")
    admin.deploy(tiny_llama, "asked", context_tokens=500)
    assert [plane.resolve(name).context_tokens for name in ("short", "asked")] == [100, 500]
    assert admin.deploy(tiny_llama, "long", context_tokens=9999)["status"] == "failed"
    shown = admin.ok("PATCH", "backbones/short", json={"price_output": 2})
    assert [shown[f"price_{k}"] for k in ("input", "cached", "output")] == ["0.0375"] * 2 + ["2.00"]
    assert admin.upload(tiny_llama, "base").status_code == 409
    assert acme.upload(two_adapters[0], "base").status_code == 409
    acme.deploy(two_adapters[0], "support", backbone="base")
    assert admin.send("DELETE", "backbones/base").json()["error"]["code"] == "backbone_in_use"
    acme.ok("DELETE", "functions/support")
    admin.ok("DELETE", "backbones/base")
    assert [b["name"] for b in admin.ok("GET", "backbones")["data"]] == ["asked", "short"]


def test_collection_spares_what_is_shared_or_held(plane, acme, two_adapters):
    for name in ("one", "same"):
        acme.deploy(two_adapters[0], name)
    target, everything = plane.resolve("same").target, plane.collect()
    assert everything == {target.model, target.variant, target.tokenizer}
    acme.ok("DELETE", "functions/one")
    assert plane.collect() == everything
    tenant_id = plane.read(tenants.get, "acme").id
    call = Hold(id="call", tenant_id=tenant_id, target_id=target.id, amount_picousd=1)
    assert plane.write(holds.apply, [call], plane.services.ledger._lease.id, 0) == [1]
    acme.ok("DELETE", "functions/same")
    plane.admin.ok("DELETE", "backbones/base")
    assert plane.collect() == everything
    plane.write(holds.end, [Ending("call", "voided")], 0)
    assert plane.collect() == set()


def test_collection_spares_what_a_build_has_stored_or_a_call_just_found(
    plane, acme, two_adapters, monkeypatch
):
    publish, seen = releases.Built, []

    def collect_first(**fields):
        seen.append(fields["digest"] in plane.collect())
        return publish(**fields)

    monkeypatch.setattr(releases, "Built", collect_first)
    acme.deploy(two_adapters[0], "support")
    variant = plane.services.artifacts.path(plane.resolve("support").target.variant)
    acme.ok("DELETE", "functions/support")
    for _ in range(2):
        collection.collect(plane.database, plane.services.artifacts, time.time())
    assert seen == [True] and variant.exists()


def test_a_files_blocks_are_freed_after_the_transaction(plane, acme, two_adapters, monkeypatch):
    acme.deploy(two_adapters[0], "support")
    store, open_at_delete = plane.services.artifacts, []
    variant, delete = plane.resolve("support").target.variant, store.delete

    def watch(digest):
        open_at_delete.extend(file.path for file in psutil.Process().open_files())
        delete(digest)

    monkeypatch.setattr(store, "delete", watch)
    acme.ok("DELETE", "functions/support")
    assert variant not in plane.collect()
    assert str(store.path(variant).resolve()) in open_at_delete


def test_deleting_a_function_ends_its_build(plane, acme, two_adapters):
    accepted = acme.upload(two_adapters[0], "support").json()
    job = plane.write(jobs.start, accepted["id"])
    acme.ok("DELETE", "functions/support")
    plane.attempt(job)
    assert acme.ok("GET", accepted["status_url"])["error"]["code"] == "cancelled"
    assert acme.ok("GET", "functions")["data"] == []


def test_deploys_of_one_name_run_in_order(plane, acme, two_adapters):
    ids = [acme.upload(two_adapters[0], name).json()["id"] for name in ("a", "a", "b")]
    assert [job.id for job in plane.read(jobs.startable)] == [ids[0], ids[2]]
    plane.write(jobs.start, ids[0])
    assert [job.id for job in plane.read(jobs.startable)] == [ids[2]]


def test_a_private_repository_needs_the_tenants_own_token_which_is_not_kept(
    plane, acme, tiny_llama, two_adapters, monkeypatch
):
    def deploy(source, **fields):
        body = {"name": "f", "source": source, "backbone": "base", **fields}
        return acme.finish(acme.send("POST", "functions", json=body))

    with MockHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_operator")
        hub.add("ops/model", tiny_llama, token="hf_operator")
        hub.add("ops/adapter", two_adapters[0], token="hf_operator")
        hub.add("acme/adapter", two_adapters[0], token="hf_tenant_secret")
        hub.add("acme/whole", tiny_llama, token="hf_tenant_secret")
        assert deploy("ops/adapter")["status"] == "failed"
        assert deploy("acme/adapter", hf_token="hf_tenant_secret")["status"] == "ready"
        assert deploy("acme/whole", hf_token="hf_tenant_secret", compression="none")["version"] == 2
        used_bytes = plane.admin.ok("GET", "tenants/acme")["storage_bytes"]
        plane.admin.ok("PATCH", "tenants/acme", json={"max_storage_bytes": used_bytes + 1})
        over = deploy("acme/adapter", hf_token="hf_tenant_secret")
        assert over["error"]["code"] == "storage_quota_exceeded"
        assert "hf_operator" not in {token for _, token in hub.requests}
        added = plane.admin.send("POST", "backbones", json={"name": "m", "source": "ops/model"})
        assert plane.admin.finish(added)["status"] == "ready"
    files = [path for path in plane.settings.database_path.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hf_tenant_secret" in path.read_bytes()]
