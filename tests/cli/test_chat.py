"""`sublet chat`: on a real server, and on a scripted one for what no tiny model would say."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from testbed.server import SUBLET, TIMEOUT_S, Tenant

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\u202eb\u2028\tc\u200d"


class Scripted(BaseHTTPRequestHandler):
    """Repeats the last message. After "hang" it says no more, and after "drop" it hangs up."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        self.server.chats.append([message["content"] for message in messages])
        last = messages[-1]["content"]
        self.server.is_settled = last != "hang"
        chunk = {"choices": [{"delta": {"content": f"<{last}>"}, "finish_reason": "stop"}]}
        self.reply(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n")
        if last == "hang":
            self.rfile.read()
        elif last != "drop":
            self.wfile.write(b"data: [DONE]\n\n")

    def do_GET(self):
        if not self.server.is_settled:
            self.server.is_settled = True
            return self.reply('{"error": {"message": "", "param": "", "code": "not_settled"}}', 404)
        record = {"input_tokens": 3, "cached_tokens": 0, "output_tokens": 1, "cost": "0.5"}
        return self.reply(json.dumps(record))

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("x-request-id", "req_1")
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def scripted(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.chats = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("SUBLET_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SUBLET_API_KEY", "any")
        yield server
        server.shutdown()


def start(*arguments, stdin=subprocess.DEVNULL):
    """With Ctrl-C as at a terminal, even if the tests run in the background and so ignore it."""
    code = (
        "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, SUBLET, "chat", "m", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, stdin=stdin, **pipes, bufsize=0)


def read_until(pipe, ending):
    seen = b""
    while not seen.endswith(ending):
        byte = pipe.read(1)
        assert byte, seen
        seen += byte
    return seen.decode()


def test_an_answer_is_the_sdks_and_its_cost_the_ledgers(server):
    tenant, flags = (
        server.tenant(),
        ("--max-tokens", 6, "--temperature", 0, "--system", "Be brief."),
    )
    answer = server.cli_json("chat", "tiny", "Sum up:", *flags, stdin="One, two\n", tenant=tenant)
    assert (answer["cost"], answer["ttft_ms"] > 0) == (tenant.usage()["cost"], True)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Sum up:\n\nOne, two"},
    ]
    reference = tenant.openai.chat.completions.create(
        model="tiny", messages=messages, max_tokens=6, temperature=0
    )
    assert answer["content"] == reference.choices[0].message.content
    assert answer["input_tokens"] == reference.usage.prompt_tokens

    key = tenant.call("POST", "/v1/keys", json={"scopes": ["infer"]})["api_key"]
    done = server.cli("chat", "tiny", "Hi", *flags, tenant=Tenant(server.url, tenant.name, key))
    assert done.returncode == 0 and done.stderr.endswith(" out; cost unknown]\n")
    refused = server.cli("chat", "absent", "Hi", tenant=tenant)
    assert (refused.returncode, refused.stdout) == (1, "") and "absent" in refused.stderr


def test_an_answer_cannot_drive_the_terminal(scripted):
    shown, _ = start(HOSTILE).communicate(timeout=TIMEOUT_S)
    assert shown.decode() == "<a\\x1b]0;title\\x07\\x9b2J\\r\\u202eb\\u2028\tc\u200d>\n"
    as_json, _ = start(HOSTILE, "--json").communicate(timeout=TIMEOUT_S)
    assert as_json.isascii() and json.loads(as_json)["content"] == f"<{HOSTILE}>"


def test_a_conversation_outlives_ctrl_c_and_a_failure(scripted):
    keyboard, terminal = pty.openpty()
    with start(stdin=terminal) as chat:

        def say(line):
            os.write(keyboard, line + b"\n")
            if line == b"hang":
                read_until(chat.stdout, b"<hang>")
                chat.send_signal(signal.SIGINT)
            return read_until(chat.stderr, b"\n> ")

        try:
            read_until(chat.stderr, b"\n> ")
            assert "3 tokens in, 1 out; 0.5 USD]" in say(b"one")
            assert re.search(r"\[stopped;.* 0.5 USD]", say(b"hang"))
            assert "broke off" in say(b"drop")
            say(b"two")
            os.write(keyboard, b"/clear\nthree\n\x04")
            assert chat.wait(TIMEOUT_S) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert scripted.chats[-2:] == [["one", "<one>", "hang", "<hang>", "two"], ["three"]]
