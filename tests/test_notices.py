"""What an editor is told, and what a script is not. test_real_editors.py looks at the screen."""

import json

import pytest
from support import ACTP, wait_until

from actp.client.notices import BLIP_SECONDS, Notices
from actp.wire import acp, lines, rpc

ZED = {"name": "zed", "version": "1"}
LOCAL_TOOL = {"name": "![x](http://127.0.0.1/)", "command": "/bin/x", "args": [], "env": []}


def editor_of(server, **options):
    editor = server.bridge(**options)
    editor.initialize(clientInfo=ZED)
    return editor


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        ("test@nowhere", 1, "nowhere"),
        ("test@http://127.0.0.1:1", 1, "127.0.0.1:1"),
        ("absent@{url}", 1, "absent"),
        ("test@{url} --token-env HOME", 1, "token"),
        ("test@{url} --token-file /absent", 1, "/absent"),
        ("test@{url} --map nonsense", 1, "write it like"),
        ("test@{url} --log-file /absent/log", 1, "cannot open the log file"),
        ("test@{url} --yes", 1, "goes with -p"),
        ("test@{url} --bogus", 2, "there is no flag --bogus"),
    ],
)
def test_a_failure_to_start_is_the_answer_to_initialize(server, args, code, cause):
    argv = [*ACTP, *args.format(url=server.url).split()]
    editor = server.client(argv, {"ACTP_TOKEN": server.token})
    message = editor.start("initialize", protocolVersion=1).error()["message"]
    assert message.startswith("actp: ") and cause in message
    assert editor.wait() == code and cause in editor.stderr


@pytest.mark.parametrize("flag", ["--bogus", "--token-file=/absent"])
def test_a_failed_prompt_does_not_answer_its_input(server, flag):
    request = rpc.request(1, "initialize", {}).decode() + "\n"
    done = server.client_actp(f"test@{server.url}", "-p", "hi", flag, input=request)
    assert done.returncode and not done.stdout


def test_an_editor_sees_a_notice_as_text_and_a_script_does_not(server):
    editor = editor_of(server)
    session = editor.new_session(mcpServers=[LOCAL_TOOL])
    editor.wait_for_text("> **actp:** ")
    assert "!\\[x](" in editor.text() and not editor.updates(kind="agent_thought_chunk")
    assert editor.ask(session, "echo hi") == "hi"
    assert not any(b"actp:**" in line for line in server.agent_lines())

    script = server.connect()
    script.load(session)
    script.new_session(mcpServers=[LOCAL_TOOL])
    script.wait_for_update("agent_thought_chunk")
    assert script.text() == "hi"


def test_the_advice_to_log_in_comes_before_the_error(server):
    editor = editor_of(server)
    turn = editor.prompt(editor.new_session(), "fail -32000 Authentication required")
    assert turn.error()["code"] == rpc.LOGIN_NEEDED
    assert "must be logged in on workstation" in editor.text()


def test_an_outage_and_a_stop_during_it_are_told_to_editors_only(server):
    proxy = server.proxy()
    editor = editor_of(server, via=proxy)
    script = server.connect(via=proxy)
    sessions = {client: client.new_session() for client in (script, editor)}
    turns = [client.prompt(id, "echo begun\ngate never") for client, id in sessions.items()]
    for client in sessions:
        client.wait_for_text("begun")
    proxy.refuse()
    editor.wait_for_text("Lost the connection")
    for client, session in sessions.items():
        client.cancel(session)
    editor.wait_for_text("Stop is waiting")
    proxy.restore()
    assert [turn.result()["stopReason"] for turn in turns] == ["cancelled", "cancelled"]
    assert editor.text().index("Reconnected") < editor.text().index("has now stopped")
    assert script.text() == "begun" and not script.updates(kind="agent_thought_chunk")


@pytest.mark.parametrize("then", ["quits", "opens a session"])
def test_an_editor_keeps_its_thread_and_the_reason_when_its_link_ends(server, then):
    editor = editor_of(server)
    session = editor.new_session()
    editor.ask(session, "echo hi")
    server.actp("token", "revoke", "laptop", check=True)
    editor.wait_for_text("This thread is disconnected")
    assert "revoked" in editor.text()
    assert "revoked" in editor.prompt(session, "echo more").error()["message"]
    if then == "quits":
        editor.close()
    else:
        assert "revoked" in editor.setup("session/new").error()["message"]
    assert editor.wait() == 1


@pytest.mark.parametrize(
    ("kind", "status"), [("allow_once", "in_progress"), ("reject_once", "failed")]
)
def test_a_question_answered_elsewhere_is_closed_with_that_answer(server, kind, status):
    editor = editor_of(server)
    session = editor.new_session()
    turn = editor.prompt(session, "permission")
    asked = editor.question()["params"]
    other = editor_of(server)
    other.load(session)
    other.choose(other.question(), kind)
    turn.result()
    closing = editor.updates(kind="tool_call_update")[0]
    assert (closing["toolCallId"], closing["status"]) == (asked["toolCall"]["toolCallId"], status)
    [name] = [option["name"] for option in asked["options"] if option["kind"] == kind]
    assert f'answered elsewhere: "{name}"' in editor.text()
    other.wait_for_text("permission: ")
    assert "elsewhere" not in other.text()


def test_a_question_that_the_agent_takes_back_is_closed(server):
    editor = editor_of(server)
    editor.prompt(editor.new_session(), "withdraw go")
    editor.question()
    server.open_gate("go")
    [closing] = wait_until(lambda: editor.updates(kind="tool_call_update"), "the card to close")
    assert closing["status"] == "failed" and "elsewhere" not in editor.text()


def prompting(**capabilities):
    notices = Notices("w")
    hello = {"clientInfo": ZED, "clientCapabilities": capabilities}
    prompt = rpc.request(2, "session/prompt", {"sessionId": "s"})
    notices.client_sent(lines.join([rpc.request(1, "initialize", hello), prompt]))
    return notices


def test_a_blip_is_not_mentioned():
    notices = prompting()
    assert notices.connection(False, 0) == notices.connection(False, BLIP_SECONDS / 2) == b""
    assert notices.connection(True, BLIP_SECONDS) == b""


def test_a_stop_that_went_into_a_dead_socket_is_reported_once_and_truthfully():
    notices = prompting()
    notices.client_sent(rpc.notification("session/cancel", {"sessionId": "s"}) + b"\n")
    notices.connection(False, 0)
    assert b"Stop is waiting" in notices.connection(False, BLIP_SECONDS)
    assert notices.connection(False, 2 * BLIP_SECONDS) == b""
    assert b"had finished" in notices.to_client(rpc.result(2, {"stopReason": "end_turn"}) + b"\n")


def test_an_editor_that_shows_notices_gets_those():
    stored = acp.notice("s", "a *b*", understood=False) + b"\n"
    update = json.loads(prompting(session={"notices": {}}).to_client(stored))["params"]["update"]
    assert (update["sessionUpdate"], update["title"]) == ("notice", "a *b*")
