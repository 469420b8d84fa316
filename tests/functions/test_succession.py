"""What carries over between versions, with builds that run when the test says so."""

import json
import shutil

import pytest

from sublet.functions import releases
from sublet.functions.adapter_model_config import foreign_misfits
from sublet.platform.jobs import jobs
from sublet.store.tables.functions import versions
from testbed import finetunes, graphs
from testbed.folders import edit_json
from testbed.hub import MockHub
from tests.support.control import open_plane

SLO = {"ttft_ms": 300, "strict": True}


@pytest.fixture
def plane(tmp_path_factory):
    with open_plane(tmp_path_factory.mktemp("data")) as opened:
        yield opened


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as served:
        monkeypatch.setenv("HF_ENDPOINT", served.url)
        yield served


def from_hub(account, source, name="f", **fields):
    body = {"name": name, "source": source, **fields}
    return account.finish(account.send("POST", "functions", json=body))


def chosen(account, name="f"):
    """The options that are not at their defaults."""
    options = account.ok("GET", f"functions/{name}")["options"]
    return {key: value for key, value in options.items() if value and value != 60}


def cause(build):
    assert build["status"] == "failed"
    return build["error"]["message"]


def forget_options(plane):
    """As the first release stored its versions."""
    older = versions.update().values(options=None, declared=None, hint=None)
    plane.write(lambda connection: connection.execute(older))


def test_json_names_keeps_or_resets_each_option(plane, acme, hub, two_adapters):
    hub.add("acme/a", two_adapters[0])
    options = {"backbone": "base", "isolated": True, "keep_alive_s": 600, "slo": SLO}
    from_hub(acme, "acme/a", **options)
    assert from_hub(acme, "acme/a")["carried_over"] == sorted(options)
    model = plane.resolve("f")
    assert (model.target.isolated, model.target.keep_alive_s, model.slo.ttft_ms) == (True, 600, 300)
    from_hub(acme, "acme/a", isolated=False, slo={"tbt_ms": 50, "strict": None})
    kept = {"backbone": "base", "keep_alive_s": 600}
    assert chosen(acme) == kept | {"slo": {"ttft_ms": 300, "tbt_ms": 50}}
    from_hub(acme, "acme/a", slo={})
    assert chosen(acme) == kept
    from_hub(acme, "acme/a", backbone=None, keep_alive_s=None)
    assert chosen(acme) == {}

    acme.ok("POST", "functions/f/rollback", json={"version": 1})
    from_hub(acme, "acme/a")
    assert chosen(acme) == options
    forget_options(plane)
    from_hub(acme, "acme/a")
    assert chosen(acme) == options
    plane.admin.ok("PATCH", "tenants/acme", json={"max_isolated": 0})
    assert "--reset isolated" in cause(from_hub(acme, "acme/a"))
    acme.ok("DELETE", "functions/f")
    assert from_hub(acme, "acme/a")["carried_over"] == []


def test_a_build_takes_the_options_of_the_version_that_it_replaces(
    plane, acme, two_adapters, monkeypatch
):
    acme.deploy(two_adapters[0], "f")
    acme.upload(two_adapters[0], "f", isolated=True)
    assert acme.finish(acme.upload(two_adapters[1], "f", keep_alive_s=5))["version"] == 3
    assert chosen(acme) == {"isolated": True, "keep_alive_s": 5}

    built = releases.Built

    def roll_back_first(**fields):
        acme.ok("POST", "functions/f/rollback", json={"version": 2})
        return built(**fields)

    monkeypatch.setattr(releases, "Built", roll_back_first)
    assert acme.deploy(two_adapters[1], "f")["version"] == 4
    assert chosen(acme) == {"isolated": True}


def test_a_fine_tune_keeps_its_backbone_and_so_its_prices(
    plane, acme, tiny_llama, two_adapters, tmp_path
):
    plane.admin.ok("PATCH", "backbones/base", json={"price_input": 7})
    tuned = finetunes.perturbed(tmp_path / "tuned", tiny_llama)
    acme.upload(tuned, "f", backbone="base", compression="none")
    queued = acme.upload(tuned, "f")
    assert (acme.finish(queued)["kind"], plane.resolve("f").backbone) == ("model", "base")
    forget_options(plane)
    assert acme.deploy(tuned, "f")["carried_over"] == ["backbone", "compression"]
    assert "no effect when" in acme.upload(tuned, "f", max_kl=1).json()["error"]["message"]

    edit_json(tuned / "config.json", _name_or_path="acme/Other-1B")
    assert "--reset backbone" in cause(acme.deploy(tuned, "f"))
    stranger = finetunes.perturbed(tmp_path / "stranger", tiny_llama, spread=2)
    assert "--reset backbone" in cause(acme.deploy(stranger, "f"))

    assert acme.deploy(two_adapters[0], "f")["kind"] == "lora"
    assert chosen(acme) == {"backbone": "base"}
    job = plane.write(jobs.start, acme.upload(tuned, "f").json()["id"])
    plane.attempt(job)
    assert (job.lane, plane.read(jobs.find, job.id).lane) == ("model", "delta")


