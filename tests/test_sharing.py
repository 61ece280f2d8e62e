"""Clients quit, come back and share sessions; agents die and are revived."""

import os
import signal

import psutil
import pytest
from support import agent_entry, counted, gone, wait_until


def state(server):
    return server.status()["sessions"][0]["state"]


def start(server, *args, **options):
    client = server.connect(*args, **options)
    session = client.new_session()
    return client, session, client.ask_json(session, "pid")


# A client goes


def test_a_turn_finishes_after_its_client_quits_and_then_the_agent_stops(server):
    client, session, pid = start(server)
    client.prompt(session, "echo a\ngate go\necho b")
    assert client.close() == 0
    server.open_gate("go")
    wait_until(lambda: gone(pid))
    assert server.connect().load(session) == f"{pid}ab"


@pytest.mark.parametrize("setting", [{"on_client_exit": "cancel"}, {"max_unattended": "1s"}])
def test_an_unattended_turn_is_cancelled_as_the_settings_say(make_server, setting):
    server = make_server(agents=[agent_entry(**setting)])
    client, session, pid = start(server)
    client.prompt(session, "gate never")
    client.close()
    wait_until(lambda: gone(pid))
    assert len(server.agent_received("session/cancel")) == 1


def test_a_question_that_nobody_can_answer_is_cancelled_at_once_if_the_owner_says_so(make_server):
    server = make_server(agents=[agent_entry(unattended_questions="cancel")])
    client, session, pid = start(server)
    client.prompt(session, "gate go\npermission\nask")
    client.close()
    server.open_gate("go")
    wait_until(lambda: gone(pid))
    results = [reply["result"] for reply in server.agent_received(None)]
    assert results == [{"outcome": {"outcome": "cancelled"}}, {"action": "cancel"}]


@pytest.mark.parametrize(
    ("leave", "timer"), [("kill", "prompt_timeout"), ("close", "reopen_grace")]
)
def test_an_open_question_outlasts_idle_close_and_ends_by_its_own_timer(make_server, leave, timer):
    agent = agent_entry(unattended_questions="cancel")
    server = make_server(idle_close="500ms", agents=[agent], **{timer: "2s"})
    client, session, pid = start(server)
    client.prompt(session, "permission")
    client.question()
    getattr(client, leave)()
    wait_until(lambda: gone(pid))
    assert server.agent_received(None)[0]["result"] == {"outcome": {"outcome": "cancelled"}}


@pytest.mark.parametrize("leave", ["kill", "close"])
def test_a_reopened_editor_gets_the_history_then_the_question_then_the_rest(server, leave):
    client, session, pid = start(server)
    client.prompt(session, "stream 50\npermission\necho !")
    client.question()
    getattr(client, leave)()
    again = server.connect()
    load = again.setup("session/load", sessionId=session)
    assert load.text() == f"{pid}{counted(50)}"
    assert again.text(kind="user_message_chunk") == "pidstream 50\npermission\necho !"
    question = again.question()
    assert again.messages.index(question) > again.messages.index(load.reply())
    again.choose(question)
    again.wait_for_text("permission: allow!")
    assert again.ask_json(session, "pid") == pid
    assert not server.agent_received("session/load")


# Two clients


@pytest.fixture
def pair(server):
    first, session, _ = start(server)
    second = server.connect(token=server.create_token("phone", user="laptop"))
    second.resume(session)
    return first, second, session


def test_joining_in_mid_stream_shows_each_chunk_once(server):
    first, session, pid = start(server)
    second = server.connect()
    turn = first.prompt(session, "stream 600 1")
    first.wait_for_text(" 100 ")
    second.load(session)
    second.wait_for_text(" 599 ")
    assert second.text() == f"{pid}{turn.text()}" == f"{pid}{counted(600)}"


def test_the_first_answer_wins_and_a_settled_question_never_comes_back(server, pair):
    first, second, session = pair
    turn = first.prompt(session, "permission")
    mine, theirs = first.question(), second.question()
    second.choose(theirs, "reject_once")
    assert turn.text() == "permission: reject"
    first.choose(mine)
    assert first.received("$/cancel_request")[0]["params"] == {"requestId": mine["id"]}
    first.load(session)
    first.ask(session, "echo done")
    assert len(server.agent_received(None)) == len(first.received(mine["method"])) == 1


def test_a_watcher_that_cannot_answer_does_not_decide(pair):
    first, second, session = pair
    turn = first.prompt(session, "ask")
    second.send(
        id=second.question("elicitation/create")["id"], error={"code": -32601, "message": "no"}
    )
    second.request("_test/echo")
    first.answer(first.question("elicitation/create"), {"action": "accept"})
    assert "accept" in turn.text()


def test_a_second_prompt_waits_for_the_running_turn_and_can_be_taken_back(server, pair):
    first, second, session = pair
    running = first.prompt(session, "echo a\ngate go")
    second.wait_for_text("a")
    withdrawn = second.prompt(session, "echo never")
    second.cancel(session)
    assert withdrawn.result() == {"stopReason": "cancelled"}
    waiting = second.prompt(session, "echo b")
    second.request("_test/echo")
    server.open_gate("go")
    assert (running.result()["stopReason"], waiting.text()) == ("end_turn", "b")
    first.wait_for_text("ab")
    assert first.text(kind="user_message_chunk") == "echo b"


