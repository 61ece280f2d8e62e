"""The event stream, and the JSON form of events in it, the inbox and the history."""

import json
import time
from contextlib import suppress

from aiohttp import web

from actp.peer import frames, tasks
from actp.peer.node import Node
from actp.peer.requests import ID_IN_PATH, node_of, query_int
from actp.peer.store import Event, Filters
from actp.wire.jsontext import Json, encode, value

KEEPALIVE_SECONDS = 10.0
BURST_EVENTS = 500
MAX_SEQ_DIGITS = 18  # so that it fits one of SQLite's integers
# The acp_client package reads 512 bytes at a time, and shows nothing of a block until it is full.
_BLOCK_PADDING = b":" + b" " * 512 + b"\n\n"
_NAMES = {"status": "acp.task.status", "artifact": "acp.task.artifact"}

routes = web.RouteTableDef()


def _message(node: Node, event: Event, frame: Json) -> Json:
    inbound = event.kind == "message"
    sender: str | None = node.name
    if inbound:
        peer = node.peers.get(event.peer or "")
        sender = peer.record.name if peer else event.peer
    return {
        "role": frames.get_id(frame, "role") or "agent",
        "from_peer" if inbound else "to_peer": event.peer,
        "parts": frames.parts_of(frame),
        "message_id": event.message_id,
        "from": sender,
        "peer_id": event.peer,
        "direction": "inbound" if inbound else "outbound",
        "task_id": event.task,
        "context_id": event.context,
        "server_seq": frame.get("server_seq"),
        **{k: frame[k] for k in ("correlation_id", "automatic", "error") if k in frame},
    }


def _stamp(event: Event) -> Json:
    return {"ts": frames.timestamp(event.time), "type": event.kind, "seq": event.seq}


def _with_alias(part: Json) -> Json:
    """Repeats a part's content under the name of its type."""
    if part.get("type") in ("text", "data"):
        return {part["type"]: part.get("content"), **part}
    return part


def entry(node: Node, event: Event) -> Json:
    """Returns a message for the inbox or the history, with the aliases that acp_client reads."""
    frame = value(event.body)
    shown = _message(node, event, frame)
    parts = shown["parts"]
    shown["parts"] = [_with_alias(part) for part in parts]
    more = {"id": event.message_id, "received_at": event.time, "text": frames.text_of(parts)}
    return shown | _stamp(event) | more | {"raw": frame}


def _sse_block(name: str, seq: int, data: Json) -> bytes:
    line = encode(data)
    if not line.isascii():  # acp_client also decodes each block alone
        line = json.dumps(data, separators=(",", ":")).encode()
    return b"event: %b\ndata: %b\nid: %d\n\n" % (name.encode(), line, seq)


def _event_data(node: Node, event: Event) -> Json:
    fields: Json = value(event.body)
    if event.message_id:
        fields = _message(node, event, fields)
    return fields | _stamp(event)


def _event_name(data: Json) -> str:
    return _NAMES.get(data["type"], f"acp.{data['type']}")


def _start_seq(request: web.Request, node: Node) -> int:
    # A client that reconnects sends the header along with its first URL, so the header wins.
    if (last := request.headers.get("Last-Event-ID")) is not None:
        if not (last.isascii() and last.isdigit() and len(last) <= MAX_SEQ_DIGITS):
            raise frames.invalid("Last-Event-ID must be the `seq` of an event")
        return min(int(last), node.synced_seq)
    return query_int(request, "since", node.synced_seq, node.synced_seq)


@routes.get("/stream", allow_head=False)
@routes.get(f"/tasks/{ID_IN_PATH}:subscribe", allow_head=False)
async def stream(request: web.Request) -> web.StreamResponse:
    node = node_of(request)
    task_id = request.match_info.get("id")
    cursor = _start_seq(request, node)
    finished = False
    ready = {"type": "acp.ready", "ts": frames.timestamp(time.time()), "seq": cursor}
    if task_id:
        ready["state"] = tasks.get(node, task_id)["status"]
        finished = ready["state"] in tasks.FINAL
        await node.synced()  # that state may be newer than the disk's
    headers = {"Cache-Control": "no-cache", "Content-Type": "text/event-stream"}
    response = web.StreamResponse(headers=headers)
    is_curl = request.headers.get("User-Agent", "").startswith("curl/")
    padding = b"" if is_curl else _BLOCK_PADDING
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(_sse_block("acp.ready", cursor, ready) + padding)
        keepalive_at = time.monotonic() + KEEPALIVE_SECONDS
        while not finished:
            if cursor >= node.synced_seq:
                if not await node.changed(keepalive_at):
                    await response.write(b": keepalive\n\n")
                    keepalive_at = time.monotonic() + KEEPALIVE_SECONDS
                continue
            span: Filters = {"seq > ?": cursor, "seq <= ?": node.synced_seq}
            events = node.store.events(span, BURST_EVENTS)
            cursor = events[-1].seq if events else node.synced_seq
            burst = [_event_data(node, event) for event in events]
            if task_id:
                burst = [data for data in burst if data.get("task_id") == task_id]
                finished = any(data.get("state") in tasks.FINAL for data in burst)
            blocks = (_sse_block(_event_name(data), data["seq"], data) for data in burst)
            await response.write(b"".join(blocks) + padding)
    return response
