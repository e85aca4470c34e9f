"""A Hugging Face hub on loopback that answers as the real one does: with the facts on a redirect to storage."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

# So that a test need not wait for the retries.
AT_ONCE = {"Retry-After": 0}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.commits = {}
        self.blobs = {}
        self.requests = []
        self.forced_status = None
        self.corrupt = lambda data: data
        # It may answer in the hub's place, and then returns true.
        self.fault = lambda request: False
        # Mirrors may lack these.
        self.names_errors = self.lists_files = self.takes_ranges = True

    def publish(self, files, revision="main"):
        """Commits `files`, contents by path, to `org/net`. `org/old` is its former name."""
        digests = {path: hashlib.sha256(contents).hexdigest() for path, contents in files.items()}
        commit = hashlib.sha1(repr(digests).encode()).hexdigest()
        self.blobs |= {digests[path]: contents for path, contents in files.items()}
        self.commits[commit] = digests
        self.revisions[revision] = self.revisions[commit] = commit
        return commit

    def fail_once(self, applies, status, headers=AT_ONCE):
        def fault(request):
            if applies(request):
                self.fault = lambda request: False
                return request.answer(status, headers)

        self.fault = fault

    def downloads(self):
        return [request for request in self.requests if request.path.startswith("/storage/")]


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def as_endpoint(monkeypatch, home):
    """A hub that this process and its children use, with an empty cache."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with running(MockHub()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(home))
        yield hub


class Responder(BaseHTTPRequestHandler):
    def answer(self, status, headers=None, body=b""):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "Connection": "close", **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def log_message(self, *_):
        pass


class Handler(Responder):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self)
        if hub.forced_status:
            return self.answer(hub.forced_status, AT_ONCE)
        if hub.fault(self):
            return
        match [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]:
            case ["storage", digest]:
                self.send_blob(hub.blobs[digest])
            case ["org", "old", *_]:
                self.answer(307, {"Location": self.path.replace("old", "net", 1)})
            case ["org", "net", "resolve", revision, *path]:
                self.resolve(hub.revisions.get(revision), "/".join(path))
            case ["api", "models", "org", "net", "revision", revision] if hub.lists_files:
                commit = hub.revisions[revision]
                siblings = [{"rfilename": path} for path in hub.commits[commit]]
                self.answer(200, body=json.dumps({"id": "org/net", "sha": commit, "siblings": siblings}).encode())
            case _:
                self.answer(404)

    do_HEAD = do_GET

    def resolve(self, commit, path):
        hub = self.server
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if path not in hub.commits[commit]:
            reason = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.answer(404, reason if hub.names_errors else {})
        digest = hub.commits[commit][path]
        facts = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(hub.blobs[digest])}
        # Under another name, this server stands for another host.
        self.answer(302, {"Location": f"http://localhost:{hub.server_port}/storage/{digest}?Signature=SECRET", **facts})

    def send_blob(self, data):
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(wanted[1]) if wanted and self.server.takes_ranges else 0
        headers = {"Content-Length": len(data) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, headers, self.server.corrupt(data[start:]))
