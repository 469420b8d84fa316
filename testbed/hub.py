"""A small model hub on loopback. A client reaches it when HF_ENDPOINT is its `url`.

with MockHub() as hub:
    hub.add("acme/support", folder, token="hf_secret")
"""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?")
DOWNLOAD = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
LISTING_FAULTS = ""


@dataclass
class Repo:
    files: dict[str, bytes]
    commit: str
    listing: list[dict]
    token: str | None
    gated: bool


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []  # (path, token)
        # By file name, or LISTING_FAULTS: what each next request gets in place of its reply:
        # (status, headers), "cut" half way, "ranges ignored", "silence" or "trickle".
        self.faults = defaultdict(list)
        self.sent_bytes = Counter()  # by file name
        self.closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def add(self, repo_id, folder, *, token=None, gated=False, lists_sizes=True) -> Repo:
        """With a `token` the repository is private, or if `gated`, listed but not readable."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        listing = [{"rfilename": name} for name in files]
        for entry, data in zip(listing, files.values(), strict=True):
            if lists_sizes:
                entry.update(size=len(data), lfs={"sha256": hashlib.sha256(data).hexdigest()})
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repos[repo_id] = Repo(files, commit, listing, token, gated)
        return self.repos[repo_id]

    def downloaded(self) -> list[str]:
        return [match[3] for path, _ in self.requests if (match := DOWNLOAD.fullmatch(path))]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        self.server.requests.append((path, token))
        listing = LISTING.fullmatch(path)
        match = listing or DOWNLOAD.fullmatch(path)
        repo = match and self.server.repos.get(match[1])
        allowed = repo and repo.token in (None, token)
        self.name = unquote(match[3]) if match and not listing else LISTING_FAULTS
        self.fault = (self.server.faults[self.name] or [None]).pop(0)
        if self.fault == "silence":
            self.server.closed.wait()
        elif isinstance(self.fault, tuple):
            self._reply(self.fault[0], headers=self.fault[1])
        elif not repo or not (allowed or repo.gated):
            # As on the real hub, a private repository looks like one that does not exist.
            self._reply(404 if token else 401, error="RepoNotFound")
        elif unquote(match[2] or "main") not in ("main", repo.commit):
            self._reply(404, error="RevisionNotFound")
        elif listing:
            body = {"id": match[1], "sha": repo.commit, "siblings": repo.listing}
            self._reply(200, json.dumps(body).encode())
        elif not allowed:
            self._reply(403 if token else 401, error="GatedRepo")
        elif self.name not in repo.files:
            self._reply(404, error="EntryNotFound")
        else:
            start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
            start, data = 0 if self.fault == "ranges ignored" else start, repo.files[self.name]
            self._reply(200 if not start else 206 if start < len(data) else 416, data[start:])

    def _reply(self, status, body=b"", error=None, headers=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in (headers or ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        body = body[: len(body) // 2] if self.fault == "cut" else body
        self.server.sent_bytes[self.name] += len(body)
        with contextlib.suppress(ConnectionError):
            while self.fault == "trickle" and body and not self.server.closed.wait(0.02):
                body = body[self.wfile.write(body[:1]) :]
            self.wfile.write(body)

    def log_message(self, *_):
        pass
