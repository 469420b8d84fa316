"""`sublet serve` as a set of processes: how they start, die, come back and stop."""

import resource
import signal
import socket
import stat
from decimal import Decimal

import httpx
import psutil
import pytest

from testbed import models
from testbed.server import Server, is_gone, wait_until
from tests.support.streams import LONG_TOKENS, answer, frozen_stream, with_brake

SECRETS = {"HF_TOKEN": "hf_operators_secret", "AWS_SECRET_ACCESS_KEY": "operators-cloud-secret"}


@pytest.fixture(scope="module")
def module_server(tmp_path_factory, tiny_llama):
    # Deeper than the path of a Unix socket may be.
    folder = tmp_path_factory.mktemp("supervisor") / ("deep " * 30).strip()
    with Server(folder, **SECRETS, **with_brake(folder)) as running:
        running.add_backbone("tiny", tiny_llama)
        yield running


@pytest.fixture
def own(module_server):
    """A server that a test may stop or kill."""
    if module_server.process.poll() is not None:
        module_server.start()
    return module_server


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_it_listens_on_loopback_alone_and_says_where(own):
    wait_until(lambda: not own.child("jobs").children())  # the backbone's build
    processes = [psutil.Process(own.pid), *psutil.Process(own.pid).children(recursive=True)]
    connections = [each for process in processes for each in process.net_connections()]
    listening = {tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN}
    assert listening == {("127.0.0.1", own.port)}
    wait_until(lambda: f"serving on {own.url} " in own.log)


def test_every_process_may_open_more_files_than_the_shell_allowed(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        with Server(tmp_path) as server:
            for role in ("gateway", "worker", "jobs"):
                assert server.child(role).rlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_secrets_stay_private(own):
    for path in (own.data, own.data / "run", own.data / "admin-key"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert (own.data / "run" / "cpu-0.sock").is_socket()
    assert own.admin_key not in own.log
    assert SECRETS.items() <= own.child("jobs").environ().items()
    assert not SECRETS.keys() & own.child("worker").environ().keys()


def test_a_second_server_is_refused_and_the_first_goes_on(own):
    (own.data / "lock").unlink()
    second = own.cli("serve", "--port", "0")
    assert second.returncode == 1
    assert "Another server is using" in second.stderr
    assert own.cli_json("backbone", "show", "tiny")["name"] == "tiny"


@pytest.mark.parametrize(
    ("flags", "environment", "cause"),
    [
        ([], {"SUBLET_DEVICE": "tpu"}, "SUBLET_DEVICE"),
        ([], {"SUBLET_STALL_SECONDS": "0"}, "SUBLET_STALL_SECONDS"),
        (["--worker", "cpu:9999"], {}, "names core 9999"),
        (["--worker", "cpu:x"], {}, "is not a worker"),
        (["--memory", "100MB"], {"SUBLET_OVERHEAD": "128MiB"}, "--memory is too small"),
        (["--memory", "plenty"], {}, "'plenty' is not a size"),
        (["--port", "{taken}"], {}, "Cannot listen on 127.0.0.1 port"),
        (["--port", "70000"], {}, "Cannot listen on 127.0.0.1 port 70000"),
        (["--data", __file__], {}, __file__),
        ([], {"SUBLET_THREADS": "many"}, "SUBLET_THREADS"),
        ([], {"SUBLET_ISA": "mmx"}, "while the server was starting"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, flags, environment, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        done = Server(tmp_path).cli("serve", "--port", "0", *flags, **environment)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_dead_gateway_comes_back_and_no_connection_is_refused(own):
    gateway = own.child("gateway")
    gateway.kill()
    wait_until(lambda: is_gone(gateway))
    assert httpx.get(f"{own.url}/healthz", timeout=30).status_code == 200
    assert answer(own.tenant(), "tiny")


def test_a_child_that_keeps_dying_comes_back_ever_more_slowly(own, tiny_llama, tmp_path):
    for _ in range(3):
        jobs = own.child("jobs")
        jobs.kill()
        wait_until(lambda jobs=jobs: is_gone(jobs))
    assert own.tenant().deploy(models.tiny_adapter(tmp_path, tiny_llama), "f")["version"] == 1
    restarts = [line for line in own.log.splitlines() if "The jobs process was" in line]
    assert [line.split()[-2] for line in restarts] == ["0.1", "0.2", "0.4"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_drain_finishes_and_charges_running_streams(own, number):
    tenant = own.tenant()
    children = psutil.Process(own.pid).children(recursive=True)
    with frozen_stream(own, tenant, "tiny") as stream:
        own.process.send_signal(number)
        wait_until(lambda: refuses_connections(own))
        assert own.process.poll() is None
    assert stream.finish().output_tokens == LONG_TOKENS
    assert own.process.wait(30) == 0
    wait_until(lambda: all(map(is_gone, children)))
    own.start()
    assert tenant.usage()["output_tokens"] == LONG_TOKENS


def test_a_second_interrupt_stops_at_once(own):
    with frozen_stream(own, own.tenant(), "tiny"):
        worker = own.child("worker")
        own.process.send_signal(signal.SIGINT)
        wait_until(lambda: refuses_connections(own))
        own.process.send_signal(signal.SIGINT)
        own.process.wait(30)
        assert is_gone(worker)


def test_kill_9_keeps_the_charge_releases_holds_and_loses_nothing(own, tiny_llama, tmp_path):
    tenant, interrupted = own.tenant(), own.tenant()
    tenant.deploy(models.tiny_adapter(tmp_path, tiny_llama), "support", isolated=True)
    answer(tenant, "support")  # starts its process, which could take longer than the stream
    running = interrupted.openai.completions.create(
        model="tiny",
        prompt="Hi",
        max_tokens=LONG_TOKENS,
        n=32,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    before = answer(tenant, "support")
    assert Decimal(interrupted.usage()["held"]) > 0
    own.kill()  # which also waits for every other process to follow
    running.close()
    own.start()

    usage = tenant.usage()
    assert (usage["requests"], usage["output_tokens"]) == (2, 2 * before.output_tokens)
    assert Decimal(usage["balance"]) == 10 - Decimal(usage["cost"]) < 10
    assert Decimal(interrupted.usage()["balance"]) == 10
    report = own.cli_json("ledger", "verify")
    assert (report["ok"], report["open_holds"]) == (True, 0)
    assert answer(tenant, "support") == before
