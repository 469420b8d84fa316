"""Stores a small backup in today's formats, with what it served, for every later release to open.

    python -m tests.store.stored

Run it when any stored format gets a new version. Keep the archives of earlier releases.
"""

import contextlib
import json
import tarfile
import tempfile
import time
from pathlib import Path

from sublet.billing import holds, invoices, journal
from sublet.loader import packed
from sublet.platform.backups import manifest
from sublet.platform.batch import batches
from sublet.platform.batch.inputs import Survey
from sublet.platform.calls import drains, responses
from sublet.platform.tenants import tenants
from sublet.settings import Settings
from sublet.store import migrate
from sublet.store.database import Database
from sublet.store.tables.batches import results
from sublet.store.tables.ledger import credit_alerts
from sublet.text import config
from sublet_client.rest import once
from testbed import classifiers, finetunes, graphs, models
from testbed.batches import COMPLETIONS, jsonl, submit, wait_for
from testbed.server import Server
from tests.billing import books
from tests.support.control import Account, open_plane

FOLDER = Path(__file__).with_name("archives")
VERSIONS = {
    "backup": manifest.FORMAT_VERSION,
    "schema": migrate.revisions()[-1],
    "packed": packed.FORMAT_VERSION,
    "text": config.FORMAT_VERSION,
    "invoice": invoices.FORMAT,
    "journal": journal.FORMAT_VERSION,
    "response": responses.FORMAT_VERSION,
}
CURRENT = FOLDER / f"{'-'.join(f'{name}{number}' for name, number in VERSIONS.items())}.tar.xz"

# How far each one's log-probabilities may move with the instruction set.
TOLERANCES = dict.fromkeys(("tiny", "experts", "adapter", "adapter@2", "delta", "whole"), 0.05)
FAMILIES = {"recurrent": "qwen3_5_text", "sinks": "gpt_oss", "shared-kv": "gemma4_text"}
TOLERANCES |= dict.fromkeys(FAMILIES, 0.05) | {"quantised": 0.25, "four-bits": 0.25}
LINE = {"model": "adapter", "prompt": "Hi", "max_tokens": 2}
FIRST_RESULT = b'{"custom_id": "0"}\n'
JOURNAL_PICOUSD = 7
CENTURY_S = 100 * 365 * 86_400
RETAINED = {
    "files": "expires_at",
    "batches": "expires_at finished_at",
    "responses": "created_at",
    "jobs": "finished_at",
}


def likeliest(tenant, model, count):
    """The log-probabilities of the first token of an answer, by its bytes."""
    chat = [{"role": "user", "content": models.CORPUS[1]}]
    reply = tenant.openai.chat.completions.create(
        model=model, messages=chat, max_tokens=1, logprobs=True, top_logprobs=count
    )
    tops = reply.choices[0].logprobs.content[0].top_logprobs
    return {bytes(each.bytes).hex(): each.logprob for each in tops}


def embedding(tenant):
    return tenant.openai.embeddings.create(model="embedder", input="hello").data[0].embedding


def probabilities(tenant, model):
    [row] = tenant.call("POST", "/v1/classify", json={"model": model, "input": "hello"})["data"]
    return row["probs"]


def continued_tokens(tenant, response_id):
    reply = tenant.openai.responses.create(
        model="adapter", input="And?", previous_response_id=response_id, max_output_tokens=16
    )
    return reply.usage.input_tokens


def write(work, archive):
    with Server(work, "--device", "cpu") as server:
        tenant = server.tenant("acme")
        adapter = _deploy(server, tenant, work)
        expected = {
            "answers": {model: likeliest(tenant, model, 5) for model in TOLERANCES},
            "embedding": embedding(tenant),
            "classes": {model: probabilities(tenant, model) for model in ("triage", "encoder")},
        }
        id = tenant.openai.responses.create(model="adapter", input="Hi", max_output_tokens=16).id
        expected["conversation"] = {"id": id, "tokens": continued_tokens(tenant, id)}
        paths = _use(server, tenant, id)
        server.stop()
    with open_plane(server.data) as plane:  # which runs no job
        invoices.close_months(plane.database, time.time() + 40 * 86_400)
        expected["unfinished"] = _leave_unfinished(plane, adapter)
        _keep_from_expiring(plane.database)
        _leave_a_drain_and_an_alert(plane)
        acme = Account(plane, tenant.key, "/v1")
        paths.append(f"/v1/invoices/{acme.ok('GET', 'invoices')['data'][0]['month']}")
        expected["key"] = tenant.key
        expected["views"] = {
            path: (plane.admin if path.startswith("/admin") else acme).ok("GET", path)
            for path in paths
        }
    _leave_a_charge_in_the_journal(Settings(data=str(server.data)))
    server.cli_json("backup", work / "backup")
    (work / "expected.json").write_text(json.dumps(expected, indent=2))
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("backup", "expected.json"):
            tar.add(work / name, name, filter=_without_owner)


