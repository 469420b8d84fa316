"""What a body of the Messages API becomes, and what is refused."""

import re
from types import SimpleNamespace

import anthropic
import httpx2
import pytest

from sublet.api.anthropic.parameters import MessagesBody
from sublet.api.anthropic.replies import MessageReply
from sublet.api.openai.fields import to_body
from sublet.errors import InvalidInput, Unavailable

HI = {"role": "user", "content": "Hi"}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PLAIN = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Body"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def body_of(**fields):
    return to_body({"model": "m", "max_tokens": 9, "messages": [HI]} | fields, MessagesBody)


def chat_of(**fields):
    return body_of(**fields).to_request("req").prompts[0]


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def test_blocks_become_turns():
    found = {"type": "search_result", "source": "s3", "title": "T"}
    found["content"] = [{"type": "text", "text": "Found"}]
    reference = {"type": "tool_reference", "tool_name": "f"}
    chat = chat_of(
        system="x-anthropic-billing-header: cch=1;\nHelp.",
        messages=[
            {"role": "system", "content": "Briefly."},
            HI,
            user(PLAIN | {"title": "Note", "citations": {"enabled": False}}),
            {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
            assistant(
                {"type": "redacted_thinking", "data": "x"}, CALL | {"caller": {"type": "direct"}}
            ),
            user(RESULT | {"is_error": True, "content": [found, reference]}),
            {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"},
        ],
    )
    assert [(turn["role"], turn["content"]) for turn in chat.messages] == [
        ("system", "Help.\nBriefly."),
        ("user", "Hi\nNote\nBody"),
        ("assistant", ""),
        ("tool", "Error: T\ns3\nFound\nf"),
        ("user", "Hurry."),
    ]


def test_tools_and_thinking_reach_the_template():
    tool = TOOL | {"description": "Does.", "input_examples": [{"a": 1}]}
    chat = chat_of(
        tools=[tool | {"allowed_callers": ["direct"]}, SEARCH | {"max_uses": 1}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
        output_config={"effort": "xhigh"},
    )
    [shown] = chat.tools
    assert shown.function["description"] == 'Does.\nExamples of its input: [{"a":1}]'
    assert (chat.must_call, chat.parallel_calls) == (False, False)
    assert chat.template_kwargs == {"enable_thinking": True, "reasoning_effort": "high"}
    assert chat_of(thinking={"type": "disabled"}).template_kwargs == {"enable_thinking": False}
    assert chat_of(tools=[TOOL], tool_choice={"type": "none"}).tools == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [user(IMAGE)]}, "messages[0].content[0].type is 'image'"),
        ({"messages": [HI, assistant(CALL), user(RESULT | {"content": [IMAGE]})]}, "is 'image'"),
        ({"messages": [user(PLAIN | {"source": IMAGE["source"]})]}, "source.type"),
        ({"messages": [user(PLAIN | {"citations": {"enabled": True}})]}, "content[0].citations"),
        ({"messages": [user(CALL)]}, "belongs in a message of the assistant"),
        ({"messages": [user(RESULT)]}, "no earlier tool call"),
        ({"messages": [{"role": "system", "content": "Help."}]}, "a turn of the user"),
        ({"messages": [HI, assistant(CALL), user(*[RESULT] * 2047)]}, "2,048 messages"),
        ({"tools": [SEARCH]}, "runs no tools"),
        ({"tools": [TOOL, {"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        ({"tools": [{"name": "f"}]}, "Give tools[0] a name and an input_schema"),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20250825"]}]}, "allowed_callers"),
        ({"tools": [TOOL, SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, "'web_search'"),
        ({"tool_choice": {"type": "any"}}, "asks for a call"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"mcp_servers": [{"type": "url", "name": "x"}]}, "mcp_servers"),
        ({"inference_geo": "us"}, "inference_geo"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"stop": "x"}, "stop_sequences"),
        ({"n": 2}, "'n'"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(fields, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        chat_of(**fields)


def test_the_sdk_raises_the_error_that_ends_a_stream():
    reply = MessageReply(SimpleNamespace(request=SimpleNamespace(id="req")), body_of(stream=True))
    content = b": keep-alive\n\n" + reply.encode_error(Unavailable("No worker is left."))
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=content))
    http = httpx2.Client(transport=transport, trust_env=False)
    client = anthropic.Anthropic(base_url="http://testserver", api_key="any", http_client=http)
    with pytest.raises(anthropic.APIStatusError, match="No worker is left") as raised:
        list(client.messages.create(model="m", max_tokens=9, messages=[HI], stream=True))
    assert raised.value.type == "overloaded_error"