def test_a_watcher_can_cancel_the_other_clients_turn(pair):
    first, second, session = pair
    turn = first.prompt(session, "permission")
    first.question()
    second.cancel(session)
    assert turn.result() == {"stopReason": "cancelled"}
    assert first.received("$/cancel_request")


def test_close_only_removes_a_watcher_until_the_last(server, pair):
    first, second, session = pair
    first.request("session/close", sessionId=session)
    first.close()
    assert second.ask(session, "echo still here") == "still here"
    assert not server.agent_received("session/close")
    second.request("session/close", sessionId=session)
    assert (len(server.agent_received("session/close")), state(server)) == (1, "stopped")


def test_a_revoked_token_stops_no_agent_that_another_watches(server, pair):
    first, second, session = pair
    pid = second.ask_json(session, "pid")
    server.actp("token", "revoke", "laptop")
    assert first.wait() == 1
    assert second.ask_json(session, "pid") == pid


# An agent goes


@pytest.mark.parametrize("variant", [[], ["--no-resume"]])
def test_a_crash_fails_the_prompt_and_the_next_one_goes_on_in_the_same_mode(make_server, variant):
    server = make_server(agents=[agent_entry("test", *variant)])
    client, session, _ = start(server)
    client.request("session/set_mode", sessionId=session, modeId="plan")
    client.request("session/set_config_option", sessionId=session, configId="model", value="large")
    error = client.prompt(session, "crash").error()
    assert (error["code"], error["data"]["exitCode"]) == (-32603, 3)
    assert "crashed on request" in error["message"]
    assert client.text().endswith("Crashing now.")
    assert client.ask_json(session, "mode") == {"mode": "plan", "model": "large"}  # and no replay
    assert client.ask(session, "recall") == 'recall: ["pid", "crash", "mode"]'
    assert client.ask(client.new_session(), "echo new") == "new"


def test_a_session_that_was_never_prompted_comes_back_under_its_old_id(server):
    client, other, _ = start(server)
    session = client.new_session()
    for expected in ("recall: []", 'recall: ["recall"]'):
        client.prompt(other, "exit").error()
        assert client.ask(session, "recall") == expected
    listed = {entry["sessionId"] for entry in client.request("session/list")["sessions"]}
    assert listed == {session, other}


def test_an_agent_stopped_for_idleness_comes_back_when_the_laptop_does(make_server):
    server = make_server(idle_close="500ms")
    proxy = server.proxy()
    client, session, pid = start(server, via=proxy)
    proxy.refuse()
    wait_until(lambda: gone(pid))
    proxy.restore()
    assert client.ask(session, "recall") == 'recall: ["pid"]'


def test_an_agent_that_cannot_load_gets_a_clear_error(make_server):
    server = make_server(agents=[agent_entry("test", "--no-load")])
    client, session, _ = start(server)
    client.prompt(session, "exit").error()
    assert "cannot load sessions" in client.prompt(session, "echo x").error()["message"]
    assert client.ask(client.new_session(), "echo new") == "new"


def test_an_agent_that_keeps_dying_is_backed_off_with_its_stderr(make_server):
    server = make_server(agents=[agent_entry("test", "--crash-on", "session/new")])
    client = server.connect()
    messages = [client.setup("session/new").error()["message"] for _ in range(4)]
    assert all("fatal error" in message for message in messages)
    assert ["keeps exiting" in message for message in messages] == [False, False, False, True]


def test_a_missing_interpreter_shows_the_exit_code_and_stderr(make_server, tmp_path):
    script = tmp_path / "agent"
    script.write_text("#!/usr/bin/env no-such-interpreter\n")
    script.chmod(0o755)
    server = make_server(agents=[{"id": "test", "command": str(script)}])
    error = server.bridge().start("initialize", protocolVersion=1).error()
    assert error["data"]["exitCode"] == 127
    assert "no-such-interpreter" in error["message"]


def test_a_stubborn_agent_and_its_orphans_are_all_ended(make_server):
    server = make_server(
        agents=[agent_entry("test", "--stubborn", spare=False, on_client_exit="cancel")]
    )
    client, session, pid = start(server)
    orphan = client.ask_json(session, "orphan")
    client.close()
    wait_until(lambda: gone(pid) and gone(orphan))


def test_a_killed_keeper_fails_the_turn_and_its_leavings_are_ended(server):
    client, session, pid = start(server)
    orphan = client.ask_json(session, "orphan")
    turn = client.prompt(session, "echo a\nhang never")
    client.wait_for_text("a")
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    assert "may be missing" in turn.error()["message"]
    assert gone(pid)
    assert gone(orphan)
    assert client.ask(session, "echo back") == "back"


def test_the_next_link_takes_the_spare(server):
    server.connect().close()
    (spare,) = wait_until(
        lambda: [r for r in server.status()["runs"] if r["spare"] and r["keeperPid"]]
    )
    assert psutil.Process(start(server)[2]).ppid() == spare["keeperPid"]
