"""Two AHP clients: VS Code's own, in Node, and a bare one that sends whatever it is given."""

import base64
import itertools
import json
import os
import socket
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from actp.wire import websocket

from .programs import TOOLS, need
from .waiting import PATIENCE_SECONDS, wait_until

ROOT = "ahp-root://"
PACKAGE = TOOLS / "npm/vscode/node_modules/@codingame/monaco-vscode-api"


def chat_of(session):
    return "ahp-chat://default/" + base64.urlsafe_b64encode(session.encode()).decode().rstrip("=")


def turn_started(text, turn=None, **more):
    return {
        "type": "chat/turnStarted",
        "turnId": turn or str(uuid.uuid4()),
        "startedAt": datetime.now(UTC).isoformat(),
        "message": {"text": text, "origin": {"kind": "user"}, **more},
    }


def said(turn, kind="markdown"):
    return "".join(part["content"] for part in turn["responseParts"] if part["kind"] == kind)


def tool_calls(turn):
    return [part["toolCall"] for part in turn["responseParts"] if part["kind"] == "toolCall"]


class Bare:
    """`heard` holds every message that has been read. It reads only while it waits."""

    def __init__(self, server, token=None, port=None):
        self.heard = []
        self.close_code = None
        self._ids = itertools.count(1)
        self._reader = websocket.Reader(1 << 30)
        self._socket = socket.create_connection(
            ("127.0.0.1", port or server.port), PATIENCE_SECONDS
        )
        self._socket.sendall(
            "GET /ahp HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n"
            f"Sec-WebSocket-Version: 13\r\n"
            f"Authorization: Bearer {token or server.token}\r\n\r\n".encode()
        )
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := self._socket.recv(1)):
            head += byte
        assert b" 101 " in head, head

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def write(self, *texts):
        self._socket.sendall(websocket.encode([(websocket.TEXT, t) for t in texts], masked=True))

    def send(self, method, channel=ROOT, id=None, **params):
        message = {"jsonrpc": "2.0", "method": method, "params": {"channel": channel, **params}}
        self.write(json.dumps(message | ({"id": id} if id else {})).encode())

    def read(self):
        """Take what has arrived. False once the socket is closed."""
        data = self._socket.recv(1 << 20)
        for opcode, payload in self._reader.feed(data):
            if opcode == websocket.TEXT:
                self.heard.append(json.loads(payload))
            elif opcode == websocket.PING:
                with suppress(OSError):
                    self._socket.sendall(websocket.encode([(websocket.PONG, payload)], masked=True))
            elif opcode == websocket.CLOSE:
                self.close_code = int.from_bytes(payload[:2])
        return bool(data) and self.close_code is None

    def wait_for(self, matches, start=0):
        for index in itertools.count(start):
            while index >= len(self.heard):
                assert self.read() or index < len(self.heard), f"closed with {self.close_code}"
            if matches(self.heard[index]):
                return self.heard[index]
        return None

    def wait_for_action(self, kind, start=0):
        matches = lambda m: m.get("method") == "action" and m["params"]["action"]["type"] == kind  # noqa: E731
        return self.wait_for(matches, start)["params"]

    def reply(self, method, channel=ROOT, **params):
        id, start = next(self._ids), len(self.heard)
        self.send(method, channel, id, **params)
        return self.wait_for(lambda message: message.get("id") == id, start)

    def request(self, method, channel=ROOT, **params):
        reply = self.reply(method, channel, **params)
        assert "result" in reply, reply
        return reply["result"]

    def error(self, method, channel=ROOT, **params):
        return self.reply(method, channel, **params)["error"]

    def initialize(self, **params):
        defaults = {"protocolVersions": ["1.0.0", "0.9.0"], "clientId": str(uuid.uuid4())}
        return self.request("initialize", **defaults | params)

    def snapshot(self, channel):
        return self.request("subscribe", channel)["snapshot"]["state"]

    def create(self, **params):
        """Make a session, subscribe to its chat, and return both URIs."""
        session = f"ahp-session:/{uuid.uuid4()}"
        self.request("createSession", session, **params)
        self.snapshot(chat_of(session))
        return session, chat_of(session)

    def dispatch(self, channel, action):
        """Return the echo or the rejection."""
        seq, start = next(self._ids), len(self.heard)
        self.send("dispatchAction", channel, clientSeq=seq, action=action)
        is_echo = lambda m: m.get("params", {}).get("origin", {}).get("clientSeq") == seq  # noqa: E731
        return self.wait_for(is_echo, start)["params"]

    def ask(self, chat, text, **more):
        """Run a turn to its end, and return it."""
        start = len(self.heard)
        assert "rejectionReason" not in (echo := self.dispatch(chat, turn_started(text, **more))), (
            echo
        )
        self.wait_for(lambda m: "duration" in m.get("params", {}).get("action", {}), start)
        return self.snapshot(chat)["turns"][-1]


