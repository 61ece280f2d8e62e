"""`actp status`, `links`, `sessions`, `stop` and `restart`."""

import json
import os

import pytest
from support import run_actp

from actp.cli import sessions as sessions_command
from actp.client import sessions
from actp.errors import ActpError


def test_status_shows_what_waits_and_a_link_can_be_ended(server):
    editor = server.connect("test", "--name", "my-editor")
    session = editor.new_session()
    editor.prompt(session, "permission Edit [bold]it\x1b[2J")
    editor.question()
    shown = server.actp("status", check=True).stdout
    for text in (server.url, "my-editor", session, "waiting", "Edit [bold]it[2J"):
        assert text in shown
    [link] = json.loads(server.actp("status", "--json").stdout)["links"]
    assert link["id"] in server.actp("links", check=True).stdout
    assert "no link starts" in server.actp("links", "end", "zzz").stderr
    server.actp("links", "end", link["id"][:4], check=True)
    assert editor.wait() == 1


def test_restart_keeps_the_turn_and_stop_waits_for_the_end(server):
    editor = server.connect()
    turn = editor.prompt(editor.new_session(), "echo a\ngate go\necho b")
    editor.wait_for_text("a")
    before = server.info()["startedAt"]
    server.actp("restart", check=True)
    assert server.status()["startedAt"] != before
    server.open_gate("go")
    assert turn.text() == "ab"
    server.actp("stop", check=True)
    assert not server.running()


def test_no_server_and_a_stale_file_are_explained(make_server):
    server = make_server()
    info, path = server.info(), server.home / "state/server.json"
    server.stop()
    cases = [
        (None, "no server is running"),
        (json.dumps(info), "ended abruptly"),
        (json.dumps(info | {"pid": os.getpid(), "adminUrl": server.url}), "stale"),
        ("{", "damaged"),
    ]
    for content, reason in cases:
        if content:
            path.write_text(content)
        done = server.actp("status")
        assert done.returncode == 1 and reason in done.stderr
    assert "actp init" in server.client_actp("stop").stderr


def test_sessions_are_listed_shown_cancelled_and_removed(server):
    editor = server.connect()
    session = editor.new_session()
    turn = editor.prompt(session, "diff a.txt\nstream 3\ngate never")
    editor.wait_for_text("2 ")

    def sessions(*words):
        return server.client_actp("sessions", server.url, *words)

    assert "running" in sessions().stdout
    assert "`cancel`" in sessions("rm", session[:6]).stderr
    assert "Cancelled" in sessions("cancel", session[:6]).stdout
    assert turn.result()["stopReason"] == "cancelled"
    editor.close()
    server.configure(agents=[{"id": "test", "command": "/no/such/agent"}])
    server.stop()
    server.start()
    shown = server.client_actp("sessions", "show", server.url, session[:6], check=True).stdout
    assert shown.endswith("> gate never\n* Edit a.txt\n0 1 2 \nstopped: cancelled\n")
    last = json.loads(sessions("show", session, "--json").stdout.splitlines()[-1])
    assert last["params"]["stopReason"] == "cancelled"
    assert sessions("rm", session[:6]).returncode == 0
    assert json.loads(sessions("--json").stdout) == {"sessions": []}
    assert "no session starts" in sessions("show", session).stderr


def test_a_cancel_that_the_agent_ignores_is_no_success(server, monkeypatch):
    editor = server.connect()
    session = editor.new_session()
    editor.prompt(session, "echo a\nhang go")
    editor.wait_for_text("a")
    monkeypatch.setattr(sessions_command, "CANCEL_TIMEOUT_SECONDS", 0)
    monkeypatch.setenv("ACTP_TOKEN", server.token)
    with pytest.raises(ActpError, match="still running"):
        sessions_command.command.main([server.url, "cancel", session], standalone_mode=False)
    server.open_gate("go")


def test_a_remote_whose_token_file_is_missing_is_saved_with_a_warning(make_server):
    server = make_server(start=False)
    done = server.client_actp("remote", "add", "ws", server.url, "--token-file", "typo", check=True)
    assert "cannot be used yet" in done.stderr


def test_a_command_imports_only_what_it_needs(server):
    for words, needless in (
        (["status"], {"psutil", "rich"}),
        (["agents", server.url], {"logging", "ruamel", "rich"}),
        (["sessions", server.url], {"psutil", "ruamel"}),
    ):
        env = server.env | {"ACTP_TOKEN": server.token, "PYTHONPROFILEIMPORTTIME": "1"}
        timings = run_actp(*words, env=env, check=True).stderr.splitlines()
        imported = {line.rpartition("|")[2].strip() for line in timings}
        assert "click" in imported and not imported & needless


def test_without_a_server_name_it_is_this_machine_else_the_only_remote(server):
    editors = [server.connect(), server.connect(token=server.create_token("other"))]
    mine, theirs = (editor.new_session() for editor in editors)
    editors[1].ask(theirs, "stream 2")
    here = json.loads(server.actp("sessions", "--json", check=True).stdout)["sessions"]
    assert {session["id"] for session in here} == {mine, theirs}
    assert "0 1" in server.actp("sessions", "show", theirs, check=True).stdout
    assert "actp sessions SERVER" in server.client_actp("sessions").stderr
    server.client_actp("remote", "add", "ws", server.url, "--token-stdin", input=server.token)
    there = json.loads(server.client_actp("sessions", "--json", check=True).stdout)["sessions"]
    assert [session["id"] for session in there] == [mine]


def test_a_prefix_must_be_unique_unless_it_is_a_whole_id(monkeypatch):
    listed = [{"id": name, "agent": "a"} for name in ("s1", "s10", "t")]
    monkeypatch.setattr(sessions, "fetch_sessions", lambda target, **filters: listed)
    assert sessions.find(None, None, "s1")["id"] == "s1"
    assert sessions.find(None, None, "") is None
    with pytest.raises(ActpError, match="2 sessions start with 's'"):
        sessions.find(None, None, "s")
