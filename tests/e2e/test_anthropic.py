"""The Messages API through Anthropic's SDK, set beside the same chats through OpenAI's."""

import json
import os
from decimal import Decimal
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from testbed import models
from testbed.server import wait_until
from tests.support.tools import (
    CITY,
    TEMPLATES,
    WEATHER,
    assert_valid,
    scripted_model,
    strictly,
)

ASKED = [{"role": "user", "content": "Warm in Nice?"}]
NOTHING = {"type": "object", "properties": {}}
TOOLS = [
    {"name": "weather", "description": WEATHER["description"], "input_schema": CITY},
    {"name": "clock", "input_schema": NOTHING},
]
FUNCTIONS = [
    {"type": "function", "function": function}
    for function in (WEATHER, {"name": "clock", "parameters": NOTHING})
]
SCRIPT = ["<think>", "\nAsk twice.", "\n", "</think>", "\n\nWait.", "<|tool_call|>"]
SCRIPT += ['[{"name": "weather", "arguments": {"city', '": "Nice"}}, ']
SCRIPT += ['{"name": "clock", "arguments": {"at": noon}}]']
SEEDED = {"seed": 1, "ignore_eos": True}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def client_of(tenant, **options):
    options = {"base_url": tenant.base_url.removesuffix("/v1"), "api_key": tenant.key} | options
    return anthropic.Anthropic(max_retries=0, timeout=120, **options)


@pytest.fixture(scope="module", autouse=True)
def no_other_account():
    """The SDK would send along what its variables hold."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def tenant(server, tmp_path_factory):
    tenant, folder = server.tenant(), tmp_path_factory.mktemp("scripted")
    scripted_model(folder, SCRIPT, TEMPLATES["granite"], ["<|tool_call|>", "</think>"])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16384}))
    tenant.deploy(folder, "scripted", compression="none")
    return tenant


@pytest.fixture(scope="module")
def client(tenant):
    return client_of(tenant)


@pytest.fixture(scope="module")
def ask(client):
    """The whole message, after checking that the stream's helper makes the same."""

    def ask(extra=SEEDED, **options):
        options = {"model": "tiny", "messages": ASKED, "max_tokens": 12} | options
        whole = client.messages.create(**options, extra_body=extra)
        strictly(Message, whole.to_dict())
        with client.messages.stream(**options, extra_body=extra) as stream:
            streamed = stream.get_final_message()
        assert said(streamed) == said(whole)
        assert counts(streamed) == counts(whole)
        return whole

    return ask


