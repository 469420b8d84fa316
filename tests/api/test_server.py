"""Slow and stalled clients, on real sockets to a gateway in this process."""

import contextlib
import socket
import threading

import httpx
import pytest
from fastapi import Response

from sublet import limits
from sublet.api import server as http
from sublet.platform import data_folder
from sublet.platform.tenants import admin_key
from sublet.settings import Settings
from testbed.server import wait_until

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    settings = Settings(data=str(tmp_path_factory.mktemp("data")))
    data_folder.prepare(settings)
    server, listener = http.create_server(settings), socket.create_server(("127.0.0.1", 0))
    server.config.app.get("/large")(lambda: Response(bytes(32 * limits.MIB)))
    server.address, server.key = listener.getsockname(), admin_key.current(settings)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    yield server
    server.should_exit = True
    thread.join()


@pytest.fixture
def connect(running, monkeypatch):
    monkeypatch.setattr(http, "TICKS_PER_SWEEP", 1)
    with contextlib.ExitStack() as stack:

        def connect(sent=b""):
            client = stack.enter_context(socket.create_connection(running.address, timeout=30))
            client.sendall(sent)
            return client

        yield connect
    wait_until(lambda: not running.server_state.connections)


def post(key, size_bytes):
    lines = ["POST /admin/tenants HTTP/1.1", f"Authorization: Bearer {key}"]
    return "\r\n".join([*lines, f"Content-Length: {size_bytes}", "", ""]).encode()


def trickle(client):
    """Send a byte at a time until the server closes. Gives what it answered."""
    answer = b""
    client.settimeout(0.02)
    with contextlib.suppress(ConnectionError):
        for _ in range(1000):
            client.send(b" ")
            with contextlib.suppress(TimeoutError):
                answer += (piece := client.recv(65536))
                if not piece:
                    break
        else:
            pytest.fail("The connection stayed open.")
    return answer


def test_silence_and_slow_headers_are_cut_off(connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEAD_S", 0.2)
    assert connect().recv(1) == b""
    assert trickle(connect(b"GET /healthz HTTP/1.1\r\nX-Slow: a")) == b""


def test_a_slow_body_is_refused_and_then_cut_off(running, connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_PAUSE_S", 0.2)
    monkeypatch.setattr(limits, "MAX_IDLE_S", 0.2)
    assert b"came too slowly" in trickle(connect(post(running.key, 100_000)))


@pytest.mark.parametrize("end", [b"", b"\r\n\r\n"])
def test_long_headers_are_refused_ended_or_not(connect, end):
    client = connect(b"GET /healthz HTTP/1.1\r\nX-Long: " + b"a" * limits.MAX_HEAD_BYTES + end)
    assert client.recv(65536).startswith(b"HTTP/1.1 413")


def test_pipelining_works_within_its_limit(connect):
    last = HEALTH.replace(b"Host: x", b"Connection: close")
    assert connect(HEALTH * 8 + last).makefile("rb").read().count(b"200 OK") == 9
    assert trickle(connect(HEALTH * 1000)).count(b"200 OK") <= limits.MAX_PIPELINED_REQUESTS


@pytest.mark.parametrize(("name", "value"), [("MAX_READ_PAUSE_S", 0.2), ("MAX_UNSENT_BYTES", 1)])
def test_a_reader_that_stalls_is_dropped(running, connect, monkeypatch, name, value):
    client = connect(b"GET /large HTTP/1.1\r\n\r\n")
    assert client.recv(12) == b"HTTP/1.1 200"
    monkeypatch.setattr(limits, name, value)
    wait_until(lambda: not running.server_state.connections)


def test_a_new_connection_replaces_an_idle_one_and_never_a_busy_one(running, connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    busy, idle = connect(post(running.key, 2)), connect(HEALTH)
    assert b"200 OK" in idle.recv(65536)
    wait_until(lambda: len(http.Connection._waiting) == 1)
    connect(post(running.key, 2))
    trickle(idle)
    wait_until(lambda: len(running.server_state.tasks) == 2)
    assert connect().recv(65536).startswith(b"HTTP/1.1 503")
    busy.sendall(b"{}")
    assert busy.recv(65536).startswith(b"HTTP/1.1 400")
    assert httpx.get("http://{}:{}/healthz".format(*running.address), trust_env=False).is_success
