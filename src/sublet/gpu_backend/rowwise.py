"""Norms and gates. They give their rows in the type that the next product reads."""

import itertools

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2  # type: ignore[import-untyped]

from sublet.gpu_backend.kernels import rowwise as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import Norm, require
from sublet.models.spec import Activation

VALUES = 1024  # that a program takes at least
ACTIVATIONS: dict[Activation, int] = {
    "silu": kernels.SILU.value,
    "gelu_tanh": kernels.GELU_TANH.value,
    "clamped": kernels.CLAMPED.value,
}


def rms_norm(
    x: Tensor,
    update: Tensor | None,
    out: Tensor,
    norm: Norm,
    weights: Tensor,
    column: int = 0,
    heads: int = 1,
) -> None:
    """Of some heads of each row, after `x` has had its update. `weights` has one row, or all."""
    (count, width), size = x.shape, len(norm.weight)
    fits = x.is_contiguous() and column >= 0 and column + heads * size <= width
    fits &= update is None or (update.shape == x.shape and update.is_contiguous())
    require(fits and len(weights) in (1, count), "the rows do not fit the norm")
    columns = next_power_of_2(size)
    vectors = max(1, VALUES // columns)
    kernels.rms_norm[(cdiv(count * heads, vectors),)](
        *(x, x if update is None else update, weights, out, int(update is not None)),
        *(count, heads, width, column, size * (len(weights) > 1), norm.epsilon, float(norm.offset)),
        *(size, columns, vectors),
        num_warps=min(max(columns // 256, 4), 16),
    )


def gate(gate_up: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2, dtype=dtype)
    require(gate_up.shape[1] % 2 == 0 and out.numel() < 1 << 31, "the rows cannot be gated")
    grid = (cdiv(out.numel(), VALUES),)
    kernels.gate[grid](gate_up.contiguous(), out, *out.shape, ACTIVATIONS[activation], VALUES)
    return out


def compile_for(runtime: Runtime, norm: Norm, dtype: torch.dtype) -> None:
    def launch_nothing() -> None:
        x = runtime.empty(0, len(norm.weight))
        for update, out in itertools.product([x, x.to(dtype)], repeat=2):
            rms_norm(x, update, out, norm, norm.weight[None])

    runtime.compile(("norm", len(norm.weight), dtype), launch_nothing)
    runtime.compile(("gate", dtype), lambda: gate(runtime.empty(0, 2), "silu", dtype))
