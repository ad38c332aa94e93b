"""A Hugging Face hub and its CDN on loopback, with faults that a test can queue."""

import hashlib
import json
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

WAIT_S = 120
LISTING = "(listing)"  # The name under which the list of a revision's files is asked for.


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".onnx", ".gguf"))


def digest_of(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Request:
    server: str
    method: str
    target: str
    name: str
    headers: dict


@dataclass
class Fault:
    """Changes one answer. A header whose value is None is left out."""

    status: int | None = None
    headers: dict | None = None
    body: bytes | None = None
    cut_after: int | None = None
    hold: threading.Event | None = None  # Pauses at cut_after, and goes on once set.
    ignore_range: bool = False


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        repo, _, rest = path[1:].partition("/resolve/")
        revision, _, name = (unquote(part) for part in rest.partition("/"))
        if path.startswith("/api/models/"):
            repo, _, revision = path.removeprefix("/api/models/").partition("/revision/")
            revision, name = unquote(revision), LISTING
        request = Request(self.server.role, self.command, self.path, name, dict(self.headers))
        hub.requests.append(request)
        status, headers, body = hub.answer(request, repo, revision)
        faults = hub.faults[self.command, name]
        on_the_way = status in (302, 307) and self.command == "GET"
        fault = faults.popleft() if faults and not on_the_way else Fault()
        body = body if fault.body is None else fault.body
        if fault.status is not None:
            status, headers, body = fault.status, {}, b"refused"
        if status == 200 and "Range" in self.headers and not fault.ignore_range:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[start:]
        self.send(status, {"Content-Length": len(body), **headers, **(fault.headers or {})})
        if self.command == "GET":
            self.send_body(body, fault)

    def send(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def send_body(self, body, fault):
        self.wfile.write(body[: fault.cut_after])
        if fault.hold is not None and fault.hold.wait(WAIT_S):
            self.wfile.write(body[fault.cut_after :])
        elif fault.cut_after is not None:
            self.close_connection = True


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, role, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.role = hub, role
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class MockHub:
    """Redirects as the real hub does; with `mirror` set, it answers directly and gives no codes."""

    def __init__(self, tls=None):
        self.commits = defaultdict(dict)
        self.refs = {}
        self.gated = {}  # The token that each gated repository wants.
        self.renamed = {}
        self.mirror = False
        self.requests = []
        self.faults = defaultdict(deque)
        self.front = Server(self, "hub", tls)
        self.cdn = Server(self, "cdn", None)
        self.url = self.front.url

    def close(self):
        for server in (self.front, self.cdn):
            server.shutdown()
            server.server_close()

    def publish(self, repo, files, revision="main"):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[repo][commit] = files
        self.refs[repo, revision] = commit
        return commit

    def fail(self, method, name, times=1, **fault):
        self.faults[method, name].extend([Fault(**fault)] * times)

    def downloads(self, name):
        """The GETs that reached the server which stores the file."""
        where = "cdn" if is_large(name) and not self.mirror else "hub"
        return [
            request
            for request in self.requests
            if (request.server, request.method, request.name) == (where, "GET", name)
            and (self.mirror or "?stored" in request.target)
        ]

    def refuse(self, status, code, **headers):
        return status, {} if self.mirror else {"X-Error-Code": code, **headers}, b"refused"

    def answer(self, request, repo, revision):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if repo in self.renamed:
            return 307, {"Location": request.target.replace(repo, self.renamed[repo])}, b""
        if repo not in self.commits:
            return self.refuse(404 if token or self.mirror else 401, "RepoNotFound")
        public = request.server != "hub" or request.name == LISTING
        if not public and self.gated.get(repo, token) != token:
            return self.refuse(403 if token or self.mirror else 401, "GatedRepo")
        commit = self.refs.get((repo, revision), revision)
        if commit not in self.commits[repo]:
            return self.refuse(404, "RevisionNotFound")
        if request.name == LISTING:
            siblings = [{"rfilename": name} for name in self.commits[repo][commit]]
            return 200, {}, json.dumps({"sha": commit, "siblings": siblings}).encode()
        content = self.commits[repo][commit].get(request.name)
        if content is None:
            return self.refuse(404, "EntryNotFound", **{"X-Repo-Commit": commit})
        return self.serve_file(request, f"/{repo}/resolve/{commit}", commit, content)

    def serve_file(self, request, prefix, commit, content):
        etag = f'"{digest_of(request.name, content)}"'
        if request.server == "cdn":
            return (
                (200, {"ETag": '"cdn-7"'}, content) if request.method == "GET" else (403, {}, b"")
            )
        if self.mirror or "?stored" in request.target:
            return 200, {"ETag": f"W/{etag}", "X-Repo-Commit": commit}, content
        stored = f"{prefix}/{quote(request.name)}?stored"
        headers = {"X-Linked-Etag": etag, "X-Repo-Commit": commit, "Location": stored}
        if not is_large(request.name):
            return 307, headers, b"moved"
        headers |= {"Location": self.cdn.url + stored, "X-Linked-Size": len(content)}
        return 302, headers, b"moved"
