"""HTTP, HTTPS and SOCKS5 proxies on loopback. Whatever is asked for, they dial one given port."""

import base64
import ipaddress
import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress


class ForwardProxy:
    def __init__(self, scheme, upstream_port, login=None, certificate=None):
        self.asked = []  # each destination, as HOST:PORT
        self._scheme = scheme
        self._upstream_port = upstream_port
        self._login = login  # b"USER:PASSWORD"
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if scheme == "https":
            self._tls.load_cert_chain(certificate["tls_cert"], certificate["tls_key"])
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._serve)
        self._server.daemon_threads = True
        self.address = f"127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, client, *_):
        with suppress(OSError, IndexError):
            if self._scheme == "https":
                client = self._tls.wrap_socket(client, server_side=True)
            greet = self._socks if self._scheme.startswith("socks") else self._connect
            with client:
                if greet(client):
                    with socket.create_connection(("127.0.0.1", self._upstream_port)) as upstream:
                        _carry(client, upstream)

    def _connect(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
            head += byte
        if self._login and b"Basic " + base64.b64encode(self._login) not in head:
            client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return False
        self.asked.append(head.split()[1].decode())
        client.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
        return True

    def _socks(self, client):
        def read(size):
            return client.recv(size, socket.MSG_WAITALL) if size else b""

        def field():
            return read(read(1)[0])

        read(1)
        method = 2 if self._login else 0
        if method not in field():
            client.sendall(b"\5\xff")
            return False
        client.sendall(bytes([5, method]))
        if self._login:
            read(1)
            accepted = field() + b":" + field() == self._login
            client.sendall(bytes([1, not accepted]))
            if not accepted:
                return False
        kind = read(4)[3]
        host = field().decode() if kind == 3 else ipaddress.ip_address(read(4 if kind == 1 else 16))
        self.asked.append(f"{host}:{int.from_bytes(read(2))}")
        client.sendall(b"\5\0\0\3\5proxy\0\0")
        return True


def _carry(client, upstream):
    while True:
        for source in select.select([client, upstream], [], [])[0]:
            if not (data := source.recv(1 << 20)):
                return
            (upstream if source is client else client).sendall(data)
