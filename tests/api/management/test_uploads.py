import hashlib
import json

import pytest

from sublet import limits
from sublet.errors import TooLarge
from sublet.platform.jobs.staging import Meter
from sublet.platform.tenants import tenants
from sublet.store.tables.jobs import jobs

MULTIPART = {"content-type": "multipart/form-data; boundary=b"}


def part(disposition, content="x"):
    return f"--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\n{content}\r\n"


def test_an_upload_is_accepted_with_a_status_to_poll(plane, acme, two_adapters):
    junk = [("optimizer.pt", b"junk" * 1000), ("training_args.bin", b"junk")]
    accepted = acme.upload(two_adapters[0], "support", junk)
    assert accepted.headers["location"] == accepted.json()["status_url"]
    assert (accepted.json()["status"], accepted.json()["progress"]) == ("queued", 0)
    staged = {path.name: path.read_bytes() for path in plane.staged_files()}
    wanted = ("adapter_config.json", "adapter_model.safetensors")
    assert staged == {name: (two_adapters[0] / name).read_bytes() for name in wanted}
    done = acme.finish(accepted)
    assert (done["status"], done["progress"], plane.staged_files()) == ("ready", 1, [])


def test_an_idempotency_key_makes_one_version(plane, acme, two_adapters):
    key = {"idempotency-key": "once"}
    first, again = (acme.upload(two_adapters[0], "f", headers=key) for _ in range(2))
    assert acme.finish(first)["id"] == again.json()["id"]
    plane.admin.ok("PATCH", "tenants/acme", json={"max_storage_bytes": 0})
    assert acme.upload(two_adapters[0], "f", headers=key).json()["version"] == 1
    for reuse in (
        acme.upload(two_adapters[1], "f", headers=key),
        acme.upload(two_adapters[0], "g", headers=key),
    ):
        assert (reuse.status_code, reuse.headers["x-should-retry"]) == (409, "false")
    assert plane.staged_files() == []
    assert plane.tenant("other").deploy(two_adapters[1], "f", headers=key)["version"] == 1


def test_a_key_from_before_options_carried_over_still_finds_its_build(plane, acme):
    def send(**fields):
        body = {"name": "f", "source": "acme/tuned", "keep_alive_s": 5} | fields
        return acme.send("POST", "functions", json=body, headers={"idempotency-key": "once"})

    id = send().json()["id"]
    spec = {"type": "function/1", "tenant_id": plane.read(tenants.get, "acme").id, "name": "f"}
    spec |= {"source": "acme/tuned", "isolated": False, "keep_alive_s": 5.0, "slo": {}}
    spec |= dict.fromkeys(("backbone", "compression", "max_kl", "pooling", "normalize"))
    stored = json.dumps(spec | {"calibration": False})
    row = {"spec": stored, "fingerprint": hashlib.sha256(f"{stored}{{}}".encode()).hexdigest()}
    plane.write(lambda connection: connection.execute(jobs.update().filter_by(id=id).values(row)))
    assert send().json()["id"] == send(slo={"strict": False}).json()["id"] == id
    for other in ({"keep_alive_s": 6}, {"force": True}, {"slo": {"ttft_ms": 9}}):
        assert send(**other).status_code == 409


def test_the_quota_counts_versions_and_waiting_uploads(plane, acme, two_adapters):
    size_bytes = acme.deploy(two_adapters[0], "a")["size_bytes"]
    assert plane.admin.ok("GET", "tenants/acme")["storage_bytes"] == size_bytes
    quota_bytes = size_bytes + sum(path.stat().st_size for path in two_adapters[0].iterdir())
    plane.admin.ok("PATCH", "tenants/acme", json={"max_storage_bytes": quota_bytes})
    waiting, refused = (acme.upload(two_adapters[0], name) for name in "bc")
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, "storage_quota_exceeded")
    plane.admin.ok("PATCH", "tenants/acme", json={"max_storage_bytes": size_bytes * 3 // 2})
    assert acme.finish(waiting)["error"]["code"] == "storage_quota_exceeded"
    acme.ok("DELETE", "functions/a")
    assert acme.deploy(two_adapters[0], "c")["status"] == "ready"


def test_uploads_at_once_share_the_room():
    meter = Meter()
    with meter.metered("a", 10, 100) as first:
        first(6)
        with meter.metered("a", 10, 100) as second, pytest.raises(TooLarge):
            second(6)
        first(4)


def test_the_size_limit_holds_without_a_content_length(plane, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 100)
    body = iter([part('name="file"; filename="README.md"', "x" * 200).encode()])
    assert plane.tenant().send("POST", "functions", MULTIPART, content=body).status_code == 413


def test_bad_forms_are_refused_and_leave_nothing(plane):
    tenant, name, end = plane.tenant(), part('name="name"', "f"), "--b--\r\n"
    config = part('name="file"; filename="adapter_config.json"', "{}")
    for body, cause in [
        (name + part('name="file"; filename="../adapter_config.json"') + end, "plain file name"),
        (name + part('name="file"; filename="/config.json"') + end, "plain file name"),
        (name + config + part('name="f"; filename="adapter_model.bin"') + end, "pickle"),
        (name + config + config + end, "twice"),
        (name + name + end, "twice"),
        (name + config, "last boundary"),
        (name + end, "either files, or"),
        (name + config + part('name="source"', "a/b") + end, "either files, or"),
        (name + part('name="colour"') + end, "colour"),
        (name + part('name="keep_alive_s"', "nan") + end, "keep_alive_s"),
        (part('name="name"', "../f") + config + end, "name must be"),
        (part('name="name"', "f" * 2000) + end, "over 1024 bytes"),
        (part('name="file"; filename="a"') * 1025 + end, "1024 files"),
        ("--b\r\nno header\r\n", "multipart"),
    ]:
        response = tenant.send("POST", "functions", MULTIPART, content=body)
        assert response.is_client_error and cause in response.json()["error"]["message"]
    assert plane.staged_files() == []


def test_a_source_is_never_a_path_or_a_url(plane, tmp_path):
    tenant = plane.tenant()
    for source in (str(tmp_path), "../data", "http://hub.invalid/a/b"):
        response = tenant.send("POST", "functions", json={"name": "f", "source": source})
        assert response.status_code == 400 and "hub id" in response.text
    foreign = tenant.send("POST", "functions", json={"name": "f", "source": "s3://bucket/prefix"})
    assert foreign.status_code == 403
