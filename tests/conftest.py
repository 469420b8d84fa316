import gc
import os

import pytest

from testbed import models
from testbed.server import Server

# Read when Triton is first imported. load/gpu sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
# Files run side by side, so a second thread would mostly spin. The kernels' tests start their own.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
Server.defaults["SUBLET_THREADS"] = "1"

SLOW_FOLDERS = ("gpu_backend", "e2e", "store", "deploy", "cluster", "console", "vllm")

pytest_plugins = ["tests.support.services"]


def pytest_collection_modifyitems(items):
    """The slow files go first, so that none is left to run alone at the end."""
    ranks = {folder: rank for rank, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A checkpoint folder that every test shares: copy it before changing it."""
    return models.tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smol_instruct():
    return models.smol_instruct_folder()


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_llama):
    """Shared by all tests, with the backbone `tiny`. Make a tenant of your own, and kill nothing.

    Remove any backbone that you add: a second one that fits makes others' deploys ambiguous.
    It speculates, as a server does by default.
    """
    with Server(tmp_path_factory.mktemp("server"), SUBLET_SPECULATION="") as running:
        running.add_backbone("tiny", tiny_llama)
        yield running
    assert "Traceback" not in running.log, running.log
