"""What a folder says about text, and what it inherits from its backbone."""

import json

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from sublet.errors import DamagedArtifact, InvalidInput
from sublet_client.folders import wanted_paths
from testbed import models
from testbed.folders import edit_json
from testbed.models import END, END_ID, PAD, PAD_ID, VOCAB_SIZE
from tests.support.tokenizers import Packed


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    models.save_tokenizer(folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    return folder


@pytest.fixture(scope="module")
def base(base_folder):
    return Packed(base_folder, base_folder / "store", VOCAB_SIZE).text


@pytest.fixture
def derive(tmp_path, base_folder, base):
    def derive(files=(), vocab_size=VOCAB_SIZE):
        for name, content in dict(files).items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_text(text, encoding="utf-8-sig")
        return Packed(tmp_path, base_folder / "store", vocab_size, base)

    return derive


@pytest.fixture
def tokenizer(base_folder):
    return Tokenizer.from_file(str(base_folder / "tokenizer.json"))


def test_a_backbone_is_read(base):
    assert base.templates == {"default": models.CHATML}
    assert base.special_tokens == {"eos_token": END, "pad_token": PAD}
    assert (base.end_tokens, base.sampling) == ([END_ID], {"temperature": 0.6, "top_k": 20})


def test_a_backbone_needs_a_tokenizer(tmp_path):
    with pytest.raises(InvalidInput, match=r"no tokenizer\.json"):
        Packed(tmp_path, tmp_path / "store")


def test_what_a_folder_lacks_is_inherited(derive, base):
    assert derive().text == base
    assert derive({"added_tokens.json": {END: END_ID}}).text == base


def test_a_copy_saved_by_a_trainer_is_the_same_artifact(derive, base, tokenizer):
    tokenizer.enable_padding(length=64)
    tokenizer.enable_truncation(8)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False)
    assert derive({"tokenizer.json": tokenizer.to_str(pretty=True)}).text == base


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "own", "tokenizer_config.json": {"chat_template": "older"}},
        {"chat_template.json": {"chat_template": "own"}},
        {"tokenizer_config.json": {"chat_template": "own"}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "own"}]}},
    ],
)
def test_a_template_is_found_wherever_it_was_saved(derive, base, files):
    text = derive(files).text
    assert (text.templates, text.tokenizer) == ({"default": "own"}, base.tokenizer)


def test_own_end_tokens_and_sampling(derive):
    text = derive({"special_tokens_map.json": {"eos_token": {"content": PAD}}}).text
    assert (text.end_tokens, text.special_tokens["eos_token"]) == ([PAD_ID, END_ID], PAD)
    generation = {"eos_token_id": [7], "do_sample": False, "top_p": 0.5, "top_k": None}
    text = derive({"generation_config.json": generation}).text
    assert (text.end_tokens, text.sampling) == ([PAD_ID, 7], {"temperature": 0, "top_p": 0.5})


def test_a_config_beside_an_adapter_keeps_the_backbones_end_tokens(derive):
    assert derive({"config.json": {"eos_token_id": 7}}).text.end_tokens == [END_ID, 7]


@pytest.mark.parametrize("lists_tokens", [False, True])
def test_two_end_tokens_are_settled_as_by_transformers(derive, tmp_path, lists_tokens):
    from transformers import AutoTokenizer

    models.save_tokenizer(tmp_path)
    if lists_tokens:
        edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={0: {"content": PAD}})
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": PAD}))
    expected = AutoTokenizer.from_pretrained(tmp_path).eos_token
    assert derive().text.special_tokens["eos_token"] == expected == (END if lists_tokens else PAD)


