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
