"""`-p`, as scripts and people use it."""

import json
import os
import subprocess
import threading

import pytest
from support import Server, counted
from support.terminal import CTRL_C, Terminal
from websockets.sync.server import serve

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b1mb\r"


@pytest.fixture(scope="module")
def server():
    shared = Server().start()
    yield shared
    shared.close()


def prompt(server, text, *flags, **options):
    return server.client_actp(f"test@{server.url}", "-p", text, *flags, **options)


def at_terminal(server, text, *flags, **streams):
    return Terminal(server, f"test@{server.url}", "-p", text, *flags, **streams)


def sends(kind, **fields):
    return "update " + json.dumps({"sessionUpdate": kind, **fields})


def says(text, kind="agent_message_chunk"):
    return sends(kind, content={"type": "text", "text": text})


def test_only_the_answer_is_on_stdout(server):
    script = [says("hmm", "agent_thought_chunk"), "diff a.txt", "stream 50"]
    done = prompt(server, "\n".join(script), check=True)
    assert done.stdout == counted(50)
    assert "hmm" in done.stderr and "* Edit a.txt" in done.stderr


def test_the_prompt_can_come_from_stdin_and_runs_in_the_default_folder(server):
    done = prompt(server, "-", input="\ufeffcwd", check=True)
    assert json.loads(done.stdout) == str(server.workspace)
    empty = prompt(server, "-", input="\n")
    assert empty.returncode == 1 and "empty" in empty.stderr


@pytest.mark.parametrize(
    "flags, choice", [(["--yes"], "allow"), (["--no"], "reject"), ([], "reject")]
)
def test_permissions_without_a_terminal(server, flags, choice):
    done = prompt(server, "permission", *flags, check=True)
    assert done.stdout == f"permission: {choice}"
    assert ("--yes" in done.stderr) == (not flags)


def test_no_runs_the_turn_in_a_mode_that_asks_and_gives_the_mode_back(server):
    editor = server.connect()
    session = editor.new_session()
    editor.request("session/set_mode", sessionId=session, modeId="acceptEdits")
    refusing = prompt(server, "mode", "--no", "--session", session, check=True)
    assert json.loads(refusing.stdout)["mode"] == "default"
    assert editor.ask_json(session, "mode")["mode"] == "acceptEdits"


def test_no_sends_nothing_to_a_server_that_does_not_confirm_it(server):
    methods = []

    def add_link_id(connection, request, response):
        response.headers["Actp-Link-Id"] = "link"

    def older_server(connection):
        for frame in map(json.loads, connection):
            if frame["t"] == "bye":
                return
            if frame["t"] == "msg":
                methods.append(frame["msg"]["method"])
                reply = {
                    "jsonrpc": "2.0",
                    "id": frame["msg"]["id"],
                    "result": {"protocolVersion": 1},
                }
                connection.send(json.dumps({"t": "msg", "seq": len(methods), "msg": reply}))

    options = {"subprotocols": ["actp.v1"], "process_response": add_link_id}
    with serve(older_server, "127.0.0.1", 0, **options) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        address = f"test@http://127.0.0.1:{listener.socket.getsockname()[1]}"
        done = server.client_actp(address, "--no", "--cwd", "/work", "-p", "write a file")
    assert done.returncode == 1 and "Upgrade actp on the server" in done.stderr
    assert methods == ["initialize"]


def test_json_is_one_message_a_line(server):
    done = prompt(server, "stream 3", "--json", check=True)
    messages = [json.loads(line) for line in done.stdout.splitlines()]
    chunks = [m["params"]["update"] for m in messages if m.get("method") == "session/update"]
    assert "".join(c["content"]["text"] for c in chunks if "content" in c) == counted(3)
    assert messages[-1]["result"]["stopReason"] == "end_turn"


@pytest.mark.parametrize("text, why", [("fail -32603 no credit", "no credit"), ("exit", "fatal")])
def test_a_turn_that_fails_exits_1(server, text, why):
    done = prompt(server, text)
    assert done.returncode == 1 and why in done.stderr


def test_a_session_goes_on_in_its_own_folder_without_its_history(server):
    (folder := server.workspace / "sub").mkdir()
    first = prompt(server, "echo one", "--cwd", folder, check=True)
    session = first.stderr.split("session ")[1].split()[0]
    assert prompt(server, "recall", "--continue").stdout == 'recall: ["echo one"]'
    prompt(server, "echo another session", check=True)
    assert json.loads(prompt(server, "cwd", "--session", session[:-2]).stdout) == str(folder)
    unknown = prompt(server, "echo x", "--session", "no-such-session")
    assert unknown.returncode == 1 and "no-such-session" in unknown.stderr


