"""Plain clients of ACP's web transport.

As a program, this joins its stdio to the WebSocket at argv[1], so that a Client can drive it. When
the server closes the socket, it prints `closed CODE REASON` on stderr.
"""

import http.client
import json
import os
import sys
import threading
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

PATIENCE_SECONDS = 30
INITIALIZE = {"protocolVersion": 1, "clientCapabilities": {}}


def socket_url(server, path):
    return server.url.replace("http", "ws", 1) + path


def open_socket(server, path, token=..., **options):
    token = server.token if token is ... else token
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return connect(socket_url(server, path), additional_headers=headers, **options)


def socket_client(server, path="/acp/test", token=None):
    """An initialized Client on a WebSocket. Killing it is an abrupt disconnect."""
    argv = [sys.executable, "-P", __file__, socket_url(server, path)]
    client = server.client(argv, {"TOKEN": token or server.token})
    client.initialize()
    return client


class Events:
    """An event stream. `last_id` is that of the last event read."""

    def __init__(self, port, path, headers):
        self._socket = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)
        self._socket.request("GET", path, headers={"Accept": "text/event-stream"} | headers)
        self._response = self._socket.getresponse()
        self.status, self.last_id = self._response.status, None

    def __iter__(self):
        for line in self._response:
            field, _, value = line.rstrip(b"\n").partition(b": ")
            if field == b"id":
                self.last_id = value.decode()
            elif field == b"data":
                yield json.loads(value)

    def until(self, matches):
        """The next messages, up to and with the first that `matches`."""
        found = []
        for message in self:
            found.append(message)
            if matches(message):
                return found
        raise AssertionError(f"the stream ended after {found[-3:]}")

    def until_reply(self):
        return self.until(lambda message: "method" not in message)

    def close(self):
        self._response.close()
        self._socket.close()


class HttpConnection:
    """An initialized connection of the Streamable HTTP profile."""

    def __init__(self, server, path="/acp/test"):
        self.server, self.path, self.headers = server, path, {}
        self.initialized = answer = self.post("initialize", **INITIALIZE)
        assert answer.json()["result"]["protocolVersion"] == 1
        self.headers = {"Acp-Connection-Id": answer.headers["Acp-Connection-Id"]}

    def post(self, method, /, **params):
        return self.send(id=method, method=method, params=params)

    def send(self, **message):
        headers = self.headers | {"Content-Type": "application/json"}
        body = json.dumps({"jsonrpc": "2.0", **message}, indent=1).encode()
        return self.server.http(self.path, "POST", headers=headers, body=body)

    def events(self, last_id=None, session=None, port=None):
        given = {"Last-Event-ID": last_id, "Acp-Session-Id": session}
        given |= self.headers | {"Authorization": f"Bearer {self.server.token}"}
        return Events(port or self.server.port, self.path, {k: v for k, v in given.items() if v})

    def new_session(self, events, cwd="actp://project"):
        assert self.post("session/new", cwd=cwd, mcpServers=[]).status == 202
        return events.until_reply()[-1]["result"]["sessionId"]

    def prompt(self, session, text):
        prompt = [{"type": "text", "text": text}]
        assert self.post("session/prompt", sessionId=session, prompt=prompt).status == 202


def main(url):
    def send_stdin():
        with suppress(ConnectionClosed):
            for line in open(0, encoding="utf-8"):  # noqa: SIM115
                socket.send(line)
        socket.close()

    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    with connect(url, additional_headers=headers, max_size=None) as socket:
        threading.Thread(target=send_stdin, daemon=True).start()
        try:
            while True:
                print(socket.recv(), flush=True)
        except ConnectionClosed as closed:
            code, reason = (closed.rcvd.code, closed.rcvd.reason) if closed.rcvd else (1006, "")
            print("closed", code, reason, file=sys.stderr, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
