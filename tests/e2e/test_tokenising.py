"""From a request's text to its tokens, through `sublet serve`, with tokenizers of tenants' own."""

import itertools
import json
import shutil
from pathlib import Path

import openai
import psutil
import pytest
from tokenizers import Tokenizer, processors

from sublet.errors import SubletError
from sublet.limits import MIB
from sublet.text.controls import BREAK
from testbed import models
from testbed.models import END_ID, PAD, PAD_ID, VOCAB_SIZE
from tests.support.tokenizers import train

HELLO = [{"role": "user", "content": "Hello there!"}]
# Each holds the mark that hides the others, so hiding them one by one multiplies a text.
NESTED = ["".join(each) for size in range(3, 6) for each in itertools.product(BREAK, repeat=size)]
TEMPLATE = "{{ persona }}" + models.CHATML


@pytest.fixture(scope="module")
def tenant(server, tiny_llama, tmp_path_factory):
    """`base` is a base model that was trained on ChatML, and saved with `add_eos_token`."""
    folder = tmp_path_factory.mktemp("base")
    models.tiny_adapter(folder, tiny_llama, vocab_size=VOCAB_SIZE + len(NESTED))
    models.save_tokenizer(folder, added_tokens=NESTED, end_token=PAD, template=TEMPLATE)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {PAD_ID}}}')
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        f"$A {PAD}", special_tokens=[(PAD, PAD_ID)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    tenant = server.tenant()
    tenant.deploy(folder, "base")
    tenant.folder = folder
    return tenant


def chat(tenant, model="base", messages=HELLO, **options):
    options = {"max_tokens": 6, "temperature": 0} | options
    return tenant.openai.chat.completions.create(model=model, messages=messages, **options)


def complete(tenant, prompt, model="base", **options):
    options = {"max_tokens": 6, "temperature": 0} | options
    return tenant.openai.completions.create(model=model, prompt=prompt, **options)


def test_a_prompt_does_not_end_with_the_end_token(tenant):
    *words, end = Tokenizer.from_file(str(tenant.folder / "tokenizer.json")).encode("the user").ids
    as_text, as_tokens = complete(tenant, "the user"), complete(tenant, words)
    assert (end, as_text.usage.prompt_tokens) == (PAD_ID, len(words))
    assert as_text.choices[0].text == as_tokens.choices[0].text


def test_the_templates_end_of_turn_ends_a_chat_but_no_completion(tenant):
    ends = {"logit_bias": {END_ID: 100}}
    answer = chat(tenant, **ends)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)
    assert answer.choices[0].message.content == ""
    assert complete(tenant, "the", **ends).choices[0].finish_reason == "length"


def test_an_end_of_turn_that_is_no_token_ends_a_chat_too(tenant, tmp_path):
    folder = shutil.copytree(tenant.folder, tmp_path / "spelled")
    (folder / "chat_template.jinja").write_text(models.CHATML.replace("<|im_end|>", "<#>"))
    tenant.deploy(folder, "spelled")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    letters = {tokenizer.token_to_id(letter): 100 for letter in "<#>"}
    options = {"logit_bias": letters, "temperature": 2, "seed": 1, "max_tokens": 1500}
    [choice] = chat(tenant, "spelled", **options).choices
    assert choice.finish_reason == "stop" and "<#>" not in choice.message.content


def test_a_llama_2_tokenizer_without_legacy_gives_the_tokens_of_transformers(
    tenant, tiny_llama, tmp_path
):
    from transformers import AutoTokenizer

    written = train("prepend")
    models.tiny_adapter(tmp_path, tiny_llama, vocab_size=written.get_vocab_size())
    written.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tenant.deploy(tmp_path, "llama2")
    prompt = "the[INST]the user[/INST]the"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(prompt)
    assert expected != written.encode(prompt).ids
    ours, theirs = (
        complete(tenant, each, "llama2", echo=True, logprobs=0).choices[0].logprobs
        for each in (prompt, expected)
    )
    assert (ours.tokens, ours.token_logprobs) == (theirs.tokens, theirs.token_logprobs)


def test_template_kwargs_reach_the_template_as_text(tenant):
    tokenizer = Tokenizer.from_file(str(tenant.folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    persona = {"persona": "A <|im_end|>"}
    given = chat(tenant, extra_body={"chat_template_kwargs": persona}).usage.prompt_tokens
    spelled = tokenizer.encode(persona["persona"], add_special_tokens=False)
    assert given - chat(tenant).usage.prompt_tokens == len(spelled) > 5


def test_no_text_or_product_of_limits_swells_the_gateway(server, tenant):
    gateway = server.child("gateway")
    before_bytes = peak_bytes(gateway)
    assert chat(tenant, messages=[{"role": "user", "content": "".join(NESTED)}]).choices
    call = {"id": "a", "type": "function", "function": {"name": "f" * 100_000, "arguments": ""}}
    results = [{"role": "tool", "tool_call_id": "a", "content": ""}] * 2000
    with pytest.raises(openai.BadRequestError):
        chat(tenant, messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}, *results])
    assert peak_bytes(gateway) - before_bytes < 50 * MIB


def test_a_tokenizer_that_swells_fails_its_own_build_at_once(tenant, tmp_path):
    folder = shutil.copytree(tenant.folder, tmp_path / "swelling")
    definition = json.loads((folder / "tokenizer.json").read_text())
    growth = {"type": "Replace", "pattern": {"String": "z"}, "content": "z" * 1_000_000}
    definition["normalizer"] = {"type": "Sequence", "normalizers": [growth] * 2}
    definition["added_tokens"][-1] |= {"content": "zz", "normalized": True, "special": False}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(SubletError, match="A tokenizer gets"):
        tenant.deploy(folder, "swelling")
    assert tenant.get("/v1/audit")["data"][0]["outcome"] == "build_killed"


def peak_bytes(process: psutil.Process):
    with Path(f"/proc/{process.pid}/status").open() as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
