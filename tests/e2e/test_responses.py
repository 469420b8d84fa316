"""/responses, through the official client."""

from typing import Annotated

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.tools import CLOCK, WEATHER, assert_valid, strictly

TOOLS = [{"type": "function"} | function for function in (WEATHER, CLOCK)]
USUAL = {"model": "tiny", "max_output_tokens": 12, "extra_body": {"seed": 1, "ignore_eos": True}}


class Place(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=5)]
    is_warm: bool


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


@pytest.fixture(scope="module")
def create(tenant):
    def create(**options):
        raw = tenant.openai.responses.with_raw_response.create(**USUAL | options)
        return strictly(Response, raw.http_response.json())

    return create


def chat(tenant, messages, **options):
    return tenant.openai.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, extra_body=USUAL["extra_body"], **options
    )


def said(role, content):
    return {"role": role, "content": content}


def test_a_response_is_the_chat_s_answer_and_is_charged_alike(tenant, create):
    parts = [{"type": "input_text", "text": "Hello"}]
    response = create(instructions="Help.", input=[said("user", parts)], metadata={"a": "b"})
    expected = chat(tenant, [said("system", "Help."), said("user", "Hello")])
    assert response.output_text == expected.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.total_tokens == expected.usage.total_tokens
    assert response.metadata == {"a": "b"}
    charge = tenant.get(f"/v1/usage/{response.id}")
    assert charge["output_tokens"] == response.usage.output_tokens == 12


def test_a_stream_has_the_events_in_order_and_is_stored_before_its_last(tenant, create):
    events = []
    for event in tenant.openai.responses.create(**USUAL, input="Hello", stream=True):
        events.append(strictly(ResponseStreamEvent, event.to_dict()))
        if event.type == "response.incomplete":
            assert tenant.openai.responses.retrieve(event.response.id) == event.response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    text = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert text == events[-1].response.output_text == create(input="Hello").output_text


def test_the_sdk_parses_structured_output_whole_and_streamed(tenant):
    options = USUAL | {"input": "Where?", "text_format": Place, "max_output_tokens": 200}
    whole = tenant.openai.responses.parse(**options)
    with tenant.openai.responses.stream(**options) as stream:
        streamed = stream.get_final_response()
    assert isinstance(whole.output_parsed, Place) and streamed.output_parsed == whole.output_parsed
    stored = strictly(Response, tenant.get(f"/v1/responses/{whole.id}"))
    assert (stored.status, stored.text.format.name) == ("completed", "Place")


def test_a_call_s_result_continues_a_stored_response_as_it_would_a_chat(tenant, create):
    choice = {"type": "function", "name": "weather"}
    first = create(
        input="Warm?", instructions="Once.", tools=TOOLS, tool_choice=choice, max_output_tokens=300
    )
    [call] = first.output
    assert_valid(call.name, call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "31"}
    second = create(input=[result], previous_response_id=first.id, tools=TOOLS)
    resent = create(input=[said("user", "Warm?"), call.to_dict(), result], tools=TOOLS)
    function = {"name": call.name, "arguments": call.arguments}
    messages = [
        said("user", "Warm?"),
        {
            "role": "assistant",
            "tool_calls": [{"id": "a", "type": "function", "function": function}],
        },
        said("tool", "31") | {"tool_call_id": "a"},
    ]
    expected = chat(
        tenant, messages, tools=[{"type": "function", "function": f} for f in (WEATHER, CLOCK)]
    )
    assert second.output_text == resent.output_text == expected.choices[0].message.content
    assert second.usage.input_tokens == expected.usage.prompt_tokens

    tenant.openai.responses.delete(first.id)
    only = {"type": "allowed_tools", "mode": "auto", "tools": [choice]}
    third = create(input="More", previous_response_id=second.id, tools=TOOLS, tool_choice=only)
    assert third.usage.input_tokens > second.usage.total_tokens


def test_only_its_tenant_finds_a_response_and_only_while_it_is_stored(server, tenant, create):
    kept, deleted, unstored = (create(input="Hi", store=store).id for store in (None, True, False))
    tenant.openai.responses.delete(deleted)
    other = server.tenant()
    for who, id in ((other, kept), (tenant, deleted), (tenant, unstored), (tenant, "a\0b")):
        for method in (who.openai.responses.retrieve, who.openai.responses.delete):
            with pytest.raises(openai.NotFoundError):
                method(id)
        with pytest.raises(openai.BadRequestError) as refusal:
            who.openai.responses.create(**USUAL, input="Hi", previous_response_id=id)
        assert refusal.value.code == "previous_response_not_found"
    assert tenant.openai.responses.retrieve(kept).id == kept


def test_a_key_for_other_functions_reaches_no_response(tenant, create):
    def client_for(function):
        key = tenant.call("POST", "/v1/keys", json={"functions": [function]})["api_key"]
        return tenant.openai.with_options(api_key=key).responses

    id, theirs = create(input="Hi").id, client_for("other")
    for method in (theirs.retrieve, theirs.delete):
        with pytest.raises(openai.PermissionDeniedError):
            method(id)
    assert client_for(USUAL["model"]).retrieve(id).id == id


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "input"),
        ({"input": [said("user", [{"type": "input_image"}])]}, "input[0].content[0].type"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        ({"input": [said("assistant", "") | {"tool_calls": [{}]}]}, "input[0].tool_calls"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"input": "x " * 10**5}, "input"),
        ({"max_output_tokens": 10**6}, "input"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tenant, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        tenant.openai.responses.create(**USUAL | {"input": "Hi", "stream": True} | options)
    assert refusal.value.param == param
