"""A channel on one WebSocket: which frames to write, and when the other end has gone silent.

Both ends of a link run this. It does no I/O and reads no clock.
"""

from actp.wire import codecs
from actp.wire.channel import Batch, Channel
from actp.wire.jsontext import Json
from actp.wire.websocket import Frame

TICK_SECONDS = 0.5  # how often the owner calls `tick`; acks are due within a second
SILENCE_SECONDS = 25.0
PING_AFTER_SECONDS = 3.5  # while an answer is awaited, silence is questioned early
IMPATIENT_SILENCE_SECONDS = 8.0
LONG_UPLOAD_BYTES = 64 << 10
MAX_UNSENT_CONTROLS = 1000  # for an end that pings and never reads


class Connection:
    def __init__(self, channel: Channel, codec: codecs.Codec, their_ack: int, now: float) -> None:
        self.channel = channel
        self.codec = codec
        self.heard_at = now  # the owner moves this on every byte received
        self._wrote_at = now
        self._pinged_at: float | None = None
        self._controls: list[Frame] = []
        channel.rewind(their_ack)
        channel.ack_after_batches = codec.ack_after_batches

    def receive(self, frames: list[Frame]) -> tuple[bytes, list[Json]]:
        """The new lines and the control messages in `frames`.

        Raises Gap or Violation with none of the lines accepted, so that resuming brings them again.
        """
        parts: list[Batch] = []
        controls: list[Json] = []
        for opcode, payload in frames:
            ack, content = self.codec.decode(opcode, payload)
            self.channel.acknowledge(ack)
            if isinstance(content, Batch):
                parts.append(content)
            elif content and content.get("t") == "ping":
                self.tell("pong")
                del self._controls[MAX_UNSENT_CONTROLS:]
            elif content and content.get("t") not in ("ack", "pong"):
                controls.append(content)
        return self.channel.accept(*parts), controls

    def tell(self, kind: str, **fields: object) -> None:
        """Send a control message. It has no number, so it is lost with the socket."""
        self._controls.append(codecs.control(kind, **fields))

    def outgoing(self, now: float) -> list[Frame]:
        channel, codec = self.channel, self.codec
        frames, self._controls = self._controls, []
        while channel.sent < channel.queued and (batch := channel.take(codec.window_lines)):
            frames += codec.encode(batch, channel.ack())
        if channel.ack_due:
            frames.append(self._ack())
        if frames:
            self._wrote_at = now
        return frames

    def tick(self, now: float, *, impatient: bool = False) -> bool:
        """Queue what is due by the clock. False if the socket should be given up."""
        quiet = now - self._wrote_at >= self.codec.heartbeat_seconds
        if (quiet or self.channel.owes_ack()) and not self._controls:
            self._controls.append(self._ack())
        if self._pinged_at is not None and self.heard_at >= self._pinged_at:
            self._pinged_at = None
        if impatient and self._pinged_at is None and now - self.heard_at >= PING_AFTER_SECONDS:
            self._pinged_at = now
            self.tell("ping")
        # On actp.v1 a pong can wait behind our own long upload, with 10 s between heartbeats.
        uploading = (
            type(self.codec) is codecs.Codec and self.channel.flight_bytes > LONG_UPLOAD_BYTES
        )
        if self._pinged_at is not None and not uploading:
            return now - self._pinged_at < IMPATIENT_SILENCE_SECONDS - PING_AFTER_SECONDS
        return now - self.heard_at < SILENCE_SECONDS

    def _ack(self) -> Frame:
        ack = self.channel.ack()
        return codecs.control("ack", ack=ack) if ack else codecs.control("ack")
