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
from actp.peer.requests import ID_IN_PATH, Content, Id, node_of, query_int
from actp.peer.store import Filters
from actp.wire.jsontext import Json, dig, text, value

MAX_PAGE = 200
TIMESTAMP_STEP_SECONDS = 1e-6  # times are shown cut to this, so "after" starts one step later
_TASK = f"/tasks/{ID_IN_PATH}"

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


def _task_response(node: Node, task: Json, status: int = 200, **more: object) -> web.Response:
    """Repeats the task's id and status at the top level, where some clients read them."""
    top = {key: task[key] for key in ("id", "task_id", "status")}
    return json_response(
        {"ok": True, **top, "task": tasks.with_artifacts(node, task), **more}, status
    )


def _task(request: web.Request) -> tuple[Node, Json]:
    node = node_of(request)
    return node, tasks.get(node, request.match_info["id"])


def _checked_status(given: str | None) -> str | None:
    if given is not None and given not in tasks.STATES:
        raise frames.invalid(f"a task's status is one of: {', '.join(tasks.STATES)}")
    return given


def _parts(payload: Json) -> list[Json]:
    """Returns the message that announces a delegated task in the peer's inbox."""
    if words := text(payload, "text"):
        return frames.as_parts(words)
    return frames.parts_of(payload) if payload.get("parts") else frames.as_parts(payload)


@routes.post("/tasks")
@routes.post("/tasks/create")
async def create(request: web.Request) -> web.Response:
    node = node_of(request)
    asked = await requests.read_body(request, _Create)
    payload = await requests.read_body(request, dict) if asked.payload is None else asked.payload
    frames.write(payload)
    if known := tasks.find(node, asked.task_id):
        same_peer = known["peer_id"] and asked.peer_id in (None, known["peer_id"])
        is_retry = not asked.delegate or (same_peer and known["payload"] == payload)
        if known.get("from_peer") or not is_retry:
            raise tasks.id_taken(known["id"])
        return _task_response(node, known, 201)
    task_id = asked.task_id or frames.new_id("task")
    with node.transaction():
        if asked.delegate:
            _, _, sent_task_id = send_message(
                node,
                asked.peer_id,
                task_id,
                _parts(payload),
                role="user",
                message_id=asked.message_id,
                context_id=asked.context_id,
                payload=payload,
            )
            task = tasks.get(node, sent_task_id or task_id)
        else:
            task = tasks.create(
                node,
                task_id,
                payload,
                "submitted",
                context_id=asked.context_id,
                origin_message_id=asked.message_id,
            )
    return _task_response(node, task, 201)


def _query_time(request: web.Request, name: str) -> float | None:
    if not (given := request.query.get(name)):
        return None
    try:
        moment = datetime.fromisoformat(given.replace(" ", "+"))  # an unescaped + reads as a space
    except ValueError:
        raise frames.invalid(f"`{name}` is a time like 2027-01-31T12:00:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + TIMESTAMP_STEP_SECONDS


@routes.get("/tasks")
async def list_tasks(request: web.Request) -> web.Response:
    node = node_of(request)
    query = request.query
    offset = query_int(request, "offset")
    newest = requests.newest_first(request, "desc")
    limit = query_int(request, "limit", 50, MAX_PAGE)
    filters: Filters = {
        "status = ?": _checked_status(query.get("status") or query.get("state") or None),
        "peer = ?": query.get("peer_id"),
        "created >= ?": _query_time(request, "created_after"),
        "updated >= ?": _query_time(request, "updated_after"),
    }
    total = node.store.count("task", filters)
    past = f"rowid {'<' if newest else '>'} (SELECT rowid FROM task WHERE id = ?)"
    filters[past] = query.get("cursor")
    found = node.store.tasks(filters, limit, offset, newest_first=newest)
    shown = [tasks.with_artifacts(node, task) for task in found]
    page = requests.page("tasks", shown, offset, node.store.count("task", filters))
    cursor = found[-1]["id"] if found and page["has_more"] else None
    return requests.listing(request, "tasks", page | {"total": total, "next_cursor": cursor})


def _repeats_final_update(node: Node, task: Json, status: str, asked: _Update) -> bool:
    return (
        status == task["status"]
        and status in tasks.FINAL
        and asked.output in (None, task.get("output"))
        and asked.artifact in (None, *map(value, tasks.with_artifacts(node, task)["artifacts"]))
    )


@routes.post(_TASK + ":update")
@routes.post(_TASK + "/update")
async def update(request: web.Request) -> web.Response:
    asked = await requests.read_body(request, _Update)
    node, task = _task(request)
    status = _checked_status(asked.status or asked.state) or "working"
    if not _repeats_final_update(node, task, status, asked):
        peer = node.peers.get(task["peer_id"])
        if peer and not (peer.gone or peer.refusal):
            node.check_queue(peer)
        with node.transaction():
            tasks.update(
                node, task, status, artifact=asked.artifact, output=asked.output, error=asked.error
            )
    return _task_response(node, task)


@routes.post(_TASK + ":continue")
@routes.post(_TASK + "/continue")
async def continue_task(request: web.Request) -> web.Response:
    asked = await requests.read_body(request, Content)
    node, task = _task(request)
    if task["status"] != "input_required":
        raise Refused(
            409, "ERR_INVALID_REQUEST", f"the task is {task['status']}; it needs no input"
        )
    with node.transaction():
        if task["peer_id"]:
            send_message(
                node,
                None,
                task["id"],
                asked.checked_parts(),
                role=asked.role or "user",
                message_id=asked.message_id,
            )
        else:
            task["input"] = {"parts": asked.checked_parts()}
        tasks.update(node, task, "working")
    return _task_response(node, task)


@routes.post(_TASK + ":cancel")
@routes.post(_TASK + "/cancel")
async def cancel(request: web.Request) -> web.Response:
    node, task = _task(request)
    if task["status"] == "canceled":
        return _task_response(node, task, note="the task was already canceled")
    if task["status"] in tasks.FINAL:
        code = "ERR_TASK_NOT_CANCELABLE"  # acp_client looks for it in the text
        raise Refused(409, code, f"the task is {task['status']}, which is final ({code})")
    with node.transaction():
        tasks.update(node, task, "canceled")
    return _task_response(node, task)


@routes.get(_TASK + ":wait")
@routes.get(_TASK + "/wait")
async def wait(request: web.Request) -> web.Response:
    started = time.monotonic()
    until = requests.query_deadline(request, "timeout", 30)
    node, task = _task(request)
    while task["status"] not in tasks.FINAL:
        if not await node.changed(until):
            return _task_response(node, task, 202, waited=time.monotonic() - started, timeout=True)
        task = tasks.get(node, task["id"])
    return _task_response(node, task, waited=time.monotonic() - started)


@routes.get(_TASK)
async def get_task(request: web.Request) -> web.Response:
    """Without `ok`, acp_client would take a failed task's `error` for a failed request."""
    task = tasks.with_artifacts(*_task(request))
    asked = {key: dig(task, "payload", key) for key in ("description", "input")}
    return json_response({"ok": True, **frames.without_none(**asked), **task})


@routes.delete(_TASK)
async def delete(request: web.Request) -> web.Response:
    node, task = _task(request)
    with node.transaction():
        tasks.update(node, task, "failed", error="deleted")
    return _task_response(node, task)
