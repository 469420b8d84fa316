"""Special tokens in answers: which are spelled, and which stop."""

import pytest
from openai import BadRequestError
from tokenizers import AddedToken

from testbed import models

TAG, OWN_PAD = "<answer>", "<pad>"
TAG_ID, OWN_PAD_ID = models.VOCAB_SIZE, models.VOCAB_SIZE + 1
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tenant(server, tiny_llama, tmp_path_factory):
    from transformers import AutoTokenizer

    folder, size = tmp_path_factory.mktemp("tagged"), models.VOCAB_SIZE + 2
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens([AddedToken(TAG, special=True)], special_tokens=True)
    tokenizer.add_special_tokens({"pad_token": OWN_PAD})
    adapter = models.tiny_adapter(folder / "lora", tiny_llama, vocab_size=size)
    whole = models.tiny_model(folder / "whole", vocab_size=size)
    tenant = server.tenant()
    for name, source, fields in (
        ("lora", adapter, {}),
        ("whole", whole, {"compression": "none"}),
    ):
        tokenizer.save_pretrained(source)
        tenant.deploy(source, name, **fields)
    return tenant


def answer(tenant, model, token, stop=None, **extra):
    """The text and the reason, for a model that can only say `token`. Every route agrees."""
    fields = {"model": model, "max_tokens": 2, "logit_bias": {token: 100}, "stop": stop}
    fields["extra_body"] = extra
    [chat] = tenant.openai.chat.completions.create(messages=HELLO, **fields).choices
    chunks = list(tenant.openai.completions.create(prompt="Hello", stream=True, **fields))
    streamed = (
        "".join(chunk.choices[0].text for chunk in chunks),
        chunks[-1].choices[0].finish_reason,
    )
    assert streamed == (chat.message.content, chat.finish_reason)
    return streamed


@pytest.mark.parametrize("model", ["lora", "whole"])
def test_a_fine_tunes_own_tag_is_returned_and_its_padding_is_not(tenant, model):
    assert answer(tenant, model, TAG_ID) == (TAG * 2, "length")
    assert answer(tenant, model, OWN_PAD_ID) == ("", "length")
    assert answer(tenant, model, TAG_ID, skip_special_tokens=True) == ("", "length")
    assert answer(tenant, model, OWN_PAD_ID, skip_special_tokens=False) == (OWN_PAD * 2, "length")
    assert answer(tenant, model, TAG_ID, stop=TAG) == ("", "stop")


@pytest.mark.parametrize("model", ["tiny", "lora"])
def test_a_backbones_special_token_is_left_out_but_stops_when_it_is_named(tenant, model):
    token, spelling = models.TURN_START_ID, models.TURN_START
    assert answer(tenant, model, token) == ("", "length")
    assert answer(tenant, model, token, skip_special_tokens=False) == (spelling * 2, "length")
    for stop in (spelling, spelling * 2, "<|im_"):
        assert answer(tenant, model, token, stop=stop) == ("", "stop")
    for stop in (spelling + "user", "a"):
        assert answer(tenant, model, token, stop=stop) == ("", "length")


def test_the_end_token_is_never_spelled_and_can_be_named_when_it_is_ignored(tenant):
    assert answer(tenant, "tiny", models.END_ID, skip_special_tokens=False) == ("", "stop")
    assert answer(tenant, "tiny", models.END_ID, ignore_eos=True) == ("", "length")
    assert answer(tenant, "tiny", models.END_ID, stop=models.END, ignore_eos=True) == ("", "stop")


def test_stop_token_ids_end_an_answer_where_they_come(tenant):
    fields = {"model": "tiny", "prompt": "Hello", "max_tokens": 8, "seed": 1}
    text, reason = answer(tenant, "tiny", 70)
    assert text and reason == "length"
    assert answer(tenant, "tiny", 70, stop_token_ids=[70], ignore_eos=True) == ("", "stop")
    assert answer(tenant, "tiny", 70, stop_token_ids=[71]) == (text, "length")
    with pytest.raises(BadRequestError, match="stop_token_ids"):
        tenant.openai.completions.create(extra_body={"stop_token_ids": [10**6]}, **fields)
