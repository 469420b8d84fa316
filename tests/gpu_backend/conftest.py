import pytest

from sublet.store.artifacts import FolderArtifacts
from testbed.backends import Backend
from tests.support import gpu


@pytest.fixture
def cuda(tmp_path):
    return Backend(gpu.cuda_device(), FolderArtifacts(tmp_path))
