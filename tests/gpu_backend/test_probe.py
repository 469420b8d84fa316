"""A GPU that cannot be used is an error that says what to do."""

import importlib.util
import os

import pytest

from sublet.errors import Unavailable
from sublet.gpu_backend.probe import find_gpu
from sublet.settings import Settings
from sublet.worker.devices import open_device


def test_each_missing_part_is_named(monkeypatch):
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def no_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    def target(_):
        return type("Driver", (), {"get_current_target": dict})

    driver = type(triton.runtime.driver)
    parts = [  # with what is broken, what is sound, and the advice
        (importlib.util, "find_spec", lambda _: None, lambda _: True, r"install 'sublet\[gpu\]'"),
        (torch.version, "cuda", None, "13.0", "a CUDA build of torch"),
        (torch.cuda, "is_available", lambda: False, lambda: True, "driver for CUDA 13.0"),
        (torch.cuda, "get_device_capability", lambda _: (7, 5), lambda _: (8, 0), "Ampere"),
        (triton.knobs.runtime, "interpret", True, False, "Unset TRITON_INTERPRET"),
        (driver, "active", property(no_compiler), property(target), "Install a C compiler"),
        (torch.cuda, "mem_get_info", lambda _: (1 << 30, 0), lambda _: (40 << 30, 0), "1024 MiB"),
    ]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100/40GB")
    for owner, name, broken, sound, advice in parts:
        monkeypatch.setattr(owner, name, broken)
        with pytest.raises(Unavailable, match=advice):
            open_device(Settings(device="cuda"))
        monkeypatch.setattr(owner, name, sound)
    assert find_gpu() == ("NVIDIA-A100-40GB", 36.5 * 2**30)


def test_a_fault_of_the_gpu_ends_the_worker(cuda, monkeypatch):
    import torch

    def fail(_):
        raise torch.AcceleratorError("an illegal memory access")

    monkeypatch.setattr(cuda.device.runtime, "mark", fail)
    with pytest.raises(SystemExit, match="illegal memory access"):
        next(cuda.ops.forward(None, None, None))