def test_a_template_for_tools_arrives_from_its_subfolder(derive, tmp_path):
    templates, saved = {"default": models.CHATML, "tool_use": "{{ tools }}"}, tmp_path / "saved"
    models.save_tokenizer(saved, template=templates)
    paths = [path.relative_to(saved).as_posix() for path in saved.rglob("*")]
    sent = {name: (saved / path).read_text() for name, path in wanted_paths(paths).items()}
    assert derive(sent).text.templates == templates


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer.model"])
def test_a_grown_slow_tokenizer_is_not_taken_for_the_backbones(derive, base, tmp_path, name):
    def save(count):
        vocabulary = json.dumps({f"{n:03}": n for n in range(count)}).encode()
        pieces = b"".join(b"\n\n\n\3%03d\x15\0\0\0\0" % n for n in range(count)) + b"\x12\0"
        (tmp_path / name).write_bytes(vocabulary if name == "vocab.json" else pieces)

    save(VOCAB_SIZE)
    assert derive(vocab_size=400).text == base
    save(400)
    with pytest.raises(InvalidInput, match="400 tokens where the backbone's has 333"):
        derive(vocab_size=400)


def test_text_of_a_newer_format_is_refused(base, tmp_path):
    with pytest.raises(DamagedArtifact, match="newer Sublet"):
        Packed(tmp_path, tmp_path / "store", VOCAB_SIZE, replace(base, format=base.format + 1))


def test_added_tokens_extend_the_backbones_tokenizer(derive):
    files = {
        "added_tokens.json": {"<sql>": VOCAB_SIZE, "<done>": VOCAB_SIZE + 1},
        "tokenizer_config.json": {"eos_token": "<done>"},
    }
    packed = derive(files, VOCAB_SIZE + 2)
    tokens = packed.encoder().encode("<sql><done>", 10, framed=True)
    assert tokens == [VOCAB_SIZE, VOCAB_SIZE + 1]
    assert packed.text.end_tokens == [END_ID, VOCAB_SIZE + 1]
    assert "".join(packed.pieces(tokens)) == "<sql>"


def test_a_spare_token_without_a_row_is_ordinary_text(derive, base, tokenizer):
    tokenizer.add_special_tokens(["[PAD]"])
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": {"pad_token": "[PAD]"}}
    assert derive(files).text.tokenizer == base.tokenizer


NEW = {"added_tokens.json": {"<new>": VOCAB_SIZE}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (NEW | {"chat_template.jinja": "<new>"}, "needs '<new>'"),
        (NEW | {"tokenizer_config.json": {"eos_token": "<new>"}}, "needs '<new>'"),
        ({"added_tokens.json": {"<new>": 5}}, "'<new>' is listed with the id 5"),
        ({"generation_config.json": {"eos_token_id": 9999}}, "needs '9999'"),
        ({"generation_config.json": {"top_p": 7}}, "generation_config.json.*top_p"),
        ({"tokenizer_config.json": {"eos_token": 3}}, "tokenizer_config.json.*eos_token"),
        ({"tokenizer.json": {"model": 1}}, "not a tokenizer"),
        ({"chat_template.jinja": "{% for %}"}, "syntax error"),
        ({"chat_template.jinja": "{{ messages.__class__ }}"}, "gives no text"),
        ({"chat_template.jinja": "{{ 'a' * 10**9 }}"}, "chat template failed"),
        ({"chat_template.jinja": "a" * 300_000}, "template is over"),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause(derive, files, cause):
    with pytest.raises(InvalidInput, match=cause):
        derive(files)


def test_a_tokenizer_that_we_cannot_serve_is_refused(derive, tokenizer):
    with pytest.raises(InvalidInput, match="333 tokens and the model has 300"):
        derive({"tokenizer.json": tokenizer.to_str()}, vocab_size=300)
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(InvalidInput, match="WordPiece"):
        derive({"tokenizer.json": tokenizer.to_str()})


def test_a_runaway_tokenizer_fails_alone(derive, tokenizer):
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("z", "zzzz")] * 20)
    encoder = derive({"tokenizer.json": tokenizer.to_str()}).encoder()
    with pytest.raises(InvalidInput, match="more time or memory"):
        encoder.encode("z", 10, framed=True)
    assert encoder.encode("the", 10, framed=True) == tokenizer.encode("the").ids


def test_a_long_text_is_encoded_whole_or_not_at_all(derive, tokenizer):
    encoder, text = derive().encoder(), " assistant" * 30_000
    expected = tokenizer.encode(text).ids
    assert encoder.encode(text, len(expected), framed=True) == expected
    assert encoder.encode(text, len(expected) - 1, framed=True) is None
    assert encoder.encode("x y " * 2_000_000, 2048, framed=True) is None
