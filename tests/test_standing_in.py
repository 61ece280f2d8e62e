"""What actp answers in the agent's place is what the agent would have answered."""

import pytest
from support.script import Script

COMMANDS = "available_commands_update"


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def kinds(messages):
    """Each update's kind, and "reply" for a reply."""
    return [m["params"]["update"]["sessionUpdate"] if "method" in m else "reply" for m in messages]


@pytest.mark.parametrize("method", ["session/load", "session/resume"])
def test_the_latest_slash_commands_follow_the_reply_and_come_once_more(script, method):
    script.update(COMMANDS, availableCommands=[{"name": "old"}])
    script.update(COMMANDS, availableCommands=[{"name": "new"}])
    script.start("a boot", script.board.now)
    other = script.connect()
    script.call(other, method, sessionId="s", cwd=script.folder)
    *_, reply, commands = script.read(other)
    assert "result" in reply
    assert commands["params"]["update"]["availableCommands"] == [{"name": "new"}]
    script.wait()
    assert script.read(other) == [commands]
    script.wait()
    assert script.read(other) == []


def test_commands_that_an_agent_sends_within_its_replay_also_follow_its_reply(script):
    script.crash_after_a_turn()
    other = script.connect()
    script.link = other
    script.call(other, "session/load", sessionId="s", cwd=script.folder)
    script.update(COMMANDS, availableCommands=[])
    script.reply({})
    assert kinds(script.read(other)) == [COMMANDS, "reply", COMMANDS]


def test_early_updates_follow_the_reply_that_names_their_session(script):
    for _ in range(2):
        script.call(script.link, "session/new", cwd=script.folder)
    first, second = script.read(script.run)
    script.update(COMMANDS, "one", availableCommands=[])
    script.update("current_mode_update", "two", currentModeId="outdated")
    script.update("session_info_update", "two", title="Two")
    assert script.read(script.link) == []

    modes = {"currentModeId": "default"}
    script.write(script.run, id=second["id"], result={"sessionId": "two", "modes": modes})
    assert kinds(script.read(script.link)) == ["reply", "session_info_update"]
    script.write(script.run, id=first["id"], result={"sessionId": "one"})
    assert kinds(script.read(script.link)) == ["reply", COMMANDS]
    assert script.board.named("a", "two").title == "Two"
