"""Making archives, and a server on loopback whose downloads can be cut and can change."""

import io
import tarfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from yolo_data.storage.archives import unpacked
from yolo_data.storage.files import Storage
from yolo_data.storage.retries import Retrier

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def tar_of(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def unpack(archive, cache):
    """Open an archive as one run would."""
    return unpacked(archive, cache, False, Storage(Retrier(1)))


def content_at(archive, cache):
    return Path(unpack(archive, cache), "a").read_bytes()


def versions_in(cache):
    return [path for path in (cache / "archives").iterdir() if path.is_dir()]


class DownloadHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        vars(server).update(server.changes.pop(len(server.starts), {}))
        body, start = server.body, 0
        is_same = self.headers["If-Range"] in server.headers.values() or server.ignores_if_range
        if self.headers["Range"] and is_same and server.has_ranges:
            start = int(self.headers["Range"][len("bytes=") : -1])
        server.starts.append(start)
        status = 206 if start else 200
        self.send_response(416 if start >= len(body) else status)
        headers = {"Content-Length": max(len(body) - start, 0), **server.headers}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        sent = body[start:][: server.most_sent]
        if "Transfer-Encoding" in headers:
            pieces = [sent[at : at + 50_000] for at in range(0, len(sent), 50_000)]
            if start + len(sent) == len(body):
                pieces.append(b"")
            sent = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
        with suppress(ConnectionError):  # The client leaves once it knows the file.
            self.wfile.write(sent)

    def log_message(self, *arguments):
        pass
