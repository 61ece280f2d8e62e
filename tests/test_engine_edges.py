"""Where refusals, cancels, background work, the clock and an upgrade meet each other."""

import msgspec
import pytest
from support.script import CAN_LOAD

from actp.core import lifecycle, timers, turns
from actp.core.cancelling import CANCEL_GRACE_SECONDS
from actp.core.idling import BLIP_SECONDS
from actp.errors import Refused
from actp.store import upgrade
from actp.store.journal import encode_record

HOUR = 3600
PERMISSION = "session/request_permission"
OPTIONS = [{"optionId": "yes", "kind": "allow_once"}, {"optionId": "no", "kind": "reject_once"}]
END = {"stopReason": "end_turn"}


def session(script):
    return script.board.named("a", "s")


def set_permissions(script, permissions):
    script.tokens["ann"].permissions = permissions
    lifecycle.apply_rules(script.board, script.rules())


def ask(script, name="s"):
    script.call(script.run, PERMISSION, sessionId=name, options=OPTIONS)


def finish_a_turn(script):
    script.prompt()
    script.reply(END)


def start_a_refusals_turn(script):
    script.link.refuses = True
    script.prompt()
    [request] = script.read(script.run)
    assert request["params"]["modeId"] == "default"
    script.write(script.run, id=request["id"], result={})


def subagent(script, state, parent="s"):
    script.update("subagent_update", parent, sessionId="child", state={"state": state})


# Refusals


def test_auto_allow_does_not_answer_for_a_client_that_refuses(script):
    set_permissions(script, "auto_allow")
    start_a_refusals_turn(script)
    script.read(script.run)
    ask(script)
    assert script.read(script.run) == []
    assert script.methods(script.link)[-1] == PERMISSION


def test_work_that_outlasts_a_refusals_turn_still_has_to_ask(script):
    script.update("current_mode_update", currentModeId="acceptEdits")
    script.left_running = ["a task"]
    start_a_refusals_turn(script)
    script.reply(END)
    assert script.read(script.run) == []
    start_a_refusals_turn(script)  # the mode is set for each, as an agent may leave it unannounced
    script.reply(END)
    lifecycle.leave(script.board, script.link)
    script.wait()
    assert script.read(script.run) == []
    subagent(script, "running")
    script.join()
    script.wait()
    assert script.read(script.run) == []
    subagent(script, "idle")
    script.wait()
    assert script.read(script.run)[-1]["params"]["modeId"] == "acceptEdits"


def test_a_mode_that_was_forbidden_meanwhile_is_not_given_back(script):
    script.update("current_mode_update", currentModeId="acceptEdits")
    script.join()
    start_a_refusals_turn(script)
    script.settings.agents[0].allowed_modes = ["default"]
    lifecycle.apply_rules(script.board, script.rules())
    script.reply(END)
    assert session(script).choices.mode == "default"


def test_a_refusals_prompt_waits_for_a_change_of_mode_that_is_on_its_way(script):
    editor = script.join()
    script.call(editor, "session/set_mode", sessionId="s", modeId="acceptEdits")
    script.link.refuses = True
    script.prompt()
    for _ in range(2):
        for request in script.read(script.run):
            script.write(script.run, id=request["id"], result={})
    script.reply(END)
    assert session(script).last_turn.outcome.stop_reason == "end_turn"
    assert session(script).choices.mode == "acceptEdits"


# Cancelled turns


@pytest.mark.parametrize("why", ["its folder went", "its link was ended"])
def test_auto_allow_permits_nothing_to_a_turn_that_was_cancelled(script, why):
    set_permissions(script, "auto_allow")
    script.join()
    script.prompt()
    if why == "its folder went":
        script.settings.workspaces = []
        lifecycle.apply_rules(script.board, script.rules())
    else:
        lifecycle.end(script.board, script.link, "link_ended", why)
    ask(script)
    assert script.read(script.run)[-1]["result"] == {"outcome": {"outcome": "cancelled"}}


def test_a_question_that_crosses_a_cancel_does_not_cost_the_agent_its_process(script):
    script.prompt()
    lifecycle.leave(script.board, script.link)
    turns.cancel(script.board, session(script))
    ask(script)
    assert script.read(script.run)[-1]["result"] == {"outcome": {"outcome": "cancelled"}}


@pytest.mark.parametrize("other_has", ["a question", "a subagent"])
def test_an_ignored_cancel_spares_another_sessions_work_between_turns(script, other_has):
    run = script.run
    script.call(script.link, "session/new", cwd=script.folder)
    script.reply({"sessionId": "t"})
    if other_has == "a question":
        ask(script, "t")
    else:
        subagent(script, "running", "t")
    script.prompt()
    turns.cancel(script.board, session(script))
    script.wait(CANCEL_GRACE_SECONDS)
    assert not session(script).run and run.state != "stopping"


