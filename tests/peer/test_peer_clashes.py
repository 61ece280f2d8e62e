"""Ids that are used twice, changes that cross, and peers that do not keep to the rules."""

import os
import resource

import pytest
from support import wait_until

from actp.peer.carriers import _PausableCodec
from actp.peer.identity import Identity
from actp.wire.channel import Batch
from actp.wire.codecs import BatchCodec
from actp.wire.websocket import Violation


def test_an_id_that_only_the_sender_has_forgotten_loses_no_message(pair):
    a, b = pair
    a.client.send("first", message_id="m1")
    a.wait_for(queued=0)
    a.client.remove_peer("peer_001")
    b.client.connect(a.client.rotate_link())
    a.client.send("second", message_id="m1")
    a.client.send("end")
    wait_until(lambda: "end" in [m.text for m in b.client.history()], "the last message")
    got = b.client.recv_messages()
    assert [m.text for m in got] == ["first", "second", "end"]
    assert got[1].message_id == "m1"


def test_a_peers_task_never_stands_in_for_ours(pair):
    a, b = pair
    assert a.call("/tasks", {"task_id": "ours", "payload": {}})[0] == 201
    for id in ("build", "ours", "{odd}:wait"):
        b.client.send("do it", task_id=id)
    theirs = a.take(3)
    assert a.call("/tasks", {"task_id": "build", "payload": {}})[0] == 409
    assert a.call("/tasks", {"task_id": "ours", "payload": {}, "delegate": True})[0] == 409
    assert a.call("/message:send", {"role": "user", "text": "x", "task_id": "ours"})[0] == 409
    a.client.update_task(theirs[2].task_id, "completed")
    wait_until(lambda: b.client.tasks("completed"), "the update")


def test_outputs_that_cross_end_the_same_on_both_nodes(pair):
    a, b = pair
    id = b.client.create_task({"text": "x"}, delegate=True).task_id
    a.take()
    a.kill()
    for number in range(3):
        b.client.update_task(id, "working", artifact=number)
    b.client.update_task(id, "completed", "from B")
    b.kill()
    a.start().client.update_task(id, "completed", "from A")
    b.start()
    for node in pair:
        node.wait_for(queued=0)
    here, there = (node.client.get_task(id) for node in pair)
    assert (here.output, here.artifacts) == (there.output, [0, 1, 2])


def test_the_longest_reply_still_ends_its_task(pair):
    a, b = pair
    question = {"role": "user", "text": "?", "message_id": "q", "sync": True, "create_task": True}
    b.client.send("?", message_id="q", task_id="t" * 256)
    a.client.reply(a.take()[0], "x" * ((1 << 20) - 300))
    status, answer = b.call("/message:send", question)
    assert (status, answer["task"]["status"]) == (200, "completed")


def test_the_sdk_in_a_program_with_many_open_files(make_node):
    node, (soft, hard) = make_node("A"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]
    try:
        node.client.close()
        assert node.client.link() == node.client.link()
    finally:
        for file in files:
            os.close(file)


def test_a_proof_given_in_the_clear_opens_no_tls_link(tmp_path):
    a, b = (Identity(str(tmp_path / name)) for name in "ab")
    proof = b.prove("nonce", a.pin, secure=False)
    assert a.accepts(b.certificate, "nonce", proof, secure=False)
    assert not a.accepts(b.certificate, "nonce", proof, secure=True)


def test_a_frame_of_countless_scraps_is_refused():
    frame, *_ = BatchCodec().encode(Batch(1, 50_000, b"{}\n" * 50_000), 0)
    with pytest.raises(Violation):
        _PausableCodec().decode(*frame)
