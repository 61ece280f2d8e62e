"""Two ends of a link on a path of 300 ms and 1 Mbit/s, in simulated time. The path's buffers have
no limit, so whatever a sender writes too early stays in the way."""

import json
from collections import deque

from actp.wire import codecs, lines
from actp.wire.channel import Channel
from actp.wire.connection import TICK_SECONDS
from actp.wire.multiplexed import LinkEnd, MultiplexedProtocol
from actp.wire.pieces import PROGRESS_HEADER, read_progress

BYTES_A_SECOND = 125_000
ONE_WAY_SECONDS = 0.15
STEP_SECONDS = 0.01
CONNECT_SECONDS = 0.6


class End:
    def __init__(self, dials):
        self.channel = Channel()
        self.memory = LinkEnd(dials=dials)
        self.messages = []  # that it has received
        self.written = 0

    def send(self, **message):
        self.channel.queue(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def attach(self, ack, headers, now):
        theirs = read_progress(headers.get(PROGRESS_HEADER, ""))
        codec = codecs.StreamsCodec()
        self.protocol = MultiplexedProtocol(self.channel, codec, ack, now, self.memory, theirs)
        self.on_the_way = deque()
        self.path_free_at = now

    def write(self, now):
        for frame in self.protocol.outgoing(now):
            self.written += len(frame[1])
            self.path_free_at = max(self.path_free_at, now) + len(frame[1]) / BYTES_A_SECOND
            self.on_the_way.append((self.path_free_at + ONE_WAY_SECONDS, frame))

    def read(self, sender, now):
        while sender.on_the_way and sender.on_the_way[0][0] <= now:
            data, _ = self.protocol.receive([sender.on_the_way.popleft()[1]], now)
            if self.memory.dials:  # as the bridge does
                self.memory.lanes.note_received(data)
            self.messages += map(json.loads, lines.split(data))
            self.channel.settle()


class SlowPath:
    def __init__(self):
        self.now = 0.0
        self.client = End(dials=True)
        self.server = End(dials=False)
        self.each_step = lambda: None
        self._tick_at = 0.0
        self._connect()

    def _connect(self):
        client, server = self.client, self.server
        client.attach(server.channel.ack(), server.memory.progress().header(), self.now)
        server.attach(client.channel.ack(), client.memory.progress().header(), self.now)

    def cut(self, *, restart=False):
        """With `restart`, the server keeps only its channel, as the journal does."""
        self.client.protocol.release()
        if restart:
            self.server.memory = LinkEnd(dials=False)
        self.now += CONNECT_SECONDS
        self._connect()

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true in that time."""
        deadline = self.now + seconds
        while self.now < deadline and not until():
            self.now += STEP_SECONDS
            self.each_step()
            ticks = self.now >= self._tick_at
            if ticks:
                self._tick_at = self.now + TICK_SECONDS
            for end, other in ((self.client, self.server), (self.server, self.client)):
                end.read(other, self.now)
                if ticks:
                    end.protocol.queue_heartbeat(self.now)
                end.write(self.now)
        return until()
