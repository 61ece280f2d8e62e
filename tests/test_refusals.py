"""A refusal holds and a narrowed token stops its turn, with the scripted agent."""

import json

import pytest
from support import agent_entry, gone, wait_until
from support.script import Script

from actp.core import lifecycle
from actp.core.cancelling import CANCEL_GRACE_SECONDS

REFUSES = {"_meta": {"actp/refuses": True}}


@pytest.fixture
def lax(make_server):
    """Its agent's sessions open in a mode that does not ask."""
    return make_server(agents=[agent_entry("test", "--start-mode", "acceptEdits")])


def refuser(server, how):
    if how == "--no":
        return server.connect(capabilities=REFUSES)
    return server.connect(token=server.create_token("no", user="laptop", permissions="auto_deny"))


def mode(client, session):
    return client.ask_json(session, "mode")["mode"]


@pytest.mark.parametrize("how", ["--no", "auto_deny"])
def test_its_turns_ask_and_an_editor_that_shares_the_session_gets_its_mode_back(lax, how):
    editor, client = lax.connect(), refuser(lax, how)
    assert mode(client, client.new_session()) == "default"
    session = editor.new_session()
    client.load(session)
    assert mode(client, session) == "default"
    wait_until(lambda: len(editor.updates(session, "current_mode_update")) == 2)
    shown = [update["currentModeId"] for update in editor.updates(session, "current_mode_update")]
    assert shown == ["default", "acceptEdits"]
    assert mode(editor, session) == "acceptEdits"


def test_the_mode_comes_back_though_the_server_and_the_agent_die_in_the_turn(lax):
    editor, client = lax.connect(), refuser(lax, "--no")
    session = editor.new_session()
    editor.ask(session, "echo first")
    client.load(session)
    turn = client.prompt(session, "echo a\ngate go\nexit")
    client.wait_for_text("firsta")
    lax.kill()
    lax.start().open_gate("go")
    turn.error()
    assert mode(editor, session) == "acceptEdits"


def test_nobody_can_loosen_a_refusals_turn(lax):
    editor, client = lax.connect(), refuser(lax, "--no")
    session = editor.new_session()
    client.load(session)
    turn = client.prompt(session, "switch acceptEdits\npermission\nmode")
    question = client.question()
    change = editor.start("session/set_mode", sessionId=session, modeId="acceptEdits")
    editor.request("_test/echo")
    wait_until(lambda: len(lax.agent_received("session/set_mode")) == 2)
    assert not change.done() and not editor.received(question["method"])
    client.choose(question, "reject_once")
    assert '"mode": "default"' in turn.text()
    change.result()
    assert mode(editor, session) == "acceptEdits"


def test_an_agent_with_no_mode_that_asks_is_refused_unless_its_owner_names_one(make_server):
    never = agent_entry("never", preset="opencode")
    told = agent_entry("told", preset="opencode", asking_modes=["plan"])
    server = make_server(agents=[never, told])
    client = server.connect("never", capabilities=REFUSES)
    assert "--no would not hold" in client.setup("session/new").error()["message"]
    editor = server.connect("never")
    client.load(session := editor.new_session())
    assert "asking_modes" in client.prompt(session, "echo a").error()["message"]
    assert not server.agent_received("session/prompt")
    client = server.connect("told", capabilities=REFUSES)
    assert mode(client, client.new_session()) == "plan"


def test_an_option_or_command_that_allows_everything_is_undone_or_refused(make_server):
    server = make_server(agents=[agent_entry(preset="copilot")])
    client = server.connect()
    session = client.new_session()
    assert "not allowed" in client.prompt(session, " /allow-all on").error()["message"]
    values = [{"value": "on"}, {"value": "off"}]
    option = {"id": "allow_all", "currentValue": "on", "options": values}
    update = {"sessionUpdate": "config_option_update", "configOptions": [option]}
    client.ask(session, f"update {json.dumps(update)}")
    [reset] = wait_until(lambda: server.agent_received("session/set_config_option"))
    assert (reset["params"]["configId"], reset["params"]["value"]) == ("allow_all", "off")


def narrowed(server, how):
    if how == "removed":
        server.configure(workspaces=[{"name": "other", "path": str(server.folder("other"))}])
    elif how == "re-pathed":
        server.configure(workspaces=[{"name": "project", "path": str(server.folder("other"))}])
    else:
        path = server.home / "tokens.yaml"
        path.write_text(path.read_text().replace("workspaces:\n  - '*'", "workspaces: []"))
    server.reload()


@pytest.mark.parametrize("how", ["removed", "re-pathed", "token"])
def test_losing_a_folder_cancels_the_turn_in_it_with_the_reason(server, how):
    client = server.connect()
    session = client.new_session()
    turn = client.prompt(session, "echo a\ngate go\nshell touch late")
    client.wait_for_text("a")
    narrowed(server, how)
    message = turn.error()["message"]
    assert "cancelled" in message and "token laptop may no longer use it" in message
    wait_until(lambda: server.status()["sessions"][0]["state"] == "idle")
    assert server.agent_received("session/cancel")
    assert client.prompt(session, "echo b").error()["code"] == -32002


def test_an_agent_that_works_on_in_a_folder_that_was_taken_away_is_stopped(tmp_path):
    script = Script(tmp_path.resolve())
    script.prompt()
    script.settings.workspaces = []
    lifecycle.apply_rules(script.board, script.rules())
    script.wait()
    assert script.run.state != "stopping"
    script.wait(CANCEL_GRACE_SECONDS)
    assert script.run.state == "stopping"


def test_a_session_keeps_its_folder_and_the_editor_is_told(server):
    app, api = server.folder("project/app"), server.folder("project/api")
    first = server.connect()
    session = first.new_session(cwd=str(api))
    pid = first.ask_json(session, "pid")
    first.close()
    wait_until(lambda: gone(pid))
    editor = server.connect("test", "--cwd", str(app), capabilities={"session": {"notices": {}}})
    editor.load(session)
    assert str(api) in editor.wait_for_update("notice")["title"]
    assert editor.ask_json(session, "cwd") == str(api)
