"""Events, as the stream, the inbox and the history show them."""

import json
import time
from contextlib import suppress

from aiohttp import web

from actp.peer import frames, tasks
from actp.peer.node import Node
from actp.peer.requests import node_of, whole
from actp.peer.store import Event, Filters
from actp.wire.jsontext import Json, encode, value

KEEPALIVE_SECONDS = 10.0
BURST_EVENTS = 500
# The acp_client package reads 512 bytes at a time, and shows nothing of a block until it is full.
_BLOCK_PADDING = b":" + b" " * 512 + b"\n\n"
_NAMES = {"status": "acp.task.status", "artifact": "acp.task.artifact"}

routes = web.RouteTableDef()


def _message(node: Node, event: Event, frame: Json) -> Json:
    peer, inbound = node.peers.get(event.peer or ""), event.kind == "message"
    return {
        "role": frames.label(frame, "role") or "agent",
        "from_peer" if inbound else "to_peer": event.peer,
        "parts": frames.parts_of(frame),
        "message_id": event.message_id,
        "from": (peer.record.name if peer else event.peer) if inbound else node.name,
        "peer_id": event.peer,
        "direction": "inbound" if inbound else "outbound",
        "task_id": event.task,
        "context_id": event.context,
        "server_seq": frame.get("server_seq"),
        **{k: frame[k] for k in ("correlation_id", "automatic", "error") if k in frame},
    }


def _stamp(event: Event) -> Json:
    return {"ts": frames.timestamp(event.time), "type": event.kind, "seq": event.seq}


def entry(node: Node, event: Event) -> Json:
    """A message as the inbox and the history give it, with the spellings that acp_client reads."""
    frame = value(event.body)
    shown = _message(node, event, frame)
    parts = shown["parts"]
    shown["parts"] = [
        {part["type"]: part.get("content"), **part}
        if part.get("type") in ("text", "data")
        else part
        for part in parts
    ]
    more = {"id": event.message_id, "received_at": event.time, "text": frames.text_of(parts)}
    return shown | _stamp(event) | more | {"raw": frame}


def _block(name: str, seq: int, data: Json) -> bytes:
    line = encode(data)
    if not line.isascii():  # acp_client also decodes each block alone
        line = json.dumps(data, separators=(",", ":")).encode()
    return b"event: %b\ndata: %b\nid: %d\n\n" % (name.encode(), line, seq)


def _shown(node: Node, event: Event) -> Json:
    fields = value(event.body)
    return (_message(node, event, fields) if event.message_id else fields) | _stamp(event)


def _start(request: web.Request, node: Node) -> int:
    # A client that reconnects sends the header along with its first URL, so the header wins.
    if (last := request.headers.get("Last-Event-ID")) is not None:
        if not (last.isascii() and last.isdigit() and len(last) < 19):
            raise frames.invalid("Last-Event-ID must be the `seq` of an event")
        return min(int(last), node.synced_seq)
    return whole(request, "since", node.synced_seq, node.synced_seq)


@routes.get("/stream", allow_head=False)
@routes.get("/tasks/{id}:subscribe", allow_head=False)
async def stream(request: web.Request) -> web.StreamResponse:
    node, task_id = node_of(request), request.match_info.get("id")
    at, over = _start(request, node), False
    ready = {"type": "acp.ready", "ts": frames.timestamp(time.time()), "seq": at}
    if task_id:
        ready["state"] = tasks.get(node, task_id)["status"]
        over = ready["state"] in tasks.FINAL
        await node.synced()  # that state may be newer than the disk's
    headers = {"Cache-Control": "no-cache", "Content-Type": "text/event-stream"}
    response = web.StreamResponse(headers=headers)
    on_a_screen = request.headers.get("User-Agent", "").startswith("curl/")
    end = b"" if on_a_screen else _BLOCK_PADDING
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(_block("acp.ready", at, ready) + end)
        quiet_until = time.monotonic() + KEEPALIVE_SECONDS
        while not over:
            if at >= node.synced_seq:
                if not await node.changed(quiet_until):
                    await response.write(b": keepalive\n\n")
                    quiet_until = time.monotonic() + KEEPALIVE_SECONDS
                continue
            span: Filters = {"seq > ?": at, "seq <= ?": node.synced_seq}
            events = node.store.events(span, BURST_EVENTS)
            at = events[-1].seq if events else node.synced_seq
            burst = [_shown(node, event) for event in events]
            if task_id:
                burst = [data for data in burst if data.get("task_id") == task_id]
                over = any(data.get("state") in tasks.FINAL for data in burst)
            blocks = (_block(_NAMES.get(d["type"], f"acp.{d['type']}"), d["seq"], d) for d in burst)
            await response.write(b"".join(blocks) + end)
    return response
