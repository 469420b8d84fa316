"""`sublet serve --device vllm` on vLLM itself, against transformers and PEFT: `make test-vllm`.

vLLM takes a minute to start, so the tests share a few servers, and `make test` skips this file.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import jsonschema
import numpy as np
import psutil
import pytest

from sublet.loader.packed import PackedFile
from testbed import finetunes, models
from testbed.server import Server, is_gone, wait_until
from tests.support import streams
from tests.support.vllm import SIZES, foreign_model

PROMPT = list(range(3, 303))  # two of the blocks that vLLM caches on a CPU, and a part
PRICES = {"price_input": "3", "price_cached": "1", "price_output": "7"}
TIMEOUT_S = 900

pytestmark = [pytest.mark.timeout(TIMEOUT_S), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_model(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(scope="module")
def server(tmp_path_factory, llama):
    with Server(
        tmp_path_factory.mktemp("server"),
        *("--device", "vllm"),
        SUBLET_VLLM_COMMAND=os.environ["REAL_VLLM"],
        SUBLET_VLLM_FLAGS="--enforce-eager --max-num-seqs 4",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        CUDA_VISIBLE_DEVICES="",
    ) as running:
        running.add_backbone("llama", llama, **PRICES)
        yield running
        descendants = psutil.Process(running.pid).children(recursive=True)
    assert all(map(is_gone, descendants))


@pytest.fixture
def tenant(server):
    return new_tenant(server)


def new_tenant(server):
    tenant = server.tenant(max_tier="priority")
    tenant.openai.timeout = TIMEOUT_S
    return tenant


def complete(tenant, model="llama", extra=None, **fields):
    fields = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0} | fields
    extra_body = {"ignore_eos": True} | (extra or {})
    return tenant.openai.completions.create(model=model, extra_body=extra_body, **fields)


def assert_matches(tenant, model, reference):
    """Every position of the prompt, and then a greedy answer."""
    tokens = PROMPT[:40]
    for _ in range(6):
        tokens.append(int(finetunes.logprobs(reference, tokens)[-1].argmax()))
    expected = finetunes.logprobs(reference, tokens)[range(len(tokens) - 1), tokens[1:]]
    reply = complete(tenant, model, prompt=PROMPT[:40], max_tokens=6, echo=True, logprobs=2)
    found = reply.choices[0].logprobs.token_logprobs[1:]
    print(f"{model}: log-probabilities differ by {np.abs(found - expected).max():.1e} at most")
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_backbone_and_its_adapters_in_one_server(server, tenant, llama, tmp_path):
    references = {"llama": models.reference_model(llama)}
    uneven = {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"up_proj": 5}}
    for name, options in {
        "uneven": uneven,
        "plain": {"r": 5, "target_modules": ["k_proj"]},
    }.items():
        tenant.deploy(models.tiny_adapter(tmp_path / name, llama, **options), name)
        references[name] = models.reference_model(llama, tmp_path / name)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: assert_matches(tenant, name, references[name]), references))
    assert server.worker_status()["counters"]["model_loads"] == 1


def test_sampling(tenant):
    def texts(**fields):
        return [choice.text for choice in complete(tenant, max_tokens=24, **fields).choices]

    (greedy,), seeded = texts(), texts(temperature=1, seed=1, n=2)
    assert seeded == texts(temperature=1, seed=1, n=2) and len({greedy, *seeded}) == 3
    for narrow in ({"top_p": 0}, {"extra": {"top_k": 1}}, {"extra": {"min_p": 1}}):
        assert texts(temperature=1, **narrow) == [greedy]
    forced = {"logit_bias": {"67": 100}}
    assert texts(**forced) == ["a" * 24]
    for penalty in ({"frequency_penalty": -2}, {"presence_penalty": -2}):
        assert texts(**penalty) != [greedy]
    assert texts(extra={"repetition_penalty": 0.1}) != [greedy]
    assert texts(stop=greedy[9:12]) == [greedy[: greedy.index(greedy[9:12])]]


def test_a_schema_is_enforced(tenant):
    properties = {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large"]}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    schema["additionalProperties"] = False
    (choice,) = tenant.openai.chat.completions.create(
        model="llama",
        messages=[{"role": "user", "content": "Hello"}],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    ).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_vllms_own_extensions(tenant, llama):
    def choice(**fields):
        body = {"model": "llama", "prompt": PROMPT[:9], "seed": 1, "return_token_ids": True}
        reply = tenant.http.post("/v1/completions", json=body | fields, timeout=TIMEOUT_S)
        return reply.json()["choices"][0]

    for kind, value, pattern in (
        ("choice", ["yes", "no"], "yes|no"),
        ("regex", r"\d{3}-[a-c]", r"\d{3}-[a-c]"),
        ("grammar", 'root ::= "(" ("a" | "b") ")"', r"\([ab]\)"),
        ("grammar", 'start: "<" DIGIT ">"\n%import common.DIGIT', r"<\d>"),
    ):
        kept = choice(structured_outputs={kind: value})
        assert re.fullmatch(pattern, kept["text"]) and kept["finish_reason"] == "stop"
    two = {"allowed_token_ids": [67, 68], "logit_bias": {"67": 50}}
    assert choice(**two)["text"] == "a" * 16
    assert choice(**two, bad_words=["aaa"])["text"] == ("aab" * 6)[:16]
    eager = {"logit_bias": {str(models.END_ID): 100}, "min_tokens": 5}
    assert (
        len(choice(**eager)["token_ids"])
        == len(choice(**eager, guided_regex="a+")["text"]) + 1
        == 6
    )
    expected = models.reference_logprobs(llama, PROMPT[:9])
    scores = choice(prompt_logprobs=2)["prompt_logprobs"][1:]
    for row, token, entries in zip(expected[:-1], PROMPT[1:9], scores, strict=True):
        assert entries[str(token)]["logprob"] == pytest.approx(row[token], abs=2e-3)
        assert entries[str(row.argmax())]["rank"] == 1


def test_each_tenant_has_its_own_cache_and_bill(server, tenant):
    other = new_tenant(server)
    usages = [complete(caller).usage for caller in (tenant, other, tenant)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 256]
    assert Decimal(other.usage()["cost"]) * 10**6 == 300 * 3 + 8 * 7
    assert Decimal(tenant.usage()["cost"]) * 10**6 == (600 - 256) * 3 + 256 + 16 * 7


def test_a_stream_outlives_vllm(server, tenant):
    expected = streams.answer(tenant, "llama", 200)
    (pid,) = {instance["pid"] for instance in server.worker_status()["instances"]}
    vllm = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    stream = streams.Stream(tenant, "llama", 200)
    vllm[0].kill()
    assert stream.finish() == expected
    assert server.worker_status()["counters"]["vllm_crashes"] == 1
    assert tenant.usage()["output_tokens"] == 400
    wait_until(lambda: all(map(is_gone, vllm)))


def test_a_delta_is_merged(server, tenant, llama, tmp_path):
    tuned = finetunes.perturbed(tmp_path / "tuned", llama, spread=0.02)
    tenant.deploy(tuned, "tuned", backbone="llama", max_kl=1, keep_alive_s=0)
    files = [PackedFile.open(p) for p in (server.data / "artifacts").iterdir() if p.is_file()]
    digest = server.admin.get("/admin/backbones/llama")["digest"]
    (delta,) = [file for file in files if file.size_bytes == tenant.function("tuned")["size_bytes"]]
    backbone = PackedFile.open(server.data / "artifacts" / digest)
    assert_matches(tenant, "tuned", finetunes.decompressed_model(tuned, backbone, delta))
    wait_until(lambda: tenant.function("tuned")["state"] == "cold")


@pytest.mark.parametrize("family", ["glm", "gpt2"])
def test_an_architecture_that_our_engine_lacks(server, tenant, tmp_path, family):
    """vLLM has no LoRA for GPT-2, so there the adapter is merged."""
    base = foreign_model(tmp_path / "base", family)
    assert server.add_backbone(family, base)["architecture"] == family
    adapter = models.tiny_adapter(tmp_path / "adapter", base)
    tenant.deploy(adapter, f"{family}-lora", keep_alive_s=0)
    assert_matches(tenant, family, models.reference_model(base))
    assert_matches(tenant, f"{family}-lora", models.reference_model(base, adapter))


def test_the_ledger_adds_up(server):
    assert server.cli("ledger", "verify").returncode == 0
