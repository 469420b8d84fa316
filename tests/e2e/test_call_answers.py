"""Every call gets its own function's answer, whatever else the server has done or is doing."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from testbed import models
from testbed.server import Server

PROMPT = list(range(10, 110))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_llama):
    return [
        models.tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama, seed=rank, r=rank)
        for rank in (5, 16)
    ]


def ask(tenant, model, max_tokens=20, prompt=PROMPT):
    """The answer's tokens and their scores, and how much of the prompt was cached."""
    reply = tenant.openai.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=max_tokens,
        seed=7,
        logprobs=0,
        extra_body={"ignore_eos": True},
    )
    scores = reply.choices[0].logprobs
    return (scores.tokens, scores.token_logprobs), reply.usage.prompt_tokens_details.cached_tokens


def with_functions(server, adapters):
    tenant = server.tenant()
    for name, folder in zip("ab", adapters, strict=True):
        tenant.deploy(folder, name, backbone="tiny")
    return tenant


def test_a_seed_gives_one_answer_alone_batched_and_cached(server, adapters):
    first, second = with_functions(server, adapters), with_functions(server, adapters)
    calls = [("a", 300), ("b", 200), ("tiny", 250)]
    alone = [ask(first, *call) for call in calls]
    assert [cached for _, cached in alone] == [0, 0, 0]
    assert len({tuple(tokens[:200]) for (tokens, _), _ in alone}) == 3
    for call, (answer, _) in zip(calls, alone, strict=True):
        again, cached = ask(first, *call)
        assert again == answer and cached > 0
    with ThreadPoolExecutor(9) as pool:
        together = list(pool.map(lambda call: ask(second, *call)[0], calls * 3))
    assert together == [answer for answer, _ in alone] * 3


def test_a_tenant_has_no_way_to_anothers_functions_or_cache(server, adapters):
    owner, other = server.tenant(), server.tenant()
    owner.deploy(adapters[0], "private", backbone="tiny")
    assert "private" in [model.id for model in owner.openai.models.list()]
    assert "private" not in [model.id for model in other.openai.models.list()]
    for name in ("private", "private@1"):
        with pytest.raises(openai.NotFoundError):
            ask(other, name)
    with pytest.raises(openai.PermissionDeniedError):
        other.openai.with_options(base_url=owner.base_url).models.list()
    other.deploy(adapters[0], "private", backbone="tiny")
    for name in ("private", "tiny"):
        assert [ask(tenant, name)[1] > 0 for tenant in (owner, owner, other)] == [0, 1, 0]


def test_a_redeploy_never_hits_the_old_cache(server, adapters):
    tenant = with_functions(server, adapters)
    old, _ = ask(tenant, "a")
    tenant.deploy(adapters[1], "a", backbone="tiny")
    new, cached = ask(tenant, "a")
    assert cached == 0 and new == ask(tenant, "b")[0] != old
    assert ask(tenant, "a@1")[0] == old


def test_a_folders_own_text_is_for_that_function_only(server, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "own")
    (folder / "chat_template.jinja").write_text(
        "{% if messages[0].content == 'loop' %}{% set n = namespace(a=[1]) %}"
        "{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}{{ n.a }}{% endif %}X"
    )
    (folder / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": 40}')
    tenant = with_functions(server, adapters)
    tenant.deploy(folder, "own", backbone="tiny")

    def chat(model, content="Hi", **options):
        messages = [{"role": "user", "content": content}]
        return tenant.openai.chat.completions.create(
            model=model, messages=messages, max_tokens=20, **options
        )

    with pytest.raises(openai.BadRequestError, match="chat template failed"):
        chat("own", "loop")
    assert chat("own").usage.prompt_tokens == 1 < chat("a").usage.prompt_tokens
    assert chat("own").choices == chat("own", temperature=0).choices
    assert chat("own").choices != chat("own", seed=1, extra_body={"top_k": 0}).choices
    ends = [chat(name, logit_bias={40: 100}).usage.completion_tokens for name in ("own", "a")]
    assert ends == [1, 20]


def test_the_real_model_agrees_with_transformers_and_peft(tmp_path, smol_instruct):
    from transformers import AutoTokenizer

    adapter = models.tiny_adapter(tmp_path / "adapter", smol_instruct, lora_alpha=48)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = AutoTokenizer.from_pretrained(smol_instruct)
    question = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = question + tokenizer.encode("The capital of France is Paris, which lies on the Seine.")
    with Server(tmp_path / "server", SUBLET_THREADS="") as server:
        server.add_backbone("smol", smol_instruct)
        tenant = server.tenant()
        tenant.deploy(adapter, "tuned")
        expected = {}
        for name, folder in (("smol", None), ("tuned", adapter)):
            reference = models.reference_logprobs(smol_instruct, ids, folder)
            expected[name] = reference[np.arange(len(ids) - 1), ids[1:]]
            reply = tenant.openai.completions.create(
                model=name, prompt=ids, max_tokens=0, echo=True, logprobs=1
            )
            served = reply.choices[0].logprobs.token_logprobs[1:]
            assert np.abs(served - expected[name]).mean() < 0.02
        assert np.abs(expected["smol"] - expected["tuned"]).mean() > 0.1
        reply = tenant.openai.chat.completions.create(
            model="smol", messages=messages, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("stop", len(question))
