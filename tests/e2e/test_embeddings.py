"""Embedding functions on a real server, through the official client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import openai
import psutil
import pytest
from openai.types import CreateEmbeddingResponse

from sublet import limits
from sublet.errors import SubletError
from testbed import batches, graphs
from testbed.classifiers import real_folder
from testbed.graphs import DIMENSIONS, POSITIONS, expected, save_graph
from testbed.server import is_gone, wait_until

TEXTS = ["a much longer text than all of the others", "Hi", "Héllo, 世界", "one two"]
# The states of the tokens 2, 4, 3 are not finite.
PICKY = """
    bad = Constant<value_int=9>()
    total = ReduceSum(input_ids)
    is_bad = Equal(total, bad)
    is_good = Not(is_bad)
    goods = Cast<to=1>(is_good)
    divisor = Unsqueeze(goods, two)
    last_hidden_state = Div(states, divisor)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {
        "modules.json": graphs.modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_max_tokens": True},
    }
    return save_graph(tmp_path_factory.mktemp("graph"), data="model.onnx.data", settings=settings)


@pytest.fixture(scope="module")
def tenant(server, folder):
    tenant = server.tenant()
    tenant.deploy(folder, "search")
    return tenant


@pytest.fixture(scope="module")
def client(tenant):
    return batches.strict_client(tenant)


def embed(client, input, model="search", **options):
    return client.embeddings.create(model=model, input=input, encoding_format="float", **options)


def check(reply, texts, *how):
    assert [item.index for item in reply.data] == [*range(len(texts))]
    wanted = [expected(text, *how or ["max"]) for text in texts]
    np.testing.assert_allclose([item.embedding for item in reply.data], wanted, atol=1e-5)


def pids(server):
    return {instance["pid"] for instance in server.worker_status()["instances"]}


def test_every_form_of_input_and_output(tenant, client):
    tokens = [graphs.tokenizer().encode(text).ids for text in TEXTS]
    for input, texts in ((TEXTS[0], TEXTS[:1]), (tokens[1], TEXTS[1:2]), (tokens, TEXTS)):
        check(embed(client, input), texts)
    reply = embed(client, TEXTS, user="anybody")
    check(reply, TEXTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
    # Left to itself the client asks for base64, which its own types do not allow, and decodes it.
    assert tenant.openai.embeddings.create(model="search", input=TEXTS).data == reply.data
    short, whole = embed(client, TEXTS[0], dimensions=5).data[0], expected(TEXTS[0], "max")
    np.testing.assert_allclose(short.embedding, whole[:5] / np.linalg.norm(whole[:5]), atol=1e-5)


def test_callers_share_steps_and_each_gets_its_own_vectors(server, client):
    def call(count):
        letters = random.Random(count)
        texts = ["".join(letters.choices("abc ", k=letters.randint(1, 60))) for _ in range(count)]
        check(embed(client, texts), texts)

    before = server.worker_status()["counters"]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(call, [limits.MAX_EMBEDDING_INPUTS, *range(1, 25)]))
    after = server.worker_status()["counters"]
    assert after["slices"] - before.get("slices", 0) > after["steps"] - before.get("steps", 0)


def test_a_call_pays_for_its_input_at_its_tier(tenant, client):
    costs = {}
    for tier in ("default", "flex", "priority"):
        reply = embed(client, [[2, *[5] * 38, 3]] * 10, extra_body={"service_tier": tier})
        record = tenant.get(f"/v1/usage/{reply._request_id}")
        counts = (record[f"{kind}_tokens"] for kind in ("input", "cached", "output"))
        assert (record["tier"], *counts) == (tier, 400, 0, 0)
        costs[tier] = Decimal(record["cost"])
    assert 0 < costs["flex"] < costs["default"] < costs["priority"]
    assert costs["default"] == 400 * Decimal(record["price_input"]) / 10**6


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": ["fine", "a " * POSITIONS]}, r"context length is 64 tokens, and input\[1\]"),
        ({"input": ["fine", ""]}, r"input\[1\] is empty"),
        ({"input": []}, "input must be"),
        ({"input": ["text", 5]}, "input must be"),
        ({"input": ["a"] * (limits.MAX_EMBEDDING_INPUTS + 1)}, "2,048"),
        ({"input": [2, 100_000, 3]}, "token 100000"),
        ({"input": [[9, 5]]}, r"gives \[2, ..., 3\].*check_embedding_ctx_length=False"),
        ({"input": [[2, 5, 3], [2, 100_000]]}, r"input\[1\] is not from this model's tokenizer"),
        ({"dimensions": DIMENSIONS + 1}, "24 at most"),
        ({"extra_body": {"stream": True}}, "'stream'"),
        ({"model": "tiny"}, "gives no embeddings"),
    ],
)
def test_a_bad_call_is_refused_for_free(tenant, client, fields, cause):
    before = tenant.usage()
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(client, **{"input": "fine"} | fields)
    assert tenant.usage() == before


