"""`actp.streams.v1` on one WebSocket: messages and side streams take turns, at the path's pace."""

from actp.wire import codecs
from actp.wire.channel import Batch, Channel
from actp.wire.codecs import Receipt, Record
from actp.wire.connection import MAX_UNSENT_CONTROLS, LinkProtocol
from actp.wire.jsontext import Json
from actp.wire.pacing import RECEIPT_AFTER_BYTES, Pacer
from actp.wire.streams import Multiplexer
from actp.wire.websocket import BINARY, Frame


class MultiplexedProtocol(LinkProtocol):
    """Lasts as long as one socket. The channel and the streams outlive it."""

    def __init__(
        self,
        channel: Channel,
        codec: codecs.StreamsCodec,
        their_ack: int,
        now: float,
        streams: Multiplexer,
    ) -> None:
        super().__init__(channel, codec, their_ack, now)
        self._codec = codec
        self._streams = streams
        self._pacer = Pacer()
        self._received = 0  # bytes on this socket
        self._receipted = 0
        streams.channel.rewind(0)

    def receive(self, frames: list[Frame], now: float = 0.0) -> tuple[bytes, list[Json]]:
        batches: list[Batch] = []
        controls: list[Json] = []
        for opcode, payload in frames:
            ack, content = self._codec.decode_any(opcode, payload)
            self.channel.acknowledge(ack)
            if isinstance(content, Receipt):
                self._pacer.receipt(content.size, now)
                self._streams.channel.acknowledge(content.record)
                continue
            if opcode == BINARY:
                self._received += len(payload)
            if isinstance(content, Batch):
                batches.append(content)
            elif isinstance(content, Record):
                self._streams.receive(content.seq, content.data)
            elif content:
                self._take_control(content, controls)
        return self.channel.accept(*batches), controls

    @property
    def wants_flush(self) -> bool:
        return self._received - self._receipted >= RECEIPT_AFTER_BYTES

    @property
    def all_sent(self) -> bool:
        return super().all_sent and not self._streams.has_output

    def queue_heartbeat(self, now: float) -> None:
        super().queue_heartbeat(now)
        if self._received > self._receipted and len(self._controls) < MAX_UNSENT_CONTROLS:
            self._controls.append(self._receipt())

    def _receipt(self) -> Frame:
        self._receipted = self._received
        return self._codec.encode_receipt(Receipt(self._received, self._streams.channel.ack()))

    def _data_frames(self, now: float) -> list[Frame]:
        frames = [self._receipt()] if self.wants_flush else []
        pacer = self._pacer
        for frame in super()._data_frames(now):
            pacer.sent(len(frame[1]), now)
            frames.append(frame)
        while pacer.room > 0 and (record := self._streams.take(pacer.piece_bytes)):
            frame = self._codec.encode_record(Record(record.seq, record.data))
            pacer.sent(len(frame[1]), now)
            frames.append(frame)
        return frames
