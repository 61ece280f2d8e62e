"""WebSocket framing (RFC 6455), without extensions and without I/O.

The protocol layers of `websockets` and `wsproto` would each add half as much again to the bridge's
start, so the framing is here. The tests compare it with that of `websockets`.
"""

import os
import struct
from collections.abc import Iterator

from actp.wire.lines import PartialFrame
from actp.wire.masking import KEY_BYTES, apply_mask

# Opcodes
CONTINUATION = 0
TEXT = 1
BINARY = 2
CLOSE = 8  # this one and those above it are control frames
PING = 9
PONG = 10

# Close codes
NORMAL = 1000
GOING_AWAY = 1001
PROTOCOL_ERROR = 1002
INVALID_DATA = 1007
POLICY_VIOLATION = 1008
TOO_BIG = 1009
INTERNAL_ERROR = 1011
_LEGAL_CLOSE_CODES = (range(1000, 1004), range(1007, 1015), range(3000, 5000))

MAX_CONTROL_BYTES = 125
CLOSE_CODE_BYTES = 2

# A frame's first byte is FINAL, three reserved bits and the opcode. Its second is MASKED and the
# payload's size, where the two highest sizes say that the real one follows.
_FINAL = 0x80
_MASKED = 0x80
_LOW_BITS = 0x7F
_SIZE_IN_2_BYTES = 126
_SIZE_IN_8_BYTES = 127
_WHOLE_BINARY = _FINAL | BINARY
_WHOLE_TEXT = _FINAL | TEXT
_pack_short = struct.Struct("BB").pack
_pack_medium = struct.Struct("!BBH").pack
_pack_long = struct.Struct("!BBQ").pack

Frame = tuple[int, bytes]  # opcode and payload


class Violation(Exception):
    """The other end broke the protocol. Close the socket with `code`, and read no more."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def encode(frames: list[Frame], *, masked: bool = False) -> bytes:
    """The bytes to write. The end that dialled must mask, and the other must not."""
    parts: list[bytes] = []
    flag = _MASKED if masked else 0
    for opcode, payload in frames:
        size = len(payload)
        if size < _SIZE_IN_2_BYTES:
            head = _pack_short(_FINAL | opcode, flag | size)
        elif size < 1 << 16:
            head = _pack_medium(_FINAL | opcode, flag | _SIZE_IN_2_BYTES, size)
        else:
            head = _pack_long(_FINAL | opcode, flag | _SIZE_IN_8_BYTES, size)
        if masked:
            key = os.urandom(KEY_BYTES)
            parts += (head, key, apply_mask(payload, key))
        else:
            parts += (head, payload)
    return b"".join(parts)


def encode_fragments(frame: Frame, size: int) -> Iterator[bytes]:
    """One message, unmasked, in fragments of `size` bytes. Control frames may go between them."""
    opcode, payload = frame
    for start in range(0, len(payload) or 1, size):
        data = encode([(CONTINUATION if start else opcode, payload[start : start + size])])
        is_last = start + size >= len(payload)
        yield data if is_last else bytes([data[0] & ~_FINAL]) + data[1:]


def close(code: int, reason: str = "") -> Frame:
    """A close frame. A long reason is cut between two characters."""
    cut = reason.encode(errors="replace")[: MAX_CONTROL_BYTES - CLOSE_CODE_BYTES]
    return CLOSE, code.to_bytes(CLOSE_CODE_BYTES) + cut.decode(errors="ignore").encode()


def parse_close(payload: bytes) -> tuple[int | None, str]:
    """A close frame's code, if it has one, and its reason. Raises Violation."""
    if not payload:
        return None, ""
    code = int.from_bytes(payload[:CLOSE_CODE_BYTES])
    if not any(code in legal for legal in _LEGAL_CLOSE_CODES):
        raise Violation(f"{code} is not a close code")
    return code, _decode_text(payload[CLOSE_CODE_BYTES:])


