"""Folders whose tokenizer_config.json overrules their tokenizer.json, against transformers."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from sublet import limits
from sublet.errors import InvalidInput
from sublet.text import tokenizer_build
from sublet.text.chat import Chat
from sublet.text.prompt_tasks import EncodeTexts
from sublet.text.tokenizer_settings import apply_settings
from tests.support.tokenizers import Packed, train

TEMPLATE = "{% for m in messages %}<s>[INST]{{ m.content }} [/INST] the</s>{% endfor %}"
MESSAGES = [{"role": "user", "content": text} for text in ("the user", "  two wörds the\n😀")]
TEXTS = ["the user", " the</s>the <s> the", "the<think>the  mountains"]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


def save(folder, tokenizer, settings, model_type=None):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    config = tokens | {"chat_template": TEMPLATE} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def flagged(**flags):
    return {"added_tokens_decoder": {3: {"content": "[INST]", "special": True} | flags}}


@pytest.mark.parametrize(
    ("style", "settings", "model_type"),
    [
        ("prepend", LLAMA | {"legacy": False}, "llama"),
        ("prepend", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, None),
        ("prepend", LLAMA, "llama"),
        ("prepend", LLAMA | {"add_prefix_space": False, "add_bos_token": False}, "llama"),
        ("prepend", LLAMA | {"legacy": False}, "mistral"),
        ("prepend", {"tokenizer_class": "CodeLlamaTokenizer", "legacy": None}, "llama"),
        ("prepend", {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False}, "llama"),
        ("metaspace", LLAMA | {"legacy": True}, "llama"),
        ("byte-level", LLAMA | {"legacy": True}, "llama"),
        ("byte-level", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "llama"),
        ("byte-level", flagged(rstrip=True, normalized=False), "llama"),
    ],
)
def test_tokens_and_their_text_equal_those_of_transformers(tmp_path, style, settings, model_type):
    reference = AutoTokenizer.from_pretrained(save(tmp_path, train(style), settings, model_type))
    packed = Packed(tmp_path, tmp_path / "store")
    encoder = packed.encoder()
    expected = reference.apply_chat_template(MESSAGES)["input_ids"]
    assert encoder.encode_chat(Chat(MESSAGES), packed.text, 1000)[0] == expected
    for text in TEXTS:
        assert encoder.encode(text, 1000, framed=True) == reference.encode(text)
    words = reference.encode(" the user", add_special_tokens=False)
    assert "".join(packed.pieces(words)) == reference.decode(words)


def test_an_adapter_is_tokenised_as_its_backbones_family_is(tmp_path):
    base = save(tmp_path / "base", train("prepend"), LLAMA | {"legacy": False}, "mistral")
    adapter = save(tmp_path / "adapter", train("prepend"), LLAMA | {"legacy": False})
    backbone = Packed(base, tmp_path).text
    assert Packed(adapter, tmp_path, inherited=backbone).text == backbone


def test_a_word_that_is_named_a_special_token_is_never_split(tmp_path):
    tokenizer = train("byte-level")
    save(tmp_path, tokenizer, {"sep_token": "h"})
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("then the")
    tokens = Packed(tmp_path, tmp_path / "store").encoder().encode("then the", 100, framed=True)
    assert tokens == expected != tokenizer.encode("then the").ids


@pytest.mark.parametrize("settings", [{"do_lower_case": False}, {"strip_accents": False}, {}])
def test_berts_settings(tmp_path, settings):
    words = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "<unk>", "<s>", "</s>", "Été", "été", "ete"]
    tokenizer = Tokenizer(models.WordPiece({word: id for id, word in enumerate(words)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    save(tmp_path, tokenizer, {"tokenizer_class": "BertTokenizer"} | settings)
    apply_settings(tokenizer, tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("Été", add_special_tokens=False)
    assert tokenizer.encode("Été").ids == expected


def test_a_prompt_does_not_get_the_tokenizers_end_token(tmp_path):
    tokenizer = train("metaspace")
    words = tokenizer.encode("the user</s>", add_special_tokens=False).ids
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    encoder = Packed(save(tmp_path, tokenizer, {}), tmp_path / "store").encoder()
    assert encoder.framing() == ([1], [2])
    assert encoder.encode("the user</s>", len(words) + 1, framed=True) == [1, *words]
    task = EncodeTexts(texts=["the user</s>"] * 9, max_tokens=99, max_total_tokens=len(words) + 1)
    assert encoder.encode_all(task) == [[1, *words]] * 2


def test_many_added_tokens_are_taken_up_to_a_limit(monkeypatch):
    tokenizer = train("byte-level")
    first = tokenizer.get_vocab_size()
    added = {first + n: AddedToken(f"<|audio_{n}|>") for n in range(65_536)}
    tokenizer_build.add_tokens(tokenizer, added, set())
    assert tokenizer.encode("<|audio_65535|>", add_special_tokens=False).ids == [max(added)]
    monkeypatch.setattr(limits, "MAX_ADDED_TOKENS_BYTES", 100_000)
    with pytest.raises(InvalidInput, match="added tokens are over"):
        tokenizer_build.parse(json.loads(tokenizer.to_str()))
