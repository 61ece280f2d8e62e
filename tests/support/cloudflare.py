"""Stand-ins for Cloudflare and GitHub, on loopback.

`env` makes a program's HTTPS go to a proxy here, which answers for every host itself and never
dials out: as the resolver, as the release page, and as the edge in front of the stand-in
cloudflared's origin.
"""

import json
import select
import shlex
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from .certificates import self_signed
from .desktop import harmless_path
from .programs import search_path

NAMES = "DNS:*.trycloudflare.com,DNS:agents.example.com,DNS:github.com,IP:1.1.1.1"


class Cloudflare:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.published = True  # whether the resolver knows the tunnels' names
        self.origin_uses_tls = False  # with a self-made certificate
        self.hosts = []  # each that was asked for
        script = Path(__file__).with_name("cloudflared.py")
        command = shlex.join([sys.executable, "-I", "-S", str(script), str(folder)])
        self.program = f'#!/bin/sh\nexec {command} "$@"\n'.encode()
        self.download = self.program
        (self.folder / "bin").mkdir(parents=True)
        certificate = self_signed(self.folder, NAMES)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate["tls_cert"], certificate["tls_key"])
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._serve)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.env = {
            "HTTPS_PROXY": f"http://127.0.0.1:{self._server.server_address[1]}",
            "SSL_CERT_FILE": certificate["tls_cert"],
            "PATH": f"{self.folder / 'bin'}:{harmless_path(self.folder, search_path())}",
        }

    def put_on_path(self):
        (self.folder / "bin/cloudflared").write_bytes(self.program)
        (self.folder / "bin/cloudflared").chmod(0o755)

    def starts(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("start-*"))]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, client, *_):
        with suppress(OSError, IndexError):
            host = _head(client).split()[1].decode().rpartition(":")[0]
            self.hosts.append(host)
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with self._tls.wrap_socket(client, server_side=True) as secure:
                self._answer(secure, host, _head(secure))

    def _answer(self, client, host, head):
        if host == "1.1.1.1":
            return _reply(client, json.dumps({"Status": 0 if self.published else 3}).encode())
        if host == "github.com":
            return _reply(client, self.download)
        start = self.starts()[-1]
        if host != start["host"]:
            return _reply(client, b"error code: 1033", status=530)
        if self.origin_uses_tls and not (start["no_tls_verify"] and "https:" in start["url"]):
            return _reply(client, b"error code: 502", status=502)
        origin = socket.create_connection(("127.0.0.1", urlsplit(start["url"]).port))
        if start["no_tls_verify"]:
            origin = ssl._create_unverified_context().wrap_socket(origin)
        with origin:
            origin.sendall(head)
            return _carry(client, origin)


def _head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head


def _reply(client, body, status=200):
    client.sendall(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body))


def _carry(one, other):
    while True:
        ready = [end for end in (one, other) if isinstance(end, ssl.SSLSocket) and end.pending()]
        for source in ready or select.select([one, other], [], [])[0]:
            source.settimeout(0.05)  # a TLS record need not hold any data
            try:
                data = source.recv(65536)
            except TimeoutError:
                continue
            finally:
                source.settimeout(None)
            if not data:
                return
            (other if source is one else one).sendall(data)
