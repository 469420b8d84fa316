import json
import os
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.errors import InvalidInput
from sublet.loader.files import read_json
from sublet_client.builds import local_files
from sublet_client.folders import check_listing, check_name, is_wanted, wanted_paths
from testbed.folders import JSON_VALUES

ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def test_the_cli_can_import_it_without_tensor_libraries():
    code = "import sys, sublet.loader.files; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../a", "/a", "a/b", "a\\b", "C:a", "a\0", "a\n", "\udc80", "é" * 128]
)
def test_a_name_that_is_not_plain_is_refused(name):
    with pytest.raises(InvalidInput, match="not a plain file name") as refusal:
        check_name(name)
    assert refusal.value.message.isprintable()


def test_only_what_serving_needs_is_wanted():
    wanted = [
        "adapter_config.json",
        "adapter_model.safetensors",
        "chat_template.jinja",
        "model-00001-of-00002.safetensors",
        "model.safetensors-00001-of-00001.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
    ]
    unwanted = [
        "._model.safetensors",
        "README.md",
        "checkpoint-5/adapter_config.json",
        "consolidated-00001-of-00002.safetensors",
        "consolidated.safetensors",
        "optimizer.pt",
        "original/model-00001-of-00002.safetensors",
        "pytorch_model.bin",
        "trainer_state.json",
        "training_args.bin",
    ]
    assert list(filter(is_wanted, wanted + unwanted)) == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["adapter_config.json", "adapter_model.bin"], "pickled.*adapter_model.bin.*save_pretr"),
        (["config.json", "consolidated.00.pth"], "pickled"),
        (["model-Q8_0.gguf"], "GGUF.*model-Q8_0.gguf"),
        (["training_args.bin", "checkpoint-900", "checkpoint-1000/x"], "checkpoint-1000 instead"),
        (["lora/adapter_model.safetensors"], "lora/adapter_model.safetensors"),
        (["adapter_model.safetensors", "config.json"], "no adapter_config.json"),
        (["model.safetensors"], "no config.json"),
        ([], "no weights"),
        (["a/adapter_config.json", "b/adapter_config.json"], "one adapter instead: 'a', 'b'"),
        ([f"checkpoint-5/{name}" for name in ADAPTER], "checkpoint-5 instead"),
        (["adapter_model.bin", *(f"ref/{name}" for name in ADAPTER)], "pickled"),
        (["model.safetensors", "model-1-of-2.safetensors"], "ambiguous.*model.safetensors.*1-of-2"),
        ([*ADAPTER, "model.safetensors"], "ambiguous.*adapter_model.safetensors.*'model.safe"),
        (["adapters.safetensors", "model-1-of-1.safetensors"], "ambiguous.*adapters.*1-of-1"),
    ],
)
def test_a_folder_with_nothing_to_serve_is_refused(names, message):
    with pytest.raises(InvalidInput, match=message):
        check_listing(names)


def test_autogptqs_own_name_for_its_weights_is_taken():
    names = ["config.json", "gptq_model-4bit--1g.safetensors"]
    check_listing(names)
    assert wanted_paths(names) == {"config.json": names[0], "model.safetensors": names[1]}


def test_an_export_from_before_the_weights_were_saved_again_is_refused(tmp_path):
    for name in ("config.json", "modules.json", "model.safetensors", "model.onnx"):
        (tmp_path / name).touch()
    assert "model.onnx" in local_files(str(tmp_path))
    os.utime(tmp_path / "model.onnx", (0, time.time() - 3600))
    with pytest.raises(InvalidInput, match="older than its safetensors"):
        local_files(str(tmp_path))


def test_a_subfolder_counts_only_where_the_top_has_no_model():
    inside = [f"ref/{name}" for name in ADAPTER]
    # mlx-lm writes an index for a single file too.
    whole = ["config.json", "model.safetensors", "model.safetensors.index.json"]
    for top in (ADAPTER, whole):
        check_listing(top + inside)
        assert list(wanted_paths(top + inside).values()) == top


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n"a": 1,\r\n}', "not valid JSON.*line [23]"),
        (b'{\n"a": "caf\xe9"}', "line 2, is not Unicode"),
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": "\\ud800"}', "half of a character"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "digits", id="long number"),
        pytest.param(b'{"a":' * 65 + b"1" + b"}" * 65, "nested", id="deep"),
        pytest.param(b"[" * 100_000, "nested", id="very deep"),
        pytest.param(b" " * 200_001, "larger than", id="large"),
    ],
)
def test_bad_json_is_refused_with_the_file_and_the_place(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)

    with pytest.raises(InvalidInput, match=f"^a.json.*{message}"):
        read_json(tmp_path / "a.json", max_bytes=200_000)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(JSON_VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
def test_json_reads_the_same_however_it_was_saved(tmp_path_factory, value, encoding):
    path = tmp_path_factory.getbasetemp() / "saved.json"
    text = json.dumps({"é": value}, indent=1, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))

    assert json.dumps(read_json(path), indent=1, ensure_ascii=False) == text
