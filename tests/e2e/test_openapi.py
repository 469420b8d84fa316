"""Schemathesis on our own OpenAPI document: nothing that it sends may get a 5xx.

Seeded and brief. For a longer search, set FUZZ_EXAMPLES (for each route) and FUZZ_SEED.
"""

import itertools
import os
import random
import time

import hypothesis
import msgspec
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase
from schemathesis import GenerationMode

from sublet.api.openai import schemas
from testbed import graphs, models
from testbed.server import Server
from tests.support.hub import MockHub

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 2))
SEED = int(os.environ.get("FUZZ_SEED", 0))
SEARCH = hypothesis.settings(
    max_examples=EXAMPLES,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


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
    for path, described, body in (
        ("chat/completions", schemas.ChatCompletion, chat | {"max_tokens": 2}),
        ("completions", schemas.Completion, {"prompt": "Hi", "echo": True, "logprobs": 1}),
        ("embeddings", schemas.Embeddings, {"model": "search", "input": "Hi"}),
        ("responses", schemas.Response, {"input": "Hi", "max_output_tokens": 2}),
    ):
        reply = tenant.call("POST", f"/v1/{path}", json={"model": "tiny"} | body)
        known = msgspec.to_builtins(msgspec.convert(reply, described))
        # An output item is described as an input's is, without the fields that are always empty.
        assert known | {"output": None} == reply | {"output": None}


@pytest.mark.parametrize("prefix", ["/v1", "/admin"])
def test_nothing_drawn_from_the_document_gets_a_5xx(
    alone, document, prefix, tiny_llama, tmp_path_factory
):
    tenant = alone.tenant()
    tenant.deploy(models.tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama), "support")
    tenant.deploy(graphs.save_graph(tmp_path_factory.mktemp("graph")), "search")
    known = _known_names(alone, tenant)
    key = tenant.key if prefix == "/v1" else alone.admin_key
    schema = schemathesis.openapi.from_dict(document).include(path_regex=f"^{prefix}")
    operations = [found.ok() for found in schema.get_all_operations()]
    coin, session, statuses, faults = random.Random(SEED), requests.Session(), set(), []
    session.trust_env = False

    def send(case):
        if coin.random() < 0.7:
            _use_known_names(case, known)
        headers = {"Authorization": f"Bearer {key}"}
        reply = case.call(alone.url, session, headers, allow_redirects=False, timeout=60)
        statuses.add(reply.status_code)
        if reply.status_code >= 500:
            faults.append((reply.request.method, reply.request.url, reply.request.body, reply.text))

    for operation in sorted(operations, key=lambda each: each.method.upper() == "DELETE"):
        for mode in GenerationMode:
            cases = hypothesis.given(operation.as_strategy(generation_mode=mode))
            try:
                hypothesis.seed(SEED)(SEARCH(cases(send)))()
            except hypothesis.errors.Unsatisfiable:
                assert mode is GenerationMode.NEGATIVE  # the route takes nothing that can be wrong
    assert not faults
    assert {200, 400, 404} <= statuses
    assert "Traceback" not in alone.log, alone.log


def _known_names(server, tenant):
    """By the part of the path that comes before them."""
    client = tenant.openai
    file = client.files.create(file=("in.jsonl", b"{}"), purpose="batch")
    window = {"endpoint": "/v1/completions", "completion_window": "24h"}
    response = client.responses.create(model="support", input="Hi", max_output_tokens=1)
    spare_key = tenant.call("POST", "/v1/keys", json={"name": "spare"})["id"]
    return {
        "backbones": "tiny",
        "batches": client.batches.create(input_file_id=file.id, **window).id,
        "budgets": spare_key,
        "files": file.id,
        "functions": "support",
        "invoices": time.strftime("%Y-%m", time.gmtime()),
        "keys": spare_key,
        "models": "support",
        "prices": "support",
        "responses": response.id,
        "tenants": tenant.name,
        "usage": response._request_id,
    }


def _use_known_names(case, known):
    """Drawn names lead to nothing but a 404, which would leave the rest of a route untried."""
    for before, part in itertools.pairwise(case.path.split("/")):
        if part.startswith("{") and before in known:
            case.path_parameters[part.strip("{}")] = known[before]
    if isinstance(case.body, dict):
        model = "search" if case.path == "/v1/embeddings" else "support"
        fields = {"model": model, "input_file_id": known["files"], "backbone": "tiny"}
        case.body |= {name: value for name, value in fields.items() if name in case.body}
