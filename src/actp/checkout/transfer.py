"""Messages on a stream: four bytes of length, big-endian, then JSON. A pack may follow one."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from actp.checkout.records import Failure, Offset, Reply, Request, Unknown, Upload
from actp.checkout.store import to_json
from actp.errors import ActpError, StreamReset

MESSAGE_BYTES = 8 << 20
PIECE_BYTES = 256 << 10
INLINE_BYTES = 256 << 10  # a larger pack is an upload, which costs round trips but can resume

Message = Upload | Offset | Request | Reply | Unknown | Failure
Progress = Callable[[int, int], None]  # bytes so far, and in all


class Declined(ActpError):
    """The server has said why it will not go on."""


class Stream(Protocol):
    def read(self, most: int, /) -> bytes: ...

    def write(self, data: bytes, /) -> object: ...


def send(stream: Stream, message: Message, pack: Path | None = None) -> None:
    body = to_json(message)
    head = len(body).to_bytes(4, "big") + body
    if pack and pack.stat().st_size <= INLINE_BYTES:
        stream.write(head + pack.read_bytes())
        return
    stream.write(head)
    if pack:
        send_file(stream, pack)


def send_file(
    stream: Stream, path: Path, offset: int = 0, progress: Progress | None = None
) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(offset)
        while piece := file.read(PIECE_BYTES):
            stream.write(piece)
            if progress:
                progress(file.tell(), size)


def receive(stream: Stream) -> Message | None:
    """None if the stream has ended between messages."""
    if not (first := stream.read(4)):
        return None
    size = int.from_bytes(first + read_exactly(stream, 4 - len(first)), "big")
    if size > MESSAGE_BYTES:
        raise ActpError("The other side sent a message that is too large.")
    body = read_exactly(stream, size)
    try:
        message: Message = msgspec.convert(json.loads(body), Message)
    except (ValueError, RecursionError) as error:
        raise ActpError(f"The other side sent a message that cannot be read: {error}") from None
    return message


def answer(stream: Stream) -> Message:
    message = receive(stream)
    if message is None:
        raise _ended()
    if isinstance(message, Failure):
        raise Declined(f"On the server: {message.message[:2000]}")
    return message


def read_exactly(stream: Stream, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        data += _read_some(stream, size - len(data))
    return bytes(data)


def receive_file(stream: Stream, path: Path, size: int, offset: int = 0) -> None:
    """Keeps what arrives before a drop. Two streams may write the same bytes to one file."""
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        while size:
            piece = _read_some(stream, size)
            file.write(piece)
            size -= len(piece)


def _read_some(stream: Stream, most: int) -> bytes:
    if not (data := stream.read(min(most, PIECE_BYTES))):
        raise _ended()
    return data


def _ended() -> StreamReset:
    return StreamReset("closed", "The connection ended while files were being sent.")
