"""Peering with a stand-in for the original relay, in both directions."""

from contextlib import closing

import pytest
from support import Proxy, wait_until
from support.nodes import OriginalRelay
from websockets.exceptions import InvalidMessage
from websockets.sync.client import connect

from actp.peer.sdk import RelayError

KNOWN_FRAMES = {"acp.agent_card", "acp.message", "acp.reply", "task.updated"}


@pytest.fixture
def original():
    with closing(OriginalRelay()) as relay:
        yield relay
    assert {frame["type"] for frame in relay.frames} <= KNOWN_FRAMES  # and so no ack


def text(words):
    return [{"type": "text", "content": words}]


@pytest.mark.parametrize("dialler", ["ours", "theirs"])
def test_messages_replies_and_tasks(make_node, original, dialler):
    node = make_node("A", "--plaintext")
    if dialler == "ours":
        node.client.connect(original.listen())
    else:
        original.join(node.link)
    node.wait_for(name="Original", acks=False)

    for _ in range(2):
        original.send(message_id="m1", role="user", parts=text("hi"), correlation_id="m1")
    original.send_text("not JSON")
    original.send("task.delegate", message_id="m2", task_id="t", payload={"do": "it"})
    question, delegated = node.take(2)
    assert (question.text, delegated.parts[0].content) == ("hi", {"do": "it"})
    node.client.reply(question, "hello")
    assert original.received("acp.reply")[0]["correlation_id"] == "m1"
    node.client.update_task("t", "completed")
    assert original.received("task.updated")[0]["status"] == "completed"

    id = node.client.send("your turn", create_task=True)["task"]["id"]
    [frame] = original.received()
    assert (frame["from"], frame["parts"], frame["task_id"]) == ("A", text("your turn"), id)
    node.client.update_task(id, "input_required")
    original.send(message_id="m3", task_id=id, parts=text("go on"))
    assert (node.texts(), node.client.get_task(id).status) == (["go on"], "working")
    original.send("task.updated", task_id=id, status="completed", artifact={"parts": text("ok")})
    assert node.client.wait_for_task(id).artifacts == [{"parts": text("ok")}]
    node.wait_for(queued=0)


def test_odd_frames_do_not_jam_the_inbox(make_node, original):
    node = make_node("A", "--plaintext")
    node.client.connect(original.listen())
    original.send_text("[" * 5000 + "]" * 5000)
    original.send("task.updated", task_id={"a": 1}, status=["x"])
    original.send(parts=[{"type": "data", "content": float("nan")}], role=5, message_id=[1])
    original.send(parts=text("half \ud83d"), message_id="\ud83d", task_id="\ud83d", role="user")
    original.send("news", parts="none")
    node.wait_for(messages_received=3)
    assert node.call("/messages?role=user")[1]["total"] == 1
    events = node.client.stream(since=0)
    assert any(event.get("parts") == text("half \ud83d") for event in events)
    assert node.take(3)[2].parts[0].content["type"] == "news"
    assert len(node.client.tasks()) == 1


def test_what_a_drop_swallowed_is_sent_again(make_node, original):
    node, link = make_node("A", "--plaintext"), original.listen()
    with pytest.raises(RelayError, match="token"):
        node.client.connect(link + "0")
    with Proxy(original.port) as proxy:
        node.client.connect(link.replace(f":{original.port}/", f":{proxy.port}/"))
        proxy.black_hole()
        node.client.send("one")
        proxy.cut()
        node.client.send("two")
        assert [f["parts"] for f in original.received(count=2)] == [text("one"), text("two")]


def test_a_guest_without_a_key_never_gets_anothers_messages(make_node, original):
    node = make_node("A", "--plaintext")
    original.join(node.link)
    node.wait_for(connected=True)
    original.close()
    node.wait_for(connected=False)
    assert node.call("/peer/peer_001/send", {"text": "x"})[0] == 503
    original.sends_card = False
    original.join(node.link)
    original.send(parts=text("no card"))
    assert node.take()[0].from_peer == "peer_002"
    assert node.client.send("the only one left")["peer_id"] == "peer_002"

    with closing(OriginalRelay(sends_card=False)) as stranger:
        stranger.join(node.link + "0")
        assert stranger.received("error")[0]["code"] == "invalid_token"
        assert len(stranger.frames) == 1


def test_only_plaintext_nodes_peer_with_it(make_node, original):
    node = make_node("A")
    with pytest.raises(RelayError, match="--plaintext"):
        node.client.connect(original.listen())
    with pytest.raises((InvalidMessage, OSError)):
        connect(node.link.replace("acp://", "ws://"), proxy=None).__enter__()
    assert original.frames == node.client.peers() == []


def test_two_plaintext_nodes_still_have_keys_and_acks(make_node):
    a = make_node("A", "--plaintext")
    b = make_node("B", "--plaintext", "--join", a.link)
    assert wait_until(a.client.peers)[0]["key"] == b.client.status()["key"]
    b.kill()
    a.client.send("kept")
    assert b.start().texts() == ["kept"]


def test_showing_a_certificate_is_not_enough(make_node, tmp_path):
    from actp.peer.identity import Identity

    node = make_node("A", "--plaintext")
    victim, liar = (Identity(str(tmp_path / name)) for name in ("victim.pem", "liar.pem"))
    with closing(OriginalRelay(sends_card=False)) as guest:
        guest.join(node.link)
        shown = {"certificate": victim.certificate, "nonce": "n"}
        guest.send("acp.agent_card", card={"capabilities": {"acks": True}}, actp=shown)
        nonce = guest.received("acp.agent_card")[0]["actp"]["nonce"]
        proof = liar.prove(nonce, node.client.status()["key"], secure=False)
        guest.send("actp.hello", proof=proof, stream="s", acked=0, your_stream="", received=0)
        assert "did not prove its key" in guest.received("error")[0]["message"]
    assert node.client.peers() == []
