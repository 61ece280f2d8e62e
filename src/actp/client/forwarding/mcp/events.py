"""Reads server-sent events."""

from collections.abc import Iterator
from http.client import HTTPResponse

from actp.wire.lines import MAX_MESSAGE_BYTES


def read_events(response: HTTPResponse) -> Iterator[tuple[bytes, bytes]]:
    """Yields each event's type and data, with spaces between its lines. Raises OSError."""
    kind = b"message"
    data = bytearray()
    while line := response.readline(MAX_MESSAGE_BYTES):
        field, _, content = line.rstrip(b"\r\n").partition(b":")
        if field == b"event":
            kind = content.strip()
        elif field == b"data":
            data += content + b" "
            if len(data) > MAX_MESSAGE_BYTES:
                raise OSError("an event is too long")
        elif not line.strip():
            if data.strip():
                yield kind, bytes(data.strip())
            kind = b"message"
            data.clear()
