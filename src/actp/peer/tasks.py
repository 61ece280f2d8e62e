"""Tasks, and what a peer's frames do to them. Call all of this inside a transaction.

A task is shared with one peer at most. Either side may change it at any time, so two changes can
cross. Both sides then keep the one that `_rank` puts higher, and every artifact, in the
order of the changes' revisions.
"""

import logging
import re
import time
import zlib
from itertools import groupby

from actp.errors import Refused
from actp.peer import frames
from actp.peer.node import Node, Peer
from actp.wire.jsontext import Json, encode, text, value

log = logging.getLogger(__name__)

FINAL = ("canceled", "failed", "completed")  # a result outranks a cancel that came too late
OPEN = ("submitted", "working", "input_required", "cancelling")
STATES = (*OPEN, *FINAL)
MAX_ARTIFACTS = 1000
MAX_ARTIFACT_BYTES = 16 << 20  # in all, since an answer holds the whole task
MAX_FULLNESS = 2.2  # both sides may fill a task while they are apart, and pass it by one artifact
MAX_HISTORY = 100  # changes of status
MAX_REVISION = 1 << 53


def find(node: Node, task_id: str | None) -> Json | None:
    found = node.store.tasks({"id = ?": task_id}) if task_id else []
    return found[0] if found else None


def find_shared(node: Node, peer: Peer, shared_id: str) -> Json | None:
    found = node.store.tasks({"shared_id = ?": shared_id, "peer = ?": peer.id})
    return found[0] if found else None


def id_taken(task_id: str) -> Refused:
    message = f"another task has the id {task_id!r}; give this one its own"
    return Refused(409, "ERR_DUPLICATE_ID", message)


def get(node: Node, task_id: str) -> Json:
    """Raises Refused."""
    if task := find(node, task_id):
        return task
    raise Refused(404, "ERR_NOT_FOUND", f"there is no task {task_id!r}; GET /tasks lists them")


def with_artifacts(node: Node, task: Json) -> Json:
    """Returns a copy with its artifacts. An older journal has the first ones in the task."""
    return task | {"artifacts": task.get("artifacts", []) + node.store.artifacts(task["id"])}


def create(node: Node, task_id: str, payload: object, status: str, **fields: object) -> Json:
    task: Json = {
        "id": task_id,
        "task_id": task_id,
        "shared_id": task_id,  # what the peer calls it
        "peer_id": None,
        "status": status,
        "revision": 0,
        "created_at": frames.timestamp(time.time()),
        "payload": payload,
        "artifact_bytes": 0,
        "history": [],
        **frames.without_none(**fields),
    }
    _record_status(node, task)
    _save(node, task)
    return task


def _save(node: Node, task: Json) -> None:
    now = time.time()
    task["updated_at"] = frames.timestamp(now)
    node.store.put_task(task, now)


def _record_status(node: Node, task: Json) -> None:
    task["history"].append({"status": task["status"], "ts": frames.timestamp(time.time())})
    del task["history"][:-MAX_HISTORY]
    node.emit("status", state=task["status"], error=task.get("error"), **_event_fields(task))


def _event_fields(task: Json) -> Json:
    return {"task_id": task["id"], "context_id": task.get("context_id"), "peer_id": task["peer_id"]}


def share(node: Node, peer: Peer, task_id: str, frame: Json) -> None:
    """Marks a task as shared, creating it if needed. The peer makes its copy from `frame`."""
    task = find(node, task_id)
    if task is None:
        origin = {"origin_message_id": frame["message_id"], "context_id": frame.get("context_id")}
        create(node, task_id, _payload(frame), "working", peer_id=peer.id, **origin)
    elif task["peer_id"] is None:
        task |= {"peer_id": peer.id, "status": "working", "revision": 0}
        _record_status(node, task)
        _save(node, task)


def _payload(frame: Json) -> object:
    return frame.get("payload") or {"role": frame.get("role"), "parts": frames.parts_of(frame)}


def _fullness(node: Node, task: Json) -> float:
    """Returns the share of the artifact limits that the task has used, where 1 is full."""
    count = node.store.count("artifact", {"task = ?": task["id"]})
    return max(count / MAX_ARTIFACTS, int(task["artifact_bytes"]) / MAX_ARTIFACT_BYTES)


def takes_artifacts(node: Node, task: Json) -> bool:
    return _fullness(node, task) < 1


def check_open(task: Json) -> None:
    if task["status"] in FINAL:
        raise Refused(409, "ERR_TASK_FINAL", f"the task is {task['status']}, which is final")


def update(node: Node, task: Json, status: str, **fields: object) -> None:
    """Changes a task here and at its peer. `fields`: artifact, output, error. Raises Refused."""
    check_open(task)
    if fields.get("artifact") is not None and not takes_artifacts(node, task):
        raise frames.invalid(
            f"a task may have {MAX_ARTIFACTS} artifacts, of {MAX_ARTIFACT_BYTES >> 20} MiB in all"
        )
    change = node.new_frame(
        frames.TASK_UPDATED,
        task_id=task["shared_id"],
        status=status,
        revision=task["revision"] + 1,
        **fields,
    )
    line = frames.write(change)
    peer = node.peers.get(task["peer_id"])
    if peer and not peer.gone:
        node.queue(peer, line)
    _apply(node, task, change)
    _save(node, task)


