"""OpenVINO itself: imported without its telemetry, and set up with none of its lossy defaults."""

import functools
import importlib
import sys
from typing import Any

from sublet.errors import Unavailable


@functools.cache
def library() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing it now fails
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise Unavailable(
            f"OpenVINO cannot be imported ({error}). Install it with `pip install openvino`, "
            "or serve with --device cpu."
        ) from None


@functools.cache
def core() -> Any:
    return library().Core()


def has_bf16() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def compile_graph(
    inputs: list[Any], outputs: list[Any], rounds: bool, quantised_columns: int, threads: int
) -> Any:
    """A request to run the graph. AMX has no switch of its own: bfloat16 is what uses it."""
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if rounds else "f32",
        # For integer weights, it quantises activations in groups, as the native kernels do.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0 if rounds else quantised_columns,
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it takes fewer threads than it is given
        "ENABLE_CPU_PINNING": False,  # the gateway shares these cores
    }
    model = library().Model(outputs, inputs)
    return core().compile_model(model, "CPU", settings).create_infer_request()


def kernels(request: Any) -> set[str]:
    """What a request's products last ran on."""
    graph = request.get_compiled_model().get_runtime_model()
    facts = [node.get_rt_info() for node in graph.get_ops()]
    products = (one for one in facts if one["layerType"].astype(str) == "FullyConnected")
    names = (one["primitiveType"].astype(str) for one in products)
    return {f"openvino {name}" for name in names if not name.startswith("undef")}
