"""Nobody is told of a change that a power cut could undo."""

import asyncio
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest
from support import Proxy, wait_until
from support.waiting import PATIENCE_SECONDS

from actp.errors import Refused
from actp.peer.node import Node
from actp.peer.sdk import RelayError
from actp.peer.store import Store
from actp.wire.channel import Batch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulated disk needs /proc")

SENDERS = 8
ASK_SECONDS = 1.0


class Machine:
    """A node on the disk that slow_disk.py simulates."""

    def __init__(self, make_node, home, name):
        self.disk = home / f"disk of {name}"
        self.disk.mkdir()
        script = Path(__file__).with_name("slow_disk.py")
        self.node = make_node(name, command=[sys.executable, str(script), str(self.disk)])
        self.client = self.node.client

    def syncs(self):
        return (self.disk / "begun").stat().st_size

    def hold_syncs(self):
        self.client.status()  # answered once all is synced
        before = self.syncs()
        (self.disk / "hold").touch()
        return lambda: wait_until(lambda: self.syncs() > before, "a sync to begin")

    def cut_power(self):
        self.node.kill()
        (log,) = Path(self.node.env["ACTP_HOME"]).glob(f"peers/{self.node.name}-*/*-wal")
        shutil.copy(self.disk / "synced", log)
        (self.disk / "hold").unlink(missing_ok=True)


@pytest.fixture
def machines(make_node, tmp_path):
    return [Machine(make_node, tmp_path, name) for name in "AB"]


def test_what_was_answered_ok_arrives_once_through_power_cuts(machines):
    a, b = machines
    b.client.connect(a.node.link)
    answered = []
    done = threading.Event()

    def send(sender):
        for number in count():
            if done.is_set():
                return
            with suppress(RelayError):  # never repeated, so only the journal can bring it
                b.client.send(f"{sender} {number}")
                answered.append(f"{sender} {number}")
                continue
            done.wait(0.02)

    with ThreadPoolExecutor(SENDERS) as pool:
        sending = [pool.submit(send, sender) for sender in range(SENDERS)]
        try:
            for victims in ([a], [b], [a, b]):
                goal = len(answered) + 150
                wait_until(lambda goal=goal: len(answered) >= goal, "progress")
                for machine in victims:
                    machine.cut_power()
                for machine in victims:
                    machine.node.start()
        finally:
            done.set()
    for sender in sending:
        sender.result()
    b.node.wait_for(queued=0)
    got = []
    while taken := a.client.recv_messages(1000):
        got += [message.text for message in taken]
    assert set(answered) <= set(got)
    assert len(set(got)) == len(got)
    for sender in range(SENDERS):
        numbers = [int(text.split()[1]) for text in got if text.startswith(f"{sender} ")]
        assert numbers == sorted(numbers)
    assert b.syncs() < len(answered)  # senders share them


def test_a_message_is_not_acknowledged_before_its_sync(machines):
    a, b = machines
    b.client.connect(a.node.link)
    await_sync = a.hold_syncs()
    b.client.send("first")
    await_sync()
    b.client.send("second")
    assert a.node.call("/link", headers={"Origin": "null"})[0] == 403  # its loop is not held
    assert b.client.peer("peer_001")["queued"] == 2
    a.cut_power()
    assert a.node.start().texts(2) == ["first", "second"]


def test_a_task_change_is_kept_and_its_artifact_is_not_repeated(machines):
    a, b = machines
    with Proxy(a.node.ws_port) as proxy:
        b.client.connect(a.node.link.replace(f":{a.node.ws_port}/", f":{proxy.port}/"))
        task_id = b.client.create_task({"text": "work"}, delegate=True).task_id
        a.node.take()
        proxy.drop("down")  # so that B sends the change again
        b.client.update_task(task_id, "completed", artifact="result")
        a.client.wait_for_task(task_id)
        for machine in machines:
            machine.cut_power()
        proxy.restore()
        for machine in machines:
            machine.node.start()
        b.node.wait_for(connected=True, queued=0)
        for machine in machines:
            task = machine.client.get_task(task_id)
            assert (task.status, task.artifacts) == ("completed", ["result"])
        assert a.client.recv_messages() == []  # what was read stays read


