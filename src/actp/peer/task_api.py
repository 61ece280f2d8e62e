"""The HTTP API: tasks."""

import time
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from actp.errors import Refused
from actp.net.http import json_response
from actp.peer import frames, requests, tasks
from actp.peer.message_api import send_message
from actp.peer.node import Node
from actp.peer.requests import Content, Id, node_of, whole
from actp.peer.store import Filters
from actp.wire.jsontext import Json, dig, text, value

MAX_PAGE = 200
_TASK = "/tasks/{id}"

routes = web.RouteTableDef()


class _Create(msgspec.Struct):
    payload: Json | None = None
    task_id: Id | None = None
    message_id: Id | None = None
    context_id: Id | None = None
    peer_id: Id | None = None
    delegate: bool = False


class _Update(msgspec.Struct):
    status: str | None = None
    state: str | None = None
    artifact: Any = None
    output: Any = None
    error: str | None = None


def _answer(node: Node, task: Json, status: int = 200, **more: object) -> web.Response:
    """Some clients read the task under `task`, and some at the top."""
    top = {key: task[key] for key in ("id", "task_id", "status")}
    return json_response({"ok": True, **top, "task": tasks.shown(node, task), **more}, status)


def _task(request: web.Request) -> tuple[Node, Json]:
    node = node_of(request)
    return node, tasks.get(node, request.match_info["id"])


def _state(given: str | None) -> str | None:
    if given is not None and given not in tasks.STATES:
        raise frames.invalid(f"a task's status is one of: {', '.join(tasks.STATES)}")
    return given


def _parts(payload: Json) -> list[Json]:
    """What a delegated task says in the peer's inbox."""
    if words := text(payload, "text"):
        return frames.as_parts(words)
    return frames.parts_of(payload) if payload.get("parts") else frames.as_parts(payload)


@routes.post("/tasks")
@routes.post("/tasks/create")
async def create(request: web.Request) -> web.Response:
    node, asked = node_of(request), await requests.body(request, _Create)
    payload = await requests.body(request, dict) if asked.payload is None else asked.payload
    frames.write(payload)
    if known := tasks.find(node, asked.task_id):
        went_there = known["peer_id"] and asked.peer_id in (None, known["peer_id"])
        is_retry = not asked.delegate or (went_there and known["payload"] == payload)
        if known.get("from_peer") or not is_retry:
            raise tasks.id_taken(known["id"])
        return _answer(node, known, 201)
    id, origin = asked.task_id or frames.new_id("task"), asked.message_id
    with node.transaction():
        if asked.delegate:
            more = {"message_id": origin, "context_id": asked.context_id, "payload": payload}
            sent = send_message(node, asked.peer_id, id, _parts(payload), role="user", **more)
            return _answer(node, tasks.get(node, sent[2] or id), 201)
        origins = {"context_id": asked.context_id, "origin_message_id": origin}
        return _answer(node, tasks.create(node, id, payload, "submitted", **origins), 201)


def _after(request: web.Request, name: str) -> float | None:
    if not (given := request.query.get(name)):
        return None
    try:
        moment = datetime.fromisoformat(given.replace(" ", "+"))  # an unescaped + reads as a space
    except ValueError:
        raise frames.invalid(f"`{name}` is a time like 2027-01-31T12:00:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + 1e-6


@routes.get("/tasks")
async def listed(request: web.Request) -> web.Response:
    node, query, offset = node_of(request), request.query, whole(request, "offset")
    newest, limit = requests.newest_first(request, "desc"), whole(request, "limit", 50, MAX_PAGE)
    filters: Filters = {
        "status = ?": _state(query.get("status") or query.get("state") or None),
        "peer = ?": query.get("peer_id"),
        "created >= ?": _after(request, "created_after"),
        "updated >= ?": _after(request, "updated_after"),
    }
    total = node.store.count("task", filters)
    past = f"rowid {'<' if newest else '>'} (SELECT rowid FROM task WHERE id = ?)"
    filters[past] = query.get("cursor")
    found = node.store.tasks(filters, limit, offset, newest_first=newest)
    shown = [tasks.shown(node, task) for task in found]
    page = requests.page("tasks", shown, offset, node.store.count("task", filters))
    cursor = found[-1]["id"] if found and page["has_more"] else None
    return json_response(page | {"total": total, "next_cursor": cursor})


def _repeats_the_end(node: Node, task: Json, status: str, asked: _Update) -> bool:
    return (
        status == task["status"]
        and status in tasks.FINAL
        and asked.output in (None, task.get("output"))
        and asked.artifact in (None, *map(value, tasks.shown(node, task)["artifacts"]))
    )


@routes.post(_TASK + ":update")
@routes.post(_TASK + "/update")
async def update(request: web.Request) -> web.Response:
    asked = await requests.body(request, _Update)
    node, task = _task(request)
    status = _state(asked.status or asked.state) or "working"
    if not _repeats_the_end(node, task, status, asked):
        if (peer := node.peers.get(task["peer_id"])) and not (peer.gone or peer.refusal):
            node.check_queue(peer)
        with node.transaction():
            news = {"artifact": asked.artifact, "output": asked.output, "error": asked.error}
            tasks.update(node, task, status, **news)
    return _answer(node, task)


@routes.post(_TASK + ":continue")
@routes.post(_TASK + "/continue")
async def go_on(request: web.Request) -> web.Response:
    asked = await requests.body(request, Content)
    node, task = _task(request)
    if task["status"] != "input_required":
        raise Refused(
            409, "ERR_INVALID_REQUEST", f"the task is {task['status']}; it needs no input"
        )
    with node.transaction():
        if task["peer_id"]:
            more = {"role": asked.role or "user", "message_id": asked.message_id}
            send_message(node, None, task["id"], asked.checked_parts(), **more)
        else:
            task["input"] = {"parts": asked.checked_parts()}
        tasks.update(node, task, "working")
    return _answer(node, task)


@routes.post(_TASK + ":cancel")
@routes.post(_TASK + "/cancel")
async def cancel(request: web.Request) -> web.Response:
    node, task = _task(request)
    if task["status"] in tasks.FINAL:
        return _answer(node, task, note=f"the task was already {task['status']}")
    with node.transaction():
        tasks.update(node, task, "canceled")
    return _answer(node, task)


@routes.get(_TASK + ":wait")
@routes.get(_TASK + "/wait")
async def wait(request: web.Request) -> web.Response:
    started, until = time.monotonic(), requests.deadline(request, "timeout", 30)
    node, task = _task(request)
    while task["status"] not in tasks.FINAL:
        if not await node.changed(until):
            return _answer(node, task, 202, waited=time.monotonic() - started, timeout=True)
        task = _task(request)[1]
    return _answer(node, task, waited=time.monotonic() - started)


@routes.get(_TASK)
async def one(request: web.Request) -> web.Response:
    """Without `ok`, acp_client would take a failed task's `error` for a failed request."""
    task = tasks.shown(*_task(request))
    asked = {key: dig(task, "payload", key) for key in ("description", "input")}
    return json_response({"ok": True, **frames.present(**asked), **task})


@routes.delete(_TASK)
async def delete(request: web.Request) -> web.Response:
    node, task = _task(request)
    with node.transaction():
        tasks.update(node, task, "failed", error="deleted")
    return _answer(node, task)
