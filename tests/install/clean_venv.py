"""Each way to install Sublet, into a clean venv outside the checkout: `make test-install`.

Each compiles the kernels and installs every dependency, so `make test` skips this file.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

from testbed import models
from testbed.server import Server, Tenant

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 1800
JUNK = re.compile(r"\.(so|pyc|db|env)$|/(\.git|\.venv|\.sublet|\.\w+_cache|build|dist)/")
IN_PACKAGE = "sublet(_client)?/.*[^/]"
MOST_CLIENT_BYTES = 20 << 20  # with all that it requires, unpacked

pytestmark = pytest.mark.timeout(TIMEOUT_S)


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module", autouse=True)
def outside(tmp_path_factory):
    """Nothing but the venv may supply a module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("outside"))
        patch.delenv("PYTHONPATH", raising=False)
        for variable in ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"):
            patch.setenv(variable, (ROOT / "constraints.txt").as_uri())
        yield


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, sdist):
    """Built from the sdist, as a release's is."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, sdist)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git():
    return f"git+{ROOT.as_uri()}"


def test_the_wheel_holds_the_whole_package_and_its_sdist_no_junk(wheel, sdist):
    with tarfile.open(sdist) as archive:
        assert not list(filter(JUNK.search, archive.getnames()))
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if re.fullmatch(IN_PACKAGE, name)}
    files = {
        str(path.relative_to(source))
        for source in (ROOT / "src", ROOT / "client")
        for path in source.glob("sublet*/**/*")
        if path.is_file()
    }
    wanted = {name for name in files if not JUNK.search(name) and "/native/" not in name}
    kernels = f"sublet/cpu_backend/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    assert packed == wanted | {kernels}


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_install_serves_and_bills(way, request, tmp_path, monkeypatch, tiny_llama):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-cache-dir", "--no-compile", request.getfixturevalue(way))
    installed = {line.partition("==")[0] for line in run(programs / "pip", "freeze").splitlines()}
    assert "numpy" in installed and not installed & {"torch", "transformers"}
    assert "sublet-client" not in run(programs / "pip", "freeze").replace("_", "-")

    adapter = models.tiny_adapter(tmp_path / "adapter", tiny_llama)
    monkeypatch.setattr("testbed.server.SUBLET", str(programs / "sublet"))
    path = f"{programs}{os.pathsep}{os.defpath}"
    with Server(tmp_path, PATH=path, PYTHONDONTWRITEBYTECODE="") as server:
        assert Path(server.child("worker").cmdline()[0]).parent == programs
        prices = ("--price-input", "1000", "--price-output", "3000")
        server.cli_json("backbone", "add", "tiny", tiny_llama, *prices)
        made = server.cli_json("tenant", "create", "acme", "--credit", "5")
        tenant = Tenant(server.url, "acme", made["api_key"])
        server.cli_json("deploy", adapter, "--name", "support", tenant=tenant)
        answer = server.cli_json("chat", "support", "Hello", "--max-tokens", 8, tenant=tenant)
        usage = server.cli_json("usage", tenant=tenant)
        for page in ("console", "console/app.js"):
            assert httpx.get(f"{server.url}/{page}", follow_redirects=True).status_code == 200
    assert answer["output_tokens"] == usage["output_tokens"] > 0
    cost = Decimal(answer["input_tokens"] + 3 * answer["output_tokens"]) / 1000
    assert (Decimal(usage["cost"]), Decimal(usage["balance"])) == (cost, 5 - cost)
    assert "Traceback" not in server.log


@pytest.fixture
def client_folder():
    return ROOT / "client"


@pytest.fixture
def client_wheel(tmp_path, client_folder):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, client_folder)
    return next(tmp_path.glob("*.whl"))


@pytest.fixture
def client_git(git):
    return f"{git}#subdirectory=client"


@pytest.mark.parametrize("way", ["client_wheel", "client_folder", "client_git"])
def test_the_client_alone_deploys_and_calls(
    way, request, tmp_path, monkeypatch, server, tiny_llama
):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin" / "python")
    run(*pip, "install", "--no-compile", request.getfixturevalue(way))
    size_bytes = sum(path.stat().st_size for path in (venv / "lib").rglob("*") if path.is_file())
    assert size_bytes < MOST_CLIENT_BYTES

    monkeypatch.setattr("testbed.server.SUBLET", str(venv / "bin" / "sublet"))
    made = server.cli_json("tenant", "create", way, "--credit", "5")
    tenant = Tenant(server.url, way, made["api_key"])
    adapter = models.tiny_adapter(tmp_path / "adapter", tiny_llama)
    server.cli_json("deploy", adapter, "--name", "support", tenant=tenant)
    answer = server.cli_json("chat", "support", "Hello", "--max-tokens", 8, tenant=tenant)
    script = "import sys, sublet_client; print(sublet_client.Client(*sys.argv[1:]).usage().cost)"
    cost = run(venv / "bin" / "python", "-c", script, server.url, tenant.key)
    assert Decimal(cost) == Decimal(answer["cost"]) > 0
    assert "deploy" in server.cli("--help").stdout
    refused = server.cli("serve")
    assert refused.returncode == 1 and "pip install ." in refused.stderr