def test_yes_does_not_approve_another_clients_turn(server):
    editor = server.connect()
    session = editor.new_session()
    theirs = editor.prompt(session, "permission")
    question = editor.question()
    with at_terminal(
        server, "echo mine", "--yes", "--session", session, stdout=subprocess.PIPE
    ) as ours:
        ours.expect("waiting for the turn")
        editor.choose(question, "reject_once")
        assert theirs.text() == "permission: reject"
        assert ours.process.communicate()[0] == b"mine"
        assert ours.wait() == 0 and "allowed" not in ours.screen


def test_yes_does_not_take_another_clients_identical_prompt_for_its_own(server):
    editor, rival = server.connect(), server.connect()
    session = editor.new_session()
    editor.prompt(session, "gate same-words")
    editor.request("session/list")  # the first prompt has been routed by now
    rival.load(session)
    theirs = rival.prompt(session, "permission")
    rival.request("session/list")
    flags = "--yes", "--session", session
    with at_terminal(server, "permission", *flags, stdout=subprocess.PIPE) as ours:
        ours.expect("waiting for the turn")
        server.open_gate("same-words")
        ours.expect("another turn has a question")
        rival.choose(rival.question(), "reject_once")
        assert theirs.text() == "permission: reject"
        assert ours.process.communicate()[0] == b"permission: allow"
        assert ours.wait() == 0 and ours.screen.count("allowed") == 1


def test_ctrl_c_withdraws_a_waiting_prompt_and_leaves_the_running_turn(server):
    editor = server.connect()
    session = editor.new_session()
    theirs = editor.prompt(session, "permission")
    question = editor.question()
    with at_terminal(server, "echo withdrawn", "--session", session) as ours:
        ours.expect("another turn has a question")
        ours.type(CTRL_C)
        ours.expect("cancelled")
        assert ours.wait() == 130
    editor.choose(question)
    assert theirs.text() == "permission: allow"
    assert "withdrawn" not in editor.ask(session, "recall")


def test_a_subagents_permission_shows_the_call_that_it_names(server):
    call = {"toolCallId": "t", "title": "Clean", "rawInput": {"run": "rm x"}}
    params = {"sessionId": "child", "update": {"sessionUpdate": "tool_call", **call}}
    request = {
        "sessionId": "child",
        "toolCall": {"toolCallId": "t"},
        "options": [{"optionId": "y", "name": "Yes", "kind": "allow_once"}],
    }
    lines = [
        {"jsonrpc": "2.0", "method": "session/update", "params": params},
        {"jsonrpc": "2.0", "id": "q", "method": "session/request_permission", "params": request},
    ]
    raw = json.dumps("".join(json.dumps(line) + "\n" for line in lines))
    script = [sends("subagent_update", sessionId="child"), f"raw {raw}", "gate never"]
    with at_terminal(server, "\n".join(script)) as terminal:
        terminal.expect("Permission needed: Clean")
        terminal.expect("run: rm x")


def test_continue_takes_the_newest_session_in_the_folder(server, tmp_path):
    for name in ("a", "b", "unused"):
        (server.workspace / name).mkdir()
    prompt(server, "echo old", "--cwd", "actp://project/b", check=True)
    in_b = prompt(server, "echo new", "--cwd", "actp://project/b", check=True).stderr.split()[1]
    in_a = prompt(server, "echo other", "--cwd", "actp://project/a", check=True).stderr.split()[1]
    (tmp_path / "b").mkdir()
    mapped = "--map", f"{tmp_path}=actp://project"
    for flags in (
        ["--cwd", "actp://project/b/"],
        ["--cwd", server.workspace / "b"],
        ["--cwd", "actp://project/b", *mapped],
        ["--cwd", tmp_path / "b", *mapped],
        mapped,
    ):
        prompt(server, "echo newer", "--session", in_a, check=True)
        done = prompt(server, "cwd", "--continue", *flags, cwd=tmp_path / "b", check=True)
        assert done.stderr.split()[1] == in_b
    for folder, why in (("unused", "no session in"), ("missing", "no folder")):
        done = prompt(server, "echo x", "--continue", "--cwd", f"actp://project/{folder}")
        assert done.returncode == 1 and why in done.stderr