def _deploy(server, tenant, work):
    """Each kind of backbone and of version that a CPU runs. Gives an adapter's folder."""
    base = models.tiny_model(work / "base")
    server.add_backbone("tiny", base, precision="exact")
    adapter = models.tiny_adapter(work / "adapter", base)
    tenant.deploy(adapter, "adapter", slo={"ttft_ms": 60_000})
    tenant.deploy(models.tiny_adapter(work / "dora", base, seed=1, use_dora=True), "adapter")
    tenant.call("POST", "/v1/functions/adapter/rollback", json={})
    tenant.deploy(adapter, "split", labels={"commit": "4f1c"}, keep_versions=5)
    tenant.deploy(work / "dora", "split", promote=False)
    tuned = finetunes.perturbed(work / "tuned", base)
    assert tenant.deploy(tuned, "delta", backbone="tiny", max_kl=10)["kind"] == "delta"
    assert tenant.deploy(base, "whole")["kind"] == "model"
    tenant.deploy(graphs.save_graph(work / "graph"), "embedder")
    classifiers.tiny_decoder(work / "triage", base, lora={}, num_labels=3)
    tenant.deploy(work / "triage", "triage")
    tenant.deploy(classifiers.tiny_encoder(work / "encoder", num_labels=3), "encoder")
    server.add_backbone("quantised", base, precision="int8")
    server.add_backbone("four-bits", base, precision="int4", kv_bits=8)
    for name, family in FAMILIES.items():
        server.add_backbone(name, models.tiny_model(work / name, family), precision="exact")
    experts = models.tiny_model(work / "experts", "granitemoe", tied=True, intermediate_size=21)
    server.add_backbone("experts", experts, precision="exact")
    return adapter


def _use(server, tenant, response_id):
    """Fill the other tables. Gives the paths that show what is stored."""
    client, admin = tenant.openai, server.admin
    batch = wait_for(client, submit(client, jsonl([LINE]), metadata={"run": "nightly"}))
    key = tenant.call("POST", "/v1/keys", json={"name": "ci", "scopes": ["infer"]})["id"]
    tenant.call("POST", f"/v1/keys/{key}/rotate", json={"grace_s": 60})
    tenant.call("PUT", f"/v1/budgets/{key}", json={"amount": "2.5", "period": "total"})
    rule = {"tenant": "acme", "tier": "priority", "price_multiplier": "1.5"}
    admin.call("POST", "/admin/prices", json=rule | {"price_input": "1", "price_output": "2"})
    refund = {"request_id": response_id.removeprefix("resp_")}
    admin.call("POST", "/admin/tenants/acme/refunds", json=refund, headers={"idempotency-key": "r"})
    tenant.call("POST", "/v1/functions/split/split", json={"split": {1: 80, 2: 20}})
    tenant.call("POST", "/v1/keys", json={"functions": ["adapter"]})
    admin.call("POST", "/admin/tenants/acme/credits", json={"amount": 5}, headers=once("typo"))
    admin.call("POST", "/admin/tenants/acme/reversals", json={"credit_id": "typo"})
    client.completions.create(**LINE, user="ann", extra_body={"metadata": {"a": "b"}})
    own = [
        "transfers",
        "usage",
        "usage/records",
        "keys",
        "budgets",
        "audit",
        "files",
        "batches",
        "functions",
    ]
    own += ["functions/adapter", "functions/delta", f"files/{batch.output_file_id}/content"]
    own.append(f"responses/{response_id}")
    return [*(f"/v1/{path}" for path in own), "/admin/backbones", "/admin/prices"]


def _leave_unfinished(plane, adapter):
    """Another tenant's build, and its batch of two lines with one answered."""
    other = plane.tenant("globex", credit="1")
    form = {"data": {"purpose": "batch"}, "files": {"file": jsonl([LINE | {"model": "tiny"}] * 2)}}
    fields = {"endpoint": COMPLETIONS, "completion_window": "24h"}
    fields["input_file_id"] = other.ok("POST", "files", **form)["id"]
    id = other.ok("POST", "batches", json=fields)["id"]
    batch = plane.read(batches.get, plane.read(tenants.get, "globex").id, id)
    batch = plane.write(batches.begin, batch, Survey(2, "tiny", []))
    row = {"batch_id": id, "line": 1, "succeeded": True, "content": FIRST_RESULT}
    with plane.database.writing() as connection:  # as schema 0001 kept it, whose table remains
        batches.count(connection, batch, 0, [batches.Counts(completed=1)])
        connection.execute(results.insert(), row)
    return {"key": other.key, "batch": id, "build": other.upload(adapter, "f").json()["status_url"]}


def _keep_from_expiring(database):
    with database.writing() as connection:
        for table, columns in RETAINED.items():
            for name in columns.split():
                connection.exec_driver_sql(f"UPDATE {table} SET {name} = {name} + {CENTURY_S}")


def _leave_a_drain_and_an_alert(plane):
    plane.write(drains.keep, "gone", True)
    row = {"tenant_id": plane.read(tenants.get, "globex").id, "id": "evt_1", "attempts": 1}
    plane.write(
        lambda connection: connection.execute(credit_alerts.insert(), row | {"created_at": 0})
    )


def _leave_a_charge_in_the_journal(settings):
    with contextlib.closing(Database.open(settings)) as database:
        tenant_id = books.read(database, tenants.get, "globex").id
        books.write(database, holds.apply, [books.hold("waiting", tenant_id, 10)], "gone", 0)
    charges = {"waiting": books.used(JOURNAL_PICOUSD)}
    journal.append(Path(settings.data) / "journal", charges, time.time())


def _without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary), CURRENT)
    print(CURRENT)
