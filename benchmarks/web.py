"""Through a plain WebSocket or HTTP client, beside acpremote expose and stdio-to-ws.

The client only collects bytes while the clock runs, and reads them afterwards.
"""

import base64
import http.client
import json
import os
import socket
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from actp.wire import websocket

from .rig import peers
from .rig.client import PATIENCE_SECONDS, READ_BYTES, Failed
from .rig.table import Goal, Table
from .stdio import CHUNKS, compare

ROUNDS = 3
OTHERS = {"acpremote expose": peers.acpremote_expose, "stdio-to-ws": peers.stdio_to_ws}


def run(quick):
    table = Table(*OTHERS, "actp")
    rounds, count = (1, CHUNKS // 10) if quick else (ROUNDS, CHUNKS)
    with ExitStack() as stack:
        endpoints = {}
        for name, start in OTHERS.items():
            try:
                endpoints[name] = WebSocket, *start(stack)
            except peers.Missing as reason:
                table.note(f"{name} is left out: {reason}")
        server = peers.actp_server(stack)
        ours = f"{server.url}/acp/bench?cwd=actp://project", server.token
        profiles = {"actp WebSocket": (WebSocket, *ours), "actp HTTP": (Http, *ours)}
        figures = compare(
            table, "to stream", endpoints | profiles, lambda e: throughput(count, *e), rounds
        )
    measured = [name for name in endpoints if not isinstance(figures[name], str)]
    best = max(measured, key=figures.get, default="a peer")
    for name in profiles:
        label = f"chunks a second, none lost ({name.removeprefix('actp ')})"
        table.add(label, figures | {"actp": figures[name]}, Goal(">=", 2, best))
    return table


def throughput(count, kind, url, token):
    with closing(kind(urlsplit(url), {"Authorization": f"Bearer {token}"})) as client:
        created = client.call("session/new", cwd="/", mcpServers=[])
        prompt = [{"type": "text", "text": f"flood {count}"}]
        session = created[-1]["result"]["sessionId"]
        messages = client.call("session/prompt", sessionId=session, prompt=prompt)
    numbers = [int(m["params"]["update"]["content"]["text"][:8]) for m in messages[:-1]]
    if numbers != list(range(count)):
        raise Failed(f"{len(numbers)} of {count} chunks came before the reply, or out of order")
    return count / client.seconds


INITIALIZE = {"protocolVersion": 1, "clientCapabilities": {}}


def request(method, params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


class Client:
    def call(self, method, **params):
        """All that came up to the reply, and the reply. Sets `seconds`."""
        blocks, started = [b""], time.perf_counter()
        self.send(request(method, params))
        while not self.has_reply(b"".join(block[-512:] for block in blocks[-2:])):
            blocks.append(self.read())
            if not blocks[-1]:
                raise Failed(f"it ended during {method}")
        self.seconds = time.perf_counter() - started
        return [json.loads(text) for text in self.texts(blocks)]

    def has_reply(self, tail):
        return (b'"result"' in tail or b'"error"' in tail) and tail.rstrip().endswith(b"}}")


class WebSocket(Client):
    def __init__(self, url, headers):
        self._socket = socket.create_connection((url.hostname, url.port), PATIENCE_SECONDS)
        headers |= {"Host": url.netloc, "Connection": "Upgrade", "Upgrade": "websocket"}
        key = base64.b64encode(os.urandom(16)).decode()
        headers |= {"Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": key}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket.sendall(f"GET {url.path}?{url.query} HTTP/1.1\r\n{head}\r\n".encode())
        answer = http.client.HTTPResponse(self._socket)
        with closing(answer):
            answer.begin()
        if answer.status != 101:
            raise Failed(f"the handshake got {answer.status}")
        self.call("initialize", **INITIALIZE)

    def send(self, data):
        self._socket.sendall(websocket.encode([(websocket.TEXT, data)], masked=True))

    def read(self):
        return self._socket.recv(READ_BYTES)

    def texts(self, blocks):
        reader = websocket.Reader(READ_BYTES)
        return [text for b in blocks for kind, text in reader.feed(b) if kind == websocket.TEXT]

    def close(self):
        self._socket.close()


class Http(Client):
    def __init__(self, url, headers):
        self._path, self._headers = f"{url.path}?{url.query}", headers
        self._posts, self._stream = (
            http.client.HTTPConnection(url.netloc, timeout=PATIENCE_SECONDS) for _ in range(2)
        )
        answer = self.send(request("initialize", INITIALIZE))
        headers["Acp-Connection-Id"] = answer.headers["Acp-Connection-Id"]
        self._stream.request("GET", self._path, headers=headers | {"Accept": "text/event-stream"})
        self._events = self._stream.getresponse()

    def send(self, data, method="POST"):
        headers = self._headers | {"Content-Type": "application/json"}
        self._posts.request(method, self._path, data, headers)
        answer = self._posts.getresponse()
        answer.read()
        return answer

    def read(self):
        return self._events.read1(READ_BYTES)

    def texts(self, blocks):
        return [line[6:] for line in b"".join(blocks).split(b"\n") if line.startswith(b"data: ")]

    def close(self):
        self.send(None, "DELETE")
        self._posts.close()
        self._stream.close()
