"""Bodies as Codex, Vercel's AI SDK and the clients of vLLM and llama.cpp send them."""

import json
from decimal import Decimal

import jsonschema
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from testbed import batches, models
from tests.support.tools import CITY, CLOCK, TEMPLATES, WEATHER, assert_valid, strictly

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = {"role": "user", "content": "Hello"}
USUAL = {
    CHAT: {"messages": [HELLO], "max_tokens": 8},
    TEXT: {"prompt": "Hello", "max_tokens": 8},
    RESPONSES: {"input": [HELLO], "max_output_tokens": 8},
}
FUNCTIONS = [{"type": "function"} | function for function in (WEATHER, CLOCK)]


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


def send(tenant, path, **fields):
    usual = {"model": "tiny", "seed": 1, "ignore_eos": True} | USUAL[path]
    return tenant.http.post(path, json=usual | fields)


def call(tenant, path, **fields):
    response = send(tenant, path, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def said(reply):
    """What was answered, and to how long a prompt."""
    if "output" in reply:
        return reply["output"][0]["content"], reply["usage"]["input_tokens"]
    return reply["choices"], reply["usage"]["prompt_tokens"]


def test_defaults_and_notes_change_nothing(tenant):
    of_vllm = {"min_tokens": 0, "use_beam_search": False, "length_penalty": 1.0, "bad_words": []}
    of_vllm |= {"stop_token_ids": [], "skip_special_tokens": True, "prompt_logprobs": None}
    of_vllm |= {"include_stop_str_in_output": False, "spaces_between_special_tokens": True}
    others = {"cache_prompt": True, "mirostat": 0, "client_metadata": {"turn": "1"}, "n": 1.0}
    noted = {"role": "user", "id": "a", "images": [], "cache_control": {"type": "ephemeral"}}
    noted["content"] = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
    of_chats = {"add_generation_prompt": True, "add_special_tokens": False}
    for path, own in (
        (CHAT, of_chats | {"messages": [noted], "verbosity": "low", "max_tokens": 8.0}),
        (TEXT, {"add_special_tokens": True, "seed": 1.0, "top_k": -1.0}),
        (RESPONSES, of_chats | {"input": [noted], "text": {"verbosity": "high"}}),
    ):
        assert said(call(tenant, path, **of_vllm | others | own)) == said(call(tenant, path))
    assert said(call(tenant, TEXT, prompt=[5.0, 6])) == said(call(tenant, TEXT, prompt=[5, 6]))


def tool(**fields):
    return {"tools": [{"type": "function", "function": CLOCK | fields}]}


def test_what_would_change_the_answer_is_refused_at_every_depth(tenant):
    part = {"type": "text", "text": "Hi", "image_url": "data:,"}
    answer = {"role": "assistant", "content": "So"}
    for param, fields in {
        "use_beam_search": {"use_beam_search": True},
        "max_tokens": {"max_tokens": 2.5},
        "structured_outputs.lark": {"structured_outputs": {"lark": "a"}},
        "web_search_options": {"web_search_options": {}},
        "messages[0].images": {"messages": [HELLO | {"images": ["aGk="]}]},
        "messages[0].reasoning": {"messages": [HELLO | {"reasoning": "Hm"}]},
        "messages[0].content[0].image_url": {"messages": [HELLO | {"content": [part]}]},
        "messages[1].prefix": {"messages": [HELLO, answer | {"prefix": True}]},
        "messages[1].audio": {"messages": [HELLO, answer | {"audio": {"id": "a"}}]},
        "response_format": {"response_format": {"type": "text", "schema": CITY}},
        "response_format.regex": {"response_format": {"type": "json_object", "regex": "a+"}},
        "tools[0].function.input_schema": tool(input_schema=CITY),
        "tool_choice.count": tool() | {"tool_choice": {"type": "allowed_tools", "count": 2}},
        "stream_options.every": {"stream_options": {"every": 2}},
        "chat_template_kwargs.messages": {"chat_template_kwargs": {"messages": []}},
    }.items():
        response = send(tenant, CHAT, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_an_answer_may_come_back_with_all_that_came_with_it(tenant):
    called = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    plain = {"role": "assistant", "content": "No.", "tool_calls": [called]}
    whole = plain | {"annotations": [], "audio": None, "parsed": {"a": 1}, "prefix": False}
    whole["provider_specific_fields"] = {"refusal": None}
    whole["content"] = [{"type": "refusal", "refusal": "No.", "citations": [1]}]
    whole["tool_calls"] = [called | {"index": 0, "extra_content": {"signature": "x"}}]
    result = {"role": "tool", "tool_call_id": "a", "content": "9", "name": "clock"}
    first, second = (call(tenant, CHAT, messages=[HELLO, each, result]) for each in (plain, whole))
    assert said(first) == said(second)


def test_a_schema_is_enforced_wherever_a_client_puts_it(tenant):
    for type in ("json_object", "json_schema"):
        for place in ({"schema": CITY}, {"json_schema": {"name": "city", "schema": CITY}}):
            format = {"type": type} | place
            [choice] = call(tenant, CHAT, response_format=format, max_tokens=300)["choices"]
            jsonschema.validate(json.loads(choice["message"]["content"]), CITY)
    reply = call(tenant, RESPONSES, text={"format": format}, max_output_tokens=300)
    assert strictly(Response, reply).output_text == choice["message"]["content"]
    assert reply["text"]["format"]["schema"] == CITY


def test_a_seed_of_minus_one_is_random(tenant):
    first, second = (said(call(tenant, CHAT, seed=-1, max_tokens=24)) for _ in range(2))
    assert first != second
    assert said(call(tenant, CHAT, seed=-2)) == said(call(tenant, CHAT, seed=-2))


def test_a_limit_of_minus_one_is_no_limit(tenant):
    context_tokens = tenant.get("/v1/models/tiny")["context_tokens"]
    reply = call(tenant, TEXT, prompt=[5] * (context_tokens - 20), max_tokens=-1)
    assert reply["usage"]["completion_tokens"] == 20


def test_the_template_is_given_thoughts_and_variables(tenant, tiny_llama, tmp_path):
    from transformers import AutoTokenizer

    folder = models.tiny_adapter(tmp_path, tiny_llama)
    models.save_tokenizer(folder, template=TEMPLATES["hermes"] + "{{ verbosity }}")
    tenant.deploy(folder, "thinker")
    reference = AutoTokenizer.from_pretrained(folder)

    def conversation(name):
        return [HELLO, {"role": "assistant", "content": "Hi", name: "Greet them."}, HELLO]

    def prompt_tokens(messages, **variables):
        return len(reference.apply_chat_template(messages, **variables)["input_ids"])

    expected = prompt_tokens(conversation("reasoning_content"))
    assert expected > prompt_tokens(conversation("other"))
    for name in ("reasoning_content", "reasoning", "thinking"):
        assert said(call(tenant, CHAT, model="thinker", messages=conversation(name)))[1] == expected
    expected = prompt_tokens([HELLO], enable_thinking=False, verbosity="high")
    assert expected > prompt_tokens([HELLO], verbosity="high") > prompt_tokens([HELLO])
    fields = {"model": "thinker", "chat_template_kwargs": {"enable_thinking": False}}
    assert said(call(tenant, CHAT, verbosity="high", **fields))[1] == expected
    assert said(call(tenant, RESPONSES, text={"verbosity": "high"}, **fields))[1] == expected


def test_a_required_tool_may_look_ahead_unless_it_is_strict(tenant):
    code = {"type": "string", "pattern": r"^(?=.*\d).+$", "maxLength": 4}
    parameters = {"type": "object", "properties": {"code": code}, "required": ["code"]}
    usual = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
    [choice] = call(tenant, CHAT, **usual | tool(parameters=parameters))["choices"]
    [called] = choice["message"]["tool_calls"]
    assert len(json.loads(called["function"]["arguments"])["code"]) <= 4
    beside = {"tools": [tool(parameters=parameters)["tools"][0] | {"strict": True}]}
    for strict in (tool(parameters=parameters, strict=True), beside):
        assert "look-around" in send(tenant, CHAT, **usual | strict).json()["error"]["message"]


def test_an_item_is_found_by_its_id_within_its_tenant(server, tenant):
    first = call(tenant, RESPONSES, tools=FUNCTIONS, tool_choice="required", max_output_tokens=900)
    second = call(tenant, RESPONSES)
    called, [message] = first["output"][0], second["output"]
    result = {"type": "function_call_output", "call_id": called["call_id"], "output": "9"}
    references = [{"type": "item_reference", "id": called["id"]}, result, {"id": message["id"]}]
    referring = call(tenant, RESPONSES, input=[HELLO, *references, HELLO])
    expected = said(call(tenant, RESPONSES, input=[HELLO, called, result, message, HELLO]))
    assert said(referring) == expected

    tenant.openai.responses.delete(second["id"])
    later = call(tenant, RESPONSES, previous_response_id=referring["id"])
    assert said(later)[1] > referring["usage"]["total_tokens"]
    for who, id in (
        (server.tenant(), called["id"]),
        (tenant, called["id"] + "99"),
        (tenant, message["id"]),
        (tenant, "msg_\0"),
    ):
        response = send(who, RESPONSES, input=[HELLO, {"type": "item_reference", "id": id}])
        assert (response.status_code, response.json()["error"]["param"]) == (404, "input[1].id")


def test_namespaces_are_called_and_hosted_tools_left_out(tenant):
    space = {"type": "namespace", "name": "sky", "description": "Up.", "tools": FUNCTIONS[:1]}
    offered = [space, FUNCTIONS[1] | {"defer_loading": True}]
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "file_search"}]
    as_codex = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    as_codex |= {"tools": offered + hosted, "store": False, "client_metadata": {"turn_id": "1"}}
    assert said(call(tenant, RESPONSES, **as_codex)) == said(call(tenant, RESPONSES, tools=offered))
    assert said(call(tenant, RESPONSES, tools=hosted)) == said(call(tenant, RESPONSES))

    only = {"type": "allowed_tools", "mode": "required"}
    only["tools"] = [{"type": "namespace", "name": "sky"}, hosted[1]]
    fields = {"tool_choice": only, "parallel_tool_calls": False, "max_output_tokens": 300}
    lines = send(tenant, RESPONSES, **as_codex | fields, stream=True).text.splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    for event in events:
        strictly(ResponseStreamEvent, event)
    whole = call(tenant, RESPONSES, **as_codex | fields)
    for reply in (events[0]["response"], events[-1]["response"], whole):
        echoed, clock = strictly(Response, reply).tools
        # OpenAI's schema requires these two, though its SDK lets them be left out.
        for function in (*echoed.tools, clock):
            assert {"strict", "parameters"} <= function.model_fields_set
    [called] = whole["output"]
    assert (called["namespace"], called["name"]) == ("sky", "weather")
    assert_valid("weather", called["arguments"])

    def continued(called):
        result = {"type": "function_call_output", "call_id": called["call_id"], "output": "9"}
        return said(call(tenant, RESPONSES, **as_codex, input=[HELLO, called, result]))

    assert continued(called) == continued(called | {"namespace": None, "name": "sky.weather"})


