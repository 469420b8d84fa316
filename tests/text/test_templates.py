"""Conversations as tokens, against transformers, and templates that must be stopped."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from sublet.errors import InvalidInput
from sublet.text.chat import Chat
from tests.support.tokenizers import CONTROLS, STYLES, Packed, train

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

LLAMA_STYLE = """{{- bos_token }}
{%- if strftime_now is defined %}{% set year = strftime_now('%Y') %}{% endif %}
{%- if not tools is defined %}{% set tools = none %}{% endif %}
{%- set rules = messages[0]['content'] | trim if messages[0].role == 'system' else '' %}
{{- '<|im_start|>system\\n\\nYear: ' ~ year ~ '\\n' + rules + '<|im_end|>' }}
{%- if tools is not none or tools is iterable %}tools{% endif %}
{%- for message in messages | rejectattr('role', 'equalto', 'system') %}
    {%- if 'tool_calls' in message or message.content is mapping %}{% break %}{% endif %}
    {{- '<|im_start|>' + message.role + '\\n\\n' }}{{ message.content | trim | tojson }}<|im_end|>
{% endfor %}
{{- {'b': [1, none, '<é>'], 'a': true} | tojson(indent=2) }}{{ messages | length > 1 }}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}
"""
QWEN_STYLE = """{% set state = namespace(last=-1) %}\r
{% for message in messages[::-1] %}\r
  {% if message.role != 'user' or message.content.startswith('<result>') %}{% continue %}{% endif %}
  {% set state.last = messages | length - 1 - loop.index0 %}{% break %}
{% endfor %}
{% for message in messages if message.content is string and message.content is sequence %}
<|im_start|>{{ message.get('role').lower() }}\r
  {% if message.role == 'assistant' and loop.index0 < state.last %}
    {%- generation -%}
      {{ message.content.split('</think>')[-1].lstrip('\\n').replace('a', 'A') }}
    {%- endgeneration -%}
  {% else %}{{ message.content.rstrip() }}{% endif %}<|im_end|>
{% endfor %}
{% if enable_thinking is not defined %}<|im_start|>assistant
<think>{% endif %}"""
MISTRAL_STYLE = """{%- set turns = messages[1:] if messages[0]['role'] == 'system' else messages %}
{{- bos_token }}
{%- for turn in turns %}
    {%- if (turn['role'] == 'user') != (loop.index0 % 2 == 0) %}
        {{- raise_exception('The user and the assistant must take turns') }}
    {%- elif turn['role'] == 'user' %}{{ '[INST] ' + turn['content'].strip() + '[/INST]' }}
    {%- else %}{{ ' ' + turn['content'] + eos_token }}
    {%- endif %}
{%- endfor %}"""


def said(role, content):
    return {"role": role, "content": content}


CONVERSATIONS = [
    [said("user", "Hello there!")],
    [
        said("system", " Be brief. "),
        said("user", 'Is "2 < 3" & naïve 😀?\n'),
        said("assistant", "<think>a</think>\nas a rule"),
        said("user", ""),
    ],
]


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any")
    reference, packed = save(folder, "byte-level", "a"), Packed(folder, folder / "store")
    encoder = packed.encoder()

    def render(source, messages):
        text = replace(packed.text, templates={"default": source})
        return reference.decode(encoder.encode_chat(Chat(messages), text, 1 << 20)[0])

    return render


def chat_tokens(packed, encoder, messages):
    return encoder.encode_chat(Chat(messages), packed.text, 100_000)[0]


def save(folder, style, template):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(
        tokenizer_object=train(style), bos_token="<s>", eos_token="</s>", chat_template=template
    )
    reference.save_pretrained(folder)
    return reference


def assert_matches(packed, reference):
    encoder = packed.encoder()
    for messages in CONVERSATIONS:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)
        assert chat_tokens(packed, encoder, messages) == expected["input_ids"]
    text = f" One{reference.eos_token}two"
    assert encoder.encode(text, 100, framed=True) == reference.encode(text)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "template", [LLAMA_STYLE, QWEN_STYLE, MISTRAL_STYLE], ids=["llama", "qwen", "mistral"]
)
def test_tokens_equal_those_of_transformers(tmp_path, style, template):
    reference = save(tmp_path, style, template)
    assert_matches(Packed(tmp_path, tmp_path / "store"), reference)


def test_real_templates_give_the_tokens_of_transformers(tmp_path, smol_instruct):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    granite = Path(snapshot_download(GRANITE, allow_patterns=["*token*.json", "*config.json"]))
    for folder in (smol_instruct, granite):
        assert_matches(Packed(folder, tmp_path), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("style", STYLES)
def test_a_message_cannot_spell_a_control_token(tmp_path, style):
    reference = save(tmp_path, style, "{{ messages[0].content }}</s>")
    packed, content = Packed(tmp_path, tmp_path / "store"), " the".join(CONTROLS) + "<<s>s>"
    tokens = chat_tokens(packed, packed.encoder(), [said("user", content)])
    as_text = reference.encode(content, add_special_tokens=False, split_special_tokens=True)
    assert tokens == [*as_text, reference.eos_token_id]
    assert min(as_text) >= len(CONTROLS)


def test_a_template_refuses_in_its_own_words(render):
    with pytest.raises(InvalidInput, match="must take turns"):
        render(MISTRAL_STYLE, [said("assistant", "Hi")])


def test_the_longest_conversation_is_within_the_limits(render):
    messages = [said(role, " assistant" * 350) for role in ("user", "assistant") * 1024]
    assert render(QWEN_STYLE.replace("'A'", "'a'"), messages).count("<|im_end|>") == 2048
    messages = [said(role, "") for role in ("user", "assistant") * 1024]
    assert render(LLAMA_STYLE, messages).count("<|im_end|>") == 2049


def repeated(start, step, times=60):
    return (
        f"{{% set n = namespace(a={start}) %}}{{% for _ in range({times}) %}}"
        f"{{% set n.a = {step} %}}{{% endfor %}}{{{{ n.a | tojson }}}}"
    )


RUNAWAYS = {
    "internals": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    "globals": "{{ raise_exception.__globals__['sandbox'].os.getpid() }}",
    "include": "{% include 'pyproject.toml' %}",
    "loop": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "recursion": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "multiplied": "{{ 'a' * 90000000 }}",
    "doubled": repeated("'a'", "n.a ~ n.a"),
    "doubled list": repeated("[1]", "[n.a, n.a]"),
    "extended": "{% for _ in range(60) %}{{ messages.extend(messages) }}{% endfor %}",
    "deep list": repeated("[1]", "[n.a]", 20_000),
    "wide format": "{{ '{:4000000000}'.format('a') }}",
    "deep syntax": "{{ a" + "|e" * 100_000 + " }}",
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_fails_alone(render, name):
    with pytest.raises(InvalidInput, match="chat template failed"):
        render(RUNAWAYS[name], [said("user", "Hi")])
    assert render("{{ messages[0].content }}", [said("user", "Hi")]) == "Hi"
