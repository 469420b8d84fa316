"""Backbones at 4 bits, and checkpoints that came quantised, through a real server."""

import tarfile

import numpy as np
import pytest

from sublet.errors import SubletError
from testbed import finetunes, models
from tests.e2e.test_families import TOKENS, answer, backbone, errors
from tests.loader import quantisers

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def test_int4_reports_its_loss_and_takes_adapters_and_deltas(server, tmp_path):
    folder, tenant = models.tiny_model(tmp_path / "model", "qwen2"), server.tenant()
    adapter = models.tiny_adapter(tmp_path / "lora", folder, use_dora=True)
    tuned = finetunes.perturbed(tmp_path / "tuned", folder)

    with backbone(server, tenant, "four", folder, "int4", kv_bits=8) as added:
        assert added["kv_bits"] == 8
        tenant.deploy(adapter, "lora", backbone="four")
        tenant.deploy(adapter, "apart", backbone="four", isolated=True)
        tenant.deploy(tuned, "delta", backbone="four", compression="quality")

        assert f"KL {added['report']['kl']:.4f}" in server.cli("backbone", "show", "four").stdout
        bare = errors(tenant, "four", models.reference_logprobs(folder, TOKENS)).mean()
        assert 0.01 < bare < 0.7  # weights that are noise lose far more than real ones
        table = models.reference_logprobs(folder, TOKENS, adapter)
        assert errors(tenant, "lora", table).mean() < min(
            1.5 * bare, errors(tenant, "four", table).mean() / 1.5
        )
        assert errors(tenant, "delta", models.reference_logprobs(tuned, TOKENS)).mean() < bare / 2
        assert answer(tenant, "apart", TOKENS[::-1]) == answer(tenant, "lora", TOKENS[::-1])


def test_8_bit_kv_serves_a_delta_of_a_recurrent_model(server, tmp_path):
    folder, tenant = models.tiny_model(tmp_path / "model", "lfm2"), server.tenant()
    tuned = finetunes.perturbed(tmp_path / "tuned", folder)
    refused = server.cli("backbone", "add", "narrow", folder, "--kv-bits", 4)
    assert refused.returncode and "kv_bits" in refused.stderr

    with backbone(server, tenant, "narrow", folder, kv_bits=8):
        tenant.deploy(tuned, "delta", backbone="narrow", compression="quality")
        table = models.reference_logprobs(tuned, TOKENS)
        assert errors(tenant, "delta", table).mean() < errors(tenant, "narrow", table).mean() / 2
        assert errors(tenant, "narrow", models.reference_logprobs(folder, TOKENS)).mean() < 0.03
        (_, first), (cached, again) = (answer(tenant, "delta", TOKENS[::-1]) for _ in range(2))
        assert cached and first == again


def test_quantised_checkpoints_are_backbones_and_whole_models(server, tmp_path):
    with tarfile.open(quantisers.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    tenant, tokens = server.tenant(), quantisers.TOKENS

    def error(name, case):
        return errors(tenant, name, np.load(tmp_path / case / quantisers.EXPECTED), tokens).max()

    with backbone(server, tenant, "ordered", tmp_path / "gptq-g-idx", "int4"):
        tenant.deploy(tmp_path / "fp8-block", "whole")
        assert error("whole", "fp8-block") < 0.02
        assert error("ordered", "gptq-g-idx") < 0.15  # its activations and its head have 8 bits
    with pytest.raises(SubletError, match="already quantised, to 8 bits"):
        server.add_backbone("again", tmp_path / "w8a8", precision="int4")
