"""The GPU back end: on CPU tensors under Triton's interpreter, unless TRITON_INTERPRET is 0."""

import functools
import os
from types import SimpleNamespace

import pytest

from sublet.gpu_backend.probe import find_gpu

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def speed_up_the_interpreter():
    from triton.runtime import interpreter

    # These checks are worked out and then ignored, which takes half of the time.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # It would replace all of Triton's language again at every call, and put it back after.
    replace_language, modules = interpreter._patch_lang, set()

    def replace_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            replace_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = replace_once


def cuda_device():
    if INTERPRETED:
        pytest.importorskip("triton", reason="Triton is built only for Linux")
        speed_up_the_interpreter()
    gpu = None if INTERPRETED else find_gpu()
    from sublet.gpu_backend.device import CudaDevice

    return CudaDevice(gpu, threads=1)
