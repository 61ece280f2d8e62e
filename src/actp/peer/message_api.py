"""The HTTP API: sending, replying, the inbox and the history."""

import time
from functools import partial
from typing import Any

from aiohttp import web

from actp.errors import Refused
from actp.net.http import json_response
from actp.peer import frames, requests, tasks
from actp.peer.node import Node, Peer
from actp.peer.requests import ID_IN_PATH, Content, Id, Seconds, node_of, query_int
from actp.peer.store import Event, Filters, State
from actp.peer.stream import entry
from actp.wire.jsontext import Json, value

MAX_PAGE = 1000  # messages in one answer
_UNREAD: Filters = {"state = ?": State.UNREAD}
_IS_MESSAGE: Filters = {"kind IN (?, 'sent')": "message"}
_HAS_ID: Filters = {"message_id > ?": ""}  # all do, but SQLite then counts in that index alone
# SQLite takes less for JSON than peers may send, such as NaN.
_ROLE_IS = "iif(json_valid(body || ''), json_extract(body || '', '$.role'), NULL) = ?"

routes = web.RouteTableDef()


class _Send(Content):
    task_id: Id | None = None
    context_id: Id | None = None
    create_task: bool = False
    sync: bool = False
    timeout: Seconds = 30


class _Reply(Content):
    correlation_id: Id | None = None


def send_message(
    node: Node, peer_id: str | None, task_id: str | None, parts: list[Json], **fields: Any
) -> tuple[Peer, Json, str | None]:
    """Queues a message, and returns the peer, the frame and its task's id.

    Call this inside a transaction. Raises Refused.
    """
    task = tasks.find(node, task_id)
    shared_with = task and task["peer_id"]
    recipient = peer_id or shared_with
    peer = node.peer(recipient) if recipient else node.only_peer()
    if earlier := node.find_sent(peer, fields.get("message_id"), parts):
        return peer, value(earlier.body), earlier.task
    if task and shared_with and shared_with != peer.id:
        raise frames.invalid(f"that task is shared with {shared_with}, not with {peer.id}")
    if task and not shared_with:
        tasks.check_open(task)
    if task_id and not shared_with and tasks.find_shared(node, peer, task_id):
        raise tasks.id_taken(task_id)  # the peer would take this for its own task of that name
    node.check_can_send(peer)
    frame = node.new_frame(frames.MESSAGE, parts=parts, task_id=task_id, **fields)
    if task:
        frame["task_id"] = task["shared_id"]
        frame = frames.without_none(context_id=task.get("context_id")) | frame
        if not shared_with:
            frame["payload"] = task["payload"]
    node.send(peer, frame, task_id)
    if task_id:
        tasks.share(node, peer, task_id, frame)
    return peer, frame, task_id


@routes.post("/message:send")
@routes.post("/peer/{id}/send")
async def send(request: web.Request) -> web.Response:
    node = node_of(request)
    peer_id = request.match_info.get("id")
    asked = await requests.read_body(request, _Send)
    if peer_id:
        node.peer(peer_id)
    elif asked.role is None:
        raise frames.invalid("`role` is missing; it is user or agent")
    parts = asked.checked_parts()
    message_id = asked.message_id or (frames.new_id("msg") if asked.sync else None)
    with node.transaction():
        peer, frame, task_id = send_message(
            node,
            peer_id or asked.peer_id,
            asked.task_id or (frames.new_id("task") if asked.create_task else None),
            parts,
            message_id=message_id,
            role=asked.role or "user",
            context_id=asked.context_id,
            correlation_id=message_id if asked.sync else None,
        )
    answer = {
        "ok": True,
        "message_id": frame["message_id"],
        "server_seq": frame["server_seq"],
        "peer_id": peer.id,
    }
    if asked.sync:
        until = time.monotonic() + asked.timeout
        reply = await _await_reply(request, peer, frame["message_id"], until)
        _end_task(node, task_id if asked.create_task else None, reply)
        answer |= _reply_fields(node, reply, frame["message_id"])
    if task := tasks.find(node, task_id):
        answer["task"] = tasks.with_artifacts(node, task)
    return json_response(answer)


async def _await_reply(
    request: web.Request, peer: Peer, message_id: str, until: float
) -> Event | None:
    node = node_of(request)
    key = (peer.id, message_id)
    is_waiting = partial(requests.is_connected, request)
    node.reply_waiters[key] = is_waiting
    try:
        await node.synced()
        in_time = True
        # Looks once more after the deadline: a reply that awaits its sync has bypassed the inbox.
        while not (reply := node.find_reply(peer, message_id)) and in_time:
            in_time = await node.changed(until)
    finally:
        if node.reply_waiters.get(key) is is_waiting:
            del node.reply_waiters[key]
    if reply and reply.state == State.UNREAD and is_waiting():  # it came before anybody waited
        with node.transaction():
            node.mark_handled(reply)
    return reply


def _reply_fields(node: Node, reply: Event | None, message_id: str) -> Json:
    if reply is None:
        message = f"no reply to {message_id} yet. The message stands; a late reply goes to /recv."
        raise Refused(408, "ERR_TIMEOUT", message)
    return {"reply": value(reply.body), "reply_entry": entry(node, reply)}


