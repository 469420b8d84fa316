"""What the OpenVINO back end has beyond tests/conformance: its paths, its memory, its choice."""

import gc
import sys
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from sublet.cpu_backend import machine
from sublet.cpu_backend.openvino import auto, products, runtime
from sublet.cpu_backend.openvino import device as openvino_device
from sublet.cpu_backend.openvino.ops import OpenVinoOps
from sublet.errors import Unavailable
from sublet.loader.matrix import pack_bf16, pack_int8, unpack
from sublet.loader.models import PACKERS
from sublet.loader.packed import PackedWriter
from sublet.loader.weights import Model
from sublet.settings import Settings
from sublet.store.artifacts import FolderArtifacts
from sublet.worker.devices import open_device
from testbed.backends import Backend, attention_shape, normal

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="it is for Linux on x86-64")


@pytest.fixture
def backend_for(tmp_path, monkeypatch):
    def make(device, amx=False, **settings):
        for module in (machine, openvino_device):
            monkeypatch.setattr(module, "has_amx", lambda: amx)
        opened = open_device(Settings(device=device, data=str(tmp_path), threads=2, **settings))
        return Backend(opened, FolderArtifacts(tmp_path))

    return make


def model_file(backend, precision, count=1, shape=(64, 64)):
    matrix = PACKERS[precision](unpack(pack_bf16(normal(*shape))).astype("bfloat16"))
    with PackedWriter(backend.artifacts) as writer:
        refs = {f"{index}.out": writer.matrix(matrix) for index in range(count)}
        stored = writer.finish(Model(attention_shape(1, 1, 2), precision, refs, {}, {}))
    return backend.open(stored.digest)


@pytest.mark.parametrize(
    ("precision", "amx", "rounds"),
    [("exact", True, False), ("auto", False, True), ("int8", False, False), ("int8", True, True)],
)
def test_each_precision_takes_its_path_and_says_so(backend_for, precision, amx, rounds):
    if rounds and not runtime.has_bf16():
        pytest.skip("this CPU has no bfloat16 arithmetic")
    backend = backend_for("openvino", amx)
    matrix = (pack_int8 if precision == "int8" else pack_bf16)(normal(70, 130))
    x = normal(products.MOST_ROWS + 3, 130)

    product = backend.product(matrix, precision=precision)
    error = np.abs(product(x) - x.astype(np.float64) @ unpack(matrix).T).mean()

    assert error < 1e-5 if precision == "exact" else error < 0.1
    names = [name for name in backend.device.kernels() if name.startswith("openvino")]
    assert names
    assert all(name.endswith("bf16") == rounds for name in names)
    del product
    assert backend.device.kernels() == [f"native {backend.device.isa}"]


def test_every_matrix_of_a_graph_gives_its_own_product(backend_for):
    backend, x = backend_for("openvino"), normal(3, 20)
    matrices = {f"{i}.qkv": pack_bf16(normal(9, 20)) for i in range(products.GROUP_MATRICES + 2)}
    ops = backend.ops_for(matrices)
    for name, matrix in matrices.items():
        layer = ops.load_linear(name, matrix, None)
        ours = ops.to_host(ops.linear(backend.rows(x), layer, ops.segments([(3, None)])))
        np.testing.assert_allclose(ours, x @ unpack(matrix).T, atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_repacked_copy_is_counted_and_its_memory_given_back(backend_for, precision):
    def resident_bytes():
        gc.collect()
        return psutil.Process().memory_info().rss

    def load_and_use(file):
        ops, rows = backend.device.ops_for(file), products.MOST_ROWS
        for name, ref in file.index(Model).matrices.items():
            layer = ops.load_linear(name, file.matrix(ref), None)
            ops.linear(backend.rows(normal(rows, ref.columns)), layer, ops.segments([(rows, None)]))
        return ops

    backend = backend_for("openvino")
    file = model_file(backend, precision, count=16, shape=(512, 4096))
    load_and_use(model_file(backend, precision, shape=(512, 4096)))  # the library's own pages
    before_bytes = resident_bytes()

    ops = load_and_use(file)
    taken_bytes = resident_bytes() - before_bytes
    del ops

    counted_bytes = backend.device.size_bytes(file) - file.size_bytes
    assert 0.8 * file.size_bytes < taken_bytes < counted_bytes < 2 * taken_bytes
    assert resident_bytes() - before_bytes < 0.2 * taken_bytes


def test_auto_gives_openvino_only_the_models_that_it_speeds_up(backend_for, monkeypatch):
    assert backend_for("auto").device.name == "cpu"
    assert backend_for("auto", amx=True, isa="portable").device.name == "cpu"
    monkeypatch.setattr(auto, "PROFILED_SHAPES", ((32, 32), (64, 64), (128, 128)))
    backend = backend_for("auto", amx=True, memory="4MiB")
    device = backend.device
    assert min(one.min() for one in device.speedups.values()) > 0
    slow = [0.5] * 3
    device.speedups = {
        "bf16": [slow, [0.5, 2, 3], [0.5, 1, 3], [0.5, 2, 3], [0.5, 2, 3]],
        "int8": [slow, slow, slow, slow, [0.5, 1, 2]],
    }

    def is_taken(*arguments, **options):
        file = model_file(backend, *arguments, **options)
        taken = isinstance(device.ops_for(file), OpenVinoOps)
        assert (device.size_bytes(file) > file.size_bytes) == taken
        return taken

    assert is_taken("auto")
    assert is_taken("bf16")
    assert is_taken("int8", shape=(200, 200))
    assert not is_taken("exact")
    assert not is_taken("int8")
    assert not is_taken("auto", shape=(32, 32))
    assert not is_taken("auto", count=8)  # it would leave no room for KV

    calls, run = [], products.Group.run
    monkeypatch.setattr(products.Group, "run", lambda *a: calls.append(a[-1]) or run(*a))
    for size, least_rows in [(64, 48), (128, 4)]:
        matrix, x = pack_bf16(normal(size, size)), normal(least_rows, size)
        product = backend.product(matrix, precision="auto")
        calls.clear()
        for rows in (x[1:], x):
            np.testing.assert_allclose(product(rows), rows @ unpack(matrix).T, atol=0.2)
        assert calls == [least_rows]


def test_telemetry_is_never_imported(backend_for):
    backend_for("openvino")
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry.")]


def test_a_missing_library_is_an_error_that_says_what_to_install(backend_for, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    runtime.library.cache_clear()
    runtime.core.cache_clear()
    with pytest.raises(Unavailable, match="pip install openvino"):
        backend_for("openvino")


def test_a_full_disk_is_named(backend_for, monkeypatch):
    backend = backend_for("openvino")
    monkeypatch.setattr(products, "DISK_RESERVE_BYTES", 1 << 60)
    with pytest.raises(Unavailable, match="disk is nearly full"):
        backend.device.ops_for(model_file(backend, "auto"))
