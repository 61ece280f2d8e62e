"""Stopping an agent loses nothing, and there is always a way out of a turn."""

import asyncio
import os
import signal

import pytest
from support import agent_entry, gone, wait_until
from support.script import CAN_LOAD

from actp.core import idling, lifecycle
from actp.core.cancelling import CANCEL_GRACE_SECONDS
from actp.errors import Refused
from actp.server.hub import Hub

HOUR = 3600
PERMISSION = "session/request_permission"


def finish_a_turn(script):
    script.prompt()
    script.reply({"stopReason": "end_turn"})
    script.read(script.link)


def history(script, name="s"):
    return b"".join(script.journal.transcript(script.board.named("a", name).id)).decode()


def running(script):
    return [run for run in script.board.runs.values() if run.state != "stopping"]


# Places among the links


def test_an_editor_that_kills_its_bridges_is_never_kept_out(make_server):
    server = make_server(agents=[agent_entry(spare=False)])
    token = server.create_token("zed", max_links=2)
    sessions = []
    for number in range(5):
        client = server.connect(token=token)
        sessions.append(client.new_session())
        client.ask(sessions[-1], f"echo {number}")
        client.kill()
        wait_until(lambda: all(link["state"] == "detached" for link in server.status()["links"]))
    wait_until(lambda: len(server.status()["runs"]) == 2)
    assert server.connect(token=token).load(sessions[0]) == "0"


def test_a_link_that_has_quit_gives_way_though_a_phone_still_watches_its_session(script):
    script.tokens["ann"].max_links = 2
    finish_a_turn(script)
    phone, run = script.join(), script.run
    lifecycle.leave(script.board, script.link)
    script.connect()
    assert (run.state, phone.state) == ("stopping", "attached")


def test_a_real_refusal_names_what_holds_the_places(script):
    script.tokens["ann"].max_links = 2
    script.prompt()
    lifecycle.detach(script.board, script.link)
    other = script.connect()
    with pytest.raises(Refused) as refusal:
        script.connect()
    assert f"{script.link.label} (a client, working)" in str(refusal.value)
    assert f"{other.label} (a client, connected)" in str(refusal.value)


def test_background_work_gives_way_last_only_to_its_own_user_and_is_named(script):
    script.settings.agents[0].max_links = 2
    finish_a_turn(script)
    script.left_running = ["npm run dev"]
    lifecycle.detach(script.board, script.link)
    script.wait(idling.SETTLE_SECONDS)
    lifecycle.detach(script.board, script.connect())
    script.connect("bob")
    with pytest.raises(Refused, match="1 more"):
        script.connect("bob")
    script.connect()
    assert script.run.state == "stopping" and "npm run dev" in history(script)


def test_few_idle_processes_stay_warm(script):
    for number in range(4):
        link = script.connect()
        script.call(link, "session/new", cwd=script.folder)
        script.reply({"sessionId": f"t{number}"}, script.board.runs[link.home])
        script.call(link, "session/prompt", sessionId=f"t{number}", prompt=[])
        script.reply({"stopReason": "end_turn"}, script.board.runs[link.home])
        lifecycle.detach(script.board, link)
        script.wait()
    lifecycle.detach(script.board, script.link)
    script.wait(idling.BLIP_SECONDS)
    assert [list(run.sessions) for run in running(script)] == [["t2"], ["t3"]]
    script.wait(script.settings.idle_close)
    assert running(script) == []


# Background work


def test_a_dev_server_outlives_the_prompt_that_started_it_and_a_restart(make_server):
    server = make_server(idle_close="200ms", agents=[agent_entry(spare=False)])
    prompt = "shell sleep 300 >/dev/null 2>&1 & echo $! >pid"
    server.client_actp(f"test@{server.url}", "-p", prompt, check=True)
    dev_server = int((server.workspace / "pid").read_text())
    server.restart()
    # A run that was started later, and has nothing in the background, comes and goes.
    later = server.client_actp(f"test@{server.url}", "-p", "pid", check=True)
    wait_until(lambda: gone(int(later.stdout)))
    wait_until(lambda: len(server.status()["runs"]) == 1)
    assert not gone(dev_server)
    os.kill(dev_server, signal.SIGKILL)
    wait_until(lambda: not server.status()["runs"])


@pytest.mark.parametrize("leave", [lifecycle.leave, lifecycle.detach])
def test_an_agent_that_sends_updates_between_turns_is_left_to_finish(script, leave):
    finish_a_turn(script)
    leave(script.board, script.link)
    for _ in range(10):
        script.update("tool_call_update", toolCallId="build")
        script.wait(script.settings.idle_close / 4)
    assert running(script)
    script.update("usage_update", used=1)
    script.wait(script.settings.idle_close / 4)
    assert running(script) == []


def test_a_greeting_before_the_first_prompt_is_no_background_work(script):
    script.update("agent_message_chunk", content={"type": "text", "text": "Welcome"})
    finish_a_turn(script)
    lifecycle.leave(script.board, script.link)
    script.wait(idling.SETTLE_SECONDS)
    script.wait()
    assert running(script) == []


def test_an_agent_has_time_to_go_on_from_a_background_command(script):
    finish_a_turn(script)
    script.left_running = ["make"]
    lifecycle.leave(script.board, script.link)
    script.wait(idling.INSPECT_EVERY_SECONDS)
    script.left_running = []
    script.wait(idling.INSPECT_EVERY_SECONDS)
    assert running(script)
    script.update("tool_call", toolCallId="serve")
    script.left_running = ["vite"]
    script.wait(HOUR)
    assert running(script)