def fail_orphans(node: Node) -> None:
    """Fails the open tasks whose peer is gone for good."""
    for task_id, peer_id in node.store.shared_tasks(*OPEN):
        peer = node.peers.get(peer_id)
        if peer is None:
            update(node, get(node, task_id), "failed", error=f"{peer_id} was removed")
        elif peer.has_removed_us:
            update(node, get(node, task_id), "failed", error=f"{peer_id} has removed this node")
        elif peer.gone:
            task = get(node, task_id)
            if not task.get("from_peer"):  # a task that it gave to this node can still be done
                update(node, task, "failed", error=f"{peer_id} has left")


def _rank(status: str, revision: int, error: object) -> tuple[int, int, int, str]:
    final = FINAL.index(status) + 1 if status in FINAL else 0
    return final, revision, STATES.index(status), text(error)


def _apply(node: Node, task: Json, change: Json) -> None:
    status = change["status"]
    revision = change.get("revision")
    error = change.get("error")
    if type(revision) is not int or not 0 <= revision < MAX_REVISION:  # from an original relay
        revision = task["revision"] + 1
    if change.get("artifact") is not None and _fullness(node, task) < MAX_FULLNESS:
        _add_artifact(node, task, change["artifact"], revision)
    before = task["status"]
    rank = _rank(status, revision, error)
    if (output := change.get("output")) is not None:  # ranked alone, since few changes have one
        output_rank = [*rank[:3], zlib.crc32(encode(output))]
        if output_rank > task.get("output_rank", []):
            task |= {"output": output, "output_rank": output_rank}
    if rank > _rank(before, task["revision"], task.get("error")):
        task |= {"status": status, "revision": revision, "error": text(error) or None}
    if task["status"] != before:
        _record_status(node, task)


def _add_artifact(node: Node, task: Json, artifact: object, revision: int) -> None:
    body = encode(artifact)
    # Sharing starts the revisions anew, so those from before it must all come first.
    place = (revision, zlib.crc32(body)) if task["peer_id"] else (0, 0)
    node.store.put_artifact(task["id"], *place, body)
    task["artifact_bytes"] += len(body)
    node.emit("artifact", artifact=artifact, **_event_fields(task))


def receive(node: Node, peer: Peer, received: list[bytes]) -> None:
    """Applies a peer's frames. Consecutive changes to one task read and write it only once."""
    parsed = ((frames.read(line), line) for line in received)
    for shared_id, run in groupby(parsed, _changed_task):
        if shared_id is None:
            for frame, line in run:
                _take_message(node, peer, frame, line)
        elif task := find_shared(node, peer, shared_id):
            for change, _ in run:
                if change and change.get("status") in STATES:
                    _apply(node, task, change)
            _save(node, task)


def _changed_task(item: tuple[Json | None, bytes]) -> str | None:
    """Returns the shared id of the task that a frame changes, or None for any other frame."""
    frame = item[0] or {}
    if frame.get("type") != frames.TASK_UPDATED:
        return None
    return frames.get_id(frame, "task_id") or ""


def _take_message(node: Node, peer: Peer, frame: Json | None, line: bytes) -> None:
    if frame is None:
        log.warning("%s sent something that is not a message; it was skipped", peer.id)
        return
    if frame.get("type") == frames.CARD:
        return
    given_id = frames.get_id(frame, "message_id") or frames.get_id(frame, "id")
    message_id = given_id or frames.new_id("msg")
    if earlier := node.store.message("message", peer.id, message_id):
        if encode(frames.parts_of(value(earlier.body))) == encode(frames.parts_of(frame)):
            node.duplicates += 1
            return
        # The peer has forgotten that one, and has answered `ok` for this.
        node.store.rename_message(earlier.seq, frames.new_id("msg"))
    task_id = None
    if shared_id := frames.get_id(frame, "task_id"):
        task = find_shared(node, peer, shared_id)
        if task is None:
            task = _adopt(node, peer, frame, shared_id, message_id)
        elif task["status"] == "input_required" and not peer.record.key:
            # An original relay continues a task with a message alone.
            _apply(node, task, {"status": "working"})
            _save(node, task)
        task_id = task["id"]
    node.deliver(peer, frame, line, message_id, task_id)


def _adopt(node: Node, peer: Peer, frame: Json, shared_id: str, message_id: str) -> Json:
    """Creates the local copy of a peer's task. An id that is taken or unfit for a URL changes."""
    usable = re.fullmatch(r"\w[\w .-]*", shared_id) and not find(node, shared_id)
    return create(
        node,
        shared_id if usable else frames.new_id("task"),
        _payload(frame),
        "working",
        shared_id=shared_id,
        peer_id=peer.id,
        from_peer=True,
        origin_message_id=message_id,
        context_id=frames.get_id(frame, "context_id"),
    )