class VsCode:
    """Connected, by `?tkn=`. Its methods are the `commands` of vscode_client.mjs."""

    def __init__(self, server, via=None):
        if not PACKAGE.exists():
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop("VS Code's AHP client is not installed: run `make tools`")
        self.server = server
        url = f"{(via or server).url.replace('http', 'ws')}/ahp?tkn={server.token}"
        script = Path(__file__).with_name("vscode_client.mjs")
        argv = [need("node"), str(script), str(PACKAGE), url, "vscode-editor-window"]
        self.node = server.client(argv)
        self.request = self.node.request
        self.default_directory = self.request("connect")

    def heard(self):
        return [message["params"] for message in self.node.received("heard")]

    def create(self, provider="test"):
        folders = [self.server.workspace.as_uri()]
        return Window(self, self.request("create", provider=provider, folders=folders))


class Window:
    """One session, open in VS Code."""

    def __init__(self, vscode, session):
        self.vscode, self.session = vscode, session
        self.chat = vscode.request("open", session=session)
        self.until(lambda chat: True)

    def look(self, channel=None):
        return self.vscode.request("state", channel=channel or self.chat)

    def until(self, condition):
        """Wait until no action is pending and `condition(chat state)` is true, and return that."""

        def met():
            seen = self.look()
            assert "error" not in seen, seen
            return "state" in seen and not seen["pending"] and condition(seen["state"])

        return wait_until(met, "a state of the chat")

    def dispatch(self, action, channel=None):
        self.vscode.request("dispatch", channel=channel or self.chat, action=action)

    def send(self, text, **more):
        self.dispatch(action := turn_started(text, **more))
        return action["turnId"]

    def ended(self, turn):
        return self.until(lambda chat: next((t for t in chat["turns"] if t["id"] == turn), None))

    def ask(self, text, **more):
        return self.ended(self.send(text, **more))

    def wait_for_text(self, text):
        self.until(lambda chat: "activeTurn" in chat and text in said(chat["activeTurn"]))

    def question(self):
        """The turn's id and the tool call that waits."""
        turn = self.until(lambda chat: chat["status"] == 24 and chat["activeTurn"])
        return turn["id"], next(
            c for c in tool_calls(turn) if c["status"] == "pending-confirmation"
        )

    def answer(self, approved, **more):
        turn, call = self.question()
        verdict = {"confirmed": "user-action"} if approved else {"reason": "denied"}
        action = {"type": "chat/toolCallConfirmed", "turnId": turn, "approved": approved}
        self.dispatch(action | {"toolCallId": call["toolCallId"]} | verdict | more)

    def cancel(self, turn):
        self.dispatch({"type": "chat/turnCancelled", "turnId": turn, "duration": 0})

    def check(self):
        """What VS Code computed equals a snapshot that a new client has built from nothing."""
        with Bare(self.vscode.server) as fresh:
            fresh.initialize()
            assert self.look()["state"] == fresh.snapshot(self.chat)
            # An agent may still rename its session.
            wait_until(lambda: self.look(self.session).get("state") == fresh.snapshot(self.session))
