"""Real S3 and GCS servers on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

TOOLS = Path(os.environ.get("RESHARD_TOOLS", Path(__file__).parents[2] / ".tools"))


class Bucket(NamedTuple):
    """A folder to write below, and the storage options that reach it."""

    url: str
    options: dict

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def store(self, name):
        from reshard.storage.location import Location
        from reshard.storage.stores import open_writable

        return open_writable(Location.parse(self / name, self.options))

    def files(self, name):
        """The bytes of everything below a folder."""
        store = self.store(name)
        return {file.name: store.read(file) for file in store.walk()}

    def upload(self, folder, name):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.store(name).put(str(path.relative_to(folder)), path.read_bytes())
        return self / name

    def flags(self, side):
        return [text for key, value in self.options.items() for text in (f"--{side}-option", f"{key}={value}")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, path="/", env=None):
    endpoint = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(
        command, env=os.environ | (env or {}), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                urllib.request.urlopen(endpoint + path, timeout=5).close()
                break
            except OSError:
                assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.1)
        yield endpoint
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving_here(handler):
    """An `http.server` handler, served by threads of this process."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, request, client_address):
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, client_address)

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    """Sends every request to `answer`, with its body."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def send(self, status, body=b"", headers=(), length=None):
        self.send_response_only(status)
        for key, value in dict(headers).items():
            self.send_header(key, value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        self.wfile.write(body)


def minio_program():
    return shutil.which("minio", path=f"{TOOLS}/minio/bin{os.pathsep}{os.environ['PATH']}")


def minio(folder):
    port = free_port()
    env = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret123", "MINIO_CI_CD": "on"}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [minio_program(), "server", str(folder), "--address", f"127.0.0.1:{port}"]
    return serving(command, port, "/minio/health/cluster", env)


def moto():
    port = free_port()
    return serving([TOOLS / "servers/bin/moto_server", "-H", "127.0.0.1", "-p", str(port)], port)


def gcs_emulator():
    port = free_port()
    program = TOOLS / "servers/bin/gcp-storage-emulator"
    return serving([program, "start", "-H", "127.0.0.1", "--port", str(port), "--in-memory", "-q"], port)


def s3_client(endpoint):
    import boto3

    return boto3.client("s3", endpoint_url=endpoint)


def new_s3_bucket(endpoint):
    name = uuid.uuid4().hex
    s3_client(endpoint).create_bucket(Bucket=name)
    return Bucket(f"s3://{name}", {"endpoint_url": endpoint})


def new_gcs_bucket(endpoint):
    name = uuid.uuid4().hex
    body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/storage/v1/b?project=p", body, headers)).close()
    return Bucket(f"gs://{name}", {"endpoint_url": endpoint, "anon": True})