def said(message):
    fields = {"type", "text", "thinking", "name", "input"}
    blocks = [tuple(block.model_dump(include=fields).values()) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def counts(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens


def text(words, **more):
    return {"type": "text", "text": words} | more


def test_the_same_chat_gives_the_same_tokens_and_charge_on_either_api(server):
    call = {"id": "a", "name": "weather", "input": {"city": "Nice"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("21"), text("°C")]}
    thought = {"type": "thinking", "thinking": "Look.", "signature": "EqQBCg"}
    messages = [
        *ASKED,
        {"role": "assistant", "content": [thought, text("Wait."), {"type": "tool_use"} | call]},
        {"role": "user", "content": [result, text("And?")]},
    ]
    function = {"name": "weather", "arguments": '{"city": "Nice"}'}
    answer = {"role": "assistant", "content": "Wait.", "reasoning_content": "Look."}
    chat = [
        {"role": "system", "content": "Help.\nBe brief."},
        *ASKED,
        answer | {"tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "21\n°C"},
        {"role": "user", "content": "And?"},
    ]
    one, other = server.tenant(), server.tenant()  # so that neither has the other's cache
    both = {"model": "tiny", "max_tokens": 16, "extra_body": SEEDED | {"temperature": 0.9}}
    system = [text("Help."), text("Be brief.", **CACHED)]
    for is_cached in (False, True):
        message = client_of(one).messages.create(
            system=system, messages=messages, tools=TOOLS[1:], metadata={"user_id": "ann"}, **both
        )
        reply = other.openai.chat.completions.create(
            messages=chat, tools=FUNCTIONS[1:], user="ann", **both
        )
        assert message.content[0].text == reply.choices[0].message.content != ""
        assert counts(message) == (reply.usage.prompt_tokens, 16)
        cached = reply.usage.prompt_tokens_details.cached_tokens
        assert message.usage.cache_read_input_tokens == cached and bool(cached) == is_cached
        ours, theirs = one.get(f"/v1/usage/{message.id}"), other.get(f"/v1/usage/{reply.id}")
        for field in ("input_tokens", "cached_tokens", "output_tokens", "cost", "tier", "user"):
            assert ours[field] == theirs[field]
    counted = client_of(one).messages.count_tokens(
        model="tiny", system=system, messages=messages, tools=TOOLS[1:]
    )
    assert counted.input_tokens == reply.usage.prompt_tokens
    assert one.usage() == other.usage() and Decimal(one.usage()["cost"]) > 0
    calls = wait_until(lambda: (found := one.get("/v1/calls")["data"])[2:] and found)
    assert [(call["route"], call["user"]) for call in calls] == [
        ("/v1/messages/count_tokens", None),
        *[("/v1/messages", "ann")] * 2,
    ]


def test_a_prompt_that_is_cut_leaves_room_for_the_answer(ask):
    long = [{"role": "user", "content": "§" * models.CONTEXT_TOKENS}]
    cut = {"truncate_prompt_tokens": -1}
    message = ask(messages=long, max_tokens=20, extra=SEEDED | cut)
    assert counts(message) == (models.CONTEXT_TOKENS - 20, 20)
    with pytest.raises(anthropic.BadRequestError, match="min_tokens"):
        ask(max_tokens=5, extra={"min_tokens": 6})


def test_the_stop_sequence_that_matched_is_named(ask):
    whole = ask(max_tokens=40)
    written = whole.content[0].text
    stop = next(written[at : at + 2] for at in range(5, 40) if written[at : at + 2].isalnum())
    stopped = ask(max_tokens=40, stop_sequences=["never said", stop])
    assert whole.stop_reason == "max_tokens"
    assert said(stopped) == ([(written[: written.index(stop)], "text")], "stop_sequence", stop)


def test_a_prefill_is_continued(ask, tenant):
    begun = [*ASKED, {"role": "assistant", "content": "It is"}]
    extra = SEEDED | {"continue_final_message": True}
    reply = tenant.openai.chat.completions.create(
        model="tiny", messages=begun, max_tokens=12, extra_body=extra
    )
    continued = ask(messages=begun)
    assert continued.content[0].text == reply.choices[0].message.content
    assert counts(continued)[0] == reply.usage.prompt_tokens
    assert said(ask(messages=[*ASKED, {"role": "assistant", "content": []}])) == said(ask())


def test_max_tokens_gives_way_to_the_context_and_the_balance(ask, client, server):
    context_tokens = client.models.retrieve("tiny").context_tokens
    full = ask(max_tokens=128_000, system="x" * (context_tokens - 100))
    assert (sum(counts(full)), full.stop_reason) == (
        context_tokens,
        "model_context_window_exceeded",
    )
    warming = ask(max_tokens=0, system="Remember all this. " * 10)
    assert said(warming) == ([], "max_tokens", None)
    assert ask(system="Remember all this. " * 10).usage.cache_read_input_tokens > 0

    poor = server.tenant(credit="0.00001")
    cut = client_of(poor).messages.create(
        model="tiny", messages=ASKED, max_tokens=32_000, extra_body=SEEDED
    )
    assert (cut.stop_reason, cut.usage.output_tokens) == (
        "max_tokens",
        cut.sublet["affordable_tokens"],
    )
    assert Decimal(poor.usage()["balance"]) >= 0


def test_thought_text_and_calls_are_blocks(ask, client):
    options = {"model": "scripted", "tools": TOOLS, "max_tokens": 50, "extra": {"temperature": 0}}
    blocks = [
        ("Ask twice.", "thinking"),
        ("Wait.", "text"),
        ({"city": "Nice"}, "weather", "tool_use"),
        ({"arguments": '{"at": noon}'}, "clock", "tool_use"),
    ]
    message = ask(**options, thinking={"type": "enabled", "budget_tokens": 1024})
    assert said(message) == (blocks, "tool_use", None)
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    assert message.usage.output_tokens_details.thinking_tokens == 4
    assert said(ask(**options, thinking={"type": "disabled"}))[0] == blocks[1:]
    cut = ask(**options | {"max_tokens": len(SCRIPT) - 2})
    assert said(cut) == ([*blocks[:2], ({}, "weather", "tool_use")], "max_tokens", None)

    options["extra_body"] = options.pop("extra")
    stream = client.messages.create(**options, messages=ASKED, stream=True)
    events = [strictly(RawMessageStreamEvent, event.to_dict()) for event in stream]
    stages = [(e.type, getattr(e, "index", None)) for e in events]
    assert list(dict.fromkeys(stages)) == [
        ("message_start", None),
        *((f"content_block_{s}", index) for index in range(4) for s in ("start", "delta", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert counts(events[0].message) == (counts(message)[0], 0)


def test_the_sdks_tool_loop(client):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather now."""
        asked.append(city)
        return "21°C"

    @anthropic.beta_tool
    def clock() -> str:
        """The time."""
        return "noon"

    options = {"model": "scripted", "max_tokens": 50, "extra_body": {"temperature": 0}}
    runner = client.beta.messages.tool_runner(
        **options, messages=ASKED, tools=[weather, clock], max_iterations=2
    )
    first, second = runner
    assert asked[0] == "Nice" and said(first) == said(second)
    assert counts(second)[0] > counts(first)[0] and second.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_keeps_to_its_schema(ask, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    tools = [TOOLS[0] | {"description": "Sky."}]
    message = ask(tools=tools, tool_choice=choice, max_tokens=100, model="scripted")
    [call] = (block for block in message.content if block.type == "tool_use")
    assert message.stop_reason == "tool_use"
    assert_valid(call.name, json.dumps(call.input))


def test_the_sdk_parses_an_answer(client):
    class Place(pydantic.BaseModel):
        unit: Literal["°C", "°F"]

    options = {"model": "tiny", "messages": ASKED, "max_tokens": 99, "extra_body": SEEDED}
    message = client.messages.parse(**options, output_format=Place)
    assert isinstance(message.parsed_output, Place) and message.stop_reason == "end_turn"


def test_a_coding_agents_turns_are_served_from_the_cache(tenant):
    client = client_of(tenant, api_key=None, auth_token=tenant.key)
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | NOTHING
    tools = [{"name": f"mcp__x__t{n}", "input_schema": schema} for n in range(40)]
    tools[0] |= {"defer_loading": True, "eager_input_streaming": True} | CACHED
    tools += [*TOOLS, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}]
    messages, turns = [{"role": "user", "content": [text("<note/>"), text("Fix it.")]}], []
    for turn in range(2):
        messages.append({"role": "system", "content": [text(f"{9 - turn} left", **CACHED)]})
        with client.beta.messages.stream(
            model="scripted",
            max_tokens=64_000,
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            system=[
                text(f"x-anthropic-billing-header: cc_version=2.1.265; cch={turn};"),
                text("Keep to the style of the code. " * 60, **CACHED),
            ],
            messages=messages,
            tools=tools,
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "max"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": json.dumps({"device_id": "d" * 64, "session_id": "s"})},
            extra_body={"temperature": 0, "safeguards": [{"type": "dangerous_tool_use"}]},
        ) as stream:
            turns.append(stream.get_final_message())
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "No.", "is_error": True}
            for block in turns[-1].content
            if block.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": turns[-1].content})
        messages.append({"role": "user", "content": results})
    assert [turn.stop_reason for turn in turns] == ["tool_use"] * 2
    assert turns[1].usage.cache_read_input_tokens > counts(turns[0])[0] - 32 > 4000


def test_errors_have_anthropics_shape(server, tenant, client):
    sound = {"model": "tiny", "messages": ASKED, "max_tokens": 1}
    limited = client_of(server.tenant(max_requests_per_minute=1))
    limited.messages.create(**sound)
    broke, stranger = client_of(server.tenant(credit="0")), client_of(tenant, api_key="sk-wrong")
    astray = client_of(tenant, base_url=f"{server.url}/t/another")
    doubled = client_of(tenant, base_url=tenant.base_url)
    for sender, changes, kind, type, cause in [
        (client, {"max_tokens": -1}, "BadRequest", "invalid_request_error", "max_tokens"),
        (
            client,
            {"system": "x" * 99_999},
            "BadRequest",
            "invalid_request_error",
            "prompt is too l",
        ),
        (stranger, {}, "Authentication", "authentication_error", "key"),
        (broke, {}, "PaymentRequired", "billing_error", "credit"),
        (astray, {}, "PermissionDenied", "permission_error", tenant.name),
        (client, {"model": "claude", "stream": True}, "NotFound", "not_found_error", "claude"),
        (doubled, {}, "NotFound", "not_found_error", "/v1/v1/messages"),
        (client, {"system": "x" * (8 << 20)}, "ContentTooLarge", "request_too_large", "limit"),
        (limited, {}, "RateLimit", "rate_limit_error", "requests"),
    ]:
        with pytest.raises(getattr(anthropic, f"{kind}Error"), match=cause) as raised:
            sender.messages.create(**sound | changes)
        error = raised.value
        assert (error.body["type"], error.type) == ("error", type)
        assert (
            error.request_id == error.body["request_id"] == error.response.headers["x-request-id"]
        )
    assert int(error.response.headers["retry-after"]) >= 1


def test_the_command_sets_up_the_sdk(server, tenant, monkeypatch):
    for name, value in server.cli_json("env", "--anthropic", tenant=tenant).items():
        monkeypatch.setenv(name, value)
    with anthropic.Anthropic() as client:
        assert str(client.base_url).startswith(server.url)
        assert client.messages.count_tokens(model="tiny", messages=ASKED).input_tokens > 0
