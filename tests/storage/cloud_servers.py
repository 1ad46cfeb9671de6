"""Servers on loopback that answer real clients as the Hugging Face Hub and Amazon's S3 do."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        address = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        status, headers, body = self.server.answer(self, unquote(address.path), query)
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 256, False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.sent_bytes = f"http://127.0.0.1:{self.server_port}", 0

    def handle_error(self, request, client_address):
        pass


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def _content_reply(request, content):
    headers = {"ETag": f'"{len(content)}"'}
    asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
    if not asked:
        return 200, headers, content
    first = int(asked[1])
    part = content[first : int(asked[2]) + 1]
    headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
    return (206, headers, part) if part else (416, {}, b"")


class HubStorage(_Server):
    """Where the Hub keeps large files. A link works while it has the current `signature`."""

    def __init__(self):
        super().__init__()
        self.signature, self.logins = "first", set()

    def answer(self, request, path, query):
        self.logins.add(request.headers["Authorization"])
        if query["signature"] != self.signature:
            return 403, {}, b""
        return _content_reply(request, Path(path).read_bytes())


class Hub(_Server):
    """Serves a folder as the private dataset `team/pets`."""

    def __init__(self, folder, storage):
        super().__init__()
        self.folder, self.storage, self.token = folder, storage, "dummy-token"
        self.resolved = []  # The files that it was asked for.
        self.is_rate_limited = lambda: False

    def answer(self, request, path, query):
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if match := re.fullmatch("/datasets/team/pets/resolve/main/(.*)", path):
            return self._file(request, self.folder / match[1])
        if match := re.fullmatch("/api/datasets/team/pets/tree/main/?(.*)", path):
            return self._tree(self.folder / match[1])
        if path == "/api/datasets/team/pets":
            return 200, {}, json.dumps({"id": "team/pets"}).encode()
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def _file(self, request, file):
        self.resolved.append(file.name)
        if self.is_rate_limited():
            return 429, {"RateLimit": '"resolvers";r=0;t=300'}, b""
        if not file.is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if file.suffix in (".txt", ".yaml"):
            return _content_reply(request, file.read_bytes())
        link = f"{self.storage.url}{file}?signature={self.storage.signature}"
        return 302, {"Location": link}, b""

    def _tree(self, folder):
        if not folder.is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(self.folder)),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(os.fsencode(path)).hexdigest(),
            }
            for path in folder.iterdir()
        ]
        return 200, {}, json.dumps(entries).encode()


class Bucket(_Server):
    """Every key holds `content`. It judges what a request is signed for, but not the signature."""

    def __init__(self, content):
        super().__init__()
        self.content, self.region, self.token = content, "us-east-1", None
        self.requester_pays, self.takes_links = False, True
        self.reads = []  # For each GET: "link" or "driver", and the status.

    def answer(self, request, path, query):
        is_link = "X-Amz-Credential" in query
        status, code = self._refusal(request.headers, query, is_link)
        if code:
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            reply = status, {}, error.encode()
        else:
            reply = _content_reply(request, self.content)
        if request.command == "GET":
            self.reads.append(("link" if is_link else "driver", reply[0]))
        return reply[0], {**reply[1], "x-amz-bucket-region": self.region}, reply[2]

    def _refusal(self, headers, query, is_link):
        signed = " ".join(query.values()) if is_link else headers["Authorization"]
        is_paying = headers["x-amz-request-payer"] and "x-amz-request-payer" in signed
        if f"/{self.region}/s3/" not in signed:
            return 301, "PermanentRedirect"
        if self.token != (query.get("X-Amz-Security-Token") or headers["X-Amz-Security-Token"]):
            return 400, "ExpiredToken"
        if (self.requester_pays and not is_paying) or (is_link and not self.takes_links):
            return 403, "AccessDenied"
        return 200, None