def test_what_is_for_language_models_is_refused(server, tenant, client, folder, tiny_llama):
    with pytest.raises(openai.BadRequestError, match="gives embeddings"):
        client.chat.completions.create(model="search", messages=[{"role": "user", "content": "a"}])
    with pytest.raises(SubletError, match="backbone means nothing"):
        tenant.deploy(folder, "other", backbone="tiny")
    with pytest.raises(SubletError, match="pooling is for embedding models"):
        tenant.deploy(tiny_llama, "other", pooling="cls")
    with pytest.raises(SubletError, match="cannot be a backbone"):
        server.add_backbone("other", folder)


def test_a_batch_of_embeddings(client):
    url, bodies = "/v1/embeddings", [{"model": "search", "input": TEXTS[:n]} for n in (1, 4)]
    batch = batches.wait_for(client, batches.submit(client, batches.jsonl(bodies, url), url))
    rows = sorted(batches.rows(client, batch.output_file_id), key=lambda row: row["custom_id"])
    for row, body in zip(rows, bodies, strict=True):
        text = json.dumps(row["response"]["body"])
        reply = CreateEmbeddingResponse.model_validate_json(text, strict=True)
        check(reply, body["input"])
        assert reply.service_tier == "flex"


def test_it_survives_a_crash_and_scales_to_zero(server, tmp_path):
    tenant = server.tenant()
    client, source = tenant.openai, save_graph(tmp_path, PICKY)
    options = ("--name", "search", "--pooling", "cls", "--no-normalize")
    assert server.cli_json("deploy", source, *options, tenant=tenant)["kind"] == "embedding"
    others = pids(server)
    assert embed(client, "one").sublet["cold"]
    with pytest.raises(openai.BadRequestError, match="overflowed"):
        embed(client, [2, 4, 3])
    process = psutil.Process(*pids(server) - others)
    assert server.worker_status()["resident_bytes"] >= process.memory_info().rss
    process.kill()
    check(embed(client, "two"), ["two"], "cls", False)

    process = psutil.Process(*pids(server) - others)
    server.admin.call("PATCH", f"/admin/tenants/{tenant.name}", json={"max_keep_alive_s": 0})
    wait_until(lambda: embed(client, "one") and tenant.function("search")["state"] == "cold")
    wait_until(lambda: is_gone(process))


@pytest.mark.parametrize("form", ["onnx", "safetensors"])
def test_the_real_model_agrees_with_its_reference(tenant, client, form):
    import torch
    from transformers import AutoModel, AutoTokenizer

    texts = [*TEXTS, "The [SEP] is spelled out.", " ".join(["Serverless functions."] * 60)]
    folder = graphs.minilm_folder() if form == "onnx" else real_folder(graphs.MINILM_REFERENCE)
    tenant.deploy(folder, "minilm", keep_alive_s=0)
    reply = embed(client, texts, "minilm")
    tokenizer = AutoTokenizer.from_pretrained(graphs.MINILM_REFERENCE)
    model = AutoModel.from_pretrained(graphs.MINILM_REFERENCE)
    for text, item in zip(texts, reply.data, strict=True):
        with torch.no_grad():
            mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert np.dot(item.embedding, (mean / mean.norm()).numpy()) >= 0.999
    assert reply.usage.prompt_tokens == sum(map(len, tokenizer(texts).input_ids))