def test_every_id_of_a_call_finds_its_charge_and_refunds_it_once(server):
    tenant, other = server.tenant(), server.tenant()
    for path in USUAL:
        response = send(tenant, path)
        request_id, reply = response.headers["x-request-id"], response.json()
        record = tenant.get(f"/v1/usage/{request_id}")
        for id in (reply["id"], *(item["id"] for item in reply.get("output", ())), request_id):
            assert tenant.get(f"/v1/usage/{id}") == record
            assert other.http.get(f"/v1/usage/{id}").status_code == 404
            wrong, right = (
                server.admin.http.post(
                    f"/admin/tenants/{who.name}/refunds", json={"request_id": id}
                )
                for who in (other, tenant)
            )
            assert wrong.status_code == 404
            assert (right.json()["amount"], right.json()["balance"]) == (record["cost"], "10.00")
            record["refunded"] = record["cost"]
    assert Decimal(record["cost"]) > 0

    id = call(tenant, CHAT)["id"]
    record = server.cli_json("billing", "record", id, tenant=tenant)
    assert server.cli_json("billing", "refund", tenant.name, id)["amount"] == record["cost"]

    client = tenant.openai
    batch = batches.submit(client, batches.jsonl([{"model": "tiny"} | USUAL[TEXT]]))
    [line] = batches.rows(client, batches.wait_for(client, batch).output_file_id)
    for id in (line["id"], line["response"]["body"]["id"]):
        assert tenant.get(f"/v1/usage/{id}")["request_id"] == line["response"]["request_id"]
