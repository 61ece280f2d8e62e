"""Changing the settings or the tokens never does silent harm."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from multidict import MultiDict
from support import ACTP, wait_until
from support.server import reserve_port, write_yaml

from actp.client.admin import Admin
from actp.config.saving import SETTLE_SECONDS, write_edited
from actp.config.schema import ServerSettings
from actp.desktop import actions
from actp.desktop.machine import Machine
from actp.errors import ActpError
from actp.server import watching
from actp.server.reloading import make_rules
from actp.server.watching import STALL_SECONDS, WatchedFile

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs leases and prlimit")
WHOLE = "tokens:\n- name: a\n- name: b\n"
HALF = "tokens:\n- name: a\n"
OTHER = "tokens:\n- name: c\n"


class Clock:
    """Stands in for the `time` module."""

    ahead = 0.0

    def time(self):
        return time.time() + self.ahead

    def monotonic(self):
        return self.ahead


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watching, "time", clock := Clock())
    return clock


@pytest.fixture
def watched(tmp_path):
    path = tmp_path / "tokens.yaml"
    path.write_text(WHOLE)
    file = WatchedFile(str(path))
    assert file.poll() is False
    yield path, file
    file.close()


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    ("save", "seconds"),
    [
        (lambda path: path.write_text(OTHER), SETTLE_SECONDS),
        (lambda path: (path.unlink(), path.write_text(HALF)), SETTLE_SECONDS),
        (lambda path: path.write_text(""), STALL_SECONDS),
        (lambda path: path.unlink(), STALL_SECONDS),
    ],
)
def test_a_save_that_may_be_unfinished_counts_only_once_it_has_lasted(
    watched, clock, save, seconds
):
    path, file = watched
    save(path)
    clock.ahead = -60  # so that a slow machine does not let the file age
    assert not file.poll() and file.text == WHOLE
    clock.ahead += seconds - 0.25
    assert not file.poll()
    clock.ahead += 0.25
    assert file.poll() and file.text != WHOLE


def test_a_rename_and_actps_own_write_count_at_once(watched):
    path, file = watched
    write_edited(str(path), HALF)  # revoking the last token leaves the start of the old text
    assert file.poll() and file.text == HALF
    for _ in range(2):  # the second file would get the first one's inode, were that free
        replace(path, OTHER)
    assert file.poll() and file.text == OTHER


@linux_only
def test_a_slow_writer_is_waited_for(watched, clock):
    path, file = watched
    with open(path, "w") as writer:
        print(OTHER, file=writer, flush=True)
        assert not file.poll()
        clock.ahead += 2 * SETTLE_SECONDS
        assert not file.poll() and file.stalled
    assert file.poll() and not file.stalled


def admitted(server, token=...):
    """The server looks at its files for every request."""
    return server.http("/api/v1/info", token=token).status == 200


def test_files_saved_in_place_end_no_link(server):
    editor = server.connect(token=(second := server.create_token("second")))
    turn = editor.prompt(editor.new_session(), "echo a\ngate go\necho b")
    editor.wait_for_text("a")
    for name, cut_at in (("tokens.yaml", "- name: second"), ("actp.yaml", "  workspaces:")):
        path = server.home / name
        whole = path.read_text()
        for part in ("", None, whole[: whole.index(cut_at)], whole[:-9] + "[", whole + "# done\n"):
            if part is None:
                path.unlink()
            else:
                path.write_text(part)
            assert admitted(server, second)
            assert server.status()["agents"]
    server.open_gate("go")
    assert turn.text() == "ab"
    tokens = server.home / "tokens.yaml"
    tokens.write_text(tokens.read_text().partition("- name: second")[0])
    assert editor.wait() == 1  # a deletion that stays does count


def test_a_token_works_and_stops_working_as_its_command_ends(server):
    text = server.actp("token", "create", "--name", "bot", check=True).stdout.strip()
    assert admitted(server, text)
    server.actp("token", "revoke", "bot", check=True)
    assert not admitted(server, text)


@linux_only
def test_a_revocation_outlasts_a_failed_read(server):
    editor = server.connect()
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    try:
        server.actp("token", "revoke", "laptop", check=True)
        wait_until(lambda: "Too many open files" in server.log(), "the failed read")
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert editor.wait() == 1
    assert not admitted(server)


def test_a_revocation_that_the_server_cannot_apply_is_no_success(server):
    server.create_token("bot")
    path = server.home / "tokens.yaml"
    replace(path, path.read_text() + "- {name: laptop, hash: 'sha256:0'}\n")
    done = server.actp("token", "revoke", "bot")
    assert done.returncode == 1 and "accepts it until" in done.stderr
    assert "already a token" in server.actp("status", check=True).stdout


def test_restart_leaves_the_server_running_if_the_next_could_not_start(server):
    started_at = server.info()["startedAt"]
    valid = dict(server.settings)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for change, reason in (
            ({"tls_cert": "typo.pem", "tls_key": "typo.key"}, "typo.pem"),
            ({"listen": f"127.0.0.1:{busy.getsockname()[1]}"}, "already in use"),
            ({"fleet": {"name": "a", "url": "nats://127.0.0.1:1", "tls_ca": "no.pem"}}, "no.pem"),
            ({"state_dir": "elsewhere"}, "state_dir has changed"),
        ):
            write_yaml(server.home / "actp.yaml", {"server": valid | change})
            done = server.actp("restart")
            assert done.returncode == 1 and reason in done.stderr and "left running" in done.stderr
    server.configure()
    replace(server.home / "tokens.yaml", "tokns: []\n")
    assert "tokens.yaml:1" in server.actp("restart").stderr
    assert server.info()["startedAt"] == started_at and admitted(server)


@linux_only
def test_a_port_shared_with_another_program_is_found_or_reported(server, monkeypatch):
    reason = f"cannot listen on 127.0.0.2:{server.port}"
    with socket.create_server(("127.0.0.2", server.port)):
        server.configure(listen=f"127.0.0.2:{server.port}")
        assert reason in server.actp("restart").stderr and server.running()
        # As if the other program had taken the address just after the check.
        monkeypatch.setenv("ACTP_HOME", str(server.home))
        monkeypatch.setattr(Admin, "check_restart", lambda self: None)
        with pytest.raises(ActpError, match=f"did not start again: {reason}"):
            Admin.find(None).restart()


@linux_only
def test_a_start_waits_for_a_save_that_is_under_way(tmp_path, monkeypatch):
    path = tmp_path / "tokens.yaml"
    with open(path, "w") as writer:
        print("tokens:", file=writer, flush=True)

        def finish(_seconds):
            writer.write("- {name: a, hash: 'sha256:0'}\n")
            writer.close()

        monkeypatch.setattr(watching, "time", clock := Clock())
        clock.sleep = finish
        assert list(make_rules(ServerSettings(tokens_file=str(path))).tokens) == ["a"]


def test_status_says_which_change_waits_for_a_restart(server):
    holder, port = reserve_port()
    with holder:
        server.configure(listen=f"127.0.0.1:{port}")
        assert "listen applies after `actp restart`" in server.actp("status").stdout
        assert str(port) in server.actp("restart", check=True).stdout
    assert server.status()["problem"] is None


def test_a_typo_leaves_status_revoke_and_stop_working(make_server):
    server = make_server(start=False)
    (server.home / "tokens.yaml").rename(tokens := server.root / "keys.yaml")
    (server.home / "state").symlink_to(state := server.folder("own-state"))  # for the harness
    server.configure(state_dir=str(state), tokens_file=str(tokens))
    server.start()
    (server.home / "state").unlink()
    path = server.home / "actp.yaml"
    replace(path, path.read_text().replace("  state_dir:", " statedir: ["))
    assert "actp.yaml:" in server.actp("status", check=True).stdout
    assert "actp.yaml:" in json.loads(server.actp("status", "--json").stdout)["problem"]
    server.actp("token", "revoke", "laptop", check=True)
    assert not admitted(server)
    server.actp("stop", check=True)
    assert not server.running()
    assert "actp.yaml:" in server.actp("status").stderr


def test_a_revoked_name_gets_its_sessions_only_with_user(server):
    editor = server.connect()
    session = editor.new_session()
    editor.ask(session, "echo private")

    def create(*flags):
        write_edited(str(server.home / "tokens.yaml"), "tokens:\n")  # no record of the old token
        return server.actp("token", "create", "--name", "laptop", *flags, check=True)

    def sessions(created):
        listed = server.http("/api/v1/sessions", token=created.stdout.strip()).json()
        return [each["id"] for each in listed["sessions"]]

    created = create()
    assert sessions(created) == [] and "--user laptop" in created.stderr
    assert sessions(create("--user", "laptop")) == [session]
    server.stop()
    created = create()
    server.start()
    assert sessions(created) == []
    code = server.admin("POST", "/pair").json()["url"].rpartition("=")[2]
    paired = server.http("/chat/pair", "POST", None, body=json.dumps({"code": code}).encode())
    assert server.http("/api/v1/sessions", token=paired.json()["token"]).json()["sessions"] == []


def test_the_dashboard_makes_the_same_checks(server, monkeypatch):
    monkeypatch.setenv("ACTP_HOME", str(server.home))
    machine = Machine(None)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        form = MultiDict(reach="local", port=str(busy.getsockname()[1]))
        with pytest.raises(ActpError, match="already in use"):
            actions.change_address(machine, form)
    assert machine.server().listen == server.settings["listen"]
    editor = server.connect()
    editor.ask(editor.new_session(), "echo private")
    actions.revoke_token(machine, MultiDict(name="laptop"))
    shown = actions.create_token(machine, MultiDict(name="laptop", access="all", agent="test"))
    assert "a new user, laptop-" in shown


@pytest.mark.parametrize("words", [["help"], ["help", "bridge"], ["version"], ["token", "--help"]])
def test_a_closed_pipe_is_quiet(make_server, words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        env = make_server(start=False).env
        done = subprocess.run([*ACTP, *words], env=env, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")


@linux_only
def test_output_that_cannot_be_written_is_a_failure(make_server):
    with open("/dev/full", "wb") as full:
        env = make_server(start=False).env
        done = subprocess.run([*ACTP, "help"], env=env, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"actp: [Errno 28] No space left on device\n")
