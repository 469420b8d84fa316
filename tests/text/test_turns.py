"""The end of a turn, as templates of each kind write it."""

import pytest
from msgspec.structs import replace

from sublet.text.chat import Chat, Constraint
from testbed import models
from testbed.models import END_ID, PAD, VOCAB_SIZE
from tests.support.tokenizers import Packed

ADDED = ["<|end|>", "<|user|>", "<|assistant|>", "</answer>"]
END, USER, _, _ = range(VOCAB_SIZE, VOCAB_SIZE + 4)


def each(body, before="", last=""):
    ending = f"{{% if not add_generation_prompt %}}{last}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{body}{{% endfor %}}{ending}"


SAID = "<|{{ m.role }}|>{{ m.content }}"
INSISTS = "{% if messages[0].role != 'system' %}{{ raise_exception('No system') }}{% endif %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    models.save_tokenizer(folder, added_tokens=ADDED, end_token=PAD)
    packed = Packed(folder, folder / "store")
    return packed.text, packed.encoder()


@pytest.mark.parametrize(
    ("template", "tokens", "stop"),
    [
        (models.CHATML, [END_ID], []),
        (each(SAID + " <|end|> ", before=INSISTS), [END], []),
        (each(SAID + "<|end|>", last="{{ eos_token }}"), [END], []),  # Phi-3
        (each(SAID), [USER], []),  # GLM
        (each(SAID + "{% if not loop.last %}<|end|>{% endif %}", last=PAD), [], []),  # gpt-oss
        (each(SAID + "</answer>{{ eos_token }}"), [], []),
        (each(SAID + "<|eot_id|> "), [], ["<|eot_id|>"]),
        (each("{{ m.role }}: {{ m.content }}. "), [], []),
        ("{{ messages[0].content }}<|end|>", [], []),
    ],
)
def test_the_end_of_a_turn(base, template, tokens, stop):
    text, encoder = base
    text = replace(text, templates={"default": template})
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user")]
    layout = encoder.encode_chat(Chat(messages), text, 100)[1]
    assert (layout.end_tokens, layout.stop) == (tokens, stop)
    assert not encoder.encode_chat(Chat(messages, constraint=Constraint({})), text, 100)[1].stop
