"""What actp answers in the agent's place is what the agent would have answered."""

import json

import pytest
from support import agent_entry, wait_until
from support.script import CAN_LOAD

from actp.core import lifecycle, logins
from actp.wire import rpc

COMMANDS = "available_commands_update"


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


def test_commands_that_come_during_a_clients_own_turn_are_not_repeated(script):
    script.prompt()
    script.update(COMMANDS, availableCommands=[])
    assert kinds(script.read(script.link)) == [COMMANDS]
    script.wait()
    assert script.read(script.link) == []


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


# Noise


REPLY = b'{"jsonrpc":"2.0","id":1,"result":{}}'


@pytest.mark.parametrize(
    "before, after",
    [
        (b"\x1b]0;a {title}\x07", b""),
        (b"\x1b]2;title\x1b\\\x1b[?25l\x1b(B", b"\x1b[0m"),
        (b"\xef\xbb\xbf", b"\x1b]0;{done}\x07 \x07"),
        (b"Loading... \x1b[2K", b""),
    ],
)
def test_what_a_terminal_would_not_show_is_taken_off_a_message(before, after):
    assert rpc.without_terminal_noise(before + REPLY + after) == REPLY


def test_a_title_does_not_swallow_a_reply_and_a_log_does_not_make_one(script):
    script.prompt()
    [prompt] = script.read(script.run)
    reply = json.dumps({"id": prompt["id"], "result": {"stopReason": "end_turn"}}).encode()
    script.engine.receive(script.run, b"\x1b[2mDEBUG\x1b[0m " + reply + b"\n")
    script.commit()
    assert script.read(script.link) == []
    script.engine.receive(script.run, b"\x1b]0;agent\x07" + reply + b"\n")
    script.commit()
    assert script.read(script.link) == [{"id": 7, "result": {"stopReason": "end_turn"}}]


# Set-up


def mcp(key):
    headers = [{"name": "Authorization", "value": key}]
    return [{"type": "http", "name": "m", "url": "https://mcp.example/", "headers": headers}]


def notices(client, session):
    return client.text(session, "agent_thought_chunk") + json.dumps(client.updates(session))


def test_safe_meta_passes_and_the_client_hears_of_the_rest(server):
    editor = server.connect()
    session = editor.new_session()
    editor.ask(session, "echo a")
    point = {"fork": {"version": 1, "messageId": "m"}}
    meta = {"jetbrains": {"air": point | {"novel": 1}}, "additionalRoots": ["/"]}
    fork = editor.setup("session/fork", sessionId=session, _meta=meta).result()["sessionId"]
    assert editor.ask_json(fork, "setup")["_meta"] == {"jetbrains": {"air": point}}
    assert "jetbrains.air.novel, additionalRoots" in notices(editor, fork)
    assert editor.load(fork).startswith("a"), "a live fork's history is the agent's to replay"


def test_another_setup_applies_once_that_disturbs_nobody(server):
    first = server.connect("test", "--offer-mcp")
    session = first.new_session(mcpServers=mcp("old"))
    first.ask(session, "echo a")
    assert first.load(session, mcpServers=mcp("renewed")) == "a"
    assert first.ask_json(session, "mcp") == mcp("renewed")

    second = server.connect("test", "--offer-mcp")
    second.load(session, mcpServers=mcp("second"))
    assert second.ask_json(session, "mcp") == mcp("renewed")
    assert "another client has it open" in notices(second, session)

    first.prompt(session, "echo working\ngate go\necho done")
    second.wait_for_text("working")
    first.close()
    second.resume(session, mcpServers=mcp("second"))
    server.open_gate("go")
    second.wait_for_text("done")
    assert "until its work has ended" in notices(second, session)
    assert second.ask_json(session, "mcp") == mcp("second")

    second.close()
    wait_until(lambda: not any(run for run in server.status()["runs"] if not run["spare"]))
    shown = server.client_actp(f"test@{server.url}", "--session", session, "-p", "mcp", check=True)
    assert json.loads(shown.stdout) == mcp("second"), "our own clients leave the set-up as it is"


# Revival


def test_a_model_that_the_agent_switched_to_outlasts_the_one_that_was_picked(server):
    editor = server.connect()
    session = editor.new_session()
    editor.request("session/set_config_option", sessionId=session, configId="model", value="small")
    editor.ask(session, "model large")
    editor.prompt(session, "exit").error()
    assert editor.ask_json(session, "mode")["model"] == "large"


def test_a_login_is_repeated_for_its_own_link_and_its_secret_is_not_kept(make_server):
    server = make_server(agents=[agent_entry("test", "--needs-login")])
    editor = server.connect()
    editor.request("authenticate", methodId="key", _meta={"key": "made-up-secret"})
    session = editor.new_session()
    editor.prompt(session, "exit").error()
    assert editor.ask(session, "echo back") == "back"
    assert server.connect().setup("session/new").error()["code"] == rpc.LOGIN_NEEDED
    assert len(server.agent_received("authenticate")) == 2

    server.restart()
    for file in server.home.glob("state/journal*"):
        assert b"made-up-secret" not in file.read_bytes(), file
    editor.prompt(session, "exit").error()
    refusal = editor.prompt(session, "echo early").error()
    assert refusal["code"] == rpc.LOGIN_NEEDED and "could not be repeated" in refusal["message"]
    editor.request("authenticate", methodId="key")
    assert editor.ask(session, "echo again") == "again"


def methods_in_a_new_process(script):
    """What the link's next process is sent after `initialize`."""
    script.crash_after_a_turn()
    script.prompt()
    script.reply(CAN_LOAD)
    return script.methods(script.run)


def test_a_login_without_a_secret_is_repeated_after_a_restart(script):
    script.call(script.link, "authenticate", methodId="cached")
    script.reply({})
    script.start("a boot", script.board.now)
    script.link = script.board.links[script.link.id]
    lifecycle.attach(script.board, script.link)
    assert methods_in_a_new_process(script) == ["authenticate"]
    script.wait(logins.GIVE_UP_SECONDS)
    [refusal] = script.read(script.link)
    assert refusal["error"]["code"] == rpc.LOGIN_NEEDED


@pytest.mark.parametrize("sign", ["question", "delay", "logout"])
def test_a_login_that_needed_a_person_or_was_undone_is_not_repeated(script, sign):
    script.call(script.link, "authenticate", methodId="browser")
    [login] = script.read(script.run)
    if sign == "question":
        script.call(script.run, "elicitation/create", requestId=login["id"], mode="url")
        [question] = script.read(script.link)
        script.write(script.link, id=question["id"], result={"action": "accept"})
    elif sign == "delay":
        script.wait(logins.INTERACTIVE_SECONDS)
    script.write(script.run, id=login["id"], result={})
    if sign == "logout":
        script.call(script.link, "logout")
        script.reply({})
    assert methods_in_a_new_process(script) == ["session/load"]
