"""Servers on 127.0.0.1 that note whatever reaches them."""

import http.server
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

BYTES = b"real bytes " * 20_000


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            super().handle()

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.got.append((self.command, self.path, body))
        content = BYTES if self.command in ("GET", "HEAD") else b'{"id": 7}'
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = answer

    def do_CONNECT(self):
        """As a proxy for other servers of the test."""
        self.server.got.append((self.command, self.path, b""))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=pump, args=(far, self.connection), daemon=True).start()
            pump(self.connection, far)
        self.close_connection = True

    def log_message(self, *_): ...


def pump(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def web(certificate=None, handler=Handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.got, server.connections = [], 0
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http{'s' * bool(certificate)}://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def make_certificate(folder):
    if not shutil.which("openssl"):
        pytest.skip("it needs openssl")
    path = str(folder / "server.pem")
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    words += " -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
    command = ["openssl", *words.split(), "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


@contextmanager
def listener(kind=socket.SOCK_STREAM, path=None):
    with socket.socket(socket.AF_UNIX if path else socket.AF_INET, kind) as server:
        server.bind(path or ("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            server.listen(128)
        server.setblocking(False)
        yield server


def is_untouched(server):
    try:
        server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(1)
    except BlockingIOError:
        return True
    return False


def closed_port():
    with listener() as server:
        return server.getsockname()[1]
