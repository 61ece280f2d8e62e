"""`-p`, as scripts and people use it."""

import json
import subprocess

import pytest
from support import Server, counted
from support.terminal import CTRL_C, Terminal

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
