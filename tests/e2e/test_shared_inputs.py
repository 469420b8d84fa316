"""A call's choices share one prompt and one grammar, on the wire and in the worker."""

import json
from concurrent.futures import ThreadPoolExecutor

from sublet import limits

LETTERS = 400_000


def test_many_choices_of_a_large_schema_cost_the_worker_one_copy(server):
    tenant, worker = server.tenant(), server.child("worker")
    # A description may be dropped before the grammar is made, but a property's name cannot be.
    names = ["я" * (LETTERS // 200) + str(number) for number in range(100)]
    schema = {"type": "object", "description": "я" * (LETTERS // 2), "additionalProperties": False}
    schema["properties"] = {name: {"type": "boolean"} for name in names}
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    body["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema},
    }
    content = json.dumps(body | {"n": limits.MAX_CHOICES}, ensure_ascii=False).encode()
    tenant.openai.completions.create(model="tiny", prompt="Hi", max_tokens=1)
    before_bytes = worker.memory_info().rss

    def call(_):
        reply = tenant.http.post("/v1/chat/completions", content=content)
        assert reply.status_code == 200, reply.text
        return reply.json()["usage"]["completion_tokens"], worker.memory_info().rss

    with ThreadPoolExecutor(3) as threads:
        tokens, after_bytes = zip(*threads.map(call, range(3)), strict=True)
    assert tokens == (limits.MAX_CHOICES,) * 3
    assert max(after_bytes) - before_bytes < 64 * limits.MIB
    assert server.worker_status()["largest_message_bytes"] < 32 * limits.MIB
