import pytest

from sublet_client import model_names

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
CACHED = "models--HuggingFaceTB--SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("reference", "model"),
    [
        ("unsloth/smollm2-135m-instruct-unsloth-bnb-4bit", SMOL),
        ("mlx-community/SmolLM2-135M-Instruct-8bit", SMOL),
        ("/workspace/models/SmolLM2-135M-Instruct/", SMOL),
        ("./smollm2_135m_instruct", SMOL),
        ("/data/HuggingFaceTB_SmolLM2-135M-Instruct/main", SMOL),
        (f"/root/.cache/huggingface/hub/{CACHED}/snapshots/12fd25f7", f"{SMOL}@refs/pr/1"),
        (rf"C:\Users\me\.cache\huggingface\hub\{CACHED}\snapshots\12fd25f7", SMOL),
        (r"D:\models\SmolLM2-135M-Instruct", SMOL),
        (SMOL, "s3://models/llm/SmolLM2-135M-Instruct/"),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", LLAMA),
        ("hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4", LLAMA),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", LLAMA),
        ("unsloth/llama-2-7b-bnb-4bit", "meta-llama/Llama-2-7b-hf"),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int8", "Qwen/Qwen2.5-7B-Instruct"),
        ("/root/.cache/modelscope/hub/Qwen/Qwen2___5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct"),
    ],
)
def test_the_same_model_is_recognised(reference, model):
    assert model_names.closeness(reference, model) and model_names.closeness(model, reference)


@pytest.mark.parametrize(
    ("reference", "model"),
    [
        ("HuggingFaceTB/SmolLM2-135M", SMOL),
        ("unsloth/smollm2-135m-unsloth-bnb-4bit", SMOL),
        ("HuggingFaceTB/SmolLM-135M-Instruct", SMOL),
        ("/models/SmolLM2-135M", SMOL),
        ("/hub/models--HuggingFaceTB--SmolLM2-135M/snapshots/93efa2f0", SMOL),
        ("/runs/SmolLM2-135M-Instruct/checkpoint-500", SMOL),
        ("/runs/sft/merged", SMOL),
        ("meta-llama/Meta-Llama-3-8B-Instruct", LLAMA),
        ("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-4B"),
        ("acme/model-1.5b", "acme/model-15b"),
        ("/models/phi-mini", "acme/Phi-mini-instruct"),
    ],
)
def test_another_model_is_told_apart(reference, model):
    assert not model_names.closeness(reference, model)
    assert model_names.is_telling(reference, [model])


@pytest.mark.parametrize("path", ["/opt/ml/input/data/model", "./base", "base_model", ".", "/"])
def test_a_path_may_say_nothing(path):
    assert not model_names.closeness(path, SMOL) and not model_names.is_telling(path, [SMOL])
