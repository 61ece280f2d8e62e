"""The server dies, is stopped, or finds its journal in a bad state."""

import os
import random
import shlex
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from support import ACTP, agent_entry, counted, gone, wait_until

from actp.agents.launch import Launch
from actp.server import keepers
from actp.wire import keeper_frames
from actp.wire.channel import Channel


def edit_journal(server, *statements):
    with closing(sqlite3.connect(server.home / "state/journal.db")) as db, db:
        for statement in statements:
            db.execute(statement)


def waiting_turn(server, **options):
    client = server.connect(**options)
    session = client.new_session()
    turn = client.prompt(session, "stream 100\npermission\nstream 100")
    return client, session, turn, client.question()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_permission_answered_while_the_server_is_down_completes_the_turn(server, how):
    client, _, turn, question = waiting_turn(server)
    server.stop(how)
    client.choose(question)
    server.start()
    assert turn.text() == counted(100) + "permission: allow" + counted(100)
    assert len(client.received(question["method"])) == 1


def test_100_cuts_and_20_kills_within_a_turn_of_100_000_chunks(server):
    proxy, rng = server.proxy(), random.Random(1)
    client = server.connect(via=proxy)
    faults = ["cut"] * 100 + ["kill"] * 20
    rng.shuffle(faults)
    turn = client.prompt(client.new_session(), f"bursts {len(faults) + 5} 800")
    for number, fault in enumerate(faults):
        server.open_gate(f"burst-{number}")
        wanted = number * 800 + rng.randrange(3, 800)  # somewhere inside this burst
        client.wait_for_index(lambda message: True, "more chunks", start=wanted)
        if fault == "cut":
            proxy.cut_and_wait()
        else:
            server.kill()
            server.start()
    assert not turn.done()
    for number in range(len(faults), len(faults) + 5):
        server.open_gate(f"burst-{number}")
    assert turn.text() == counted(100_000)
    client.close()
    server.stop()
    assert server.processes() == []


def test_an_agent_can_restart_the_server_in_mid_turn(server):
    client, before = server.connect(), server.info()["startedAt"]
    command = shlex.join([*ACTP, "restart"])
    said = client.ask(client.new_session(), f"shell {command}\necho !")
    assert said.startswith('{"code": 0')
    assert said.endswith("!")
    assert server.info()["startedAt"] != before


def test_stop_ends_the_agents_and_the_link_goes_on_after_the_next_start(server):
    client, session, turn, question = waiting_turn(server)
    assert server.stop() == 0
    assert [p.pid for p in server.processes()] == [client.process.pid]
    server.start()
    assert "the server was stopped" in turn.error()["message"]
    assert client.received("$/cancel_request")[0]["params"]["requestId"] == question["id"]
    assert "permission" in client.ask(session, "recall")


def test_a_second_server_refuses_to_start(server):
    second = server.actp("serve")
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    assert server.http("/health").status == 200


def reboot(server, client, how):
    server.stop(how)
    for process in server.processes():
        if process.pid != client.process.pid:
            process.kill()  # and its socket stays behind, stale
    edit_journal(
        server,
        "UPDATE fact SET value = 'an earlier boot' WHERE name = 'running_on' AND value != ''",
    )
    server.start()


def test_after_a_reboot_the_next_prompt_continues_the_session(server):
    client, session, turn, _ = waiting_turn(server)
    reboot(server, client, signal.SIGTERM)
    assert "machine restarted" in turn.error()["message"]
    assert "permission" in client.ask(session, "recall")


def test_after_a_power_cut_the_link_ends_and_its_session_can_be_loaded(server):
    client, session, turn, _ = waiting_turn(server)
    reboot(server, client, signal.SIGKILL)
    assert "went down without warning" in turn.error()["message"]
    assert client.wait() == 1
    assert server.connect().load(session) == counted(100)


def test_a_journal_from_a_newer_version_is_left_alone(server):
    server.stop()
    edit_journal(server, "PRAGMA user_version = 99")
    before = (server.home / "state/journal.db").read_bytes()
    refused = server.actp("serve")
    assert (refused.returncode, "newer actp" in refused.stderr) == (1, True)
    assert (server.home / "state/journal.db").read_bytes() == before


