"""vLLM's extensions on a real server that speculates, against transformers and PEFT."""

import json
import re

import numpy as np
import pytest

from sublet.errors import SubletError
from sublet_client import Client
from testbed import batches, models
from testbed.server import wait_until

CHAT, TEXT = batches.CHAT, batches.COMPLETIONS
MESSAGES = [{"role": "user", "content": "Hello there! What is the weather like?"}]
PROMPT = "The assistant answers the user."
ASKED = {CHAT: {"messages": MESSAGES}, TEXT: {"prompt": PROMPT}}
USUAL = {"model": "policy@1", "seed": 1, "max_tokens": 12, "return_token_ids": True}
both_routes = pytest.mark.parametrize("route", [CHAT, TEXT])


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    """Its tokenizer puts a start token before a text."""
    from tokenizers import Tokenizer, processors

    folder = models.tiny_adapter(tmp_path_factory.mktemp("policy"), tiny_llama)
    models.save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = [(models.PAD, models.PAD_ID)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{models.PAD} $A", None, start)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def tokenizer(adapter):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(adapter)


@pytest.fixture(scope="module")
def tenant(server, adapter):
    tenant = server.tenant()
    tenant.deploy(adapter, "policy")
    return tenant


@pytest.fixture(scope="module")
def ask(tenant):
    """The whole reply, once its stream has been seen to say the same."""

    def ask(route, **fields):
        body = USUAL | ASKED[route] | fields
        reply = tenant.call("POST", route, json=body)
        with tenant.stream(route, body | {"stream": True}) as (_, events):
            chunks = list(events)
        for choice in reply["choices"]:
            own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
            assert [token for one in own for token in one["token_ids"]] == choice["token_ids"]
            assert "".join(map(text_of, own)) == text_of(choice)
            assert own[-1]["stop_reason"] == choice["stop_reason"]
            whole, parts = (reply, chunks) if route == CHAT else (choice, own)
            for name in whole.keys() & {"prompt_token_ids", "prompt_logprobs"}:
                assert [part[name] for part in parts if name in part] == [whole[name]]
                assert name in parts[0]
        return reply

    return ask


def text_of(choice):
    said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
    return said.get("content") or ""


def of_prompt(reply, name):
    return reply.get(name) or reply["choices"][0][name]


def ids_of(tokenizer, route, **options):
    if route == TEXT:
        return tokenizer.encode(PROMPT, **options)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def refusal(tenant, route, **fields):
    with pytest.raises(SubletError) as refused:
        tenant.call("POST", route, json=USUAL | ASKED.get(route, {}) | fields)
    return refused.value.message


@both_routes
def test_ids_and_log_probabilities_are_the_trainers(ask, route, tokenizer, tiny_llama, adapter):
    scores = {"logprobs": True, "top_logprobs": 1} if route == CHAT else {"logprobs": 1}
    reply = ask(route, n=3, prompt_logprobs=3, return_tokens_as_token_ids=True, **scores)
    prompt = of_prompt(reply, "prompt_token_ids")
    assert prompt == ids_of(tokenizer, route)
    assert reply["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in reply["choices"])
    for choice in reply["choices"]:
        tokens, given = choice["token_ids"], choice["logprobs"]
        expected = models.reference_logprobs(tiny_llama, prompt + tokens, adapter)
        if route == CHAT:
            pairs = [(one["token"], one["logprob"]) for one in given["content"]]
            assert {len(one["top_logprobs"]) for one in given["content"]} == {1}
        else:
            pairs = list(zip(given["tokens"], given["token_logprobs"], strict=True))
            assert max(map(len, given["top_logprobs"])) == 2
        rows = zip(expected[len(prompt) - 1 :], tokens, strict=False)
        assert pairs == [(f"token_id:{t}", pytest.approx(row[t], abs=0.02)) for row, t in rows]

    first, *scored = of_prompt(reply, "prompt_logprobs")
    assert first is None
    for token, row, entries in zip(prompt[1:], expected[: len(prompt) - 1], scored, strict=True):
        assert next(iter(entries)) == str(token) and len(entries) in (3, 4)
        assert {1, 2, 3} <= {entry["rank"] for entry in entries.values()}
        for id, entry in entries.items():
            assert entry["logprob"] == pytest.approx(row[int(id)], abs=0.02)
            assert np.sort(row)[-entry["rank"]] == pytest.approx(row[int(id)], abs=0.02)
        assert entries[str(token)]["decoded_token"] == tokenizer.decode([token])


@both_routes
def test_a_cached_prompt_is_scored_whole_and_only_as_asked(ask, route):
    long = {"prompt": PROMPT * 9} if route == TEXT else {}
    plain, scored = ask(route, **long), ask(route, prompt_logprobs=0, **long)
    assert ask(route, **long)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    lengths = list(map(len, of_prompt(scored, "prompt_logprobs")[1:]))
    assert lengths == [1] * (plain["usage"]["prompt_tokens"] - 1)
    assert scored["choices"][0]["logprobs"] is None
    assert scored["choices"][0]["token_ids"] == plain["choices"][0]["token_ids"]


def test_restrictions_choose_what_transformers_chooses(ask, tokenizer, tiny_llama, adapter):
    import torch

    model, prompt = models.reference_model(tiny_llama, adapter), ids_of(tokenizer, TEXT)
    letters = tokenizer.convert_tokens_to_ids(list("qxzjk"))
    allowed, words = [*letters, models.END_ID], ["qq", "xx", "zz", "jj", "kk", "qxq", "jzj", "kxk"]
    free = ask(TEXT, temperature=0, max_tokens=60, allowed_token_ids=letters)
    assert re.search("|".join(words), free["choices"][0]["text"])
    expected = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=60,
        min_new_tokens=40,
        bad_words_ids=[tokenizer.encode(word, add_special_tokens=False) for word in words],
        sequence_bias=[[[models.END_ID], 50.0]],
        suppress_tokens=sorted({*range(models.VOCAB_SIZE)} - {*allowed}),
    )[0, len(prompt) :].tolist()
    rules = {"allowed_token_ids": allowed, "bad_words": words, "min_tokens": 40}
    reply = ask(TEXT, temperature=0, max_tokens=60, logit_bias={models.END_ID: 50}, n=2, **rules)
    assert [choice["token_ids"] for choice in reply["choices"]] == [expected] * 2
    assert (len(expected), reply["choices"][0]["finish_reason"]) == (41, "stop")


def test_a_bad_word_is_kept_out_with_and_without_a_space(ask, tokenizer):
    spaced, bare = (tokenizer.encode(word, add_special_tokens=False) for word in (" th", "th"))
    assert len(spaced) != len(bare)
    fields = {"allowed_token_ids": [*spaced, *bare], "max_tokens": 40, "n": 4, "temperature": 2}
    for words, has_it in (([], True), (["th"], False)):
        answers = [
            choice["token_ids"] for choice in ask(CHAT, bad_words=words, **fields)["choices"]
        ]
        for spelling in (spaced, bare):
            assert (f" {str(spelling)[1:-1]}," in str(answers)) == has_it


@both_routes
def test_a_stop_is_named_and_included_and_waits_for_min_tokens(ask, route, tokenizer):
    def ended(**fields):
        [choice] = ask(route, logit_bias={x: 100}, **fields)["choices"]
        return text_of(choice), len(choice["token_ids"]), choice["stop_reason"]

    x = tokenizer.convert_tokens_to_ids("x")
    assert ended() == ("x" * 12, 12, None)
    assert ended(stop=["y", "xxx"]) == ("", 3, "xxx")
    assert ended(stop="xxx", include_stop_str_in_output=True) == ("xxx", 3, "xxx")
    assert ended(stop="xxx", min_tokens=5) == ("xxx", 6, "xxx")
    assert ended(stop_token_ids=[x]) == ("", 1, x)
    assert ended(stop_token_ids=[x], include_stop_str_in_output=True) == ("x", 1, x)
    assert ended(stop_token_ids=[x], min_tokens=2)[1:] == (3, x)
    x = models.END_ID
    assert ended(include_stop_str_in_output=True) == ("", 1, None)
    assert ended(include_stop_str_in_output=True, skip_special_tokens=False)[0] == models.END


@both_routes
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["yes", "no"], "yes|no"),
        ("regex", r"\d{3}-[a-c]", r"\d{3}-[a-c]"),
        ("grammar", 'root ::= "(" ("a" | "b") ")"', r"\([ab]\)"),
        ("json", {"enum": [[1], True]}, r"\[1\]|true"),
        ("json", '{"type": "boolean"}', "true|false"),
    ],
)
def test_structured_outputs_in_both_spellings(ask, route, kind, value, pattern):
    reply = ask(route, structured_outputs={kind: value}, n=4)
    assert reply["choices"] == ask(route, n=4, **{f"guided_{kind}": value})["choices"]
    for choice in reply["choices"]:
        assert re.fullmatch(pattern, text_of(choice)) and choice["finish_reason"] == "stop"


