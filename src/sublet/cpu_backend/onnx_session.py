"""A tenant's ONNX graph on ONNX Runtime. Only a confined process may import this."""

import os
from collections.abc import Callable
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from sublet.engine.step import Texts
from sublet.loader.graphs import Readout
from sublet_client.folders import GRAPH, Pooling, quoted

TYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(float)": np.float32}
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
FATAL_ONLY = 4

Array = NDArray[Any]

POOLINGS: dict[Pooling, Callable[[Array], Any]] = {
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
}


class Session:
    def __init__(self, parts: dict[str, Array], threads: int) -> None:
        """External data is looked up among `parts`, by name."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, FATAL_ONLY
        # Between runs the cores are the worker's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if data := {name: part for name, part in parts.items() if name != GRAPH}:
            sizes = [part.size for part in data.values()]
            options.add_external_initializers_from_files_in_memory([*data], [*data.values()], sizes)
        self._session = onnxruntime.InferenceSession(
            parts[GRAPH].tobytes(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        self._session._model_bytes = None  # a second copy of the weights, kept only for a fallback
        inputs = {each.name: each for each in self._session.get_inputs()}
        odd = [
            name for name, each in inputs.items() if name not in INPUTS or each.type not in TYPES
        ]
        if odd or "input_ids" not in inputs:
            raise ValueError(
                f"its inputs are {quoted(odd or inputs)}, and a text model takes input_ids "
                f"and perhaps {', '.join(INPUTS[1:])}, as integers"
            )
        self._types = {name: TYPES[each.type] for name, each in inputs.items()}
        sizes = inputs["input_ids"].shape
        self.fixed_tokens = sizes[-1] if sizes and isinstance(sizes[-1], int) else 0
        self.ranks = {each.name: len(each.shape) for each in self._session.get_outputs()}

    def embed(self, texts: Texts, readout: Readout) -> Array:
        """What the head reads of each text."""
        output, pooling = readout.output, readout.pooling
        lengths = np.array([len(text.tokens) for text in texts])
        positions = np.arange(self.fixed_tokens or lengths.max())
        mask = positions < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([text.tokens for text in texts])
        typed_from = [len(ids[0]) if one.typed_from is None else one.typed_from for one in texts]
        types = mask & (positions >= np.array(typed_from)[:, None])
        values = dict(zip(INPUTS, (ids, mask, types, positions * mask), strict=True))
        feeds = {name: values[name].astype(type) for name, type in self._types.items()}
        result = np.asarray(self._session.run([output], feeds)[0], np.float32)
        if result.shape[:-1] != (mask.shape if pooling else lengths.shape):
            raise ValueError(f"its output {quoted([output])} has the shape {result.shape}")
        if not pooling:
            return result
        return np.stack(
            [
                POOLINGS[pooling](states[text.pooled_from : length])
                for states, text, length in zip(result, texts, lengths, strict=True)
            ]
        )
