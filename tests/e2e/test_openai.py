"""The OpenAI routes of a real server, through the official client."""

import json

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

from testbed.models import CONTEXT_TOKENS, END, END_ID, VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello there!"}]
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))


@pytest.fixture(scope="module")
def chat(tenant):
    def chat(**options):
        usual = {"model": "tiny", "messages": HELLO, "max_tokens": 24, "seed": 1}
        return tenant.openai.chat.completions.create(**usual | {"extra_body": ENDLESS} | options)

    return chat


@pytest.fixture(scope="module")
def complete(tenant):
    def complete(**options):
        usual = {"model": "tiny", "prompt": "Hello there", "seed": 1, "extra_body": ENDLESS}
        return tenant.openai.completions.create(**usual | options)

    return complete


def text_of(reply):
    return reply.choices[0].message.content


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_models_are_listed_with_their_context(tenant):
    listed = {model.id: model for model in tenant.openai.models.list()}
    assert listed["tiny"].context_tokens == CONTEXT_TOKENS
    assert tenant.openai.models.retrieve("tiny") == listed["tiny"]
    with pytest.raises(openai.NotFoundError):
        tenant.openai.models.retrieve("some/other")


def test_a_chat_has_openais_shape_and_reports_its_start(tenant, tokenizer):
    body = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 5, "logprobs": True}
    response = tenant.http.post("/v1/chat/completions", json=body | ENDLESS)
    reply = ChatCompletion.model_validate(response.json(), strict=True)
    prompt = "<|im_start|>user\nHello there!<|im_end|>\n<|im_start|>assistant\n"
    assert reply.usage.prompt_tokens == len(tokenizer.encode(prompt).ids)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")
    assert (reply.model, reply.service_tier) == ("tiny", "default")
    assert reply.sublet["prefill_ms"] > 0
    for name in ("cold", "queue_ms", "load_ms", "prefill_ms"):
        header = response.headers[f"x-sublet-{name.replace('_', '-')}"]
        assert json.loads(header) == reply.sublet[name]


def test_a_stream_ends_with_usage_then_done(tenant, chat):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 24, "seed": 1, "stream": True}
    options = {"stream_options": {"include_usage": True}}
    response = tenant.http.post("/v1/chat/completions", json=body | options | ENDLESS)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = (
        ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True)
        for event in events
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert not any(chunk.usage for chunk in chunks)
    assert chunks[0].choices[0].delta.role == "assistant" and "cold" in chunks[0].sublet
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert streamed_text(chunks) == text_of(chat())


def test_health_is_where_guidellm_looks_for_it(server, tenant):
    for target in (server.url, tenant.base_url.removesuffix("/v1")):
        assert httpx.get(f"{target}/health").status_code == 200


def test_usage_can_come_with_every_chunk(chat):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = chat(stream=True, stream_options=options, n=2, logprobs=True)
    scored = 0
    for chunk in chunks:
        [choice] = chunk.choices
        scored += len(choice.logprobs.content) if choice.logprobs else 0
        assert chunk.usage.prompt_tokens == last.usage.prompt_tokens
        assert chunk.usage.completion_tokens == scored or choice.delta.role
    assert (last.choices, last.usage.completion_tokens, scored) == ([], 48, 48)


def test_an_earlier_refusal_is_part_of_the_conversation(chat):
    as_text, as_refusal = (
        chat(messages=[*HELLO, {"role": "assistant", field: "I cannot."}, *HELLO])
        for field in ("content", "refusal")
    )
    assert as_refusal.usage.prompt_tokens == as_text.usage.prompt_tokens
    assert text_of(as_refusal) == text_of(as_text)


def test_the_stream_helper_assembles_choices_and_logprobs(tenant, chat):
    options = {"n": 2, "logprobs": True, "top_logprobs": 3, "max_tokens": 24, "seed": 1}
    with tenant.openai.chat.completions.stream(
        model="tiny", messages=HELLO, extra_body=ENDLESS, **options
    ) as stream:
        assembled = stream.until_done().current_completion_snapshot.choices
    for streamed, whole in zip(assembled, chat(**options).choices, strict=True):
        assert streamed.message.content == whole.message.content
        assert streamed.logprobs.content == whole.logprobs.content
        assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [3] * 24


