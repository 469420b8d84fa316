"""One tenant sends the corners of the limits, several at once, while another streams.

Seeded and brief. For a longer search, set CORNERS_MORE (drawn corners) and CORNERS_SEED.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from decimal import Decimal

import pytest

from sublet import limits
from testbed import corners
from testbed.server import Server, wait_until

SEED, MORE = int(os.environ.get("CORNERS_SEED", 0)), int(os.environ.get("CORNERS_MORE", 4))
AT_ONCE = 3
WORKER_MIB = 512
QUIET = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
QUIET |= {"seed": 1, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


def streamed(tenant):
    with tenant.stream(corners.CHAT, QUIET) as (_, events):
        *chunks, last = events
    assert last["usage"]["completion_tokens"] == QUIET["max_tokens"]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads peak memory from /proc")
def test_no_corner_hurts_the_server_or_another_tenant(tmp_path, tiny_llama):
    with Server(tmp_path / "server", "--memory", f"{WORKER_MIB}MiB") as server:
        server.add_backbone("tiny", tiny_llama)
        quiet, noisy = server.tenant(), server.tenant(credit="1000")
        neighbour = corners.Neighbour(noisy, "tiny", corners.save_models(tmp_path))
        neighbour.deploy()
        processes = {role: server.child(role) for role in ("gateway", "worker", "jobs")}
        undisturbed, answers = streamed(quiet), []

        def chat_until_all_are_done():
            answers.append(streamed(quiet))
            return not wait(sent, timeout=0.2).not_done

        with ThreadPoolExecutor(AT_ONCE) as pool:
            sent = [pool.submit(corner, neighbour) for corner in corners.draw(SEED, MORE)]
            wait_until(chat_until_all_are_done, timeout_s=540)

        assert not [each.exception() for each in sent if each.exception()]
        assert set(answers) == {undisturbed}
        assert quiet.usage()["requests"] == 1 + len(answers)
        wait_until(lambda: Decimal(noisy.usage()["held"]) == 0)
        assert neighbour.routes == {
            (method.upper(), path)
            for path, operations in server.admin.get("/openapi.json")["paths"].items()
            for method in operations
            if path.startswith("/v1/")
        }
        assert all(server.child(role) == process for role, process in processes.items())
        assert corners.peak_mib(processes["gateway"].pid) < corners.MAX_GATEWAY_MIB
        assert corners.peak_mib(processes["worker"].pid) < WORKER_MIB
        assert 0 < server.worker_status()["largest_message_bytes"] < 32 * limits.MIB
        assert server.admin.get("/admin/ledger")["ok"]
    assert "Traceback" not in server.log, server.log
