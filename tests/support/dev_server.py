"""A dev server for an agent to start: `dev_server.py HOST PORT NAME`. The standard library only.

Its page opens a WebSocket, and shows what that says.
"""

import base64
import hashlib
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST, PORT, NAME = sys.argv[1:]
PAGE = f"""<!doctype html><h1>{NAME}</h1><output></output><script>
const socket = new WebSocket(`ws://${{location.host}}/socket`);
socket.onopen = () => socket.send("ping");
socket.onmessage = (event) => document.querySelector("output").textContent = event.data;
</script>""".encode()
ACCEPT_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            self.answer_one_message(key)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(PAGE))
        self.end_headers()
        self.wfile.write(PAGE)

    def answer_one_message(self, key):
        digest = hashlib.sha1((key + ACCEPT_SUFFIX).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        size = self.rfile.read(2)[1] & 0x7F
        mask = self.rfile.read(4)
        heard = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
        answer = b"heard " + heard
        self.wfile.write(bytes([0x81, len(answer)]) + answer)
        self.close_connection = True


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in HOST else socket.AF_INET


with Server((HOST, int(PORT)), Handler) as server:
    print("listening", flush=True)
    server.serve_forever()
