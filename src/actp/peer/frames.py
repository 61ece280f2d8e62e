"""The messages between nodes: one JSON object a line, with content in *parts*."""

import random
import time
from functools import lru_cache
from typing import Any

from actp.errors import Refused
from actp.wire.jsontext import Json, encode, text, value

MAX_MESSAGE_BYTES = 1 << 20  # a whole frame; the original relay hangs up on a longer one
MAX_DEPTH = 100  # of nested JSON, so that whatever is stored can be encoded again
MAX_ID_CHARACTERS = 256

MESSAGE = "acp.message"
REPLY = "acp.reply"
CARD = "acp.agent_card"
TASK_UPDATED = "task.updated"


def invalid(message: str) -> Refused:
    return Refused(400, "ERR_INVALID_REQUEST", message)


def too_large() -> Refused:
    return Refused(
        413,
        "ERR_MSG_TOO_LARGE",
        f"a message may be {MAX_MESSAGE_BYTES:,} bytes, with its envelope. Send it in pieces, or "
        "send a file part with a URL.",
    )


def new_id(prefix: str) -> str:
    """Returns an id that starts with the time, so that one commit's ids share an index page."""
    return f"{prefix}_{time.time_ns() >> 20:011x}{random.getrandbits(44):011x}"


def timestamp(seconds: float) -> str:
    return f"{_format_second(int(seconds))}.{int(seconds % 1 * 1e6):06d}Z"


@lru_cache(maxsize=16)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def without_none(**fields: object) -> Json:
    return {name: item for name, item in fields.items() if item is not None}


def get_id(frame: Json, name: str) -> str | None:
    """Returns an id or name from a peer's frame, cut to a length that may be stored."""
    if name not in frame:
        return None
    return text(frame[name])[:MAX_ID_CHARACTERS] or None


def _too_deep(item: Any, line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= MAX_DEPTH:
        return False
    level = [item]
    for _ in range(MAX_DEPTH):
        level = [child for container in level for child in _nested_containers(container)]
        if not level:
            return False
    return True


def _nested_containers(container: Json | list[Any]) -> list[Any]:
    children = container.values() if isinstance(container, dict) else container
    return [child for child in children if isinstance(child, dict | list)]


def write(item: Json | list[Any]) -> bytes:
    """Encodes a frame. Raises Refused for anything that `read` would reject."""
    try:
        line = encode(item)
    except RecursionError:
        line = b""
    if len(line) > MAX_MESSAGE_BYTES:
        raise too_large()
    if not line or _too_deep(item, line):
        raise invalid(f"JSON may be nested {MAX_DEPTH} levels deep at most")
    return line


def read(line: bytes) -> Json | None:
    frame = value(line) if len(line) <= MAX_MESSAGE_BYTES else None
    return frame if isinstance(frame, dict) and not _too_deep(frame, line) else None


def as_parts(content: object) -> list[Json]:
    return [{"type": "text" if isinstance(content, str) else "data", "content": content}]


def checked_part(part: Json) -> Json:
    """Validates a caller's part, and converts it in place to its wire form. Raises Refused."""
    kind = part.get("type")
    if kind not in ("text", "data", "file"):
        raise invalid("a part's `type` is text, data or file")
    if kind == "file":
        if not text(part.get("url")):
            raise invalid("a file part needs a `url`; its bytes do not travel")
        return part
    if "content" not in part and kind in part:  # as the acp_client package spells it
        part["content"] = part.pop(kind)
    if kind == "text" and not isinstance(part.get("content"), str):
        raise invalid("a text part needs `content`, a string")
    if "content" not in part:
        raise invalid("a data part needs `content`")
    return part


def parts_of(frame: Json) -> list[Json]:
    """Returns a frame's parts. Any other content becomes one part, so that none is hidden."""
    parts = frame.get("parts")
    if isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts):
        return parts
    known = (frame[key] for key in ("content", "text", "payload") if frame.get(key) is not None)
    return as_parts(next(known, frame))


def text_of(parts: list[Json]) -> str:
    return "\n".join(text(part.get("content")) for part in parts if part.get("type") == "text")