def test_a_subagent_that_is_running_keeps_its_process(script):
    script.prompt()
    script.update("subagent_update", sessionId="child", state={"state": "running"})
    script.reply({"stopReason": "end_turn"})
    lifecycle.leave(script.board, script.link)
    script.wait(HOUR)
    assert running(script)
    script.update("subagent_update", sessionId="child", state={"state": "idle"})
    script.wait()
    assert running(script) == []


def test_the_owners_limit_ends_background_work_and_says_so(script):
    script.settings.agents[0].max_unattended = HOUR
    finish_a_turn(script)
    script.left_running = ["vite"]
    lifecycle.leave(script.board, script.link)
    script.wait(HOUR / 4)
    assert running(script)
    script.wait(HOUR)
    assert running(script) == [] and "ended its background work: vite" in history(script)


def test_a_session_that_could_not_come_back_is_kept_for_a_client_that_is_away(script):
    script.run.abilities = ()
    finish_a_turn(script)
    lifecycle.detach(script.board, script.link)
    script.wait(24 * HOUR)
    assert running(script)
    lifecycle.leave(script.board, script.link)
    script.wait()
    assert running(script) == [] and "cannot come back" in history(script)


# Turns with nobody there


def test_a_turn_and_its_later_question_wait_after_the_editor_has_quit(script):
    script.prompt()
    lifecycle.leave(script.board, script.link)
    script.read(script.run)
    script.wait(5 * HOUR)
    script.call(script.run, PERMISSION, sessionId="s")
    script.wait(5 * HOUR)
    assert script.read(script.run) == []
    assert script.methods(script.join())[-1] == PERMISSION


def test_policy_answers_for_a_client_that_has_quit(script):
    script.tokens["ann"].permissions = "auto_allow"
    script.prompt()
    lifecycle.leave(script.board, script.link)
    options = [{"optionId": "yes", "kind": "allow_once"}]
    script.call(script.run, PERMISSION, sessionId="s", options=options)
    assert script.read(script.run)[-1]["result"]["outcome"]["optionId"] == "yes"


def test_time_asleep_counts_for_nothing(script):
    script.settings.agents[0].max_unattended = HOUR
    script.prompt()
    lifecycle.leave(script.board, script.link)
    script.read(script.run)
    now = script.board.now

    async def sleep_and_wake():
        nonlocal now
        hub = Hub(script.engine, lambda: now)
        for seconds in (0.5, 2 * HOUR, 0.5):
            now += seconds
            hub.tick()

    asyncio.run(sleep_and_wake())
    assert script.read(script.run) == []
    script.wait(HOUR)
    assert script.methods(script.run)[0] == "session/cancel"
    assert "max_unattended" in history(script)


# The way out


def cancel(script, link=None):
    script.write(link or script.link, method="session/cancel", params={"sessionId": "s"})


def test_an_agent_that_ignores_cancel_is_replaced(server):
    client = server.connect(capabilities={"session": {"notices": {}}})
    session = client.new_session()
    pid = client.ask_json(session, "pid")
    stuck = client.prompt(session, "echo a\nhang never")
    client.wait_for_text("a")
    client.cancel(session)
    assert server.actp("sessions", "cancel", session).returncode == 0
    assert stuck.result() == {"stopReason": "cancelled"}
    assert "ignored the request to stop" in client.wait_for_update("notice")["title"]
    assert "hang never" in client.ask(session, "recall")
    wait_until(lambda: gone(pid))


def test_replacing_it_spares_another_sessions_turn(script):
    old = script.run
    script.call(script.link, "session/new", cwd=script.folder)
    script.reply({"sessionId": "t"})
    script.write(script.link, id=8, method="session/prompt", params={"sessionId": "t"})
    other_turn = script.read(old)[-1]["id"]
    finish_a_turn(script)
    script.prompt()
    cancel(script)
    script.wait(CANCEL_GRACE_SECONDS)
    assert script.read(script.link)[-1]["result"] == {"stopReason": "cancelled"}
    script.update("agent_message_chunk", content={"text": "from the stuck turn"})
    script.call(old, PERMISSION, sessionId="s")
    assert script.read(script.link) == []
    script.prompt()
    script.reply(CAN_LOAD)
    script.reply({"modes": {"currentModeId": "default"}})
    assert script.run is not old and script.methods(script.run) == ["session/prompt"]
    script.wait(HOUR)
    assert old.state != "stopping"
    script.write(old, id=other_turn, result={"stopReason": "end_turn"})
    script.wait(idling.SETTLE_SECONDS)
    assert old.state == "stopping" and script.read(script.link)[-1]["id"] == 8


@pytest.mark.parametrize("gone_away", [True, False])
def test_stop_on_a_queued_prompt_also_stops_a_turn_whose_client_is_gone(script, gone_away):
    script.prompt()
    script.read(script.run)
    if gone_away:
        lifecycle.detach(script.board, script.link)
    editor = script.join()
    script.call(editor, "session/prompt", sessionId="s", prompt=[])
    cancel(script, editor)
    assert script.read(editor)[-1]["result"] == {"stopReason": "cancelled"}
    assert script.methods(script.run) == ["session/cancel"] * gone_away


def test_a_client_that_prompts_behind_a_question_is_asked_again(script):
    script.prompt()
    script.call(script.run, PERMISSION, sessionId="s")
    editor = script.join()
    script.read(editor)
    script.call(editor, "session/prompt", sessionId="s", prompt=[])
    [again] = script.read(editor)
    script.write(editor, id=again["id"], result={"outcome": {"outcome": "cancelled"}})
    assert "result" in script.read(script.run)[-1]
