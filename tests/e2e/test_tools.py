"""Structured output, tool calls and thought in chats, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from sublet import limits
from testbed import finetunes, models
from tests.support.tools import CITY, TEMPLATES, TOOLS, assert_valid, scripted_model, strictly

ASKED = [{"role": "developer", "content": "Help."}, {"role": "user", "content": "Warm in Nice?"}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY, "strict": True}}
SCRIPT = ["<think>", "\nAsk twice.", "\n", "</think>", "\n\nWait.", "<|tool_call|>"]
SCRIPT += [
    '[{"name": "weather", "arguments": {"city',
    '": "Nice"}}, {"name": "clock", "arguments": {}}]',
]


class Place(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=5)]
    unit: Literal["°C", "°F"] | None


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


@pytest.fixture(scope="module")
def chat(tenant):
    """The one choice that is given whole, after checking that the stream makes the same."""

    def chat(**options):
        options = {"model": "tiny", "messages": ASKED, "max_tokens": 400, "seed": 1} | options
        completions = tenant.openai.chat.completions
        whole = strictly(
            ChatCompletion, completions.with_raw_response.create(**options).http_response.json()
        )
        state = ChatCompletionStreamState()
        for chunk in completions.create(**options, stream=True):
            state.handle_chunk(strictly(ChatCompletionChunk, chunk.to_dict()))
        assert said(state.current_completion_snapshot.choices[0]) == said(whole.choices[0])
        return whole

    return chat


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def said(choice):
    thought = getattr(choice.message, "reasoning_content", None)
    return thought, choice.message.content or "", calls_of(choice), choice.finish_reason


def test_json_is_enforced_on_every_kind_of_function_in_one_batch(tenant, tiny_llama, tmp_path):
    adapter = models.tiny_adapter(tmp_path / "lora", tiny_llama)
    tenant.deploy(adapter, "lora")
    tenant.deploy(adapter, "isolated", isolated=True)
    tenant.deploy(
        finetunes.perturbed(tmp_path / "full", tiny_llama, only="norm"),
        "delta",
        backbone="tiny",
        max_kl=10,
    )
    assert tenant.function("delta")["kind"] == "delta"

    def ask(case):
        model, format = case
        reply = tenant.openai.chat.completions.create(
            model=model, messages=ASKED, response_format=format, n=2, seed=3, max_tokens=90
        )
        return [choice.message.content for choice in reply.choices]

    cases = [
        (m, f) for m in ("tiny", "lora", "isolated", "delta") for f in (FORMAT, {"type": "text"})
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        together = list(pool.map(ask, cases))
    assert together == list(map(ask, cases))
    for texts in together[::2]:
        for text in texts:
            jsonschema.validate(json.loads(text), CITY)


def test_the_sdk_parses_a_model_whole_and_streamed(tenant):
    options = {"model": "tiny", "messages": ASKED, "response_format": Place, "seed": 1}
    options["extra_body"] = {"ignore_eos": True}
    whole = tenant.openai.chat.completions.parse(**options).choices[0]
    with tenant.openai.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert isinstance(whole.message.parsed, Place) and whole.finish_reason == "stop"
    assert streamed.message.parsed == whole.message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        tenant.openai.chat.completions.parse(**options, max_tokens=3)


def test_json_object_gives_an_object(chat, tiny_llama):
    vocabulary = json.loads((tiny_llama / "tokenizer.json").read_text())["model"]["vocab"]
    closing = {str(vocabulary[character]): 6 for character in '"}'}
    reply = chat(response_format={"type": "json_object"}, logit_bias=closing)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_each_tool_choice_is_obeyed(chat):
    def names(choice, **options):
        reply = chat(tools=TOOLS, tool_choice=choice, **options).choices[0]
        for call in calls_of(reply):
            assert_valid(*call)
        assert (reply.finish_reason == "tool_calls") == bool(calls_of(reply))
        return [name for name, _ in calls_of(reply)]

    only_clock = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [named("clock")]},
    }
    assert names(named("weather")) == ["weather"]
    assert len(names("required", parallel_tool_calls=False)) == 1
    assert len(names("required", logit_bias={str(models.END_ID): -1}, max_tokens=1200)) >= 1
    assert set(names(only_clock)) == {"clock"}
    assert names("none", max_tokens=8) == names("auto", max_tokens=8) == []


def test_the_sdk_parses_arguments_and_sends_the_result_back(tenant):
    completions = tenant.openai.chat.completions
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Place)], "seed": 1}
    with completions.stream(messages=ASKED, tool_choice=named("Place"), **options) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)

    def prompt_tokens(*parts):
        content = [{"type": "text", "text": part} for part in parts]
        result = {"role": "tool", "tool_call_id": call.id, "content": content}
        reply = completions.create(messages=[*ASKED, message, result], max_tokens=1, **options)
        return reply.usage.prompt_tokens

    assert prompt_tokens("#", "###") == prompt_tokens("#") + 4


def test_thought_text_and_parallel_calls_come_apart(tenant, chat, tmp_path):
    folder = scripted_model(tmp_path, SCRIPT, TEMPLATES["granite"], ["<|tool_call|>", "</think>"])
    tenant.deploy(folder, "scripted", compression="none")
    options = {"model": "scripted", "tools": TOOLS, "temperature": 0}
    reply = chat(**options, logprobs=True)
    both = [("weather", '{"city": "Nice"}'), ("clock", "{}")]
    assert said(reply.choices[0]) == ("Ask twice.", "Wait.", both, "tool_calls")
    assert len({call.id for call in reply.choices[0].message.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    assert (
        len(reply.choices[0].logprobs.content) == reply.usage.completion_tokens == len(SCRIPT) + 1
    )
    cut = chat(**options, max_tokens=len(SCRIPT) - 1).choices[0]
    assert (calls_of(cut), cut.finish_reason) == ([("weather", '{"city')], "length")
    shaped = chat(model="scripted", response_format=FORMAT, reasoning_effort="low").choices[0]
    assert shaped.message.reasoning_content == "Ask twice."
    jsonschema.validate(json.loads(shaped.message.content), CITY)

    options["tools"] = [{"type": "function"} | tool["function"] for tool in TOOLS]
    with tenant.openai.responses.stream(input="Warm?", **options) as stream:
        events = [strictly(ResponseStreamEvent, event.to_dict(warnings=False)) for event in stream]
        thought, message, *calls = stream.get_final_response().output
    assert (thought.content[0].text, message.content[0].text) == ("Ask twice.", "Wait.")
    assert [(call.name, call.arguments) for call in calls] == both
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == 4


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


REFUSALS = [
    (schema_format({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
    (schema_format({"const": "a" * limits.MAX_SCHEMA_BYTES}), "response_format", "bytes"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "no schema"),
    ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice", "'other'"),
    ({"tool_choice": "required"}, "tool_choice", "no tool"),
    ({"tools": TOOLS * 2}, "tools[2]", "Two tools"),
    ({"tools": [named('a"b')]}, "tools[0].function.name", "matching"),
    ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type", "custom"),
    ({"messages": [{"role": "tool", "tool_call_id": "x", "content": ""}]}, "messages", "'x'"),
    ({"reasoning_effort": "high"}, "reasoning_effort", "does not reason"),
]


def test_bad_tools_and_schemas_are_refused_free_of_charge(server):
    tenant = server.tenant()
    for options, param, cause in REFUSALS:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            usual = {"model": "tiny", "messages": ASKED, "stream": True}
            tenant.openai.chat.completions.create(**usual | options)
        assert refusal.value.param == param
    assert Decimal(tenant.usage()["cost"]) == Decimal(tenant.usage()["held"]) == 0
