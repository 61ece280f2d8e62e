"""An editor that does as little as it can while the clock runs, and checks afterwards."""

import os
import re
import select
import selectors
import subprocess
import threading
import time
from contextlib import suppress

import msgspec

from tests.support import wait_until

PATIENCE_SECONDS = 60
READ_BYTES = 1 << 20
_STAMP = re.compile(rb"<(\d+)@([\d.]+)>")


class Failed(Exception):
    """A peer lost, changed or refused something."""


class Editor:
    """Starts a stdio command and opens a session. `spawn_seconds` is how long that took."""

    def __init__(self, argv, env, cwd):
        started = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # Linux shares the CPU out by session. In ours, 200 bridges would get one keeper's share.
        self.process = subprocess.Popen(argv, env=env, cwd=cwd, start_new_session=True, **pipes)
        self.output = self.process.stdout.fileno()
        self.open_session(cwd)
        self.spawn_seconds = time.perf_counter() - started

    def open_session(self, cwd):
        self._last_id = 0
        try:
            self.call("initialize", {"protocolVersion": 1, "clientCapabilities": {}})
            self.session = self.call("session/new", {"cwd": str(cwd), "mcpServers": []})[
                "sessionId"
            ]
        except Failed:
            self.close()
            raise

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def read(self, size):
        """Once `output` is readable: what has come, or None at the end."""
        return os.read(self.output, size) or None

    def send(self, method, params, *, request=True):
        self._last_id += request
        message = {"jsonrpc": "2.0", **({"id": self._last_id} if request else {})}
        data = msgspec.json.encode(message | {"method": method, "params": params}) + b"\n"
        self._sent_at = time.perf_counter()
        try:
            self.write(data)
        except BrokenPipeError:
            raise Failed("it stopped reading") from None

    def call(self, method, params):
        """Return the result. Sets `seconds`, and `received`: all that came, the reply included."""
        self.send(method, params)
        blocks = []
        while True:
            if not select.select([self.output], [], [], PATIENCE_SECONDS)[0]:
                raise Failed(f"no reply to {method}")
            blocks.append(self.read(READ_BYTES))
            now = time.perf_counter()
            if blocks[-1] is None:
                raise Failed(f"it ended during {method}")
            if method == "session/new":  # a list of commands may follow its reply
                reply = any_reply(b"".join(blocks))
            else:
                reply = last_reply(b"".join(block[-4096:] for block in blocks[-2:]))
            if reply:
                break
        self.seconds, self.received = now - self._sent_at, b"".join(blocks)
        if "result" not in reply or reply["id"] != self._last_id:
            raise Failed(f"{method}: {reply.get('error', reply)}")
        return reply["result"]

    def prompt_params(self, text, *blocks):
        return {"sessionId": self.session, "prompt": [{"type": "text", "text": text}, *blocks]}

    def prompt(self, text, *blocks):
        """Run a turn, and return the agent's report."""
        return self.call("session/prompt", self.prompt_params(text, *blocks))["_meta"]["report"]

    def chunks(self):
        """The texts that the agent streamed during the last call."""
        messages = msgspec.json.Decoder().decode_lines(self.received)[:-1]
        return [message["params"]["update"]["content"]["text"] for message in messages]

    def close(self):
        with suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def last_reply(data):
    last = data[data.rfind(b"\n", 0, -1) + 1 :]
    if last.endswith(b"\n") and (b'"result"' in last or b'"error"' in last):
        return msgspec.json.decode(last)
    return None


def any_reply(data):
    messages = msgspec.json.Decoder().decode_lines(data.rpartition(b"\n")[0])
    return next((message for message in messages if "method" not in message), None)


class Streams:
    """Keeps a paced turn running in each editor, and notes when every chunk arrives."""

    def __init__(self, editors, hertz):
        self._editors = editors
        self._chunks = {editor: [] for editor in editors}  # (number, written at, arrived at)
        self._replies = {}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        for editor in editors:
            editor.send("session/prompt", editor.prompt_params(f"paced {hertz}"))
        self.seconds_to_flow(time.monotonic())

    def seconds_to_flow(self, since):
        """How long after `since` the last editor got a chunk that was written after `since`."""
        every = self._chunks.values()
        try:
            wait_until(lambda: all(c and c[-1][1] > since for c in every), timeout=PATIENCE_SECONDS)
        except AssertionError:
            raise Failed(f"a link carried nothing for {PATIENCE_SECONDS} s") from None
        return max(next(got for _, sent, got in c if sent > since) for c in every) - since

    def finish(self, since=0):
        """End the turns, check each chunk came once, and return the delays of those `since`."""
        for editor in self._editors:
            editor.send("session/cancel", {"sessionId": editor.session}, request=False)
        self._reader.join(PATIENCE_SECONDS)
        for editor, chunks in self._chunks.items():
            reply = self._replies.get(editor) or {}
            if "result" not in reply:
                raise Failed(f"a turn did not end well: {reply}")
            written = reply["result"]["_meta"]["report"]
            if [number for number, _, _ in chunks] != list(range(written)):
                raise Failed(f"{written} chunks were written, and {len(chunks)} came")
        return [got - sent for c in self._chunks.values() for _, sent, got in c if sent > since]

    def _read(self):
        partial = dict.fromkeys(self._editors, b"")
        with selectors.DefaultSelector() as selector:
            for editor in self._editors:
                selector.register(editor.output, selectors.EVENT_READ, editor)
            while selector.get_map():
                for key, _ in selector.select():
                    editor, data, now = key.data, key.data.read(1 << 16), time.monotonic()
                    whole, _, partial[editor] = (partial[editor] + (data or b"")).rpartition(b"\n")
                    stamps = _STAMP.findall(whole)
                    self._chunks[editor] += [(int(n), float(at), now) for n, at in stamps]
                    if (reply := last_reply(whole + b"\n")) or data is None:
                        self._replies[editor] = reply
                        selector.unregister(key.fd)
