"""Exchanges that are hard to bring about with processes: the test is client, agent and clock."""

import json
import os

import pytest
from support.script import CAN_LOAD, Script

from actp.core import lifecycle
from actp.core.policy import Rules
from actp.server.engine import MAX_OPEN_REQUESTS

DAY = 86400
PERMISSION = "session/request_permission"


@pytest.fixture
def script(tmp_path, caplog):
    yield Script(tmp_path.resolve(), spool_limit=100_000)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def test_a_name_that_is_not_utf8_is_refused_and_could_not_stop_a_commit(script):
    os.mkdir(os.fsencode(script.folder) + b"/caf\xe9")
    os.symlink(b"caf\xe9", f"{script.folder}/cafe")
    script.call(script.link, "session/new", cwd="actp://w", additionalDirectories=["actp://w/cafe"])
    assert "not allowed" in script.read(script.link)[0]["error"]["message"]
    script.board.named("a", "s").folders = ("\udce9",)
    script.engine.commit()
    script.start("a boot", script.board.now)
    assert script.board.named("a", "s").folders == ("?",)


@pytest.mark.parametrize("extra", [{"mcpServers": []}, {"cwd": None}, {"mode_id": "default"}])
def test_no_extra_field_gets_a_mode_past_the_check(script, extra):
    script.call(script.link, "session/set_mode", sessionId="s", modeId="yolo", **extra)
    script.call(
        script.link,
        "session/set_config_option",
        sessionId="s",
        configId="mode",
        value="yolo",
        **extra,
    )
    assert script.read(script.run) == []


@pytest.mark.parametrize(
    "answer",
    [
        {"result": {"outcome": {"optionId": "yolo"}}, "error": {}},
        {"result": {"outcome": {"option_id": "yolo"}}},
        {"result": {"Outcome": {"optionId": "yolo"}}},
        {"result": {"outcome": {"optionId": ["yolo"]}}},
    ],
)
def test_no_shape_of_answer_gets_a_mode_past_the_check(script, answer):
    script.call(script.run, PERMISSION, sessionId="s")
    script.write(script.link, id=script.read(script.link)[0]["id"], **answer)
    (received,) = script.read(script.run)
    assert "yolo" not in json.dumps(received)


def test_unreadable_parameters_cannot_name_another_users_session(script):
    bob = script.connect("bob")
    line = b'{"id":1,"method":"_x/export","params":{"session_id":"s","pad":%b}}\n' % (b"9" * 5000)
    script.engine.receive(bob, line)
    script.engine.commit()
    assert "error" in script.read(bob)[0]


def test_a_question_that_only_an_absent_client_could_answer_times_out(script):
    other = script.join()
    lifecycle.detach(script.board, script.link)
    script.call(script.run, "_x/ask", sessionId="s")
    script.write(other, id=script.read(other)[-1]["id"], error={"code": -32601})
    script.wait()
    assert script.read(script.run) == []
    script.wait(DAY)
    assert script.read(script.run)[0]["id"] == 7


def test_a_new_message_does_not_overtake_a_held_one_in_the_same_step(script):
    script.crash_after_a_turn()
    script.call(script.link, "session/set_mode", sessionId="s", modeId="plan")
    script.reply(CAN_LOAD)
    script.reply({"modes": {"currentModeId": "default"}}, commit=False)
    script.prompt()
    assert script.methods(script.run) == ["session/set_mode", "session/prompt"]


def test_a_turn_that_will_not_leave_a_forbidden_mode_is_cancelled(script):
    script.prompt()
    script.update("current_mode_update", currentModeId="yolo")
    reset = script.read(script.run)[-1]
    script.write(script.link, method="session/cancel", params={"sessionId": "s"})
    assert script.methods(script.run) == ["session/cancel"]
    script.write(script.run, id=reset["id"], error={"code": -32603, "message": "busy"})
    assert script.methods(script.run) == ["session/cancel"]


def test_revoking_stops_a_run_whose_editor_was_reopened(script):
    script.prompt()
    lifecycle.leave(script.board, script.link)
    script.join()
    lifecycle.apply_rules(script.board, Rules(script.settings, {}, {}))
    assert {run.state for run in script.board.runs.values()} == {"stopping"}


@pytest.mark.parametrize("initializes", [False, True])
def test_a_revival_that_hangs_after_its_client_quit_is_stopped_for_good(script, initializes):
    script.crash_after_a_turn()
    script.prompt()
    if initializes:
        script.reply(CAN_LOAD)
    lifecycle.leave(script.board, script.link)
    script.wait(DAY)
    assert script.run.state == "stopping"
    lifecycle.run_exited(script.board, script.run, 0, "")
    script.wait()
    assert (script.board.runs, script.board.links) == ({}, {})