def test_a_stop_string_over_several_tokens_is_never_sent(chat, tokenizer):
    letters = {"logit_bias": {tokenizer.token_to_id(letter): 100 for letter in "XYZ"}}
    text = text_of(chat(**letters))
    stop = text[8:14]
    stopped = chat(stop=["never", stop], **letters)
    assert text_of(stopped) == text[: text.index(stop)]
    assert stopped.choices[0].finish_reason == "stop"
    assert stopped.usage.completion_tokens == text.index(stop) + len(stop)
    assert streamed_text(chat(stop=stop, stream=True, **letters)) == text_of(stopped)


def test_a_character_over_several_tokens_arrives_whole(chat, tokenizer):
    halves = tokenizer.encode("é").ids
    options = {"logit_bias": dict.fromkeys(halves, 100), "logprobs": True, "max_tokens": 60}
    chunks = list(chat(stream=True, **options))
    scored = [c.choices[0].logprobs.content[0] for c in chunks if c.choices[0].logprobs]
    assert len(halves) == 2 and len(scored) == 60
    spelled = b"".join(bytes(entry.bytes) for entry in scored)
    assert "é" in streamed_text(chunks) == spelled.decode(errors="replace")


def test_choices_differ_repeat_and_share_one_prompt(chat):
    first, again = chat(n=3), chat(n=3)
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 3 and texts == [choice.message.content for choice in again.choices]
    assert first.usage.prompt_tokens == chat().usage.prompt_tokens
    assert first.usage.completion_tokens == 3 * 24
    assert text_of(chat(seed=None)) != text_of(chat(seed=None))


def test_the_end_token_stops_an_answer_unless_it_is_ignored(chat):
    ended = chat(logit_bias={END_ID: 100}, extra_body={}, max_tokens=None)
    assert (text_of(ended), ended.choices[0].finish_reason) == ("", "stop")
    assert ended.usage.completion_tokens == 1
    assert chat(logit_bias={END_ID: 100}).usage.completion_tokens == 24


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-30}]
)
def test_each_filter_can_narrow_sampling_to_the_likeliest(chat, narrow):
    assert text_of(chat(extra_body=ENDLESS | narrow)) == text_of(chat(temperature=0))


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_each_penalty_changes_the_answer(chat, name):
    options = {"temperature": 0, "max_tokens": 100}
    assert text_of(chat(extra_body=ENDLESS | {name: 2}, **options)) != text_of(chat(**options))


def test_parts_and_the_developer_role_are_ordinary(chat):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    earlier = chat().choices[0].message.model_dump()
    modern = [{"role": "developer", "content": parts}, *HELLO, earlier, *HELLO]
    plain = [{"role": "system", "content": "One\ntwo"}, *modern[1:]]
    assert text_of(chat(messages=modern)) == text_of(chat(messages=plain))


def test_a_message_cannot_spell_a_control_token(chat, tiny_llama):
    as_text = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    as_text.encode_special_tokens = True
    empty, spelled = (chat(messages=[{"role": "user", "content": text}]) for text in ("", END))
    assert spelled.usage.prompt_tokens - empty.usage.prompt_tokens == len(as_text.encode(END)) > 1


def test_prompts_may_be_texts_or_tokens_one_or_many(complete, tokenizer):
    texts = ["Hello there", "One, two"]
    ids = [tokenizer.encode(text).ids for text in texts]
    alone = [choice.text for text in texts for choice in complete(prompt=text, n=2).choices]
    for prompt in (texts, ids):
        reply = complete(prompt=prompt, n=2)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(alone))
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert reply.usage.completion_tokens == 4 * 16
    assert "".join(c.choices[0].text for c in complete(prompt=ids[0], stream=True)) == alone[0]


