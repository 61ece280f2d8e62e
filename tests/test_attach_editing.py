"""`actp attach` in a real terminal, under tmux."""

import shlex
import stat

from support import ACTP, counted, need
from support.tmux import Tmux


def attach(server, *args):
    argv = [*ACTP, "attach", f"test@{server.url}", *args]
    return Tmux(argv, server.client_env | {"ACTP_TOKEN": server.token}, server.root)


def prompts(server):
    return [m["params"]["prompt"][0]["text"] for m in server.agent_received("session/prompt")]


def test_cursor_keys_history_and_a_pasted_block(server):
    with attach(server) as terminal:
        terminal.see_last(">")
        terminal.type("echo ac")
        terminal.press("Left", "b", "Enter")
        terminal.see_last("> echo abc", "abc", ">")
        terminal.press("Up")
        terminal.see_last("abc", "> echo abc")
        terminal.enter("d")
        terminal.see_last("abcd", ">")
        terminal.paste("echo 1\necho 2\necho 3\n")
        terminal.see_last("> echo 1", "echo 2", "echo 3")
        terminal.press("Enter")
        terminal.see_last("123", ">")
        terminal.enter(" echo private")
        terminal.see_last("private", ">")
        terminal.type("thrown away")
        terminal.press("C-c", "C-d")
        terminal.see_last("private", "exit status 0")
    assert prompts(server) == ["echo abc", "echo abcd", "echo 1\necho 2\necho 3", "echo private"]
    history = server.root / "laptop/.actp/history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600 and "private" not in history.read_text()
    with attach(server) as terminal:
        terminal.see_last(">")
        terminal.press("Up")
        terminal.see_last("> echo 1", "echo 2", "echo 3")


def test_output_and_questions_leave_a_draft_alone(server):
    editor = server.connect()
    session = editor.new_session()
    turn = editor.prompt(session, "echo begun\ngate a\nstream 600 1\ngate b\npermission Edit it")
    editor.wait_for_text("begun")
    with attach(server) as terminal:
        terminal.see_last(">")
        terminal.type("1")
        terminal.see_last("> 1")
        server.open_gate("a")
        for letter in " more thing":
            terminal.type(letter)
        terminal.see("599\n> 1 more thing")
        assert counted(600).strip() in " ".join(terminal.lines)
        server.open_gate("b")
        terminal.see("Choose 1-")
        assert terminal.lines[-1].endswith(":")
        terminal.enter("1")
        terminal.see_last("permission: allow", "> 1 more thing")
        turn.result()
    assert len(prompts(server)) == 1


def test_the_keys_still_work_after_ctrl_z_and_fg(server):
    env = server.client_env | {"ACTP_TOKEN": server.token, "PS1": "$ "}
    with Tmux([need("bash"), "--norc"], env, server.root) as terminal:
        terminal.enter(shlex.join([*ACTP, "attach", f"test@{server.url}"]))
        terminal.see_last(">")
        terminal.type("echo ac")
        terminal.press("C-z")
        terminal.see("Stopped")
        terminal.see_last("$")
        terminal.enter("fg")
        terminal.see_last("> echo ac")
        terminal.press("Left", "b")
        terminal.see_last("> echo abc")
