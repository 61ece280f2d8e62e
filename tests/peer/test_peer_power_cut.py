"""Nobody is told of a change that a power cut could undo."""

import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from support import Proxy, wait_until
from support.waiting import PATIENCE_SECONDS

from actp.peer.sdk import RelayError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulated disk needs /proc")

SENDERS = 8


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
