"""How a job runs a model that it must not hold whole.

A pass over text that is known reads each weight once, and lets go of it. Writing text reads them
all for every token, so a copy in 4 bits does that.
"""

import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from sublet import limits
from sublet.engine.step import Pass
from sublet.loader.matrix import INT8_CHUNK_ROWS, Matrix, pack_int4, pack_int8, unpack_rows
from sublet.loader.packed import FORMAT_VERSION, MatrixRef, PackedFile, PackedWriter
from sublet.loader.weights import Model
from sublet.models.spec import HEAD, ROUTER, TABLES
from sublet.store.artifacts import FolderArtifacts

LARGE_BYTES = 3 * limits.GIB

Value = TypeVar("Value")


def streamed(running: Pass[Value], model: PackedFile) -> Pass[Value]:
    """The same pass, which holds only the weights that it has read since its last stop."""
    try:
        while True:
            next(running)
            model.release()
            yield
    except StopIteration as end:
        model.release()
        value: Value = end.value
        return value


def rough_copy(file: PackedFile, scratch: Path) -> PackedFile:
    """In the formats of `int4`, but plainly rounded. Its file has no name, and goes with it."""
    model, written = file.index(Model), dict[MatrixRef, MatrixRef]()
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        artifacts = FolderArtifacts(Path(name))
        with PackedWriter(artifacts, FORMAT_VERSION) as writer:
            for param, ref in model.matrices.items():
                if ref not in written:
                    written[ref] = writer.matrix(_rounded(param, file.matrix(ref)))
                    file.release()
            stored = writer.finish(as_int4(file, written, writer))
        return PackedFile.open(artifacts.path(stored.digest))


def as_int4(file: PackedFile, written: dict[MatrixRef, MatrixRef], writer: PackedWriter) -> Model:
    """Copies what is no matrix. `written` goes by the file's own refs, so a tied head stays one."""
    model = file.index(Model)
    return msgspec.structs.replace(
        model,
        precision="int4",
        matrices={param: written[ref] for param, ref in model.matrices.items()},
        biases={param: writer.array(file.array(ref)) for param, ref in model.biases.items()},
        vectors={param: writer.array(file.array(ref)) for param, ref in model.vectors.items()},
    )


def _rounded(param: str, matrix: Matrix) -> Matrix:
    if param.endswith(ROUTER):
        return matrix
    pack = pack_int8 if param.endswith((*TABLES, HEAD)) else pack_int4
    parts = [
        pack(unpack_rows(matrix, start, min(start + INT8_CHUNK_ROWS, matrix.rows)))
        for start in range(0, matrix.rows, INT8_CHUNK_ROWS)
    ]
    return parts[0]._replace(rows=matrix.rows, data=np.concatenate([one.data for one in parts]))
