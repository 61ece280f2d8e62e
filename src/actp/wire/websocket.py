"""WebSocket framing (RFC 6455), without extensions and without I/O.

It is ours, where a library would do, for three reasons: importing the lightest library takes a
third of the bridge's start; a part of a frame must count as a sign of life; and many messages must
go out in one write.
"""

import struct
from functools import cache

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
NORMAL, GOING_AWAY, PROTOCOL_ERROR, TOO_BIG, INTERNAL_ERROR = 1000, 1001, 1002, 1009, 1011
POLICY_VIOLATION = 1008
MAX_CONTROL_BYTES = 125
NO_MASK = bytes(4)

Frame = tuple[int, bytes]  # opcode and payload


class Violation(Exception):
    """The other end broke the protocol. Close the socket with `code`, and read no more."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


@cache
def _xor_table(key: int) -> bytes:
    return (int.from_bytes(bytes(range(256))) ^ int.from_bytes(bytes([key]) * 256)).to_bytes(256)


def _unmask(data: bytearray, key: bytearray) -> bytes:
    for lane in range(4):
        data[lane::4] = data[lane::4].translate(_xor_table(key[lane]))
    return bytes(data)


def encode(frames: list[Frame], *, masked: bool = False) -> bytes:
    """Clients must mask what they send. Our key is zero, which costs nothing: masks protect proxies
    from scripts in browsers, which could choose bytes that look like HTTP."""
    parts: list[bytes] = []
    flag = 0x80 if masked else 0
    for opcode, payload in frames:
        size = len(payload)
        if size < 126:
            parts.append(struct.pack("BB", 0x80 | opcode, flag | size))
        elif size < 1 << 16:
            parts.append(struct.pack("!BBH", 0x80 | opcode, flag | 126, size))
        else:
            parts.append(struct.pack("!BBQ", 0x80 | opcode, flag | 127, size))
        if masked:
            parts.append(NO_MASK)
        parts.append(payload)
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
        self._buffer = bytearray()
        self._opcode = 0  # of the fragmented message under way
        self._fragments = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        """Raises Violation."""
        self._buffer += data
        frames = []
        while self._buffer and (found := self._next()):
            first, payload = found
            final, opcode = first & 0x80, first & 0x7F
            if opcode in (CLOSE, PING, PONG) and final and len(payload) <= MAX_CONTROL_BYTES:
                frames.append((opcode, payload))
            elif opcode not in ((0,) if self._opcode else (TEXT, BINARY)):
                raise Violation(f"unexpected WebSocket frame {first:#x}")
            elif final and opcode:
                frames.append((opcode, payload))
            else:
                self._opcode |= opcode
                self._fragments += payload
                if final:
                    frames.append((self._opcode, bytes(self._fragments)))
                    self._opcode, self._fragments = 0, bytearray()
        return frames

    def _next(self) -> tuple[int, bytes] | None:
        buffer = self._buffer
        if len(buffer) < 2:
            return None
        size, start = buffer[1] & 0x7F, 2
        if size >= 126:
            start = 4 if size == 126 else 10
            size = int.from_bytes(buffer[2:start])
        if size + len(self._fragments) > self._limit:
            raise Violation(f"a message is over the limit of {self._limit >> 20} MiB", TOO_BIG)
        key = buffer[start : start + 4 * (buffer[1] >> 7)]
        start += 4 * (buffer[1] >> 7)
        if len(buffer) < start + size:
            return None
        first, end = buffer[0], start + size
        plain = not any(key)
        payload = bytes(memoryview(buffer)[start:end]) if plain else _unmask(buffer[start:end], key)
        del buffer[:end]
        return first, payload