def test_after_a_power_cut_a_long_detached_link_lives_and_its_held_prompt_fails(script):
    script.crash_after_a_turn()
    script.prompt()
    lifecycle.detach(script.board, script.link)
    script.wait(100)
    script.start("another boot", script.board.now)
    assert "may have run" in script.read(script.link)[-1]["error"]["message"]


def test_a_slow_reader_is_ended_but_a_long_replay_is_not(script):
    channel = script.engine.channels[script.link.id]
    while script.link.state != "left":
        assert channel.queued < 100
        for _ in range(5):
            script.update("agent_message_chunk", text="x" * 10_000)
        channel.acknowledge(channel.take(window_lines=1).last)
        if channel.queued == 6 + 1:
            other = script.join()
        script.wait()
        script.read(other)
    loader = script.join()
    script.wait()
    assert ("spool_limit" in script.link.ended, loader.state) == (True, "attached")


@pytest.mark.parametrize(("count", "size"), [(20, 10_000), (MAX_OPEN_REQUESTS + 1, 0)])
def test_an_agent_that_does_not_read_or_answer_cannot_fill_the_disk(script, count, size):
    line = b'{"id":1,"method":"_x","params":"%b"}\n' % (b"x" * size)
    script.engine.receive(script.link, line * count)
    script.engine.commit()
    if not size:
        script.read(script.run)
    script.wait()
    script.call(script.link, "_x")
    assert "too much unread" in script.read(script.link)[0]["error"]["message"]


def test_a_failed_adoption_leaves_no_subagent_behind(script):
    script.call(script.link, "session/load", sessionId="old", cwd=script.folder)
    script.update("subagent_update", session="old", sessionId="child")
    script.write(script.run, id=script.read(script.run)[0]["id"], error={"code": -32603})
    assert [session.client_session_id for session in script.board.sessions.values()] == ["s"]


def test_an_agent_that_reuses_an_id_cannot_hand_over_a_session(script):
    bob = script.connect("bob")
    run = script.board.runs[bob.home]
    script.call(bob, "session/new", cwd=script.folder)
    script.reply({"sessionId": "s"}, run)
    name = script.read(bob)[0]["result"]["sessionId"]
    script.call(bob, "session/prompt", sessionId=name, prompt=[])
    assert (name != "s", script.read(run)[0]["params"]["sessionId"]) == (True, "s")
    assert script.read(script.run) == script.read(script.link) == []


def test_with_notifications_a_question_outlives_its_client_and_max_unattended(script):
    script.tokens["ann"].notify = ["json://127.0.0.1"]
    script.settings.agents[0].max_unattended = 3600
    script.settings.agents[0].unattended_questions = "cancel"
    script.prompt()
    lifecycle.leave(script.board, script.link)
    script.call(script.run, PERMISSION, sessionId="s")
    script.read(script.run)
    script.wait(DAY / 4)
    assert (script.read(script.run), script.run.state) == ([], "starting")
    script.wait(DAY / 4)
    assert script.read(script.run)[0]["result"] == {"outcome": {"outcome": "cancelled"}}


def test_a_load_that_fails_does_not_leave_its_link_watching(script):
    script.crash_after_a_turn()
    other = script.join()
    lifecycle.run_exited(script.board, script.board.runs[other.home], 1, "")
    assert script.board.named("a", "s").watchers == (script.link.id,)


def test_updates_from_before_a_sessions_answer_are_in_its_history(script):
    script.call(script.link, "session/new", cwd=script.folder)
    for session in ("new", "someone else's"):
        script.update("available_commands_update", session, availableCommands=[])
    script.reply({"sessionId": "new"})
    assert script.methods(script.link) == [None, "session/update", "session/update"]
    other = script.connect()
    script.call(other, "session/load", sessionId="new", cwd=script.folder)
    update, answer, _ = script.read(other)
    assert update["params"]["sessionId"] == "new" and "result" in answer


def test_a_client_that_keeps_up_is_never_over_the_spool_limit(script):
    for _ in range(20):  # the fold makes one batch of them, which is twice the limit
        script.read(script.link)
        script.update("agent_message_chunk", content={"text": "x" * 10_000})
    script.wait()
    assert script.link.state == "attached" and len(script.read(script.link)) == 1


def test_a_backlog_is_read_with_no_write_since_the_disk_may_be_full(script):
    for size in (20_000, 10):  # to the tables, and to the log
        script.update("agent_message_chunk", content={"text": "x" * size})
        script.engine.sent(script.link.id)
    commits = script.journal.commits
    assert len(script.read(script.link)) == 2 and script.journal.commits == commits


def test_an_update_is_one_however_its_keys_are_escaped(script):
    update = rb'"\u0075pdate":{"sessionUpdate":"session_info_update","title":"T"}'
    line = b'{"method":"session/update","params":{"sessionId":"s",%b}}\n' % update
    script.engine.receive(script.run, line)
    script.engine.commit()
    assert list(script.journal.transcript(script.board.named("a", "s").id)) == [line]