def test_a_journal_of_garbage_is_kept_aside_and_its_agents_are_ended(server):
    _, session, turn, _ = waiting_turn(server)
    (agent,) = [p for p in server.processes() if p.cmdline()[1:] == agent_entry()["args"]][:1]
    server.stop(signal.SIGTERM)
    (server.home / "state/journal.db").write_bytes(b"garbage" * 1000)
    server.start()
    assert "no longer has this link" in turn.error()["message"]
    (aside,) = server.home.glob("state/journal.damaged-*.db")
    assert aside.read_bytes() == b"garbage" * 1000
    assert aside.name in server.status()["problem"]
    wait_until(lambda: gone(agent.pid))
    assert server.connect().load(session) == counted(100)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE transcript SET data = CAST(replace(data, '50 ', '51 ') AS BLOB)",
        "DELETE FROM outbox WHERE key = (SELECT min(key) FROM outbox WHERE entry IS NOT NULL)",
    ],
)
def test_a_damaged_backlog_is_never_delivered_and_sessions_keep_their_owners(server, damage):
    proxy, stranger = server.proxy(), server.create_token("stranger")
    client = server.connect(via=proxy)
    session = client.new_session()
    turn = client.prompt(session, "gate go\nstream 100")
    wait_until(lambda: server.agent_received("session/prompt"))
    proxy.refuse()
    server.open_gate("go")
    wait_until(lambda: server.status()["sessions"][0]["state"] == "idle")
    server.stop(signal.SIGTERM)
    edit_journal(server, damage)
    server.start()
    proxy.restore()
    assert "remote session lost" in turn.error()["message"]
    assert counted(100).startswith(client.text())
    assert "the journal is damaged" in server.log()
    assert (
        server.connect(token=stranger).setup("session/load", sessionId=session).error()["code"]
        == -32002
    )


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", str(tmp_path)]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("only root on Linux can mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", str(tmp_path)], check=True)


def fill(path):
    with open(path, "wb", buffering=0) as file, pytest.raises(OSError, match="space"):
        while True:
            file.write(bytes(4096))


def test_with_a_full_disk_agents_wait_revoking_works_and_nothing_is_lost(small_disk, make_server):
    files = {
        "state_dir": small_disk / "state",
        "log_dir": small_disk / "logs",
        "tokens_file": small_disk / "tokens.yaml",
    }
    server = make_server(start=False, **files)
    (server.home / "state").symlink_to(files["state_dir"])
    doomed_token = server.create_token("doomed")
    files["tokens_file"].write_bytes((server.home / "tokens.yaml").read_bytes())
    client, doomed = server.start().connect(), server.connect(token=doomed_token)
    doomed_pid = doomed.ask_json(doomed.new_session(), "pid")
    turn = client.prompt(client.new_session(), "echo a\ngate go\nflood 30000")
    client.wait_for_text("a")
    fill(small_disk / "filler")
    server.open_gate("go")
    wait_until(lambda: "nothing is lost" in (server.status()["problem"] or ""))
    assert "free some space" in server.client_actp(f"test@{server.url}", input="").stderr
    revoked = server.actp("token", "revoke", "doomed")
    assert revoked.returncode == 0, revoked.stderr
    assert doomed.wait() == 1
    wait_until(lambda: gone(doomed_pid))
    assert not turn.done()
    (small_disk / "filler").unlink()
    assert turn.text() == "a" + counted(30000)


def test_a_keeper_with_no_server_stops_its_agent_and_leaves_the_output(tmp_path):
    path = str(tmp_path / ("long" * 30))[:-20]
    os.mkdir(path)
    script = "echo first; cat; printf last; echo why >&2; exit 5"
    pid = keepers.spawn(
        f"{path}/run", Launch(["/bin/sh", "-c", script], dict(os.environ), "/"), 0.2
    )
    os.waitpid(pid, 0)
    assert os.listdir(path) == ["run.remains"]
    with open(f"{path}/run.remains", "rb") as file:
        output, frames = keeper_frames.Reader(Channel()).feed(file.read())
    assert (output, frames) == (b"first\nlast\n", [(keeper_frames.EXITED, 0, b"5\nwhy\n")])


def test_where_orphans_leave_the_keeper_it_finds_them_by_its_session(tmp_path, monkeypatch):
    """As on macOS, which also hides the environment of its own programs."""
    monkeypatch.setattr(keepers, "_START", f"import sys; sys.platform = 'darwin'; {keepers._START}")
    script = "(env -i /bin/sleep 60 >/dev/null 2>&1 & echo $! > orphan)"
    launch = Launch(["/bin/sh", "-c", script], dict(os.environ), str(tmp_path))
    os.waitpid(keepers.spawn(str(tmp_path / "run"), launch, 0.2), 0)
    assert gone(int((tmp_path / "orphan").read_text()))
