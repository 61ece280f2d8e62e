"""A task's artifacts, and what becomes of it when its peer is lost."""

import json
import sqlite3
from contextlib import closing

from support import wait_until
from support.nodes import OriginalRelay

from actp.peer.tasks import MAX_ARTIFACT_BYTES


def shared_task(giver, taker):
    id = giver.client.create_task({"text": "x"}, delegate=True).task_id
    taker.take()
    return id


def cross(pair, id, of_a, of_b):
    """Each node adds its artifacts while the other is away. Gives what each then has."""
    a, b = pair
    a.kill()
    for artifact in of_b:
        b.client.update_task(id, "working", artifact=artifact)
    b.kill()
    a.start()
    for artifact in of_a:
        a.client.update_task(id, "working", artifact=artifact)
    b.start()
    for node in pair:
        node.wait_for(queued=0)
    return [node.client.get_task(id).artifacts for node in pair]


def test_artifacts_that_cross_have_one_order(pair):
    id = shared_task(*pair)
    here, there = cross(pair, id, ["a1", "a2", "a3"], ["b1", "b2"])
    assert here == there
    assert sorted(here, key=lambda name: name[0]) == ["a1", "a2", "a3", "b1", "b2"]
    assert pair[1].client.update_task(id, "working", artifact="last").artifacts == [*here, "last"]


def test_a_full_task_still_takes_what_crossed(pair):
    id = shared_task(*pair)
    filling = ["x" * (MAX_ARTIFACT_BYTES // 17)] * 17
    here, there = cross(pair, id, ["late"], filling)
    assert here == there and len(here) == 18
    assert pair[0].call(f"/tasks/{id}:update", {"artifact": "more"})[0] == 400


def test_artifacts_from_before_sharing_stay_first(pair):
    a, _ = pair
    id = a.client.create_task({"text": "x"}).task_id
    for number in range(3):
        a.client.update_task(id, "working", artifact=number)
    a.client.send("help", task_id=id)
    assert a.client.update_task(id, "completed", artifact=3).artifacts == [0, 1, 2, 3]
    assert a.client.update_task(id, "completed", artifact=3).artifacts == [0, 1, 2, 3]  # a retry


def test_an_older_journal_keeps_its_artifacts_and_old_tasks_take_theirs_along(make_node, tmp_path):
    node = make_node("A")
    kept, over = (node.client.create_task({"text": "x"}).task_id for _ in range(2))
    node.client.update_task(over, "completed", artifact="gone")
    node.stop()
    [journal] = tmp_path.rglob("journal.db")
    with closing(sqlite3.connect(journal)) as db, db:
        [(body,)] = db.execute("SELECT body FROM task WHERE id = ?", (kept,))
        body = json.dumps(json.loads(body) | {"artifacts": ["old"]}).encode()
        db.execute("UPDATE task SET body = ? WHERE id = ?", (body, kept))
        db.execute("UPDATE task SET updated = updated - 31 * 86400")
    node.start().client.update_task(kept, "working", artifact="new")
    assert [task.artifacts for task in node.client.tasks()] == [["old", "new"]]
    assert node.call("/tasks", {"task_id": over})[1]["task"]["artifacts"] == []


def test_removing_a_peer_fails_its_tasks_on_both_nodes(pair):
    a, b = pair
    ids = shared_task(a, b), shared_task(b, a)
    own = a.client.create_task({"text": "x"}).task_id
    a.wait_for(queued=0)
    a.client.remove_peer("peer_001")
    for node, why in ((a, "peer_001 was removed"), (b, "peer_001 has removed this node")):
        ended = [node.client.wait_for_task(id) for id in ids]
        assert [(task.status, task.error) for task in ended] == [("failed", why)] * 2
    assert a.client.get_task(own).status == "submitted"


def test_a_task_given_to_a_guest_without_a_key_fails_when_it_leaves(make_node):
    node = make_node("A", "--plaintext")
    with closing(OriginalRelay()) as guest:
        guest.join(node.link)
        guest.send("task.delegate", message_id="m", task_id="theirs", payload={"do": "it"})
        node.take()
        ours = node.client.create_task({"text": "x"}, delegate=True).task_id
    assert node.client.wait_for_task(ours).error == "peer_001 has left"
    assert node.client.get_task("theirs").status == "working"


def test_a_stranger_on_a_plaintext_peers_port_fails_no_task(make_node):
    a = make_node("A", "--plaintext")
    b = make_node("B", "--plaintext", "--join", a.link)
    id = shared_task(b, a)
    a.stop()
    a.name = "Stranger"
    a.start()
    wait_until(lambda: "does not take" in json.dumps(b.client.peers()))
    a.stop()
    a.name = "A"
    a.start().client.update_task(id, "completed")
    assert b.client.wait_for_task(id).status == "completed"
    id = shared_task(b, a)
    a.wait_for(queued=0)
    a.client.remove_peer("peer_001")
    assert b.client.wait_for_task(id).error == "peer_001 has removed this node"
