"""A channel on one WebSocket: reads its frames, and decides which to write.

Both ends of a link run this. It does no I/O and reads no clock.
"""

from actp.wire import codecs
from actp.wire.channel import Batch, Channel
from actp.wire.jsontext import Json
from actp.wire.websocket import Frame

TICK_SECONDS = 0.5  # between calls of `queue_heartbeat`; acks are due within a second
LONG_UPLOAD_BYTES = 64 << 10
MAX_UNSENT_CONTROLS = 1000  # for an end that pings and never reads


class LinkProtocol:
    """Lasts as long as one socket. The channel outlives it."""

    def __init__(self, channel: Channel, codec: codecs.Codec, their_ack: int, now: float) -> None:
        self.channel = channel
        self.codec = codec
        self._wrote_at = now
        self._controls: list[Frame] = []
        channel.rewind(their_ack)
        channel.ack_after_batches = codec.ack_after_batches

    def receive(self, frames: list[Frame], now: float = 0.0) -> tuple[bytes, list[Json]]:
        """Returns the new lines and the control messages in `frames`.

        Raises Gap or Violation with none of the lines accepted, so that resuming brings them again.
        """
        batches: list[Batch] = []
        controls: list[Json] = []
        for opcode, payload in frames:
            ack, content = self.codec.decode(opcode, payload)
            self.channel.acknowledge(ack)
            if isinstance(content, Batch):
                batches.append(content)
            elif content:
                self._take_control(content, controls)
        return self.channel.accept(*batches), controls

    def _take_control(self, control: Json, for_owner: list[Json]) -> None:
        if control.get("t") == "ping":
            self.queue_control("pong")
            del self._controls[MAX_UNSENT_CONTROLS:]
        elif control.get("t") not in ("ack", "pong"):
            for_owner.append(control)

    @property
    def wants_flush(self) -> bool:
        """Whether something should be written now, though no line was queued and no ack is due."""
        return False

    @property
    def all_sent(self) -> bool:
        return self.channel.sent == self.channel.queued

    @property
    def held_bytes(self) -> int:
        """Of lines that were taken from the channel, and wait for room."""
        return 0

    def release(self) -> None:
        """A client calls this when the socket is lost. Lines that were held go back."""

    def queue_control(self, kind: str, **fields: object) -> None:
        """A control message has no number, so it is lost with the socket."""
        self._controls.append(codecs.control(kind, **fields))

    def queue_heartbeat(self, now: float) -> None:
        """Queues an ack if one is owed, or if nothing has been written for a while."""
        idle = now - self._wrote_at >= self.codec.heartbeat_seconds
        if (idle or self.channel.owes_ack()) and not self._controls:
            self._controls.append(self._ack_frame())

    def outgoing(self, now: float) -> list[Frame]:
        """Takes the frames to write: control messages, then the lines that the window allows."""
        frames = self._controls
        self._controls = []
        frames += self._data_frames(now)
        if self.channel.ack_due:
            frames.append(self._ack_frame())
        if frames:
            self._wrote_at = now
        return frames

    def _data_frames(self, now: float) -> list[Frame]:
        channel = self.channel
        codec = self.codec
        frames: list[Frame] = []
        while channel.sent < channel.queued and (batch := channel.take(codec.window_lines)):
            frames += codec.encode(batch, channel.ack())
        return frames

    @property
    def pong_may_lag(self) -> bool:
        """On actp.v1 a ping can wait behind our own long upload, with 10 s between heartbeats."""
        return type(self.codec) is codecs.Codec and self.channel.flight_bytes > LONG_UPLOAD_BYTES

    def _ack_frame(self) -> Frame:
        ack = self.channel.ack()
        return codecs.control("ack", ack=ack) if ack else codecs.control("ack")
