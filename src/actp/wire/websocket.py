"""WebSocket framing (RFC 6455), without extensions and without I/O.

It is ours, where a library would do, for three reasons: importing the lightest library takes a
third of the bridge's start; a part of a frame must count as a sign of life; and many messages must
go out in one write.
"""

import struct
from functools import cache

from actp.wire.lines import PartialFrame

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
NORMAL, GOING_AWAY, PROTOCOL_ERROR, TOO_BIG, INTERNAL_ERROR = 1000, 1001, 1002, 1009, 1011
POLICY_VIOLATION = 1008
MAX_CONTROL_BYTES = 125
NO_MASK = bytes(4)
_WHOLE_MESSAGES = 0x80 | TEXT, 0x80 | BINARY  # their first byte
_SHORT, _MEDIUM, _LONG = (struct.Struct(head).pack for head in ("BB", "!BBH", "!BBQ"))

Frame = tuple[int, bytes]  # opcode and payload


class Violation(Exception):
    """The other end broke the protocol. Close the socket with `code`, and read no more."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


@cache
def _xor_table(key: int) -> bytes:
    return (int.from_bytes(bytes(range(256))) ^ int.from_bytes(bytes([key]) * 256)).to_bytes(256)


def _unmask(payload: bytes, key: bytes) -> bytes:
    """Every fourth byte shares one of the key's, so four table look-ups do it all in C."""
    data = bytearray(payload)
    for lane in range(4):
        data[lane::4] = data[lane::4].translate(_xor_table(key[lane]))
    return bytes(data)


def encode(frames: list[Frame], *, masked: bool = False) -> bytes:
    """Clients must mask what they send. Our key is zero, which costs nothing: masks protect proxies
    from scripts in browsers, which could choose bytes that look like HTTP."""
    parts: list[bytes] = []
    flag, key = (0x80, NO_MASK) if masked else (0, b"")
    for opcode, payload in frames:
        size = len(payload)
        if size < 126:
            head = _SHORT(0x80 | opcode, flag | size)
        elif size < 1 << 16:
            head = _MEDIUM(0x80 | opcode, flag | 126, size)
        else:
            head = _LONG(0x80 | opcode, flag | 127, size)
        parts += head, key, payload
    return b"".join(parts)


def close(code: int, reason: str = "") -> Frame:
    fitting = reason.encode(errors="replace")[: MAX_CONTROL_BYTES - 2].decode(errors="ignore")
    return CLOSE, code.to_bytes(2) + fitting.encode()


def as_text(data: bytes) -> bytes:
    """Valid UTF-8, as a text frame must be; bad bytes read as JavaScript would read them."""
    return data if data.isascii() else data.decode(errors="replace").encode()


class Reader:
    """Turns received bytes into whole messages and control frames."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = PartialFrame()
        self._opcode = 0  # of the fragmented message under way
        self._fragments = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        """Raises Violation."""
        if self._partial.missing:
            data = self._partial.complete(data)
        frames: list[Frame] = []
        at, end = 0, len(data)
        while at < end:
            # In a header that is cut short, what is missing reads as 0 and `start` passes `end`.
            second = data[at + 1] if at + 1 < end else 0
            size, start = second & 0x7F, at + 2
            if size >= 126:
                start += 2 if size == 126 else 8
                size = int.from_bytes(data[at + 2 : start]) if start <= end else 0
            if size + len(self._fragments) > self._limit:
                raise Violation(f"a message is over the limit of {self._limit >> 20} MiB", TOO_BIG)
            key = NO_MASK
            if second & 0x80:
                key, start = data[start : start + 4], start + 4
            if start + size > end:
                self._partial.keep(data[at:], start + size - at)
                break
            first, at = data[at], start + size
            payload = data[start:at] if key == NO_MASK else _unmask(data[start:at], key)
            if first in _WHOLE_MESSAGES and not self._opcode:
                frames.append((first & 0x7F, payload))
            else:
                frames += self._control_or_fragment(first, payload)
        return frames

    def _control_or_fragment(self, first: int, payload: bytes) -> list[Frame]:
        final, opcode = first & 0x80, first & 0x7F
        if opcode in (CLOSE, PING, PONG) and final and len(payload) <= MAX_CONTROL_BYTES:
            return [(opcode, payload)]
        if opcode not in ((0,) if self._opcode else (TEXT, BINARY)):
            raise Violation(f"unexpected WebSocket frame {first:#x}")
        self._opcode |= opcode
        self._fragments += payload
        if not final:
            return []
        message = self._opcode, bytes(self._fragments)
        self._opcode, self._fragments = 0, bytearray()
        return [message]