def test_a_backbone_that_carried_over_vouches_for_one_base_model(
    plane, acme, hub, tiny_llama, two_adapters, tmp_path
):
    adapter = shutil.copytree(two_adapters[0], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="ops/Tiny")
    assert "update --origin" in cause(acme.deploy(adapter, "f"))
    plane.admin.ok("DELETE", "backbones/base")
    hub.add("ops/Tiny-Instruct", tiny_llama)
    body = {"name": "tiny", "source": "ops/Tiny-Instruct"}
    plane.admin.finish(plane.admin.send("POST", "backbones", json=body))

    def deploy(base, name="f", **fields):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        return acme.deploy(adapter, name, **fields)

    for other in ("ops/Tiny", "/models/Tiny"):  # although the backbone is called so
        assert "give --backbone tiny if" in cause(deploy(other))
    assert "does not say what model" in deploy("/data/model")["hint"]
    assert "trained on 'ops/Tiny'" in deploy("ops/Tiny", backbone="tiny")["hint"]
    assert "trained on 'unsloth/tiny-bnb-4bit'" in deploy("unsloth/tiny-bnb-4bit")["hint"]
    assert "--reset backbone" in cause(deploy("ops/Other"))
    assert deploy("/models/Tiny-Instruct")["hint"] is None

    plane.admin.deploy(tiny_llama, "plain")
    assert "several backbones" in cause(deploy("ops/Tiny", "g"))
    plane.admin.ok("PATCH", "backbones/plain", json={"origin": "ops/Tiny"})
    assert deploy("ops/Tiny", "g")["backbone"] == "plain"
    assert "Use --backbone plain" in cause(deploy("ops/Tiny"))


def test_an_export_is_pooled_as_the_model_that_it_names(plane, acme, hub, tmp_path):
    def publish(repository, base=None, pooling=None, modules=None):
        settings = {
            "config.json": {"max_position_embeddings": graphs.POSITIONS, "_name_or_path": base},
            "1_Pooling/config.json": pooling and {"pooling_mode": pooling},
            "modules.json": modules and graphs.modules(*modules),
        }
        hub.add(repository, graphs.save_graph(tmp_path / repository, settings=settings))
        return repository

    bge = publish("baai/bge", pooling="cls", modules=["Pooling"])
    export = publish("x/bge", "/hub/models--baai--bge/snapshots/0a1b2c3d")
    assert "cls pooling, not normalised" in from_hub(acme, export)["hint"]
    forget_options(plane)
    nameless = publish("x/nameless")
    assert "cls pooling, not normalised" in from_hub(acme, nameless)["hint"]

    dense = publish("acme/dense", pooling="mean", modules=["Pooling", "Dense"])
    for source, words in [
        (nameless, "names no model"),
        (publish("x/plain", nameless), "Nor has x/nameless"),
        (publish("x/lost", "acme/gone"), "The hub has no model acme/gone"),
        (publish("x/dense", dense), "'Dense'"),
    ]:
        message = cause(from_hub(acme, source, "g"))
        assert words in message and "--pooling" in message

    from_hub(acme, bge, "g", pooling="max")
    assert "max pooling" in from_hub(acme, bge, "g")["hint"]
    mean = publish("acme/mean", pooling="mean")
    assert "--reset pooling" in cause(from_hub(acme, mean, "g"))
    assert "mean pooling" in from_hub(acme, mean, "g", pooling=None)["hint"]


def test_a_model_with_no_template_does_not_replace_one_that_chats(
    acme, tiny_llama, two_adapters, tmp_path
):
    acme.deploy(two_adapters[0], "f")
    bare = shutil.copytree(tiny_llama, tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    assert "every chat would fail" in cause(acme.deploy(bare, "f"))
    assert acme.deploy(bare, "f", force=True)["version"] == 2


def test_the_audit_log_has_a_builds_own_outcome(plane, acme, tiny_llama, two_adapters):
    once = {"headers": {"idempotency-key": "once"}}
    accepted = [
        acme.upload(two_adapters[0], "good", **once),
        acme.upload(two_adapters[0], "bad", extra=[("chat_template.jinja", b"{% if %}")]),
        acme.upload(two_adapters[0], "gone"),
        plane.admin.upload(tiny_llama, "long", context_tokens=9999),
        plane.admin.upload(tiny_llama, "sound"),
    ]

    def outcomes():
        entries = {entry["id"]: entry for entry in plane.admin.ok("GET", "audit")["data"]}
        mine = [entries[reply.headers["x-request-id"]] for reply in accepted]
        assert [e["details"]["build_id"] for e in mine] == [r.json()["id"] for r in accepted]
        return [entry["outcome"] for entry in mine]

    assert outcomes() == ["started"] * 5
    acme.ok("DELETE", "functions/gone")
    plane.run_builds()
    ended = ["ok", "chat_template_failed", "cancelled", "invalid_value", "ok"]
    assert outcomes() == ended
    accepted.append(acme.upload(two_adapters[0], "good", **once))
    jobs.forget_old(plane.database, float("inf"))
    assert outcomes() == [*ended, "ok"]


def test_rope_is_compared_for_a_backbone_that_only_vllm_runs(tmp_path):
    backbone = json.dumps({"rope_theta": 1e6, "rope_scaling": None, "hidden_act": "gelu"})

    def misfits(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return "".join(foreign_misfits(tmp_path, backbone))

    assert not misfits(rope_parameters={"rope_type": "default", "rope_theta": 1e6}, use_cache=False)
    assert "'rope_theta'" in misfits(rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert "'rope_type'" in misfits(rope_theta=1e6, rope_scaling={"type": "yarn", "factor": 4})
