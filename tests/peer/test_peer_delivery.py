"""What is answered `ok` reaches that peer, and no other, once and in order."""

import resource
import shutil
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support import Proxy, wait_until

from actp.peer.sdk import RelayError

MESSAGES, SENDERS, KILLS = 10_000, 4, 6


def again_until_answered(call):
    deadline = time.monotonic() + 60
    while True:
        try:
            return call()
        except RelayError as error:
            assert error.status == 0 and time.monotonic() < deadline, error
            time.sleep(0.02)


def folder(node):
    return next(Path(node.env["ACTP_HOME"]).glob(f"peers/{node.name}-*"))


def test_ten_thousand_messages_through_kills_of_both_nodes(pair):
    a, b = pair
    got, each = [], MESSAGES // SENDERS

    def send(sender):
        for number in range(each):
            id = f"{sender} {number}"
            again_until_answered(lambda id=id: b.client.send(id, message_id=id))

    def read():
        while "end" not in got[-1:]:
            taken = again_until_answered(lambda: a.client.recv_messages(500))
            got.extend(message.text for message in taken)
            time.sleep(0 if taken else 0.02)

    with ThreadPoolExecutor(SENDERS + 1) as pool:
        reading, sending = pool.submit(read), [pool.submit(send, n) for n in range(SENDERS)]
        for kill in range(1, KILLS + 1):
            wait_until(lambda kill=kill: len(got) >= kill * 1000, "progress", 60)
            victims = [[a], [b], [a, b]][kill % 3]
            for node in victims:
                node.kill()
            for node in victims:
                node.start()
        for sender in sending:
            sender.result()
        b.client.send("end")
        reading.result()
    assert len(got) == MESSAGES + 1
    for sender in range(SENDERS):
        mine = [text for text in got if text.startswith(f"{sender} ")]
        assert mine == [f"{sender} {number}" for number in range(each)]
    assert [len(node.client.peers()) for node in pair] == [1, 1]


def test_cuts_and_lost_acks_in_both_directions(make_node):
    a, b = make_node("A"), make_node("B")
    with Proxy(a.ws_port) as proxy:
        b.client.connect(a.link.replace(f":{a.ws_port}/", f":{proxy.port}/"))
        for number in range(60):
            if number % 20 == 5:
                proxy.drop("down" if number % 40 == 5 else "up")
            if number % 20 == 15:
                proxy.restore()
                proxy.cut()
                wait_until(lambda: not b.client.peer("peer_001")["queued"], "the queue to drain")
            a.client.send(f"{number}")
            b.client.send(f"{number}")
        assert a.texts(60) == b.texts(60) == [f"{number}" for number in range(60)]
    assert a.client.status()["messages_deduped"] == b.client.status()["messages_deduped"] == 0


@pytest.mark.full
def test_a_silent_connection_is_replaced(make_node):
    a, b = make_node("A"), make_node("B")
    with Proxy(a.ws_port) as proxy:
        b.client.connect(a.link.replace(f":{a.ws_port}/", f":{proxy.port}/"))
        proxy.black_hole()
        b.client.send("there")
        a.client.send("back")
        assert (a.texts(), b.texts()) == (["there"], ["back"])


def test_nodes_that_dial_each_other_at_once_are_one_pair(make_node):
    a, b = make_node("A"), make_node("B")
    with ThreadPoolExecutor() as pool:
        ids = pool.map(lambda x, y: x.client.connect(y.link), (a, b), (b, a))
        assert list(ids) == ["peer_001"] * 2
    for number in range(50):
        a.client.send(f"{number}")
        b.client.send(f"{number}")
    assert a.texts(50) == b.texts(50) == [f"{number}" for number in range(50)]


