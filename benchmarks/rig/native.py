"""An editor that holds its own link, with the bridge's wire and no process of its own.

Many of these load the server as bridges on other machines would, and leave it the processors.
"""

import threading
import time

from actp.client.target import Target
from actp.net import http_client
from actp.wire import codecs, websocket
from actp.wire.channel import Channel
from actp.wire.connection import TICK_SECONDS, LinkProtocol

from .client import Editor


class NativeEditor(Editor):
    def __init__(self, server):
        codec, target = codecs.BatchCodec(), Target("bench", server.url, server.token)
        headers = {
            "Host": target.host_header,
            "Authorization": f"Bearer {target.token}",
            "Sec-WebSocket-Protocol": codec.name,
        }
        path = "/actp/v1/agents/bench/link"
        self._socket, _, early = http_client.upgrade(target.dialler(), path, headers, 60)
        self._socket.setblocking(True)
        self._reader = websocket.Reader(codecs.MAX_FRAME_BYTES)
        self._protocol = LinkProtocol(Channel(), codec, 0, time.monotonic())
        self._protocol.receive(self._reader.feed(early))
        self._lock, self._ticked_at = threading.Lock(), 0.0
        self.output = self._socket.fileno()
        self.open_session(server.workspace)

    def write(self, data):
        with self._lock:
            self._protocol.channel.queue(data)
            self._flush()

    def read(self, size):
        if not (data := self._socket.recv(size)):
            return None
        with self._lock:
            lines, _ = self._protocol.receive(self._reader.feed(data))
            self._protocol.channel.settle()
            if (now := time.monotonic()) >= self._ticked_at + TICK_SECONDS:
                self._ticked_at = now
                self._protocol.queue_heartbeat(now)
                self._flush()
        return lines

    def _flush(self):
        frames = self._protocol.outgoing(time.monotonic())
        self._socket.sendall(websocket.encode(frames, masked=True))

    def close(self):
        self._socket.close()