def test_a_session_is_not_moved_to_another_folder(server):
    (server.workspace / "elsewhere").mkdir()
    session = prompt(server, "echo one", check=True).stderr.split()[1]
    moved = prompt(server, "cwd", "--session", session, "--cwd", "actp://project/elsewhere")
    assert (moved.returncode, moved.stdout) == (1, "") and "keeps its folder" in moved.stderr
    same = prompt(server, "cwd", "--session", session, "--cwd", "actp://project", check=True)
    assert json.loads(same.stdout) == str(server.workspace)
    assert prompt(server, "echo x", "--session", "").returncode == 1


def test_json_in_a_joined_session_has_only_its_own_turn(server):
    session = prompt(server, "echo history", check=True).stderr.split()[1]
    done = prompt(server, "permission", "--json", "--yes", "--session", session, check=True)
    messages = [json.loads(line) for line in done.stdout.splitlines()]
    assert "session/request_permission" in [message.get("method") for message in messages]
    assert not any(word in done.stdout for word in ("history", "user_message", "_actp/turn"))
    assert messages[-1]["result"]["stopReason"] == "end_turn"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_an_answer_that_cannot_be_written_is_a_failure(server):
    with open("/dev/full", "wb") as full, at_terminal(server, "echo hi", stdout=full) as terminal:
        assert terminal.wait() == 1
        assert "cannot write the output" in terminal.screen and "done in" not in terminal.screen


def test_the_menu_asks_on_the_terminal_when_stdin_is_a_pipe(server):
    with at_terminal(server, "-", stdin=subprocess.PIPE) as terminal:
        terminal.type("1\n")  # typed too early to be an answer
        terminal.process.stdin.write(b"permission First\npermission Second")
        terminal.process.stdin.close()
        terminal.expect("Permission needed: First")
        terminal.expect("Choose")
        terminal.type("\n")
        terminal.expect("permission: cancelled")
        terminal.expect("Choose")
        terminal.type("9\n")
        terminal.expect("Choose")
        terminal.type("1\n")
        terminal.expect("permission: allow")
        assert terminal.wait() == 0


@pytest.mark.parametrize(
    "text, seen", [("echo begun\ngate never", "begun"), ("permission", "Choose")]
)
def test_ctrl_c_cancels_the_turn(server, text, seen):
    before = len(server.agent_received("session/cancel"))
    with at_terminal(server, text) as terminal:
        terminal.expect(seen)
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
    assert len(server.agent_received("session/cancel")) == before + 1


def test_a_second_ctrl_c_leaves_an_agent_that_will_not_stop(server):
    with at_terminal(server, "echo begun\nhang deaf") as terminal:
        terminal.expect("begun")
        terminal.type(CTRL_C)
        terminal.expect("again")
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
    server.open_gate("deaf")


def test_a_turn_cancelled_by_someone_else_exits_1(server):
    with at_terminal(server, "echo begun\ngate never") as terminal:
        terminal.expect("begun")
        session = terminal.screen.split("session ")[1].split("\x1b")[0]
        server.client_actp("sessions", server.url, "cancel", session, check=True)
        assert terminal.wait() == 1
        terminal.expect("stopped early: cancelled")


def test_control_sequences_reach_a_pipe_but_never_a_terminal(server):
    script = "\n".join([says(HOSTILE), sends("tool_call", toolCallId="t", title=HOSTILE)])
    with at_terminal(server, script, stdout=subprocess.PIPE) as piped:
        assert piped.process.communicate()[0] == HOSTILE.encode()
    with at_terminal(server, f"{script}\nfail -32603 {HOSTILE}") as terminal:
        assert terminal.wait() == 1
    assert terminal.screen.count("a]0;title[2J1mb") == 3
    assert not any(bad in terminal.screen for bad in ("\x1b]", "\x07", "\x1b[2J", "\x9b"))


def test_it_imports_nothing_heavy(server):
    server.client_env["PYTHONPROFILEIMPORTTIME"] = "1"
    try:
        log = prompt(server, "echo hi", check=True).stderr
    finally:
        del server.client_env["PYTHONPROFILEIMPORTTIME"]
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "actp.client.prompt" in modules
    assert not modules & {"asyncio", "click", "rich", "aiohttp"}


def test_a_form_is_left_to_a_client_that_has_the_session_open(server):
    editor = server.connect()
    session = editor.new_session()
    with at_terminal(server, "ask Your name?", "--session", session) as ours:
        ours.expect("left to the session's other clients: Your name?")
        answer = {"action": "accept", "content": {"name": "Ann"}}
        editor.answer(editor.question("elicitation/create"), answer)
        ours.expect('"name": "Ann"')
        assert ours.wait() == 0
    alone = prompt(server, "ask Your name?")
    assert json.loads(alone.stdout)["result"] == {"action": "decline"}