def test_echo_returns_the_prompt_with_its_scores(complete, tokenizer):
    prompt = f"Hello{END} there"
    options = {"prompt": prompt, "echo": True, "logprobs": 2}
    options["logit_bias"] = {tokenizer.token_to_id(letter): 100 for letter in "XYZ"}
    reply = complete(**options)
    text, scores = reply.choices[0].text, reply.choices[0].logprobs
    assert text.startswith(prompt) and "".join(scores.tokens) == text
    assert len(scores.tokens) == reply.usage.total_tokens
    assert all(map(text.startswith, scores.tokens, scores.text_offset))
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    tops = zip(scores.top_logprobs[1:], scores.tokens[1:], strict=True)
    assert [top[token] for top, token in tops] == scores.token_logprobs[1:]

    pieces = [chunk.choices[0] for chunk in complete(stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == text
    assert [o for piece in pieces for o in piece.logprobs.text_offset] == scores.text_offset

    scored = complete(max_tokens=0, **options)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (prompt, 0)
    assert scored.choices[0].logprobs.token_logprobs == scores.token_logprobs[:-16]


def test_an_answer_without_a_limit_ends_with_the_context(complete):
    reply = complete(prompt=[5] * (CONTEXT_TOKENS - 7), max_tokens=None)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (7, "length")


def test_neutral_and_harmless_parameters_pass(chat):
    quiet = {"tools": [], "response_format": {"type": "text"}, "audio": None}
    harmless = {"user": "u", "metadata": {"a": "b"}, "service_tier": "flex", "stop": []}
    assert text_of(chat(**quiet, **harmless, store=True)) == text_of(chat())


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOO_LONG = "context_length_exceeded"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
MANY_SCORES = {"n": 128, "logprobs": True, "top_logprobs": 20}
REFUSALS = [
    (CHAT, {"model": "absent"}, 404, "model", "model_not_found"),
    (CHAT, {"max_tokens": CONTEXT_TOKENS}, 400, "messages", TOO_LONG),
    (CHAT, {"messages": [{"role": "user", "content": "x " * 10**6}]}, 400, "messages", TOO_LONG),
    (TEXT, {"prompt": [5] * CONTEXT_TOKENS, "max_tokens": None}, 400, "prompt", TOO_LONG),
    (CHAT, {"functions": [{"name": "f"}]}, 400, "functions", "unsupported_parameter"),
    (TEXT, {"temprature": 0}, 400, "temprature", "unsupported_parameter"),
    (CHAT, {"messages": IMAGE}, 400, "messages[0].content[0].type", "unsupported_parameter"),
    (CHAT, {"messages": []}, 400, "messages", "invalid_value"),
    (CHAT, {"temperature": 3}, 400, "temperature", "invalid_value"),
    (CHAT, {"max_tokens": 0}, 400, "max_tokens", "invalid_value"),
    (CHAT, {"top_logprobs": 2}, 400, "top_logprobs", "invalid_value"),
    (CHAT, {"logit_bias": {VOCAB_SIZE: 1}}, 400, "logit_bias", "invalid_value"),
    (CHAT, MANY_SCORES | {"max_tokens": 100}, 400, "logprobs", "invalid_value"),
    (TEXT, {"prompt": [VOCAB_SIZE]}, 400, "prompt", "invalid_value"),
    (TEXT, {"prompt": [[1], [-1]]}, 400, "prompt", "invalid_value"),
    (TEXT, {"prompt": ["a", 1]}, 400, "prompt", "invalid_value"),
    (TEXT, {"prompt": ""}, 400, "prompt", "invalid_value"),
    (TEXT, {"prompt": ["a", "b"], "n": 128}, 400, "n", "invalid_value"),
    ("/v1/nothing", {}, 404, None, "unknown_url"),
]


def assert_refusal(response, status, param, code):
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (status, param, code), error
    assert error.keys() == {"message", "type", "param", "code"}


def test_refusals_are_http_errors_and_free(server):
    tenant = server.tenant()
    for path, fields, *expected in REFUSALS:
        usual = {"messages": HELLO} if path == CHAT else {"prompt": "Hi"}
        body = {"model": "tiny", "stream": True} | usual | fields
        assert_refusal(tenant.http.post(path, json=body), *expected)
    assert_refusal(tenant.http.post(CHAT, content=b'{"model":'), 400, None, "invalid_json")
    stranger = httpx.post(server.url + CHAT, headers={"authorization": "Bearer sk-wrong"})
    assert_refusal(stranger, 401, None, "invalid_api_key")
    usage = tenant.usage()
    assert (usage["requests"], usage["held"], usage["balance"]) == (0, "0.00", "10.00")


def test_bodies_are_documented_and_calls_are_counted(server, chat):
    chat()
    paths = server.admin.get("/openapi.json")["paths"]
    for path, field in ((CHAT, "messages"), (TEXT, "prompt")):
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert {field, "top_k", "stream"} <= schema["properties"].keys()
    metrics = server.admin.http.get("/metrics").text
    assert 'sublet_calls_total{backbone="tiny",outcome="completed"}' in metrics
    assert 'sublet_time_to_first_token_seconds_count{backbone="tiny"' in metrics
