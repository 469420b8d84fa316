"""What could never run, or would starve the calls or the ledger, fails its build."""

import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from sublet import limits
from sublet.deltas import finetune
from sublet.functions import compression
from sublet.platform.building import builds
from sublet.worker.isolation.runner import PROCESS_BYTES
from testbed.server import wait_until


def set_memory(plane, size_bytes):
    plane.settings = msgspec.structs.replace(plane.settings, memory=str(size_bytes))


def figures(build):
    assert build["error"]["code"] == "not_enough_memory"
    return [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", build["error"]["message"])]


def test_what_is_above_the_memory_does_not_go_live(plane, acme, tiny_llama, two_adapters):
    adapter_bytes = acme.deploy(two_adapters[0], "f")["size_bytes"]
    backbone_bytes = plane.admin.ok("GET", "backbones/base")["size_bytes"]
    set_memory(plane, backbone_bytes)
    needed_bytes, memory_bytes = figures(acme.deploy(two_adapters[1], "f"))
    assert needed_bytes > backbone_bytes + adapter_bytes and memory_bytes == backbone_bytes
    assert figures(acme.deploy(tiny_llama, "f"))[0] == needed_bytes - adapter_bytes
    assert figures(plane.admin.deploy(tiny_llama, "twin"))[0] == needed_bytes - adapter_bytes
    set_memory(plane, needed_bytes)
    assert figures(acme.deploy(two_adapters[1], "f", isolated=True))[0] > PROCESS_BYTES
    assert plane.resolve("f").version == 1
    assert acme.deploy(two_adapters[1], "f")["version"] == 2


def test_what_is_above_the_tenants_caps_does_not_go_live(plane, acme, tiny_llama, two_adapters):
    cap = acme.deploy(two_adapters[0], "f")["size_bytes"]
    isolated = acme.upload(two_adapters[1], "f", isolated=True)
    plane.admin.ok("PATCH", "tenants/acme", json={"max_isolated": 0})
    assert acme.finish(isolated)["error"]["param"] == "isolated"
    plane.admin.ok("PATCH", "tenants/acme", json={"max_isolated": 1, "max_resident_bytes": cap})
    assert figures(acme.deploy(two_adapters[1], "f", isolated=True)) == [cap + PROCESS_BYTES, cap]
    job_bytes = finetune.needed_memory_bytes(tiny_llama)
    assert figures(acme.deploy(tiny_llama, "f", backbone="base")) == [job_bytes, cap]
    assert figures(acme.deploy(tiny_llama, "f"))[1] == cap
    assert acme.deploy(two_adapters[1], "f")["version"] == 2


def test_compressions_leave_room_for_calls(plane, acme, tiny_llama, monkeypatch):
    job_bytes = finetune.needed_memory_bytes(tiny_llama)
    set_memory(plane, job_bytes)
    _, left_bytes, _ = figures(acme.deploy(tiny_llama, "f", backbone="base"))
    assert left_bytes > plane.admin.ok("GET", "backbones/base")["size_bytes"]

    turns = []

    def turn(_, alone):
        turns.append(alone)
        raise compression.SubletError("Far enough.")

    monkeypatch.setattr(compression, "_turn", turn)
    for memory_bytes in (job_bytes + left_bytes, 2 * job_bytes, 2 * (job_bytes + left_bytes)):
        set_memory(plane, memory_bytes)
        acme.deploy(tiny_llama, "f", backbone="base")
    assert turns == [True, True, False]


def test_a_large_compression_waits_for_the_others(plane):
    def take(alone):
        with compression._turn(plane.settings, alone):
            return True

    with ThreadPoolExecutor() as pool, compression._turn(plane.settings, alone=False):
        assert pool.submit(take, alone=False).result(10)
        large = pool.submit(take, alone=True)
        wait_until(large.running)
        with contextlib.suppress(TimeoutError):
            large.result(0.1)
        assert not large.done()
    assert large.result()


@pytest.mark.parametrize("stage", ["upload", "queue", "packing"])
def test_a_deploy_stops_at_the_disks_reserve(
    plane, acme, tiny_llama, two_adapters, monkeypatch, stage
):
    usage = shutil.disk_usage(plane.settings.data)

    def leave(free_bytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free_bytes))

    if stage == "upload":
        leave(limits.DISK_RESERVE_BYTES + 100)
        error = acme.upload(two_adapters[0], "f").json()["error"]
    elif stage == "queue":
        accepted = acme.upload(two_adapters[0], "f")
        leave(limits.DISK_RESERVE_BYTES + 100)
        error = acme.finish(accepted)["error"]
    else:
        monkeypatch.setattr(builds, "REPORT_EVERY_S", 0)
        monkeypatch.setattr(plane.services.artifacts, "put", lambda *_: leave(0))
        error = acme.deploy(tiny_llama, "f")["error"]
    assert error["code"] == "disk_full"
    assert plane.staged_files() == acme.ok("GET", "functions")["data"] == []