def close_reply(payload: bytes) -> Frame:
    """The answer to a close frame that a `Reader` has returned, and so found legal."""
    return CLOSE, payload[:CLOSE_CODE_BYTES]


def as_text(data: bytes) -> bytes:
    """Valid UTF-8, as a text frame must be. Bad bytes are replaced as JavaScript replaces them."""
    return data if data.isascii() else data.decode(errors="replace").encode()


def _decode_text(payload: bytes) -> str:
    try:
        return payload.decode()
    except UnicodeDecodeError:
        raise Violation("a frame's text is not UTF-8", INVALID_DATA) from None


class Reader:
    """Turns received bytes into whole messages and control frames.

    `limit` is the size of the longest message. A server passes `masked`, as it reads from a client.
    All that follows a close frame or a violation is ignored.
    """

    def __init__(self, limit: int, *, masked: bool = False) -> None:
        self._limit = limit
        self._mask_flag = _MASKED if masked else 0
        self._partial = PartialFrame()
        self._fragmented_opcode = 0  # of the message under way, if there is one
        self._fragments = bytearray()
        self._finished = False

    @property
    def missing(self) -> int:
        """The bytes that the frame under way still needs, at least."""
        return self._partial.missing

    def feed(self, data: bytes) -> list[Frame]:
        """Raises Violation."""
        if self._finished:
            return []
        if self._partial.missing:
            data = self._partial.complete(data)
        try:
            return self._read_frames(data)
        except Violation:
            self._finished = True
            self._fragments = bytearray()
            raise

    def _read_frames(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        mask_flag = self._mask_flag
        at = 0
        end = len(data)
        while at < end and not self._finished:
            # In a header that is cut short, the size reads as 0 and `start` passes `end`.
            second = data[at + 1] if at + 1 < end else mask_flag
            if second & _MASKED != mask_flag:
                raise Violation("a client's frames must be masked, and a server's must not")
            size = second & _LOW_BITS
            start = at + 2
            if size >= _SIZE_IN_2_BYTES:
                start += 2 if size == _SIZE_IN_2_BYTES else 8
                size = int.from_bytes(data[at + 2 : start]) if start <= end else 0
            if size + len(self._fragments) > self._limit:
                raise Violation(f"a message is over the limit of {self._limit >> 20} MiB", TOO_BIG)
            if mask_flag:
                start += KEY_BYTES
            if start + size > end:
                self._partial.keep(data[at:], start + size - at)
                break
            first = data[at]
            at = start + size
            payload = data[start:at]
            if mask_flag:
                payload = apply_mask(payload, data[start - KEY_BYTES : start])
            if first == _WHOLE_BINARY and not self._fragmented_opcode:
                frames.append((BINARY, payload))
            elif first == _WHOLE_TEXT and not self._fragmented_opcode and payload.isascii():
                frames.append((TEXT, payload))
            elif frame := self._other_frame(first, payload):
                frames.append(frame)
        return frames

    def _other_frame(self, first: int, payload: bytes) -> Frame | None:
        """Returns None for a fragment that does not end its message."""
        final = first & _FINAL
        opcode = first & _LOW_BITS  # with the reserved bits, which make it unknown
        if opcode in (CLOSE, PING, PONG) and final and len(payload) <= MAX_CONTROL_BYTES:
            if opcode == CLOSE:
                parse_close(payload)
                self._finished = True
            return opcode, payload
        expected = (CONTINUATION,) if self._fragmented_opcode else (TEXT, BINARY)
        if opcode not in expected:
            raise Violation(f"unexpected WebSocket frame {first:#x}")
        opcode = opcode or self._fragmented_opcode
        if not final:
            self._fragmented_opcode = opcode
            self._fragments += payload
            return None
        if self._fragmented_opcode:
            payload = b"".join((self._fragments, payload))
            self._fragmented_opcode = 0
            self._fragments = bytearray()
        if opcode == TEXT:
            _decode_text(payload)
        return opcode, payload