def test_a_peer_is_known_by_its_key_and_gets_only_its_own(pair, make_node, tmp_path):
    a, b = pair
    b.kill()
    a.client.send("for the real B")
    impostor = make_node("B", "--join", a.link, env={"ACTP_HOME": str(tmp_path / "elsewhere")})
    assert [(p["id"], p["name"]) for p in a.client.peers()] == [
        ("peer_001", "B"),
        ("peer_002", "B"),
    ]
    status, answer = a.call("/message:send", {"role": "user", "text": "for whom?"})
    assert (status, answer["connected_peers"]) == (400, ["peer_002"])
    a.client.send("for the other", peer_id="peer_002")
    assert impostor.texts() == ["for the other"]
    link = a.link
    a.kill()
    assert a.start().link == link
    assert b.start().texts() == ["for the real B"]
    assert a.client.connect(b.link) == "peer_001"  # whichever end dials
    assert impostor.client.recv_messages() == []


def test_removing_a_peer_and_replacing_the_token(pair, make_node):
    a, b = pair
    c = make_node("C", "--join", a.link)
    a.actp("remove", "peer_001", check=True)
    wait_until(lambda: "removed" in (b.client.peer("peer_001")["error"] or ""), "the refusal")
    assert b.call("/message:send", {"role": "user", "text": "x"})[0] == 503
    assert b.call("/peers/connect", {"link": a.link})[0] == 403

    old, new = a.link, a.actp("link", "--rotate", check=True).stdout.strip()
    assert b.call("/peers/connect", {"link": old})[0] == 403
    c.kill()
    a.client.send("kept")
    assert a.call("/peers/peer_002", method="DELETE")[0] == 409
    assert c.start().texts() == ["kept"]  # a present peer needs no new token

    assert b.client.connect(new) == "peer_001"
    b.client.send("back")
    assert [(m.from_peer, m.text) for m in a.take()] == [("peer_003", "back")]


def test_a_full_queue_refuses_and_drops_nothing(make_node):
    a = make_node("A", "--max-queue", 5)
    b = make_node("B", "--max-queue", 5, "--join", a.link)
    for number in range(5):
        b.client.send(f"{number}")
    b.wait_for(queued=0)
    for number in range(5, 10):
        b.client.send(f"{number}")
    status, answer = b.call("/message:send", {"role": "user", "text": "too many"})
    assert (status, answer["error_code"]) == (429, "ERR_QUEUE_FULL")
    a.client.send("the other direction still flows")
    assert b.texts() == ["the other direction still flows"]
    assert a.client.status()["messages_unread"] == 5
    assert a.texts(10) == [f"{number}" for number in range(10)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_refuses_and_drops_nothing(pair):
    a, b = pair
    b.client.send("before")
    assert a.texts() == ["before"]
    b.wait_for(queued=0)
    _, most = resource.prlimit(b.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(b.process.pid, resource.RLIMIT_FSIZE, (4096, most))
    assert b.call("/message:send", {"role": "user", "text": "refused"})[0] == 507
    a.client.send("waits")
    resource.prlimit(b.process.pid, resource.RLIMIT_FSIZE, (most, most))
    b.client.send("after")
    assert (a.texts(), b.texts()) == (["after"], ["waits"])


def test_old_history_goes_but_unread_messages_stay(pair):
    a, b = pair
    for text in ("read", "unread", "also unread"):
        b.client.send(text)
    assert a.texts() == ["read"]
    b.wait_for(queued=0)
    a.stop()
    with closing(sqlite3.connect(folder(a) / "journal.db")) as db, db:
        db.execute("UPDATE event SET time = time - 31 * 86400")
    assert [message.text for message in a.start().client.history()] == ["unread", "also unread"]


def test_after_a_power_cut_no_new_message_passes_for_an_old_one(pair, tmp_path):
    a, b = pair
    b.stop()
    journal = folder(b) / "journal.db"
    shutil.copy(journal, tmp_path / "older.db")
    b.start().client.send("never reached the disk")
    assert a.texts() == ["never reached the disk"]
    a.stop()
    b.stop()
    shutil.copy(tmp_path / "older.db", journal)
    with closing(sqlite3.connect(journal)) as db, db:
        db.execute("UPDATE fact SET value = 'an earlier boot' WHERE name = 'running_on'")
    b.start().client.send("has the same number")
    assert a.start().texts() == ["has the same number"]