def test_a_grammar_and_restrictions_hold_together_or_fail_clearly(ask, tenant, tokenizer):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    eager = {"logit_bias": {models.END_ID: 100}, "min_tokens": 5}
    for regex, text in (("[ab]+", "bbbbb"), ("[ab]{1,2}", "bb")):
        assert (
            text_of(ask(CHAT, guided_regex=regex, bad_words=["a"], **eager)["choices"][0]) == text
        )
    charged = tenant.usage()["requests"]
    assert "No token can come next" in refusal(
        tenant, TEXT, guided_regex="abc", allowed_token_ids=[a, b]
    )
    assert tenant.usage()["requests"] == charged


def test_prompts_are_built_as_asked_and_tokenize_gives_the_same(ask, tenant, tokenizer):
    def rendered(messages=MESSAGES, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    text, chat = ids_of(tokenizer, TEXT), ids_of(tokenizer, CHAT)
    assert text[0] == models.PAD_ID
    for route, fields, expected in (
        (TEXT, {}, text),
        (TEXT, {"add_special_tokens": False}, text[1:]),
        (TEXT, {"truncate_prompt_tokens": 4}, [text[0], *text[-3:]]),
        (TEXT, {"truncate_prompt_tokens": 4, "truncation_side": "right"}, text[:4]),
        (TEXT, {"truncate_prompt_tokens": 999}, text),
        (CHAT, {}, chat),
        (CHAT, {"add_special_tokens": True}, [models.PAD_ID, *chat]),
        (CHAT, {"truncate_prompt_tokens": 5}, chat[-5:]),
        (CHAT, {"add_generation_prompt": False}, rendered()),
        (
            CHAT,
            {"messages": begun, "continue_final_message": True},
            rendered(begun, continue_final_message=True),
        ),
    ):
        reply = ask(route, max_tokens=1, **fields)
        assert of_prompt(reply, "prompt_token_ids") == expected, fields
        assert reply["usage"]["prompt_tokens"] == len(expected)
        body = {"model": "policy", "return_token_strs": True} | ASKED[route] | fields
        assert tenant.call("POST", "/v1/tokenize", json=body) == {
            "count": len(expected),
            "max_model_len": models.CONTEXT_TOKENS,
            "tokens": expected,
            "token_strs": tokenizer.convert_ids_to_tokens(expected),
        }
        body = {"model": "policy", "tokens": expected}
        assert tenant.call("POST", "/v1/detokenize", json=body) == {
            "prompt": tokenizer.decode(expected)
        }


def test_a_prompt_past_the_context_is_counted_or_cut(ask, tenant, tokenizer):
    text = "~" * 3 * models.CONTEXT_TOKENS + " the end"
    tokens = tenant.call("POST", "/v1/tokenize", json={"model": "policy", "prompt": text})["tokens"]
    assert tokens == tokenizer.encode(text)
    assert "maximum context length" in refusal(tenant, TEXT, prompt=text)
    reply = ask(TEXT, prompt=tokens, truncate_prompt_tokens=-1)
    assert of_prompt(reply, "prompt_token_ids") == tokens[12 - models.CONTEXT_TOKENS :]
    cut = ask(TEXT, prompt=text, truncate_prompt_tokens=6, echo=True, max_tokens=0)
    assert text_of(cut["choices"][0]) == tokenizer.decode(tokens[-5:])


def test_tokenizing_is_free_and_limited_and_recorded(server):
    tenant = server.tenant(credit="0", max_requests_per_minute=2)
    sent = [("/v1/tokenize", {"prompt": "Hi"}), ("/v1/detokenize", {"tokens": [70]})] * 2
    replies = [tenant.http.post(route, json={"model": "tiny"} | body) for route, body in sent]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]
    record = tenant.get(f"/v1/calls/{replies[0].headers['x-request-id']}")
    assert (record["route"], record["model"]) == ("/v1/tokenize", "tiny")
    assert tenant.usage()["requests"] == 0


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (TEXT, {"min_tokens": 13}, "max_tokens only 12"),
        (TEXT, {"min_tokens": 9999, "max_tokens": None}, "maximum context length"),
        (TEXT, {"allowed_token_ids": [333]}, "0 to 332"),
        (TEXT, {"allowed_token_ids": [90], "bad_words": ["x"]}, "has all of"),
        (TEXT, {"bad_words": ["a", "~" * 40]}, r"bad_words\[1\] must have from 1 to 32"),
        (TEXT, {"truncate_prompt_tokens": 0}, "1 or more"),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "Leave one out"),
        (TEXT, {"guided_json": "[1"}, "no JSON object"),
        (TEXT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (CHAT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "Leave one out"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "both be true"),
        ("/v1/tokenize", {}, "either prompt or messages"),
        ("/v1/tokenize", {"prompt": "a", "model": "absent"}, "absent"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(tenant, route, fields, cause):
    assert re.search(cause, refusal(tenant, route, **fields))


def test_a_batch_gives_what_a_call_gives(ask, tenant):
    fields = {"guided_regex": "[a-e]{9}", "bad_words": ["a"], "prompt_logprobs": 1, "n": 2}
    client, line = tenant.openai, USUAL | ASKED[TEXT] | fields
    file = client.files.create(file=("in.jsonl", batches.jsonl([line])), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=TEXT, completion_window="24h")
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    result = json.loads(client.files.content(output).text)["response"]["body"]
    assert result["choices"] == ask(TEXT, **fields)["choices"]


def test_the_example_trains_on_each_version_that_it_deploys(server, tiny_llama):
    from examples.rl import grpo

    tenant = server.tenant()
    with Client(server.url, tenant.key) as client:
        steps = list(grpo.train(client, "sums", 3, tiny_llama))
    assert [step.model for step in steps] == ["sums@1", "sums@2", "sums@3"]
    assert max(step.gap_nats for step in steps) < 0.02
    assert tenant.function("sums")["version"] == 3
