import pytest

from load.cluster import Cluster
from testbed import models
from testbed.hub import MockHub
from tests.support.cluster import PUBLIC_URL
from tests.support.services import required


@pytest.fixture(scope="package")
def hub():
    with MockHub() as served:
        yield served


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory, tiny_llama, hub):
    folder = tmp_path_factory.mktemp("cluster")
    environment = {"SUBLET_THREADS": "1", "HF_ENDPOINT": hub.url}
    with required(), Cluster(folder, "--public-url", PUBLIC_URL, **environment) as running:
        running.add_backbone("tiny", tiny_llama)
        yield running
        assert running.admin.get("/admin/ledger")["ok"]
        assert "Traceback" not in running.log, running.log


@pytest.fixture
def cluster(shared_cluster):
    """Whatever a test stops or kills is started again for the next."""
    yield shared_cluster
    shared_cluster.start()


@pytest.fixture(scope="package")
def adapter(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama)
