"""What calls cost on a real server, also when they are cut short."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest

from sublet.billing.money import DEFAULT_PRICES
from sublet.errors import SubletError
from testbed.server import Server, is_gone, wait_until

PROMPT = list(range(10, 110))
# Many seconds of work, so that it is certain to be running when it is interrupted.
LONG = {"n": 32, "max_tokens": 1900}


def cost(input=0, cached=0, output=0):
    counts = {"input": input, "cached": cached, "output": output}
    return sum(Decimal(DEFAULT_PRICES[kind]) * count for kind, count in counts.items()) / 10**6


def complete(tenant, **options):
    usual = {"model": "tiny", "prompt": PROMPT, "extra_body": {"ignore_eos": True}}
    return tenant.openai.completions.create(**usual | options)


def settled(tenant):
    """The tenant's usage, once it has been charged and nothing is held."""
    return wait_until(lambda: (u := tenant.usage())["requests"] and u["held"] == "0.00" and u)


def is_up(server):
    with contextlib.suppress(SubletError):
        return server.admin.get("/admin/ledger")


def test_a_call_is_charged_its_usage_before_it_ends(server):
    tenant = server.tenant()
    first = complete(tenant, n=2)
    assert Decimal(tenant.usage()["cost"]) == cost(input=100, output=32)
    assert tenant.get(f"/v1/usage/{first._request_id}")["output_tokens"] == 32

    *_, last = complete(tenant, stream=True, stream_options={"include_usage": True})
    cached = last.usage.prompt_tokens_details.cached_tokens
    usage = tenant.usage()
    assert 0 < cached == usage["cached_tokens"]
    assert (
        Decimal(usage["cost"]) == cost(200 - cached, cached, 48) == 10 - Decimal(usage["balance"])
    )
    assert (usage["requests"], usage["held"]) == (2, "0.00")


def test_a_client_that_leaves_a_stream_pays_for_the_work_done(server):
    tenant = server.tenant()
    with complete(tenant, stream=True, **LONG) as stream:
        next(stream)
    usage = settled(tenant)
    assert (usage["requests"], usage["input_tokens"]) == (1, 100)
    assert 0 < usage["output_tokens"] < 32 * 1900
    assert Decimal(usage["cost"]) == cost(input=100, output=usage["output_tokens"])


def test_a_client_that_leaves_before_a_whole_answer_stops_it(server):
    tenant = server.tenant()
    body = json.dumps({"model": "tiny", "prompt": PROMPT, "ignore_eos": True} | LONG)
    head = f"Host: x\r\nAuthorization: Bearer {tenant.key}\r\nContent-Length: {len(body)}"
    steps = server.worker_status()["counters"].get("steps", 0)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.worker_status()["counters"].get("steps", 0) > steps + 10)
    usage = settled(tenant)
    assert usage["requests"] == 1 and 0 < usage["output_tokens"] < 32 * 1900


def test_credit_for_one_call_pays_for_one_of_twenty(server):
    tenant = server.tenant(credit=str(cost(input=100, output=16)))

    def attempt(_):
        try:
            return complete(tenant).object
        except openai.RateLimitError as error:
            return error.code

    with ThreadPoolExecutor(20) as pool:
        outcomes = sorted(pool.map(attempt, range(20)))
    assert outcomes == ["insufficient_quota"] * 19 + ["text_completion"]
    assert tenant.usage()["balance"] == "0.00"


def test_a_call_without_a_limit_runs_on_what_the_balance_covers(server):
    tenant = server.tenant(credit=str(cost(input=100, output=15)))
    with pytest.raises(openai.RateLimitError):
        complete(tenant, max_tokens=16)
    reply = complete(tenant, max_tokens=None, n=2)
    assert (reply.usage.completion_tokens, reply.sublet["affordable_tokens"]) == (14, 7)
    assert reply.choices[0].finish_reason == "length"
    assert Decimal(tenant.usage()["balance"]) == cost(output=1)


def test_a_stream_that_outlasts_the_drain_pays_for_the_work_done(tmp_path, tiny_llama):
    with Server(tmp_path, SUBLET_DRAIN_SECONDS="0") as server:
        server.add_backbone("tiny", tiny_llama)
        tenant = server.tenant()
        with complete(tenant, stream=True, **LONG | {"n": 128}) as stream:
            next(stream)
            assert server.stop() == 0
        server.start()
        assert 0 < tenant.usage()["output_tokens"] < 128 * 1900


def test_a_killed_gateway_stops_its_calls_and_loses_no_charge(tmp_path, tiny_llama):
    with Server(tmp_path) as server:
        server.add_backbone("tiny", tiny_llama)
        tenant = server.tenant()
        with complete(tenant, stream=True, **LONG):
            complete(tenant, prompt=[1, 2, 3])
            worker, gateway = server.child("worker"), server.child("gateway")
            gateway.kill()
            wait_until(lambda: is_gone(gateway))
        status = wait_until(lambda: is_up(server) and server.worker_status())
        assert worker.is_running() and status["running"] + status["waiting"] == 0
        usage = tenant.usage()
        assert (Decimal(usage["cost"]), usage["held"]) == (cost(input=3, output=16), "0.00")
        assert server.admin.get("/admin/ledger")["ok"]
