"""Writes quantised.tar.xz: a tiny model as each quantising library packs it.

Beside each checkpoint are the log-probabilities that transformers gives with the weights that the
same library unpacks. The libraries are too heavy for the tests, so run this where they are:

    pip install gptqmodel==7.7.0 autoawq==0.2.9 compressed-tensors==0.21.0
    python -m tests.loader.quantisers
"""

import importlib.util
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from testbed import models
from testbed.folders import edit_json

ARCHIVE = Path(__file__).parent / "quantised.tar.xz"
EXPECTED = "expected.npy"  # [position, token]
TOKENS = list(range(5, 300, 37))
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "tied": True}


def bare_package(name):
    """Without its __init__, which imports all that calibrating needs."""
    sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))


def grid(weight, groups, bits, symmetric):
    """Scales and zero points, as [row, group], for plain rounding."""
    import torch

    parts = [weight[:, groups == group] for group in groups.unique()]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    if symmetric:
        low = -(high := high.maximum(-low))
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    if not symmetric:
        zeros[0] = 0  # which GPTQ's first format cannot save without a borrow
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def by_module(quantise, settings, model, folder):
    """`quantise` gives a linear layer's saved tensors, and the weights that they stand for."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name, linear in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(linear, torch.nn.Linear):
            saved, weights = quantise(linear)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{role}": tensor.contiguous() for role, tensor in saved.items()}
            linear.weight.data = weights.float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def gptq(bits, group_size, sym, desc_act=False, checkpoint_format="gptq"):
    def quantise(linear):
        import torch

        for package in ("gptqmodel", "gptqmodel.models"):
            bare_package(package)
        vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        rows, columns = linear.weight.shape
        groups = torch.arange(columns) // group_size
        if desc_act:  # layers with the same inputs get the same order
            groups = groups[torch.randperm(columns, generator=torch.manual_seed(columns))]
        scales, zeros, linear.weight.data = grid(linear.weight.data, groups, bits, sym)
        packed = TorchLinear(
            bits, group_size, sym, desc_act, columns, rows, linear.bias is not None
        )
        packed.pack_original(linear, scales, zeros, groups.int())
        packed.scales = packed.scales.float()
        weights = packed.dequantize_weight().T
        packed.scales = packed.scales.half()
        if checkpoint_format == "gptq":
            config = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), weights

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    settings |= {"quant_method": "gptq", "checkpoint_format": checkpoint_format}
    return partial(by_module, quantise, settings)


def awq(group_size):
    def quantise(linear):
        import torch

        for package in ("awq", "awq.modules.linear"):
            bare_package(package)
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.utils.packing_utils import dequantize_gemm

        groups = torch.arange(linear.in_features) // group_size
        scales, zeros, linear.weight.data = grid(linear.weight.data, groups, 4, False)
        packed = WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales.T, zeros.T)
        saved = packed.qweight, packed.qzeros, packed.scales.float()
        return packed.state_dict(), dequantize_gemm(*saved, 4, group_size).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return partial(by_module, quantise, settings | {"zero_point": True})


def fp8(block):
    def quantise(linear):
        import torch
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        saved = Fp8Quantize(owner).convert({".weight": linear.weight.data})
        weights = Fp8Dequantize(owner)._dequantize_one(*saved.values(), torch.float32)
        return {role[1:]: tensor for role, tensor in saved.items()}, weights

    return partial(by_module, quantise, {"quant_method": "fp8", "weight_block_size": block})


def compressed(weights, inputs=None):
    def write(model, folder):
        import torch
        from compressed_tensors import quantization as library
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization.utils import calculate_qparams
        from transformers import AutoModelForCausalLM

        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        config = library.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
        library.apply_quantization_config(model, config)
        layers = [one for one in model.modules() if hasattr(one, "weight_scale")]
        for layer in layers:
            shape = (*layer.weight_scale.shape, 1)[:2]
            rows, columns = layer.weight.shape
            blocks = layer.weight.view(shape[0], rows // shape[0], shape[1], columns // shape[1])
            ends = (end((1, 3)).view_as(layer.weight_scale) for end in (blocks.amin, blocks.amax))
            scale, zero = calculate_qparams(*ends, layer.quantization_scheme.weights)
            layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.05)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        compressor.decompress_model(model)
        plain = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
        assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
        return plain

    return write


INT8_INPUTS = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
GROUPS_OF_32 = {"num_bits": 4, "strategy": "group", "group_size": 32}
# With the format in which each one's widest matrix is packed.
CASES = {
    "gptq": (gptq(4, 64, sym=True), "int4"),
    "gptq-g-idx": (gptq(4, 32, sym=False, desc_act=True), "ordered4g32"),
    "gptq-v2-g-idx": (gptq(4, 64, False, True, "gptq_v2"), "ordered4"),
    "gptq-2-bits": (gptq(2, 64, sym=False), "int4"),
    "gptq-3-bits": (gptq(3, 128, sym=False), "int4"),
    "gptq-8-bits": (gptq(8, 64, sym=True), "int8"),
    "gptq-groups-of-16": (gptq(4, 16, sym=True), "f16"),
    "awq": (awq(32), "int4g32"),
    "w4a16": (compressed(GROUPS_OF_32), "int4g32"),
    "w4a16-zero-points": (compressed(GROUPS_OF_32 | {"symmetric": False}), "int4g32"),
    "w8a16": (compressed({"num_bits": 8, "strategy": "channel"}), "int8"),
    "w8a8": (compressed({"num_bits": 8, "strategy": "channel"}, INT8_INPUTS), "int8"),
    "fp8-tensor": (compressed(FP8, FP8), "fp8"),
    "fp8-row": (compressed(FP8 | {"strategy": "channel"}, FP8), "fp8"),
    "fp8-block": (fp8((16, 64)), "fp8"),
}


def main():
    import torch

    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        plain = models.tiny_model(Path(name) / "plain", "qwen2", dtype="float16", **SIZES)
        for case, (write, _) in CASES.items():
            folder = shutil.copytree(plain, Path(name) / case)
            model = write(models.reference_model(plain), folder).eval()
            logits = model(torch.tensor([TOKENS])).logits[0]
            np.save(folder / EXPECTED, logits.log_softmax(-1).numpy())
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for case in CASES:
                archive.add(Path(name) / case, case)


if __name__ == "__main__":
    main()
