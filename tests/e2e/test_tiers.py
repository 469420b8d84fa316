"""Tiers, their prices, SLOs and full queues, as a caller sees them on a real server."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sublet import limits
from sublet.errors import SubletError
from testbed import models
from testbed.server import Server, wait_until
from tests.support.streams import braked, with_brake

AMPLE = {"ttft_ms": 60_000, "tbt_ms": 10_000}
SUSPENDED_S = 1.0
MILLIONTH = Decimal("0.000001")


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("own")
    with Server(folder, SUBLET_FLEX_MULTIPLIER="0.35", **with_brake(folder)) as running:
        running.add_backbone("tiny", tiny_llama, price_input="1", price_output="3")
        yield running


def complete(tenant, extra=(), **options):
    """At the listed prices, this costs 20 millionths of a dollar."""
    usual = {"model": "tiny", "prompt": [5] * 8, "max_tokens": 4}
    extra_body = {"ignore_eos": True, **dict(extra)}
    return tenant.openai.completions.create(**usual | options, extra_body=extra_body)


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.admin.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    [value] = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return value


@pytest.mark.parametrize(
    ("asked", "cap", "tier", "multiplier"),
    [
        (None, "priority", "default", "1.00"),
        ("auto", "priority", "default", "1.00"),
        ("scale", "priority", "default", "1.00"),
        ("priority", "priority", "priority", "2.00"),
        ("fast", "priority", "priority", "2.00"),
        ("flex", "priority", "flex", "0.35"),
        ("priority", "default", "default", "1.00"),
        (None, "flex", "flex", "0.35"),
    ],
)
def test_a_call_is_charged_for_the_tier_that_it_ran_in(own, asked, cap, tier, multiplier):
    cost = 20 * MILLIONTH * Decimal(multiplier)
    tenant = own.tenant(credit=str(cost), max_tier=cap)
    reply = complete(tenant, {"service_tier": asked})
    record = tenant.get(f"/v1/usage/{reply._request_id}")
    assert (reply.service_tier, record["tier"]) == (tier, tier)
    assert (record["price_multiplier"], Decimal(record["cost"])) == (multiplier, cost)
    assert tenant.usage()["balance"] == "0.00" and own.admin.get("/admin/ledger")["ok"]


def test_the_hold_is_at_the_tiers_price(own):
    tenant = own.tenant(credit=str(39 * MILLIONTH))
    with pytest.raises(openai.RateLimitError, match=r"may cost 0\.00004 USD"):
        complete(tenant, {"service_tier": "priority"})
    reply = complete(tenant, {"service_tier": "priority"}, max_tokens=None)
    assert reply.sublet["affordable_tokens"] == reply.usage.completion_tokens == 3
    assert Decimal(tenant.usage()["balance"]) == 5 * MILLIONTH


def test_replies_records_and_metrics_say_whether_the_slo_was_met(own):
    tenant = own.tenant()

    def counts():
        labels = [{"tier": "priority", "outcome": outcome} for outcome in ("met", "missed")]
        return [metric(own, "sublet_slos_total", **each) for each in labels]

    met, missed = counts()
    ample = {"service_tier": "priority", "slo": AMPLE}
    reply = complete(tenant, ample | {"workflow": {"id": "run", "deadline_ms": 60_000}}, n=2)
    assert (
        reply.sublet["slo_met"] is tenant.get(f"/v1/usage/{reply._request_id}")["slo_met"] is True
    )
    for include_usage in (False, True):
        options = {"stream": True, "stream_options": {"include_usage": include_usage}}
        chunks = [chunk.to_dict() for chunk in complete(tenant, ample, **options)]
        assert {chunk["service_tier"] for chunk in chunks} == {"priority"}
        assert "cold" in chunks[0]["sublet"] and chunks[-1]["sublet"]["slo_met"] is True

    tight = {"service_tier": "priority", "slo": {"deadline_ms": 500}}
    worker = own.child("worker")
    with braked(own):
        stream = complete(tenant, tight, max_tokens=2000, stream=True)
        worker.suspend()
    try:
        with pytest.raises(TimeoutError):
            wait_until(lambda: tenant.usage()["held"] == "0.00", timeout_s=SUSPENDED_S)
    finally:
        worker.resume()
    assert list(stream)[-1].sublet["slo_met"] is False
    assert counts() == [met + 3, missed + 1]
    assert metric(own, "sublet_worker_device_seconds_total", tenant=tenant.name) > 0
    assert metric(own, "sublet_worker_swap_bytes") >= 0


def test_a_function_has_a_default_slo(own, tiny_llama, tmp_path):
    tenant, adapter = own.tenant(), models.tiny_adapter(tmp_path, tiny_llama)
    flags = ("--slo-ttft-ms", "60000", "--slo-tbt-ms", "10000", "--slo-strict")
    own.cli_json("deploy", adapter, "--name", "f", *flags, tenant=tenant)
    assert tenant.function("f")["slo"] == AMPLE | {"strict": True}
    assert complete(tenant, model="f").sublet["slo_met"]
    with pytest.raises(SubletError, match=r"slo\.ttft_ms"):
        tenant.deploy(adapter, "f", slo={"ttft_ms": 0})


def test_a_bad_tier_slo_or_workflow_is_refused_by_name(own):
    tenant = own.tenant()
    for extra, param in [
        ({"service_tier": "gold"}, "service_tier"),
        ({"slo": 200}, "slo"),
        ({"slo": {"ttft_ms": 0}}, "slo.ttft_ms"),
        ({"slo": {"deadline_ms": limits.MAX_SLO_MS + 1}}, "slo.deadline_ms"),
        ({"slo": {"ttft": 200}}, "slo.ttft"),
        ({"workflow": {"id": "run"}}, "workflow.deadline_ms"),
        ({"workflow": {"id": "x" * 257, "deadline_ms": 5}}, "workflow.id"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            complete(tenant, extra)
        assert caught.value.param == param


def test_a_full_queue_gives_429_with_retry_after_and_costs_nothing(own):
    tenant, calls = own.tenant(), limits.MAX_QUEUED_PER_TENANT // limits.MAX_CHOICES + 4
    each = (8 + 3 * 16 * limits.MAX_CHOICES) * MILLIONTH

    def attempt():
        try:
            return complete(tenant, n=limits.MAX_CHOICES, max_tokens=16) and None
        except openai.RateLimitError as error:
            return error

    worker = own.child("worker")
    with ThreadPoolExecutor(calls) as pool:
        worker.suspend()  # so that they all arrive at once
        try:
            attempts = [pool.submit(attempt) for _ in range(calls)]
            wait_until(lambda: Decimal(tenant.usage()["held"]) == calls * each)
        finally:
            worker.resume()
    refusals = [error for future in attempts if (error := future.result())]
    assert {error.code for error in refusals} == {"rate_limit_exceeded"}
    assert all(int(error.response.headers["retry-after"]) >= 1 for error in refusals)
    assert Decimal(tenant.usage()["cost"]) == (calls - len(refusals)) * each
