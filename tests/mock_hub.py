"""A Hugging Face hub on loopback that answers as the real one does: with the facts on a redirect to storage."""

import hashlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.blobs = {}
        self.requests = []
        self.forced_status = None
        self.corrupt = lambda data: data

    def publish(self, files, revision="main"):
        """Commits `files`, contents by path, to `org/net`. `org/old` is its former name."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        for path, contents in files.items():
            digest = hashlib.sha256(contents).hexdigest()
            self.blobs[digest] = contents
            self.files[revision, path] = self.files[commit, path] = commit, digest

    def downloads(self):
        return [request for request in self.requests if request.path.startswith("/storage/")]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self)
        if hub.forced_status:
            return self.answer(hub.forced_status)
        match [unquote(part) for part in self.path.split("/")[1:]]:
            case ["storage", digest]:
                self.answer(200, {"Content-Length": len(hub.blobs[digest])})
                self.wfile.write(hub.corrupt(hub.blobs[digest]))
            case ["org", "old", *_]:
                self.answer(307, {"Location": self.path.replace("old", "net", 1)})
            case ["org", "net", "resolve", revision, *path] if (revision, "/".join(path)) in hub.files:
                commit, digest = hub.files[revision, "/".join(path)]
                facts = {
                    "X-Repo-Commit": commit,
                    "X-Linked-Etag": f'"{digest}"',
                    "X-Linked-Size": len(hub.blobs[digest]),
                }
                # Under another name, this server stands for another host.
                self.answer(302, {"Location": f"http://localhost:{hub.server_port}/storage/{digest}", **facts})
            case _:
                self.answer(404)

    do_HEAD = do_GET

    def answer(self, status, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": 0, "Connection": "close", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
