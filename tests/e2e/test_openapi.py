"""Requests made from our own OpenAPI document: none may get a 5xx.

Each route gets a sound request, and then its fields at their edges, singly and mixed. Where that
is more than FUZZ_EXAMPLES bodies, FUZZ_SEED picks among them. With 5000, all are sent.
"""

import itertools
import json
import os
import random
import re
import time
from collections import Counter, defaultdict
from urllib.parse import quote, urlencode

import msgspec
import pytest

from sublet.api.anthropic.schemas import Answer
from sublet.api.openai import schemas
from testbed import classifiers, graphs, models
from testbed.hub import MockHub
from testbed.server import Server
from tests.support.variations import TEXTS, least, variations

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 120))
SEED = int(os.environ.get("FUZZ_SEED", 0))
PRICES = {"price_input": "1", "price_output": "2"}
CLOSED = {"additionalProperties": False}
# Routes whose sound request is refused here. Their own tests make what they need.
UNREACHED = re.compile(
    r"POST /v1/files"  # a form, as in test_fuzz.py
    r"|POST .*/cancel"  # the batch and the build have ended
    r"|GET /admin/backbones/.*/builds/{id}|DELETE /admin/backbones/{name}"
)
MODELS = {"/v1/embeddings": "search", "/v1/classify": "judge"}
MODELS |= dict.fromkeys(("/v1/rerank", "/v1/score"), "search")
FRESH = "<fresh>"  # becomes a name that no request has had


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny_llama):
    """A server to be wrecked. Whatever source is drawn, it can ask only the mock for it."""
    with MockHub() as hub:
        environment = {
            "HF_ENDPOINT": hub.url,
            "SUBLET_S3_ENDPOINT": hub.url,
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with Server(tmp_path_factory.mktemp("fuzzed"), **environment) as server:
            server.add_backbone("tiny", tiny_llama)
            yield server


@pytest.fixture(scope="module")
def document(alone):
    return alone.admin.get("/openapi.json")


def test_every_body_is_described(document):
    bare = {
        path
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if method in ("post", "put", "patch") and "requestBody" not in operation
    }
    actions = {"cancel", "drain", "suspend", "resume"}
    assert {path.rpartition("/")[2] for path in bare} <= actions


def test_the_replies_of_calls_are_as_described(alone, tmp_path):
    tenant = alone.tenant()
    tenant.deploy(graphs.save_graph(tmp_path), "search")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
    of_vllm = {"return_token_ids": True, "prompt_logprobs": 1}
    for path, described, body in (
        ("chat/completions", schemas.ChatCompletion, chat | {"max_tokens": 2}),
        ("completions", schemas.Completion, {"prompt": "Hi", "echo": True, "logprobs": 1}),
        ("chat/completions", schemas.ChatCompletion, chat | of_vllm | {"max_tokens": 2}),
        ("completions", schemas.Completion, {"prompt": "Hi"} | of_vllm),
        ("embeddings", schemas.Embeddings, {"model": "search", "input": "Hi"}),
        ("messages", Answer, {"messages": chat["messages"], "max_tokens": 2}),
        ("responses", schemas.Response, {"input": "Hi", "max_output_tokens": 2}),
    ):
        reply = tenant.call("POST", f"/v1/{path}", json={"model": "tiny"} | body)
        known = msgspec.to_builtins(msgspec.convert(reply, described))
        # An output item is described as an input's is, without the fields that are always empty.
        assert known | {"output": None} == reply | {"output": None}


@pytest.mark.parametrize("prefix", ["/v1", "/admin"])
def test_no_edge_of_any_field_gets_a_5xx(alone, document, prefix, tiny_llama, tmp_path_factory):
    tenant = alone.tenant()
    adapter = models.tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama)
    known = _known_names(alone, tenant, tmp_path_factory.mktemp("graph"), adapter)
    client = tenant if prefix == "/v1" else alone.admin
    routes = [
        (method.upper(), path, operation)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if path.startswith(prefix)
    ]
    # What deletes comes last, and the longer paths first, so that each finds its subject.
    deleting = {(m, p) for m, p, _ in routes if m == "DELETE"} | {("PATCH", "/v1/functions/{name}")}
    routes.sort(key=lambda route: (True, -len(route[1])) if route[:2] in deleting else (False, 0))
    statuses, faults, numbers = defaultdict(Counter), [], itertools.count()
    for method, path, operation in routes:
        for url, body in _requests(path, operation, known):
            content = body and body.replace(FRESH, f"name-{next(numbers)}")
            headers = {"content-type": "application/json"}
            reply = client.http.request(method, url, content=content, headers=headers)
            statuses[method, path][reply.status_code // 100] += 1
            if reply.status_code >= 500 or (
                '"server_error"' in reply.text and reply.status_code < 300
            ):
                faults.append((method, url[:200], content and content[:500], reply.text[:500]))

    assert not faults
    assert "Traceback" not in alone.log, alone.log
    unreached = [" ".join(route) for route, counts in statuses.items() if not counts[2]]
    assert not list(itertools.filterfalse(UNREACHED.fullmatch, unreached))
    total = sum(statuses.values(), Counter())
    assert min(total[2], total[4]) > total.total() / 5


def _requests(path, operation, known):
    """URLs with their bodies. The sound request is the last, as it may delete its subject."""
    names = {
        part: known.get(path) or known[before]
        for before, part in itertools.pairwise(path.split("/"))
        if part.startswith("{")
    }
    described = operation.get("requestBody", {}).get("content", {}).get("application/json")
    parameters = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
    query = {"type": "object", "properties": {each["name"]: each["schema"] for each in parameters}}
    body = described and least(described["schema"]) | _sound_fields(
        path, described["schema"], known
    )

    def request(names=names, query=(), body=body):
        url = re.sub(
            r"{\w+}", lambda part: quote(str(names[part[0]]), "", errors="surrogatepass"), path
        )
        query = urlencode(query, errors="surrogatepass")
        return f"{url}?{query}", None if body is None else json.dumps(body)

    if parameters:
        yield from (request(query=varied) for varied in variations(query | CLOSED))
    if described:
        yield from (request(body=varied) for varied in _bodies(described["schema"], body))
    yield from (request(names | {part: text}) for part in names for text in TEXTS[1:5])
    yield request()


def _bodies(schema, sound):
    draw = random.Random(SEED)
    single = list({json.dumps(body): body for body in variations(schema, sound)}.values())
    yield from draw.sample(single, min(len(single), EXAMPLES))
    for _ in range(min(len(single), EXAMPLES) // 10):
        changes = [item for body in draw.choices(single, k=3) for item in body.items()]
        yield sound | {name: value for name, value in changes if value != sound.get(name)}


def _sound_fields(path, schema, known):
    fields = {
        "model": MODELS.get(path, "support"),
        **dict.fromkeys(("query", "queries", "documents"), "Hi"),
        "messages": [{"role": "user", "content": "Hi"}],
        "input": "Hi",
        "max_tokens": 1,
        "max_output_tokens": 1,
        "input_file_id": known["files"],
        "endpoint": "/v1/completions",
        "completion_window": "24h",
        "name": FRESH,
        "source": "acme/absent",
        "amount": "0.000001",
        "monthly_limit": "5",
        "request_id": known["usage"],
        "credit_id": known["credit"],
        "split": {"1": 50, "2": 50},
        "keep_versions": 100,
        **PRICES,
    }
    if path == "/v1/classify":
        del fields["messages"]
    if path == "/admin/prices":
        fields["backbone"] = "tiny"
    return {name: value for name, value in fields.items() if name in schema.get("properties", ())}


def _known_names(server, tenant, graph, adapter):
    """By the part of the path that comes before them."""
    tenant.deploy(graphs.save_graph(graph / "search"), "search")
    tenant.deploy(classifiers.tiny_encoder(graph / "judge"), "judge")
    *_, build = (tenant.deploy(adapter, "support", keep_alive_s=s) for s in (60, 61, 62))
    client = tenant.openai
    file = client.files.create(file=("in.jsonl", b"{}"), purpose="batch")
    window = {"endpoint": "/v1/completions", "completion_window": "24h"}
    response = client.responses.create(model="support", input="Hi", max_output_tokens=1)
    spare_key = tenant.call("POST", "/v1/keys", json={"name": "spare"})["id"]
    later_price = {"backbone": "tiny", **PRICES, "effective_at": int(time.time()) + 3600}
    return {
        "backbones": "tiny",
        "builds": build["id"],
        "batches": client.batches.create(input_file_id=file.id, **window).id,
        "budgets": spare_key,
        "calls": response._request_id,
        "credit": tenant.get("/v1/transfers")["data"][0]["id"],
        "files": file.id,
        "functions": "support",
        "invoices": "current",
        "keys": spare_key,
        "models": "support",
        "prices": "support",
        "/admin/prices/{id}": server.admin.call("POST", "/admin/prices", json=later_price)["id"],
        "responses": response.id,
        "tenants": tenant.name,
        "usage": response._request_id,
        "versions": "3",
        "workers": server.admin.get("/admin/workers")["data"][0]["name"],
    }
