"""Tools and schemas, a template in each family's style, and a model that says what it is told."""

import json

import jsonschema

from testbed import models

CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
}
WEATHER = {"name": "weather", "description": "The weather <now> & later.", "parameters": CITY}
CLOCK = {"name": "clock"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]

TEMPLATES = {
    "granite": """{% if tools %}<s>Answer with <|tool_call|>. {{ tools | tojson(indent=4) }}
{% endif %}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:""",
    "hermes": """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}""",
    "llama": """{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{% for m in messages %}<s>{{ 'ipython' if m.role == 'tool' else m.role }}
{% if 'tool_calls' not in m %}{{ m.content }}
{% elif m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}
{% else %}{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endif %}</s>{% endfor %}""",
    "mistral": """{% if tools %}{{ tools | map(attribute='function') | list | tojson }}{% endif %}
{% for m in messages %}{% if m.tool_calls is defined %}[TOOL_CALLS]{% for call in m.tool_calls %}
{{ raise_exception('Bad id') if call.id | length != 9 }}{{ call | tojson }}{% endfor %}
{% else %}[INST]{{ m.tool_call_id }} {{ m.content }}[/INST]{% endif %}{% endfor %}""",
    "mistral-named": """{{ tools | tojson }}{% for m in messages %}[INST]{{ m.content }}[/INST]
{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]
{{- call.function.arguments | tojson }}{% endfor %}{% endfor %}""",
    "smol": """{% for tool in xml_tools %}{{ tool | tojson }} <tool_call>{% endfor %}
{% for m in messages %}<s>{{ m.role }}: {{ m.content.replace("/think", "") }}</s>{% endfor %}""",
    "qwen-xml": """{% for tool in tools or [] %}{{ tool | tojson }}
{% for key in tool.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}
{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}""",
    "gemma": """{% macro bare(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}
{{- '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is iterable %}[{% for x in v %}{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ bare(tools) }}
{% for m in messages %}<s>{{ m.role }} {{ m.tool_call_id }}: {{ m.content }}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}
{{- bare(call.function.arguments) }}<tool_call|>{% endfor %}</s>{% endfor %}
{% if add_generation_prompt %}<s>{{ '<|channel>thought\\n' if enable_thinking }}{% endif %}""",
    "lfm": """{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}
{%- if m.tool_calls %}<|tool_call_start|>[{% for call in m.tool_calls %}{{ call.function.name }}(
{%- for k, v in call.function.arguments.items() %}{{ k }}={{ v | tojson }}
{{- ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>
{%- endif %}</s>{% endfor %}""",
    "olmo": """<functions>{{ tools | tojson }}</functions>{% for m in messages %}
<s>{{ 'environment' if m.role == 'tool' else m.role }}: {{ m.content }}
{%- if m.tool_calls %}<function_calls>{% for call in m.tool_calls %}{{ call.function.name }}(
{%- for k, v in call.function.arguments.items() %}{{ k }}={{ v | tojson }}
{{- ', ' if not loop.last }}{% endfor %}){{ '\\n' if not loop.last }}{% endfor %}</function_calls>
{%- endif %}</s>{% endfor %}""",
    "harmony": """<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}
{% for tool in tools or [] %}{{ '// ' + tool.function.description }}{{ tool | tojson }}{% endfor %}
<|end|>{% for m in messages if m.role != 'system' or m == messages[0] %}
{% if m.tool_calls %}{{ raise_exception('Not both') if m.content and m.thinking }}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}
{{- '<|channel|>commentary json<|message|>' }}{{ f.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}
{{- '</s>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}""",
    "generic": models.CHATML,
}


def assert_valid(name, arguments):
    schema = {"weather": CITY, "clock": {"const": {}}}[name]
    jsonschema.validate(json.loads(arguments), schema)


def scripted_model(folder, script, template, controls=()):
    """It says the script, a token for each phrase, and ends: each token decides the next alone."""
    import torch
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer

    models.tiny_model(folder, vocab_size=models.VOCAB_SIZE + len(script), dtype="float32")
    models.save_tokenizer(folder, template=template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for phrase in script:
        (tokenizer.add_special_tokens if phrase in controls else tokenizer.add_tokens)([phrase])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    weights = {name: torch.full_like(w, "norm" in name) for name, w in weights.items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[: models.VOCAB_SIZE, 0] = 1
    for place, token in enumerate([*map(tokenizer.token_to_id, script), models.END_ID]):
        head[token, place] = 5
        if token != models.END_ID:
            embedding[token, place + 1] = 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def strictly(type, data):
    """`data` as the SDK's type, with nothing coerced."""
    from pydantic import TypeAdapter

    return TypeAdapter(type).validate_json(json.dumps(data), strict=True)
