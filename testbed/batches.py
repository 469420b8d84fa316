"""Batches through the official client, which here checks every reply strictly against its types."""

import json
from decimal import Decimal

from openai import OpenAI

from testbed.server import TIMEOUT_S, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def strict_client(tenant) -> OpenAI:
    return OpenAI(
        base_url=tenant.base_url,
        api_key=tenant.key,
        max_retries=0,
        timeout=TIMEOUT_S,
        _strict_response_validation=True,
    )


def line(custom_id, body, url=COMPLETIONS) -> bytes:
    fields = {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False).encode()


def jsonl(bodies, url=COMPLETIONS) -> bytes:
    return b"".join(line(index, body, url) + b"\n" for index, body in enumerate(bodies))


def submit(client, content, url=COMPLETIONS, **fields):
    file = client.files.create(file=("requests.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=url, completion_window="24h", **fields
    )


def wait_for(client, batch, condition=lambda batch: batch.status in ENDINGS, timeout_s=TIMEOUT_S):
    def look():
        latest = client.batches.retrieve(batch.id)
        return condition(latest) and latest

    return wait_until(look, timeout_s)


def rows(client, file_id) -> list[dict]:
    content = client.files.content(file_id).content if file_id else b""
    return [json.loads(text) for text in content.splitlines()]


def check_accounted(tenant, client, batch) -> tuple[list[dict], list[dict]]:
    """Each line is in one of the files once, and the tenant paid for just the answers there."""
    answers, errors = rows(client, batch.output_file_id), rows(client, batch.error_file_id)
    counts, usage = batch.request_counts, wait_until(lambda: _settled_usage(tenant))
    assert sorted(int(row["custom_id"]) for row in answers + errors) == list(range(counts.total))
    assert (counts.completed, counts.failed) == (len(answers), len(errors))
    assert usage["requests"] == len(answers)
    for ours, theirs in (("input_tokens", "prompt_tokens"), ("output_tokens", "completion_tokens")):
        tokens = sum(row["response"]["body"]["usage"][theirs] for row in answers)
        assert usage[ours] == getattr(batch.usage, ours) == tokens
    return answers, errors


def _settled_usage(tenant):
    usage = tenant.usage()
    return Decimal(usage["held"]) == 0 and usage
