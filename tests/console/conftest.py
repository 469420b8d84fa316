"""One Chromium for all tests, behind a proxy that puts the server under a path prefix."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from testbed import models
from testbed.server import Server
from tests.support.console import PATIENCE_MS, open_browser

PREFIX = "/some/prefix"
HOP_HEADERS = {"host", "connection", "transfer-encoding", "date", "server"}


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory, tiny_llama):
    """Not the shared one: these tests drain its worker, write to its ledger and read its lists."""
    with Server(tmp_path_factory.mktemp("console")) as running:
        running.add_backbone("tiny", tiny_llama)
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="package")
def proxy(server):
    """The server's URL through the proxy. What is not under the prefix gets 404."""
    upstream = httpx.Client(base_url=server.url, timeout=None, trust_env=False)

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {k: v for k, v in self.headers.items() if k.lower() not in HOP_HEADERS}
            path = self.path.removeprefix(PREFIX)
            headers["connection"] = "close"
            with (
                contextlib.suppress(ConnectionError),  # the browser has hung up
                upstream.stream(self.command, path, headers=headers, content=body) as reply,
            ):
                self.send_response(reply.status_code)
                for name in reply.headers.keys() - HOP_HEADERS:
                    self.send_header(name, reply.headers[name])
                self.end_headers()
                for piece in reply.iter_raw():
                    self.wfile.write(piece)
            return None

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

        def log_message(self, *_):
            pass

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with upstream, Proxy(("127.0.0.1", 0), Relay) as relaying:
        threading.Thread(target=relaying.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relaying.server_port}{PREFIX}"
        relaying.shutdown()


@pytest.fixture(scope="package")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture(scope="package")
def adapter(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama)


@pytest.fixture
def page(browser, proxy):
    """Fails its test on any error, any request outside the prefix, and any key in a URL.

    Chromium logs each refusal as an error, so a test adds those that it expects to `refusals`: a
    status, or a network error's name.
    """
    with browser.new_context(base_url=f"{proxy}/") as context:
        context.set_default_timeout(PATIENCE_MS)
        page, errors, urls = context.new_page(), [], []
        page.refusals = set()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        context.on("request", lambda request: urls.append(request.url))
        yield page
        expected = [s if isinstance(s, str) else f"status of {s}" for s in page.refusals]
        assert not [error for error in errors if not any(text in error for text in expected)]
        assert all(url.startswith(f"{proxy}/") and "sk-" not in url for url in urls), urls
        assert context.storage_state() == {"cookies": [], "origins": []}
