"""The little of the ssh-agent protocol that forwarding needs. A message includes its length."""

from actp.errors import StreamReset

HEAD_BYTES = 4
MAX_BODY_BYTES = 256 << 10  # as in OpenSSH
_FAILURE = b"\x05"
_REQUEST_IDENTITIES = b"\x0b"
_IDENTITIES_ANSWER = b"\x0c"
_SIGN_REQUEST = b"\x0d"
_EXTENSION = b"\x1b"


def _sized(body: bytes) -> bytes:
    return len(body).to_bytes(HEAD_BYTES) + body


FAILURE = _sized(_FAILURE)
LIST_KEYS = _sized(_REQUEST_IDENTITIES)
_SESSION_BIND = _EXTENSION + _sized(b"session-bind@openssh.com")


def body_size(head: bytes) -> int:
    """Raises StreamReset."""
    size = int.from_bytes(head[:HEAD_BYTES])
    if size > MAX_BODY_BYTES:
        raise StreamReset("too_big", "a message of ssh-agent is too long")
    return size


def missing_bytes(start: bytes) -> int:
    """How many more bytes to read of a message that begins so. Raises StreamReset."""
    whole = HEAD_BYTES if len(start) < HEAD_BYTES else HEAD_BYTES + body_size(start)
    return whole - len(start)


def is_signing(request: bytes) -> bool:
    return request.startswith(_SIGN_REQUEST, HEAD_BYTES)


def only_uses_keys(request: bytes) -> bool:
    """False for a request that could add or remove keys, lock the agent, or load a library."""
    return request.startswith((_REQUEST_IDENTITIES, _SIGN_REQUEST, _SESSION_BIND), HEAD_BYTES)


def lists_keys(answer: bytes) -> bool:
    count = answer[HEAD_BYTES + 1 :][:HEAD_BYTES]
    return answer.startswith(_IDENTITIES_ANSWER, HEAD_BYTES) and any(count)