def test_a_guest_that_was_accepted_is_still_a_peer(machines):
    a, b = machines
    b.client.connect(a.node.link)
    a.cut_power()
    b.node.kill()
    assert [peer["name"] for peer in a.node.start().client.peers()] == ["B"]


def test_a_failed_sync_is_not_answered_ok_and_stops_the_node(machines):
    a, b = machines
    b.client.connect(a.node.link)
    b.client.send("kept")
    (b.disk / "fail").touch()
    with pytest.raises(RelayError) as refusal:
        b.client.send("in doubt", message_id="m1")
    # The sync that fails first may be an earlier one, and then the node is already gone.
    assert refusal.value.code in ("ERR_STORAGE", "ERR_UNREACHABLE")
    assert b.node.process.wait(PATIENCE_SECONDS) != 0
    assert "Check the disk" in b.node.log()
    assert "in doubt" not in [message.text for message in a.client.history()]
    (b.disk / "fail").unlink()
    b.node.start().client.send("in doubt", message_id="m1")
    b.client.send("last")
    assert a.node.texts(3) == ["kept", "in doubt", "last"]


def test_a_reply_whose_sync_outlasts_the_timeout_is_not_lost(machines):
    a, b = machines
    b.client.connect(a.node.link)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(b.client.ask, "question", timeout=ASK_SECONDS)
        (question,) = a.node.take()
        b.hold_syncs()
        a.client.reply(question, "answer")
        wait([asking], ASK_SECONDS + 0.2)  # until the node's own deadline has passed
        (b.disk / "hold").unlink()
    reply = b.node.take()[0] if asking.exception() else asking.result()
    assert reply.text == "answer"


class SteppedStore(Store):
    """Each sync waits for the test to let it finish."""

    def __init__(self, path):
        super().__init__(path)
        self.may_finish = threading.Semaphore(0)

    def sync_commits(self):
        assert self.may_finish.acquire(timeout=PATIENCE_SECONDS)


def exchange_a_line(node, peer):
    with node.transaction():
        node.queue(peer, b"out")
        peer.channel.accept(Batch(peer.channel.received + 1, 1, b"in\n"))


def test_lines_that_come_during_a_sync_wait_for_the_next(tmp_path):
    async def scenario(store):
        node = Node(store, "A", 10, "boot", has_agent=False)
        with node.transaction():
            peer = node.add_peer("key")
        exchange_a_line(node, peer)
        await asyncio.sleep(0)  # the first sync begins
        exchange_a_line(node, peer)
        assert (peer.channel.ack(), peer.channel.take()) == (0, None)
        store.may_finish.release()
        await node.changed()
        peer.outbox.clear()  # so that lines are read from the journal, which now holds both
        assert (peer.channel.ack(), peer.channel.take().last) == (1, 1)
        store.may_finish.release()
        await node.synced()
        assert (peer.channel.ack(), peer.channel.take().last) == (2, 2)
        node.close()

    with closing(SteppedStore(str(tmp_path / "journal.db"))) as store:
        asyncio.run(scenario(store))


def test_a_full_disk_during_a_sync_undoes_only_the_later_change(tmp_path):
    async def scenario(store):
        node = Node(store, "A", 10, "boot", has_agent=False)
        with node.transaction():
            node.put_fact("first", 1)
        first = asyncio.create_task(node.synced())
        await asyncio.sleep(0)
        store.may_finish.release()
        full = sqlite3.OperationalError("full")
        full.sqlite_errorname = "SQLITE_FULL"
        with pytest.raises(Refused, match="was not done"), node.transaction():
            node.put_fact("second", 2)
            raise full
        await first
        assert ("first" in node.facts, "second" in node.facts) == (True, False)
        assert not node.failure.done()
        node.close()

    with closing(SteppedStore(str(tmp_path / "journal.db"))) as store:
        asyncio.run(scenario(store))