def _end_task(node: Node, task_id: str | None, reply: Event | None) -> None:
    task = tasks.find(node, task_id)
    if task is None or task["status"] in tasks.FINAL:
        return
    with node.transaction():
        if reply is None:
            tasks.update(node, task, "failed", error="no reply in time")
            return
        parts = frames.parts_of(value(reply.body))
        try:
            tasks.update(node, task, "completed", artifact={"parts": parts})
        except Refused:  # too large for an artifact; the caller must still get the reply
            tasks.update(node, task, "completed")


def _find(node: Node, kind: str, message_id: str, peer_id: str | None) -> tuple[Peer, Event]:
    """Raises Refused."""
    wanted: Filters = {"message_id = ?": message_id, "kind = ?": kind, "peer = ?": peer_id}
    found = node.store.events(wanted, 2)
    if not found:
        verb = "sent" if kind == "sent" else "received"
        raise Refused(404, "ERR_NOT_FOUND", f"no message with the id {message_id!r} was {verb}")
    if len(found) > 1:
        raise Refused(400, "ERR_AMBIGUOUS_PEER", "several peers have used that id; add `peer_id`")
    return node.peer(found[0].peer or ""), found[0]


@routes.get(f"/wait/{ID_IN_PATH}", allow_head=False)
async def wait(request: web.Request) -> web.Response:
    message_id = request.match_info["id"]
    until = requests.query_deadline(request, "timeout", 30)
    peer, _ = _find(node_of(request), "sent", message_id, request.query.get("peer_id"))
    reply = await _await_reply(request, peer, message_id, until)
    return json_response({"ok": True, **_reply_fields(node_of(request), reply, message_id)})


@routes.post("/reply")
async def reply(request: web.Request) -> web.Response:
    node = node_of(request)
    asked = await requests.read_body(request, _Reply)
    if asked.correlation_id is None:
        raise frames.invalid("`correlation_id` is missing; it is the id of the message to answer")
    parts = asked.checked_parts()
    peer, question = _find(node, "message", asked.correlation_id, asked.peer_id)
    frame = node.new_frame(
        frames.REPLY,
        message_id=asked.message_id,
        role=asked.role or "agent",
        correlation_id=asked.correlation_id,
        context_id=question.context,
        content=asked.text or asked.content,
        parts=asked.parts,
    )
    if not node.find_sent(peer, asked.message_id, parts):
        node.check_can_send(peer)
        with node.transaction():
            node.send(peer, frame)
    return json_response({"ok": True, "message_id": frame["message_id"], "peer_id": peer.id})


@routes.get("/recv", allow_head=False)
async def recv(request: web.Request) -> web.Response:
    node = node_of(request)
    limit = query_int(request, "limit", 50, MAX_PAGE)
    until = requests.query_deadline(request, "wait")
    receipt = request.query.get("receipt") or None
    if receipt and not (receipt.isascii() and len(receipt) <= frames.MAX_ID_CHARACTERS):
        raise frames.invalid(f"a `receipt` is {frames.MAX_ID_CHARACTERS} ASCII characters at most")
    taken = node.store.events({"receipt = ?": receipt}, MAX_PAGE) if receipt else []
    if not taken:
        while not node.store.events(_UNREAD, 1) and await node.changed(until):
            pass
        taken = node.store.events(_UNREAD, limit) if requests.is_connected(request) else []
        if taken:
            with node.transaction():
                for event in taken:
                    node.mark_handled(event, receipt)
    messages = [entry(node, event) for event in taken]
    return json_response({"messages": messages, "count": len(messages), "remaining": node.unread})


def _list_messages(
    request: web.Request, filters: Filters, limit: int, order: str, counted: Filters | None = None
) -> Json:
    node = node_of(request)
    offset = query_int(request, "offset")
    filters = filters | {"peer = ?": request.query.get("peer_id")}
    limit = query_int(request, "limit", limit, MAX_PAGE)
    newest = requests.newest_first(request, order)
    events = node.store.events(filters, limit, offset, newest_first=newest)
    total = node.store.count("event", filters | (counted or {}))
    return requests.page("messages", [entry(node, event) for event in events], offset, total)


@routes.get("/messages")
async def unread(request: web.Request) -> web.Response:
    filters = _UNREAD | {
        "time > ?": requests.query_seconds(request, "received_after") or None,
        _ROLE_IS: request.query.get("role"),
    }
    return json_response(_list_messages(request, filters, 20, "desc"))


@routes.get("/history")
async def history(request: web.Request) -> web.Response:
    """Lists the latest messages in both directions, oldest first."""
    found = _list_messages(request, _IS_MESSAGE, 100, "desc", counted=_HAS_ID)
    return json_response({"history": found.pop("messages")[::-1], **found})


@routes.get(f"/context/{ID_IN_PATH}/messages")
async def context(request: web.Request) -> web.Response:
    context_id = request.match_info["id"]
    filters: Filters = {"context = ?": context_id, "seq > ?": query_int(request, "since_seq")}
    return json_response({"context_id": context_id, **_list_messages(request, filters, 50, "asc")})
