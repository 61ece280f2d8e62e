"""What the two profiles of ACP's web transport share."""

import re

from aiohttp import web

from actp.wire import rpc
from actp.wire.translation import Translation

NO_BATCHES = rpc.RpcError(rpc.INVALID_REQUEST, "ACP has no batches; send one message at a time")


def client_name(request: web.Request) -> str:
    """What `actp links` shows."""
    agent = request.headers.get("User-Agent", "").partition(" ")[0]
    return request.headers.get("Actp-Client-Name") or agent or "web client"


def translation(request: web.Request) -> Translation:
    return Translation(request.query.get("cwd"))


def is_batch(payload: bytes) -> bool:
    return re.match(rb"\s*\[", payload) is not None


def to_server(payload: bytes, paths: Translation) -> bytes:
    """A frame or a body as one line, however it was laid out."""
    line = payload.strip().replace(b"\n", b" ")
    message = rpc.parse(line) if paths.changes_anything else None
    if message and paths.to_server(message):
        return message.changed(params=message.params)
    return line
