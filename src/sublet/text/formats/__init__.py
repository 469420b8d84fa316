"""How each family of models writes tool calls, told by its chat template."""

from sublet.text.formats.base import Format
from sublet.text.formats.gemma import GEMMA
from sublet.text.formats.harmony import HARMONY
from sublet.text.formats.json_calls import GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_NAMED
from sublet.text.formats.pythonic import LFM, OLMO
from sublet.text.formats.qwen_xml import QWEN_XML

# A template has the format of the first row whose words it all holds.
SIGNS: list[tuple[tuple[str, ...], Format | None]] = [
    (("<|start|>", "<|channel|>", "<|message|>"), HARMONY),
    (("tools", "<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("tools", "<|tool_call>", '<|"|>'), GEMMA),
    (("tools", "<|tool_call_start|>"), LFM),
    (("tools", "List of tools: ", "<|im_start|>"), LFM),
    (("tools", "<functions>", "<function_calls>", "environment"), OLMO),
    (("<function=",), None),
    (("<arg_key>",), None),
    (("tools", "[ARGS]"), MISTRAL_NAMED),
    (("tools", "<|tool_call|>"), GRANITE),
    (("tools", "[TOOL_CALLS]"), MISTRAL),
    (("tools", "<tool_call>"), HERMES),
    (("tools", "ipython", "parameters"), LLAMA),
]
FORMATS = {format.name: format for _, format in SIGNS if format}
# What we teach a model whose template knows no tools: the form that most have seen in training.
GENERIC = HERMES
NO_CALLS = Format(name="", openers=())


def native(template: str) -> Format | None:
    """None if the template knows no tools, or has them called in a form that we cannot read."""
    return next((format for words, format in SIGNS if all(w in template for w in words)), None)
