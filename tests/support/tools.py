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
