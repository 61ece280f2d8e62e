"""A link's WebSocket in memory, between a real `BridgeState` and a real `LinkPort`."""

import asyncio
from collections import deque

from actp.wire import websocket


class MemorySocket:
    """The `FrameSocket` of a `LinkPort`. Frames wait in `up` and `down` until they are carried."""

    def __init__(self, bridge, clock):
        self.bridge = bridge
        self.clock = clock
        self.up = deque()  # from the bridge
        self.down = deque()  # from the server
        self.closed_with = None  # the server's close code
        self.paused = False
        self.heard_at = clock()
        self.drained = asyncio.Event()
        self.drained.set()
        self.on_frames = lambda frames: None
        self.on_drained = lambda: None

    # The port's side

    def send(self, frames):
        if self.closed_with is None:
            self.down += frames

    def close(self, code, reason=""):
        self.closed_with = self.closed_with or code

    def pause(self, paused):
        self.paused = paused

    # The test's side

    def finish_handshake(self, codec, port):
        """Raises ActpError, as `BridgeState.connected` does."""
        headers = {name.lower(): value for name, value in port.response_headers.items()}
        self.bridge.connected(headers | {"sec-websocket-protocol": codec.name}, self.clock())

    def carry_up(self, most=None):
        """Gives the server what the bridge has written, or the first `most` frames of it."""
        self.up += self.bridge.take_frames(self.clock())
        if self.closed_with is None and not self.paused and (frames := _take(self.up, most)):
            self.heard_at = self.clock()
            self.on_frames(frames)

    def carry_down(self, most=None):
        """Gives the bridge what the server has written. Returns the lines for the client."""
        now = self.clock()
        if frames := _take(self.down, most):
            self.bridge.frames_received(frames, now)
            self.bridge.delivered(now)
        if self.closed_with is not None and not self.down:
            normally = self.closed_with == websocket.NORMAL
            self.bridge.socket_lost("the server closed it", now, closed_normally=normally)
        return self.bridge.take_lines()


def _take(frames, most):
    count = len(frames) if most is None else min(most, len(frames))
    return [frames.popleft() for _ in range(count)]