@pytest.mark.parametrize("obeys", [True, False])
def test_the_owners_limit_cancels_v2_background_work_once(script, obeys):
    script.settings.agents[0].max_unattended = 10
    run = script.run
    session(script).version = 2
    script.update("state_update", state="idle", background=True)
    lifecycle.leave(script.board, script.link)
    script.wait(5)
    script.wait()
    assert script.methods(run).count("session/cancel") == 1
    if obeys:
        script.update("state_update", state="idle")
    script.wait(CANCEL_GRACE_SECONDS)
    assert ("cancelled" in run.stop_reason) is not obeys
    assert run.state == "stopping"


def test_stop_on_a_queued_prompt_stops_a_turn_whose_client_has_closed_the_session(script):
    script.prompt()
    other = script.join()
    script.call(script.link, "session/close", sessionId="s")
    script.call(other, "session/prompt", sessionId="s", prompt=[])
    script.write(other, method="session/cancel", params={"sessionId": "s"})
    assert script.methods(script.run)[-1] == "session/cancel"


# Stopping


def test_another_user_cannot_take_the_place_of_a_run_that_may_have_left_a_command(script):
    script.settings.agents[0].max_links = 2
    script.left_running = ["npm run dev"]
    finish_a_turn(script)
    script.join()  # while it watches, nothing else asks what the run has left running
    lifecycle.leave(script.board, script.link)
    script.wait(5)
    with pytest.raises(Refused):
        script.connect("bob")


def test_it_can_once_the_run_is_known_to_have_left_none(script):
    script.settings.agents[0].max_links = 2
    finish_a_turn(script)
    script.join()
    lifecycle.leave(script.board, script.link)
    script.wait(5)
    script.connect("bob")
    assert script.run.state == "stopping"


@pytest.mark.parametrize("work", ["a command", "a subagent"])
def test_background_work_ends_when_its_folder_is_taken_away(script, work):
    finish_a_turn(script)
    if work == "a command":
        script.left_running = ["npm run dev"]
    else:
        subagent(script, "running")
    script.settings.workspaces = []
    lifecycle.apply_rules(script.board, script.rules())
    script.wait(5)
    assert script.run.state == "stopping"


def test_a_slow_request_outlives_a_lost_connection(script):
    script.call(script.link, "authenticate", methodId="browser")
    lifecycle.detach(script.board, script.link)
    script.wait(BLIP_SECONDS)
    assert script.run.state != "stopping"
    script.wait(script.settings.idle_close)
    assert script.run.state == "stopping"


def test_a_session_that_started_afresh_keeps_its_history(script):
    script.prompt()
    lifecycle.run_exited(script.board, script.run, 1, "")
    script.call(script.link, "session/load", sessionId="s", cwd=script.folder)
    script.reply(CAN_LOAD)
    not_found = {"code": -32002, "message": "not found"}
    script.write(script.run, id=script.read(script.run)[-1]["id"], error=not_found)
    script.reply({"sessionId": "anew"})
    lifecycle.leave(script.board, script.link)
    lifecycle.run_exited(script.board, script.run, 0, "")
    script.wait(2 * HOUR)
    assert session(script)


# The clock


def set_clock_back(script):
    script.board.now -= HOUR
    timers.skip(script.board, -HOUR)


def test_a_clock_set_back_does_not_hide_a_command_left_running(script):
    finish_a_turn(script)
    lifecycle.detach(script.board, script.link)
    script.wait(5)
    set_clock_back(script)
    assert script.run.prompted_at < script.board.now
    lifecycle.attach(script.board, script.link)
    script.left_running = ["npm run dev"]
    finish_a_turn(script)
    lifecycle.leave(script.board, script.link)
    script.wait(5)
    assert script.run.state != "stopping"


def test_a_clock_set_back_does_not_lengthen_the_pause_after_crashes(script):
    for _ in range(3):
        script.run.state = "live"
        lifecycle.run_exited(script.board, script.run, 1, "")
        script.call(script.link, "_any")
    set_clock_back(script)
    script.wait(5)
    script.call(script.link, "_any")
    assert script.link.home in script.board.runs


# An upgrade


@pytest.mark.parametrize("live", [True, False])
def test_a_cancel_that_an_older_format_never_cleared_is_forgotten(script, live):
    fields = msgspec.msgpack.decode(encode_record(session(script)))
    del fields["state"]
    fields |= {"cancelled_at": script.board.now - HOUR, "run": script.run.id if live else 0}
    assert not upgrade.session_from_format_2(msgspec.msgpack.encode(fields), {}).cancelled_at
