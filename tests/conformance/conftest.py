"""Every test here runs on every back end. `-k cuda` or `-k openvino` picks one."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

from sublet.cpu_backend import _native
from sublet.cpu_backend.device import CpuDevice
from sublet.cpu_backend.openvino.device import OpenVinoDevice
from sublet.store.artifacts import FolderArtifacts
from testbed.backends import RANDOM, Backend
from tests.support import gpu


def native(isa, artifacts):
    # Three threads share nothing evenly.
    return Backend(CpuDevice(isa, threads=3), artifacts, is_bitwise=True)


def openvino(artifacts):
    if not find_spec("openvino"):
        pytest.skip("OpenVINO is installed only on Linux for x86-64")
    return Backend(OpenVinoDevice(None, 2, artifacts.scratch), artifacts)


def cuda(artifacts):
    return Backend(gpu.cuda_device(), artifacts, is_slow=gpu.INTERPRETED)


BACKENDS = {f"native-{isa}": partial(native, isa) for isa in _native.instruction_sets()}
BACKENDS |= {"openvino": openvino, "cuda": cuda}


@pytest.fixture(autouse=True)
def same_numbers():
    """Whichever tests ran before."""
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(scope="session")
def artifacts(tmp_path_factory):
    return FolderArtifacts(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request, artifacts):
    return BACKENDS[request.param](artifacts)
