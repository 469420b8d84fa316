"""Billing's commands, and what they do to real calls."""

import json

import openai
import pytest


def test_prices_terms_and_budgets_decide_what_a_call_pays(server):
    tenant = server.tenant(credit="0")
    name, [key] = tenant.name, tenant.get("/v1/keys")["data"]

    def complete(max_tokens):
        options = {"max_tokens": max_tokens, "extra_body": {"ignore_eos": True}}
        return tenant.openai.completions.create(model="tiny", prompt=[5, 6, 7], **options)

    server.cli_json("billing", "postpaid", name, "20")
    server.cli_json("price", "set", "--tenant", name, "--price-input", 0, "--price-output", 10**6)
    first = complete(4)
    server.cli_json("budget", "set", key["id"], 10, "--tenant", name)
    with pytest.raises(openai.RateLimitError, match=r"this key's budget is 6\.00"):
        complete(7)
    assert complete(None).sublet["affordable_tokens"] == 6
    tenant_path = f"/admin/tenants/{name}"
    server.admin.call("DELETE", f"{tenant_path}/budgets/{key['id']}")
    with pytest.raises(openai.RateLimitError, match=r"monthly limit is 10\.00"):
        complete(11)

    server.admin.call("POST", "/admin/prices", json={"tenant": name})
    complete(11)
    record = tenant.get(f"/v1/usage/{first._request_id}")
    assert (record["cost"], record["price_output"]) == ("4.00", "1000000.00")
    assert record["worker"] and record["cold"] == first.sublet["cold"]
    assert record["prefill_ms"] == first.sublet["prefill_ms"]
    assert record["ttft_ms"] <= record["total_ms"]
    assert server.cli_json("billing", "refund", name, first._request_id)["amount"] == "4.00"
    [group] = server.cli_json("usage", "--by", "model,key", "--tenant", name)
    assert (group["model"], group["key_id"], group["requests"]) == ("tiny", key["id"], 3)
    lines = server.cli("billing", "records", "--after", 1, tenant=tenant).stdout.splitlines()
    assert [json.loads(line)["output_tokens"] for line in lines] == [6, 11]
