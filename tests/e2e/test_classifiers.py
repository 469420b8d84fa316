"""Classifiers, rerankers and their kin on a real server, against transformers and PEFT."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet import limits
from sublet.api.openai import schemas
from sublet.errors import SubletError
from testbed import batches, classifiers, models
from testbed.classifiers import (
    WINDOW,
    modules,
    outputs,
    reference,
    save_settings,
    sigmoid,
    softmax,
    tiny_decoder,
    tiny_encoder,
)
from testbed.server import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TEXTS = [models.CORPUS[1], "Hi", f"It ends in padding{models.PAD}{models.PAD}", "Héllo, 世界 " * 20]
QUERY, DOCUMENTS = "which one", ["this one", "", "not that one at all", "Héllo, 世界"]
LABELS = ["billing", "bug", "<b>other</b>"]
close = functools.partial(np.testing.assert_allclose, atol=0.005)


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def triage(tenant, tiny_llama, tmp_path_factory):
    """The folder of the function `triage`, which has only what PEFT saves, and its model."""
    folder = tmp_path_factory.mktemp("triage")
    model = tiny_decoder(folder, tiny_llama, lora={}, num_labels=3)
    built = tenant.deploy(folder, "triage")
    assert (built["kind"], built["task"], built["backbone"]) == ("lora", "classify", "tiny")
    return folder, model


@pytest.fixture(scope="module")
def ranker(tenant, tmp_path_factory):
    folder = tiny_encoder(tmp_path_factory.mktemp("ranker"), num_labels=1)
    assert tenant.deploy(folder, "ranker")["kind"] == "classifier"
    return folder


def post(tenant, route, model, **body):
    return tenant.call("POST", f"/v1/{route}", json={"model": model} | body)


def probs(tenant, model, input=None, **body):
    return [row["probs"] for row in post(tenant, "classify", model, input=input, **body)["data"]]


def scores(tenant, model, **body):
    return [row["score"] for row in post(tenant, "score", model, **body)["data"]]


def vectors(tenant, model, input, **body):
    return [
        one["embedding"] for one in post(tenant, "embeddings", model, input=input, **body)["data"]
    ]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_an_adapter_classifies_as_peft_does_and_pays_for_its_input(tenant, triage, tokenizer):
    logits = np.array(outputs(triage[1], tokenizer, TEXTS))
    reply = post(tenant, "classify", "triage", input=TEXTS, user="ann")
    assert msgspec.to_builtins(msgspec.convert(reply, schemas.Classifications)) == reply
    close([row["probs"] for row in reply["data"]], softmax(logits))
    assert [row["label"] for row in reply["data"]] == [f"LABEL_{n}" for n in logits.argmax(1)]
    close(
        probs(tenant, "triage", tokenizer(TEXTS).input_ids, use_activation=False), logits, atol=0.01
    )

    tokens = sum(map(len, tokenizer(TEXTS).input_ids)) - 2  # as padding is not read
    record = tenant.get(f"/v1/usage/{reply['id']}")
    assert (record["input_tokens"], record["output_tokens"]) == (tokens, 0)
    assert Decimal(record["cost"]) == tokens * Decimal(record["price_input"]) / 10**6
    call = tenant.get(f"/v1/calls/{reply['id']}")
    assert (call["route"], call["user"], call["outcome"]) == ("/v1/classify", "ann", "completed")
    again = tenant.get(f"/v1/usage/{post(tenant, 'classify', 'triage', input=TEXTS)['id']}")
    assert again["cached_tokens"] > 0
    tasks = {model["id"]: model["task"] for model in tenant.get("/v1/models")["data"]}
    assert (tasks["triage"], tasks["tiny"]) == ("classify", "generate")


def test_more_texts_than_a_queue_holds_run_in_the_steps_of_chats(server, tenant, triage, tokenizer):
    def chat():
        asked = {"prompt": "Hello", "max_tokens": 300, "seed": 1, "ignore_eos": True}
        return post(tenant, "completions", "tiny", **asked)["choices"][0]["text"]

    alone, texts = chat(), TEXTS[:2] * (limits.MAX_QUEUED_PER_TENANT // 2 + 1)
    with ThreadPoolExecutor() as threads:
        classified = threads.submit(probs, tenant, "triage", texts)
        assert chat() == alone
    wanted = softmax(outputs(triage[1], tokenizer, TEXTS[:2]))
    close(classified.result(), np.tile(wanted, (len(texts) // 2, 1)))
    assert Decimal(tenant.usage()["held"]) == 0


def test_a_config_beside_an_adapter_names_its_labels_and_its_padding(tenant, tiny_llama, tmp_path):
    from transformers import AutoTokenizer

    pad, multi = models.VOCAB_SIZE, "multi_label_classification"
    config = {"id2label": dict(enumerate(LABELS)), "problem_type": multi, "pad_token_id": pad}
    models.save_tokenizer(shutil.copytree(tiny_llama, tmp_path / "base"), added_tokens=["<pad>"])
    lora = {"modules_to_save": ["embed_tokens", "norm"], "target_modules": ["v_proj", "lm_head"]}
    folder, tokenizer = tmp_path / "adapter", AutoTokenizer.from_pretrained(tmp_path / "base")
    model = tiny_decoder(folder, tiny_llama, lora=lora, vocab_size=pad + 1, num_labels=3)
    model.config.update(config)
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tenant.deploy(folder, "tags", isolated=True, keep_alive_s=0)
    texts = [*TEXTS, "a <pad> b<pad>"]
    logits = np.array(outputs(model, tokenizer, texts))
    rows = post(tenant, "classify", "tags", input=texts)["data"]
    close([row["probs"] for row in rows], sigmoid(logits))
    assert [row["label"] for row in rows] == [LABELS[n] for n in logits.argmax(1)]
    wait_until(lambda: tenant.function("tags")["state"] == "cold")

    save_settings(folder, {"config.json": {"id2label": dict(enumerate(LABELS[::-1]))}})
    with pytest.raises(SubletError, match=r"has the labels 'billing'.*--force"):
        tenant.deploy(folder, "tags")


def test_an_option_says_what_an_adapter_cannot(server, tenant, triage, tokenizer):
    flags = ("--name", "measures", "--problem-type", "regression", "--truncate-prompt-tokens", "9")
    assert "raw scores" in server.cli_json("deploy", triage[0], *flags, tenant=tenant)["hint"]
    wanted = outputs(triage[1], tokenizer, TEXTS, truncation=True, max_length=9)
    close(probs(tenant, "measures", TEXTS), wanted, atol=0.01)


def test_a_whole_reward_model_scores_conversations_and_pairs(tenant, tmp_path, tokenizer):
    folder, config = tmp_path / "reward", {"num_labels": 1, "problem_type": "regression"}
    base = models.tiny_model(tmp_path / "base", "qwen3")
    model = tiny_decoder(folder, base, **config)
    assert tenant.deploy(folder, "reward", keep_alive_s=0)["kind"] == "model"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": TEXTS[0]}]
    rendered = tokenizer.apply_chat_template(chat, tokenize=False)
    close(probs(tenant, "reward", messages=chat), outputs(model, tokenizer, [rendered]), atol=0.01)
    ids = tokenizer(rendered).input_ids
    cut = probs(tenant, "reward", messages=chat, truncate_prompt_tokens=20)
    close(cut, probs(tenant, "reward", [*ids[:18], *ids[-2:]]))
    assert post(tenant, "tokenize", "reward", messages=chat)["tokens"] == ids
    wanted = outputs(model, tokenizer, [QUERY] * 2, TEXTS[:2])
    close(scores(tenant, "reward", text_1=QUERY, text_2=TEXTS[:2]), np.ravel(wanted), atol=0.01)


def test_a_language_model_ranks_by_two_tokens_and_keeps_part_of_each_text(
    tenant, tmp_path, tokenizer
):
    folder, (yes, no) = models.tiny_model(tmp_path, "qwen3", seed=5), (70, 71)
    settings = {
        "modules.json": modules("LogitScore"),
        "1_LogitScore/config.json": {"true_token_id": yes, "false_token_id": no},
        "config_sentence_transformers.json": {"model_type": "CrossEncoder"},
        "sentence_bert_config.json": {"modality_config": {"message": {"format": "flat"}}},
    }
    tenant.deploy(save_settings(folder, settings), "judge", keep_alive_s=5)

    def wanted(query, text):
        pair = [{"role": "query", "content": query}, {"role": "document", "content": text}]
        ids = tokenizer(tokenizer.apply_chat_template(pair, tokenize=False)).input_ids
        logprobs = models.reference_logprobs(folder, ids)[-1]
        return sigmoid(logprobs[yes] - logprobs[no])

    ours = scores(tenant, "judge", queries=QUERY, documents=TEXTS[:2])
    close(ours, [wanted(QUERY, text) for text in TEXTS[:2]])
    cut = {"queries": QUERY * 50, "documents": TEXTS[:2], "truncate_prompt_tokens": 60}
    assert len({*scores(tenant, "judge", **cut)}) == 2


@pytest.mark.parametrize(("mode", "lora"), [("lasttoken", None), ("mean", {"task_type": None})])
def test_a_decoder_embeds(tenant, tiny_llama, tokenizer, tmp_path, mode, lora):
    model = tiny_decoder(tmp_path, tiny_llama, "AutoModel", lora)
    pooling = {"1_Pooling/config.json": {"pooling_mode": mode}}
    save_settings(tmp_path, pooling | {"modules.json": modules("Pooling", "Normalize")})
    assert tenant.deploy(tmp_path, mode)["task"] == "embed"
    states = outputs(model, tokenizer, TEXTS, field="last_hidden_state")
    wanted = unit(np.array([rows.mean(0) if mode == "mean" else rows[-1] for rows in states]))
    for _ in range(2):  # the second finds its texts in the prefix cache
        close(vectors(tenant, mode, TEXTS), wanted, atol=0.001)


def test_sentence_transformers_modules_and_prompts_apply(tenant, tmp_path):
    folder, random = tiny_encoder(tmp_path, auto="AutoModel"), np.random.default_rng(0)
    weight, bias = (random.normal(0, 0.3, shape).astype(np.float32) for shape in ((9, 24), 9))
    prompts = {"prompts": {"query": "ask: ", "passage": "say "}, "default_prompt_name": "query"}
    settings = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "include_prompt": False},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "config_sentence_transformers.json": prompts,
    }
    save_settings(folder, settings)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    assert "after the prompt 'ask: '" in tenant.deploy(folder, "search", keep_alive_s=5)["hint"]

    def wanted(prompt, texts):
        texts, skipped = [prompt + text for text in texts], 1 + len(prompt.strip())
        states = reference(folder, texts, auto="AutoModel", field="last_hidden_state")
        return unit(
            np.tanh(np.array([rows[skipped:].mean(0) for rows in states]) @ weight.T + bias)
        )

    queries, passages = wanted("ask: ", TEXTS[:2]), wanted("say ", TEXTS[:2])
    close(vectors(tenant, "search", TEXTS[:2]), queries, atol=1e-5)
    close(vectors(tenant, "search", TEXTS[:2], prompt_name="passage"), passages, atol=1e-5)
    close(scores(tenant, "search", queries=TEXTS[0], documents=TEXTS[:2]), passages @ queries[0])
    for cut in ({}, {"truncate_prompt_tokens": 9}):
        ids = post(tenant, "tokenize", "search", prompt=TEXTS[0], **cut)["tokens"]
        read = post(tenant, "embeddings", "search", input=TEXTS[0], **cut)["usage"]
        assert len(ids) == read["prompt_tokens"]
    assert ids[:-1] == post(tenant, "tokenize", "search", prompt=TEXTS[0] * 99)["tokens"][:8]


@pytest.mark.parametrize(
    ("version", "fields"),
    [
        # As Cohere's Client sends it, then its ClientV2, and that under LangChain or LlamaIndex.
        ("v1", {"documents": [{"text": one} for one in DOCUMENTS], "return_documents": True}),
        ("v2", {"documents": DOCUMENTS, "max_tokens_per_doc": 4000, "priority": 0}),
        ("v2", {"documents": DOCUMENTS, "max_tokens_per_doc": None}),
    ],
)
def test_documents_are_ranked_for_coheres_clients(tenant, ranker, version, fields):
    body = {"model": "ranker", "query": QUERY, "top_n": 3} | fields
    reply = tenant.call("POST", f"/t/{tenant.name}/{version}/rerank", json=body)
    assert msgspec.to_builtins(msgspec.convert(reply, schemas.Ranking)) == reply
    wanted = sigmoid(reference(ranker, [QUERY] * 4, DOCUMENTS)).ravel()
    best = np.argsort(-wanted)[:3].tolist()
    assert [one["index"] for one in reply["results"]] == best
    assert [one["document"]["text"] for one in reply["results"]] == [DOCUMENTS[n] for n in best]
    close([one["relevance_score"] for one in reply["results"]], wanted[best], atol=1e-5)
    assert tenant.get(f"/v1/calls/{reply['id']}")["route"] == f"/{version}/rerank"


def test_a_long_text_is_refused_or_cut_as_transformers_cuts_it(tenant, ranker):
    short, long, longer = "a b", "c d e " * 20, "f g " * 40
    queries, texts = [short, longer, long], [longer, short, longer]
    with pytest.raises(SubletError, match=r"documents\[0\].*truncate_prompt_tokens") as refusal:
        scores(tenant, "ranker", queries=queries, documents=texts)
    assert refusal.value.code == "context_length_exceeded"
    for kept, most in ((-1, WINDOW), (10**6, WINDOW), (20, 20)):
        wanted = reference(ranker, queries, texts, truncation=True, max_length=most)
        ours = scores(
            tenant, "ranker", queries=queries, documents=texts, truncate_prompt_tokens=kept
        )
        close(ours, sigmoid(wanted).ravel(), atol=1e-5)
    cut = {"truncate_prompt_tokens": 4, "truncation_side": "left"}
    assert probs(tenant, "ranker", [long, "b d e"], **cut) == probs(tenant, "ranker", ["d e"] * 2)
    assert probs(tenant, "ranker", [2, 9, 7, 8, 3], **cut) == probs(tenant, "ranker", "d e")
    ours = scores(tenant, "ranker", queries=short, documents=longer, max_tokens_per_doc=3)
    assert [ours] == probs(tenant, "ranker", {"text": short, "text_pair": "f g f"})


def test_a_batch_classifies_and_ranks(tenant, triage, ranker):
    client = batches.strict_client(tenant)
    for url, field, body in (
        ("/v1/classify", "data", {"model": "triage", "input": TEXTS}),
        ("/v1/rerank", "results", {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}),
    ):
        batch = batches.wait_for(client, batches.submit(client, batches.jsonl([body], url), url))
        [row] = batches.rows(client, batch.output_file_id)
        assert row["response"]["body"][field] == tenant.call("POST", url, json=body)[field]


@pytest.mark.parametrize(
    ("route", "model", "body", "cause"),
    [
        ("classify", "tiny", {"input": "a"}, "gives text. It gives no scores"),
        ("completions", "triage", {"prompt": "a"}, "gives scores. It gives no text"),
        ("embeddings", "ranker", {"input": "a"}, "Call /classify"),
        ("rerank", "triage", {"query": "a", "documents": ["b"]}, "has 3 labels"),
        ("classify", "triage", {}, "either input or messages"),
        ("classify", "triage", {"input": ["a", ""]}, r"input\[1\] is empty"),
        ("classify", "triage", {"input": ["a", {"text": "b", "text_pair": "c"}]}, "input must be"),
        ("classify", "triage", {"input": [models.VOCAB_SIZE]}, "has the token"),
        ("classify", "triage", {"input": "a", "prompt_name": "q"}, "has no prompt 'q'"),
        ("classify", "triage", {"input": "a", "truncate_prompt_tokens": 0}, "1 or more"),
        ("classify", "ranker", {"input": "a", "truncate_prompt_tokens": 2}, "leave no room"),
        (
            "classify",
            "ranker",
            {"messages": [{"role": "user", "content": "a"}]},
            "no chat template",
        ),
        ("rerank", "ranker", {"query": "a", "documents": []}, "documents"),
        ("rerank", "ranker", {"query": "a", "documents": [{"text": "b", "title": "c"}]}, "title"),
        ("score", "ranker", {"queries": ["a", "b"], "documents": ["c"]}, "one for each"),
        ("detokenize", "ranker", {"tokens": [2, 3]}, "cannot be decoded"),
        ("score", "ranker", {"queries": "a"}, "Send one of documents"),
    ],
)
def test_a_bad_call_is_refused_for_free(tenant, triage, ranker, route, model, body, cause):
    before = tenant.usage()
    with pytest.raises(SubletError, match=cause):
        post(tenant, route, model, **body)
    assert tenant.usage() == before


def test_a_deploy_that_would_answer_wrongly_is_refused(server, tenant, triage, ranker, tmp_path):
    folder = shutil.copytree(triage[0], tmp_path / "headless")
    tensors = load_file(folder / "adapter_model.safetensors")
    del tensors["base_model.model.score.weight"]
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(SubletError, match=r"has no score\.weight"):
        tenant.deploy(folder, "other")
    with pytest.raises(SubletError, match="pooling is for embedding models"):
        tenant.deploy(ranker, "other", pooling="mean")
    with pytest.raises(SubletError, match="cannot be a backbone"):
        server.add_backbone("other", ranker)


def test_the_real_reranker_gives_its_logits_as_scores(tenant):
    """Its config asks for no activation, where transformers' pipeline would take a sigmoid."""
    folder = classifiers.real_folder(classifiers.RERANKER)
    tenant.deploy(folder, "marco", keep_alive_s=0)
    query, texts = "How many live in Berlin?", ["Berlin has 3.5 million people.", *TEXTS[:2]]
    wanted = reference(folder, [query] * len(texts), texts)
    close(scores(tenant, "marco", queries=query, documents=texts), np.ravel(wanted))
