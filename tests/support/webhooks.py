"""A receiver of webhooks on loopback. It checks each signature with OpenAI's client."""

import base64
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        url = f"http://127.0.0.1:{self.server_port}/hook"
        self.environment = {"SUBLET_WEBHOOK_URL": url, "SUBLET_WEBHOOK_SECRET": SECRET}
        self.verify = openai.OpenAI(
            api_key="unused", webhook_secret=SECRET
        ).webhooks.verify_signature
        self.statuses = []  # for the next requests, and then 204
        self.events = []  # each with its id

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.verify(body, dict(self.headers), tolerance=math.inf)  # a test may set its clock
        self.server.events.append(json.loads(body) | {"id": self.headers["webhook-id"]})
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.end_headers()

    def log_message(self, *_):
        pass
