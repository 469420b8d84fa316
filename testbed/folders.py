"""Edits to a saved checkpoint or adapter."""

import json

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner),
    max_leaves=4,
)


def edit_json(path, *, drop=(), **values):
    content = json.loads(path.read_text()) | values
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}, indent=2))


def edit_tensors(path, edit):
    """`edit` changes the dictionary of tensors in place."""
    tensors = {name: values.copy() for name, values in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
