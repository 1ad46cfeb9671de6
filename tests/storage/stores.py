"""Stores on loopback that can be made to fail: MinIO, a web server and a driver for fsspec."""

import contextlib
import datetime
import ipaddress
import os
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import requests
from fsspec.implementations.local import LocalFileSystem

from tests.helpers import write

USER, SECRET = "dummy-user-name", "dummy/secret+word"


class Minio:
    def __init__(self, folder):
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{spare.getsockname()[1]}"
        self.folder = folder
        self.environment = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": SECRET,
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        command = ["minio", "server", "--quiet", "--address", self.address, self.folder / "data"]
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        session = requests.Session()
        session.trust_env = False
        while self.process.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                if session.get(f"http://{self.address}/minio/health/cluster").ok:
                    return
            time.sleep(0.05)
        raise RuntimeError("MinIO did not start.")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def upload(self, folder):
        """Put a folder below a prefix of a new bucket, and return its URL."""
        client, bucket = fsspec.filesystem("s3", skip_instance_cache=True), os.urandom(6).hex()
        client.mkdir(bucket)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        client.pipe({f"{bucket}/team/pets/{p.relative_to(folder)}": p.read_bytes() for p in files})
        return f"s3://{bucket}/team/pets"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.skip("needs the program minio, which conda-forge has as minio-server")
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def s3(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio


class _Handler(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
        server.requests.append(self.path)
        fault = server.fault(self.path)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if server.login not in (None, self.headers["Authorization"]):
            return self.send_error(401)
        if isinstance(fault, int) or (file.is_dir() and not server.lists):
            return self.send_error(fault or 403)
        if not file.is_file():
            return super().do_GET()
        body, is_partial = file.read_bytes(), wanted and server.has_ranges
        body = body[int(wanted[1]) : int(wanted[2]) + 1] if is_partial else body
        self.send_response(200 if not is_partial else 206 if body else 416)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)
        self.close_connection = bool(fault)
        return None

    def do_HEAD(self):
        if self.server.login not in (None, self.headers["Authorization"]):
            return self.send_error(401)
        if os.path.isdir(self.translate_path(self.path)) and not self.server.lists:
            return self.send_error(403)
        return super().do_HEAD()

    def log_message(self, *arguments):
        pass


class WebServer(ThreadingHTTPServer):
    """`fault` takes a request's path, and gives None, a status, or "cut"."""

    request_queue_size, block_on_close = 256, False
    lists = has_ranges = True
    login = None

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=str(folder)))
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.fault = lambda path: None

    def handle_error(self, request, client_address):
        pass  # A client may hang up once it has the start of a file.


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A server of the test's folder."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with WebServer(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def write_certificate(folder):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string(f"CN={folder.name}")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(hosts, False).sign(key, hashes.SHA256())
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return (
        write(folder / "cert.pem", certificate.public_bytes(pem)),
        write(folder / "key.pem", key.private_bytes(pem, *plain)),
    )


class Driver(LocalFileSystem):
    """`driver://local/PATH` is the local PATH. `before` sees each request, and may raise."""

    protocol = "driver"
    before = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("driver://local", "", 1) or "/")

    def cat_file(self, path, start=None, end=None):
        Driver.before("read", path)
        return super().cat_file(path, start, end)

    def ls(self, path, detail=False):
        Driver.before("list", path)
        return super().ls(path, detail)


@pytest.fixture
def driver(monkeypatch):
    fsspec.register_implementation("driver", Driver, clobber=True)
    monkeypatch.setattr(Driver, "before", lambda kind, path: None)
    return Driver


def failing(share, error):
    """Return a function that raises `error` for a share of its calls, and counts those."""
    rng = random.Random(0)

    def fail(*arguments):
        if rng.random() < share:
            fail.count += 1
            raise error

    fail.count = 0
    return fail
