"""Folders as trainers leave them, through `sublet serve`. Each answers as the clean one does."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet.errors import SubletError
from sublet.loader import s3_source
from sublet.models.families import FAMILIES
from sublet.settings import Settings
from sublet.store.bucket import Bucket
from testbed import finetunes, models
from testbed.folders import edit_json

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CONFIG, WEIGHTS, WHOLE = "adapter_config.json", "adapter_model.safetensors", "model.safetensors"
PROMPT = list(range(10, 40))
LAST_LAYER = {"target_modules": ["q_proj", "k_proj", "down_proj"], "layers_to_transform": [1]}


@pytest.fixture(scope="module")
def tenant(server):
    return server.tenant()


@pytest.fixture(scope="module")
def scores(tenant):
    def scores(folder, **fields):
        tenant.deploy(folder, "trained", **fields)
        reply = tenant.openai.completions.create(
            model="trained", prompt=PROMPT, max_tokens=1, echo=True, logprobs=0
        )
        return reply.choices[0].logprobs.token_logprobs[1 : len(PROMPT)]

    return scores


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("clean"), tiny_llama, **LAST_LAYER)


@pytest.fixture(scope="module")
def clean_scores(scores, clean, tiny_llama):
    found = scores(clean)
    wanted, bare = (reference(tiny_llama, adapter) for adapter in (clean, None))
    np.testing.assert_allclose(found, wanted, atol=0.02)
    assert np.abs(wanted - bare).max() > 0.1
    return found


def reference(backbone, adapter):
    return models.reference_logprobs(backbone, PROMPT, adapter)[range(len(PROMPT) - 1), PROMPT[1:]]


def rename(path, pattern, replacement):
    tensors = {re.sub(pattern, replacement, name): v for name, v in load_file(path).items()}
    assert not tensors.keys() <= load_file(path).keys()
    save_file(tensors, path)


def with_notes(folder, backbone):
    edit_json(folder / CONFIG, unsloth_training_method="qlora", run_name="second try")


def compiled(folder, backbone):
    rename(folder / WEIGHTS, r"^(base_model\.model\.)", r"_orig_mod.\1_orig_mod.")
    in_full = "_orig_mod.model.layers.1.mlp.down_proj"  # as PEFT saves what "all-linear" found
    edit_json(folder / CONFIG, target_modules=["q_proj", "k_proj", in_full])


def sharded_and_checkpointed(folder, backbone):
    wrappers = "_fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod"
    rename(folder / WEIGHTS, r"(layers\.\d+)", rf"\1.{wrappers}")
    rename(folder / WEIGHTS, r"(lora_[AB])", r"\1.default._fsdp_wrapped_module")


def distributed_and_wrapped_twice(folder, backbone):
    rename(folder / WEIGHTS, "^", "module.base_model.model.")


def merged_from_fsdp_shards(folder, backbone):
    """As axolotl leaves it, with the config of the quantised model that it trained on."""
    (folder / WEIGHTS).rename(folder / WHOLE)
    shutil.copy(backbone / "config.json", folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})


def whole_state_dict_in_shards(folder, backbone):
    from huggingface_hub import save_torch_state_dict
    from peft import PeftModel

    model = PeftModel.from_pretrained(models.reference_model(backbone), folder, "support")
    (folder / WEIGHTS).unlink()
    save_torch_state_dict(model.state_dict(), folder, max_shard_size=200_000)


def named(folder, backbone):
    from peft import PeftModel

    model = PeftModel.from_pretrained(models.reference_model(backbone), folder, "support")
    shutil.rmtree(folder)
    model.save_pretrained(folder)
    assert (folder / "support" / WEIGHTS).exists()


def from_mlx(folder, backbone):
    roles = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
    tensors = {}
    for name, values in load_file(folder / WEIGHTS).items():
        module, role = re.fullmatch(r"base_model\.model\.(.*)\.(lora_.*)", name).groups()
        tensors[f"{module}.{roles[role]}"] = values.T.copy()
    peft = json.loads((folder / CONFIG).read_text())
    shutil.rmtree(folder)
    folder.mkdir()
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        save_file(tensors, folder / name)
    config = {
        "fine_tune_type": "dora" if peft["use_dora"] else "lora",
        "model": str(backbone),
        "num_layers": 1,
        "iters": 100,
        "lora_parameters": {"rank": 8, "dropout": 0.0, "scale": peft["lora_alpha"] / 8},
    }
    (folder / CONFIG).write_text(json.dumps(config))


@pytest.mark.parametrize(
    "save",
    [
        with_notes,
        compiled,
        sharded_and_checkpointed,
        distributed_and_wrapped_twice,
        merged_from_fsdp_shards,
        whole_state_dict_in_shards,
        named,
        from_mlx,
    ],
)
def test_an_adapter_deploys_as_it_was_saved(
    scores, clean, clean_scores, tiny_llama, tmp_path, save
):
    folder = shutil.copytree(clean, tmp_path / "out")
    save(folder, tiny_llama)

    assert scores(folder) == clean_scores


def test_dora_from_mlx(scores, tiny_llama, tmp_path):
    folder = models.tiny_adapter(tmp_path / "out", tiny_llama, use_dora=True, **LAST_LAYER)
    wanted = reference(tiny_llama, folder)
    from_mlx(folder, tiny_llama)

    np.testing.assert_allclose(scores(folder), wanted, atol=0.02)


def test_a_full_fine_tune_deploys_from_inside_its_wrappers(scores, tiny_llama, tmp_path):
    folder = finetunes.perturbed(tmp_path / "out", tiny_llama)
    wanted = reference(folder, None)
    rename(folder / WHOLE, r"(layers\.\d+)", r"\1._checkpoint_wrapped_module")
    rename(folder / WHOLE, r"q_proj", "q_proj.base_layer")
    rename(folder / WHOLE, "^", "module._orig_mod.base_model.model.")
    edit_json(folder / "config.json", architectures=["FSDPLlamaForCausalLM"])
    (folder / CONFIG).write_text('{"peft_type": "LORA"}')  # which a merge left behind

    found = scores(folder, backbone="tiny", compression="none")

    np.testing.assert_allclose(found, wanted, atol=0.02)


def test_old_weights_beside_new_shards_are_refused(server, tenant, tiny_llama, minio, tmp_path):
    folder = models.tiny_model(tmp_path / "out", sharded=True)
    shutil.copy(tiny_llama / WHOLE, folder)
    both = r"ambiguous.*'model\.safetensors'.*'model-00001-of-"
    # The console and curl leave the refusal to the server.
    parts = [("file", (path.name, path.read_bytes())) for path in folder.iterdir()]

    with pytest.raises(SubletError, match=both):
        tenant.deploy(folder, "mixed")
    with pytest.raises(SubletError, match=both):
        tenant.call("POST", "/v1/functions", data={"name": "mixed"}, files=parts)
    with pytest.raises(SubletError, match=both):
        server.admin.call("POST", "/admin/backbones", data={"name": "mixed"}, files=parts)
    source, settings = f"{minio.create_bucket()}/out", Settings(s3_endpoint=minio.url)
    for path in folder.iterdir():
        Bucket(source, minio.url).upload(path, path.name)
    with pytest.raises(SubletError, match=both):
        s3_source.fetch(settings, source, source, tmp_path / "fetched", print, print)


def test_an_unknown_family_is_told_of_every_known_one(tenant, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "out")
    edit_json(folder / "config.json", model_type="novel")

    with pytest.raises(SubletError) as refusal:
        tenant.deploy(folder, "novel")

    assert all(family in refusal.value.message for family in FAMILIES)
