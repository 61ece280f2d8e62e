"""`actp attach`, beside an editor on the same session."""

import json

import pytest
from support.terminal import CTRL_C, CTRL_D, Terminal


def attach(server, *args):
    return Terminal(server, "attach", f"test@{server.url}", *args)


def test_it_shows_history_answers_the_question_and_leaves_the_turn_running(server):
    editor = server.connect()
    session = editor.new_session()
    editor.ask(session, "stream 3")
    turn = editor.prompt(session, "permission Edit it\ngate go\necho !")
    editor.question()
    editor.ask(editor.new_session(), "echo a newer session, which does not wait")
    with attach(server) as terminal:
        for text in ("> stream 3", "0 1 2", "Attached", "Permission needed: Edit it", "Choose"):
            terminal.expect(text)
        terminal.type("1\n")
        terminal.expect("permission: allow")
        terminal.type(CTRL_C)
        assert terminal.wait() == 0
    server.open_gate("go")
    assert turn.text() == "permission: allow!"
    assert turn.result()["stopReason"] == "end_turn"


def test_a_question_answered_elsewhere_is_dropped_and_a_late_answer_is_no_prompt(server):
    editor = server.connect()
    session = editor.new_session()
    editor.prompt(session, "permission")
    question = editor.question()
    with attach(server, session[:-2]) as terminal:
        terminal.expect("Choose")
        editor.choose(question, "reject_once")
        terminal.expect("answered elsewhere")
        terminal.expect("permission: reject")
        terminal.type("1\n")
        terminal.expect("not sent")
        terminal.type("recall\n")
        terminal.expect('recall: ["permission"]')
        editor.wait_for_text("recall: ")
        terminal.type(CTRL_D)
        assert terminal.wait() == 0


def test_a_new_session_takes_forms_cancels_and_outlives_its_agent(server):
    fields = {
        "colour": {"type": "string", "oneOf": [{"const": "r", "title": "Red"}]},
        "sizes": {"type": "array", "items": {"enum": ["s", "m", "l"]}},
        "count": {"type": "integer"},
        "note": {"type": "string"},
    }
    form = {"mode": "form", "message": "Order", "requestedSchema": {"properties": fields}}
    with attach(server) as terminal:
        terminal.expect("New session")
        terminal.type(f"call elicitation/create {json.dumps(form)}\n")
        for keys in ("1", "1, 3", "many", "2", ""):
            terminal.expect("(Enter skips): ")
            terminal.type(keys + "\n")
        terminal.expect("Choose")
        terminal.type("1\n")
        terminal.expect('"content": {"colour": "r", "sizes": ["s", "l"], "count": 2}')
        terminal.type("stream 9999 50\n")
        terminal.expect("0 1 ")
        terminal.type("/cancel\n")
        terminal.expect("stopped: cancelled")
        terminal.type("exit\n")
        terminal.expect("failed: ")
        terminal.type("stream 3\n")
        terminal.expect("0 1 2")


@pytest.mark.parametrize("typed", ["echo a\nrecall\n", "\ufeffecho a\r\nrecall"])
def test_piped_prompts_run_in_order(server, typed):
    done = server.client_actp("attach", f"test@{server.url}", input=typed, check=True)
    assert 'recall: ["echo a"]' in done.stdout
    wrong = server.client_actp("attach", "test")
    assert wrong.returncode == 1 and "AGENT@SERVER" in wrong.stderr


def test_a_form_is_asked_again_until_it_follows_its_schema(server):
    red = {"const": "r", "title": "Red", "description": "Like a rose"}
    fields = {
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        "colours": {"type": "array", "items": {"anyOf": [red]}},
        "code": {"type": "string", "pattern": "^[A-Z]+$"},
    }
    schema = {"properties": fields, "required": list(fields)}
    asks = f"call elicitation/create {json.dumps({'mode': 'form', 'requestedSchema': schema})}\n"
    with attach(server) as terminal:
        terminal.expect("New session")
        terminal.type(asks)
        terminal.expect("tags (with commas): ")
        for keys, seen in (
            ("", "needs an answer"),
            ("a, b, c", "at most 2 items"),
            ("a, b", "1. Red: Like a rose"),
            ("2", "one of its choices"),
            ("1", "code: "),
            ("x", "must match"),
            ("X", "Choose"),
            ("1", '"content": {"tags": ["a", "b"], "colours": ["r"], "code": "X"}'),
        ):
            terminal.type(keys + "\n")
            terminal.expect(seen)
        terminal.type(asks)
        terminal.expect("tags (with commas): ")
        terminal.type("/decline\n")
        terminal.expect('"action": "decline"')


@pytest.mark.parametrize(
    "typed, why",
    [
        ("fail 1 no credit\necho b\n", "1 of the piped prompts"),
        ("permission\n", "did not answer"),
    ],
)
def test_piped_prompts_that_do_not_end_normally_exit_1(server, typed, why):
    done = server.client_actp("attach", f"test@{server.url}", input=typed)
    assert done.returncode == 1 and why in done.stderr


def test_leaving_names_the_prompts_that_were_not_sent(server):
    editor = server.connect()
    session = editor.new_session()
    turn = editor.prompt(session, "echo begun\ngate go")
    editor.wait_for_text("begun")
    with attach(server) as terminal:
        terminal.expect("Attached")
        for text in ("echo one", "echo two"):
            terminal.type(text + "\n")
            terminal.expect("will be sent")
        terminal.type(CTRL_D)
        terminal.expect("queued on the server: echo one")
        terminal.expect("not sent: echo two")
        assert terminal.wait() == 0
    server.open_gate("go")
    turn.result()
    recalled = editor.ask(session, "recall")
    assert "echo one" in recalled and "echo two" not in recalled


def test_cwd_picks_a_session_in_that_folder_and_moves_none(server):
    (folder := server.workspace / "sub").mkdir()
    editor = server.connect()
    session = editor.new_session()
    editor.ask(session, "echo at the top")
    in_sub = "attach", f"test@{server.url}", "--cwd", "actp://project/sub"
    first = server.client_actp(*in_sub, input="cwd", check=True)
    assert "New session" in first.stdout and str(folder) in first.stdout
    editor.ask(session, "echo newer")
    assert str(folder) in server.client_actp(*in_sub, check=True).stdout
    moved = server.client_actp(*in_sub, session, input="cwd")
    assert moved.returncode == 1 and "keeps its folder" in moved.stderr
