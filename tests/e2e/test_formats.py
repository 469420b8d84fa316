"""Each format's thought and calls, from a model that says them, through the official client."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.tools import CITY, TEMPLATES, TOOLS, assert_valid, scripted_model

ASKED = [{"role": "user", "content": "Warm in Nice?"}]
# A phrase is a token, and none comes twice. Those between bars are special, as in the real models.
SCRIPTS = {
    "qwen-xml": [
        *("<think>", "Ask.", "</think>", "<tool_call>", "\n<function=weather>\n<parameter=city>"),
        *("\n42\n</parameter>\n<parameter=days>\n[tr", "ue]\n</parameter>\n</function>\n"),
        "</tool_call>",
    ],
    "gemma": [
        *("<|channel>", "thought\nAsk.", "<channel|>", "<|tool_call>", "call:weather{city:"),
        *('<|"|>', '42<|"|>,days:[true]}', "<tool_call|>", "<|tool_response>", "Too far"),
    ],
    "lfm": [
        *("<think>", "Ask.", "</think>", "<|tool_call_start|>", "[weather(city='4"),
        *("2', days=[True])]", "<|tool_call_end|>"),
    ],
    "harmony": [
        *("<|channel|>", "analysis<|message|>Ask.", "<|end|>", "<|start|>"),
        *("assistant<|channel|>commentary to=functions.weather ", "<|constrain|>", "json"),
        *("<|message|>", '{"city": "42", "days": [true]}', "<|call|>", "Too far"),
    ],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_thought_and_calls_are_read_streamed_and_constrained(server, tmp_path, name):
    tenant, script = server.tenant(), SCRIPTS[name]
    controls = [each for each in script if each[0] + each[-1] == "<>" and "|" in each]
    tenant.deploy(
        scripted_model(tmp_path, script, TEMPLATES[name], controls), name, compression="none"
    )
    create = tenant.openai.chat.completions.create
    options = {"model": name, "messages": ASKED, "temperature": 0, "max_tokens": 300}

    whole, state = create(**options, tools=TOOLS), ChatCompletionStreamState()
    for chunk in create(**options, tools=TOOLS, stream=True):
        state.handle_chunk(chunk)
    for choice in (whole.choices[0], state.current_completion_snapshot.choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content or None) == ("Ask.", None)
        [call] = message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
        assert call.function.arguments == '{"city": "42", "days": [true]}'
    assert whole.usage.completion_tokens_details.reasoning_tokens >= 2

    # The script leaves out a required argument, so the grammar has to lead it elsewhere.
    options |= {"temperature": 1, "seed": 1}
    forced = create(**options, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    [call] = forced.choices[0].message.tool_calls
    assert_valid(call.function.name, call.function.arguments)
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    shaped = create(**options, response_format=format).choices[0].message
    jsonschema.validate(json.loads(shaped.content), CITY)
