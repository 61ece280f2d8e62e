"""Real `actp peer` nodes on loopback, and a stand-in for the original relay."""

import json
import subprocess
import threading
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from actp import RelayClient

from .programs import ACTP, Process, clean_environment, run_actp
from .server import http, reserve_port
from .waiting import PATIENCE_SECONDS, wait_until


class Node(Process):
    """Its ports never change. `client` is its RelayClient."""

    def __init__(self, home, name, *flags, env=None, command=ACTP):
        self.name, self.flags, self.command = name, [*map(str, flags)], command
        self.env = clean_environment(home, **env or {})
        self._log = home / f"{name}.log"
        (ws_holder, self.ws_port), (holder, self.http_port) = reserve_port(), reserve_port()
        self._holders = ws_holder, holder
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.client = RelayClient(self.url, PATIENCE_SECONDS, token=self.env.get("ACTP_PEER_TOKEN"))

    def start(self):
        ports = ["--http-port", str(self.http_port), "--ws-port", str(self.ws_port)]
        argv = [*self.command, "peer", "--name", self.name, *ports, "--ws-host", "127.0.0.1"]
        with open(self._log, "ab") as log:
            self.process = subprocess.Popen(
                [*argv, *self.flags], env=self.env, stdout=subprocess.PIPE, stderr=log, text=True
            )
        with self.process.stdout as output:
            self.greeting = "".join(output.readline() for _ in range(3))
        assert "Your link: " in self.greeting, self.log()
        self.link = self.greeting.partition("Your link: ")[2].split()[0]
        return self

    def close(self):
        self.client.close()
        try:
            if self.running():
                assert self.stop() == 0
        finally:
            if self.process:
                self.process.kill()
            for holder in self._holders:
                holder.close()
        assert "Traceback" not in self.log(), self.log()

    def call(self, path, body=None, method=None, headers=None):
        """The status and the JSON. A body, in bytes or to be encoded, makes it a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        method = method or ("GET" if body is None else "POST")
        headers = {"Accept": "*/*"} | (headers or {})  # as curl sends
        response = http(method, self.url + path, None, headers, data)
        return response.status, response.json()

    def actp(self, *args, **options):
        return run_actp("peer", *args, "--name", self.name, env=self.env, **options)

    def take(self, count=1):
        """Wait for that many messages."""
        messages = self.client.recv(PATIENCE_SECONDS)
        return [next(messages) for _ in range(count)]

    def texts(self, count=1):
        return [message.text for message in self.take(count)]

    def wait_for(self, peer_id="peer_001", **fields):
        def matches():
            found = [peer for peer in self.client.peers() if peer["id"] == peer_id]
            return found and fields.items() <= found[0].items()

        wait_until(matches, f"{peer_id} to have {fields}")


class OriginalRelay:
    """The original's peer protocol: a card, then frames, with no acks and no TLS.

    `frames` holds what it received, less repeated ids. Like the original it hangs up on a binary
    frame, or one over 1 MiB.
    """

    token = "tok_0123456789abcdef"

    def __init__(self, name="Original", *, sends_card=True):
        self.name, self.sends_card = name, sends_card
        self.frames = []
        self.socket = self._server = None

    def listen(self):
        self._server = serve(self._host, "127.0.0.1", 0)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.port = self._server.socket.getsockname()[1]
        return f"acp://127.0.0.1:{self.port}/{self.token}"

    def join(self, link):
        def run():
            with connect(link.replace("acp://", "ws://"), proxy=None) as socket:
                self._talk(socket)

        self.socket = None
        threading.Thread(target=run, daemon=True).start()
        wait_until(lambda: self.socket, "the stand-in to connect")

    def _host(self, socket):
        if socket.request.path == f"/{self.token}":
            return self._talk(socket)
        return socket.send(json.dumps({"type": "error", "code": "invalid_token"}))

    def _talk(self, socket):
        with suppress(ConnectionClosed):
            if self.sends_card:
                card = {"name": self.name, "capabilities": {"streaming": True}}
                socket.send(json.dumps({"type": "acp.agent_card", "card": card}))
        self.socket = socket
        with suppress(ConnectionClosed):
            for data in socket:
                if isinstance(data, bytes):
                    self.frames.append({"type": "binary"})
                    return socket.close(1011)
                frame = json.loads(data)
                seen = [old.get("message_id") for old in self.frames[-2000:]]
                if frame.get("message_id", "") not in seen:
                    self.frames.append(frame)
        return None

    def send(self, type="acp.message", **fields):
        self.send_text(json.dumps({"type": type, "from": self.name, **fields}))

    def send_text(self, text):
        wait_until(lambda: self.socket, "the stand-in's socket").send(text)

    def received(self, type="acp.message", count=1):
        def found():
            frames = [frame for frame in self.frames if frame["type"] == type]
            return len(frames) >= count and frames

        return wait_until(found, f"{count} of {type}")

    def close(self):
        if self.socket:
            self.socket.close()
        if self._server:
            self._server.shutdown()
