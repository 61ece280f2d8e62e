"""The demonstration agent, spoken to directly."""

import sys

import pytest
from support import counted


@pytest.fixture
def machine(make_server):
    return make_server(start=False)


def start_agent(machine):
    client = machine.client([sys.executable, "-m", "actp.agents.demo"])
    client.initialize()
    return client


@pytest.fixture
def client(machine):
    return start_agent(machine)


def test_any_prompt_gets_the_folders_files_and_things_to_try(machine, client):
    (machine.workspace / "notes.txt").touch()
    answer = client.ask(client.new_session(), "What is in this folder?")
    assert "`notes.txt`" in answer
    assert "`permission`" in answer
    assert len(client.updates(kind="agent_message_chunk")) > 10


def test_a_cancelled_stream_stops_and_the_session_goes_on(client):
    session = client.new_session()
    turn = client.prompt(session, "stream 1000 50")
    client.wait_for_text("1 ")
    client.cancel(session)
    assert turn.result() == {"stopReason": "cancelled"}
    assert client.ask(session, "stream 3") == counted(3)


@pytest.mark.parametrize(("kind", "said"), [("allow_once", "allow"), ("reject_once", "reject")])
def test_a_permission_waits_for_its_answer(client, kind, said):
    turn = client.prompt(client.new_session(), "permission")
    client.choose(client.question(), kind)
    assert turn.text() == f"permission: {said}"


def test_a_cancel_ends_a_turn_whose_question_is_open(client):
    session = client.new_session()
    turn = client.prompt(session, "permission")
    client.question()
    client.cancel(session)
    assert turn.result() == {"stopReason": "cancelled"}


def test_null_in_place_of_an_object_neither_ends_it_nor_hangs_a_turn(client):
    turn = client.prompt(client.new_session(), "permission")
    client.answer(client.question(), None)
    assert turn.error()["code"] == -32602
    client.send(id="null-params", method="session/list", params=None)
    reply = client.wait_for(lambda message: message.get("id") == "null-params")
    assert reply["error"]["code"] == -32602


def test_a_session_survives_a_crash(machine, client):
    session = client.new_session()
    client.ask(session, "echo one")
    client.prompt(session, "crash")
    assert client.wait() == 3

    again = start_agent(machine)
    [listed] = again.request("session/list")["sessions"]
    assert (listed["sessionId"], listed["title"]) == (session, "echo one")
    assert again.request("session/list", cwd="/elsewhere") == {"sessions": []}
    assert again.load(session) == "oneCrashing now."
    again.request("session/close", sessionId=session)
    again.resume(session)
    assert again.ask(session, "recall") == 'recall: ["echo one", "crash"]'
    again.request("session/delete", sessionId=session)
    assert again.request("session/list") == {"sessions": []}


def test_bad_requests_fail_alone(client):
    session = client.new_session()
    client.write(b"not json\n42\n")
    assert client.start("no/such").error()["code"] == -32601
    assert client.start("session/new").error()["code"] == -32602
    assert client.start("session/set_mode", sessionId=session, modeId="x").error()["code"] == -32602
    assert client.setup("session/load", sessionId="../other").error()["code"] == -32002
    assert "stream COUNT" in client.prompt(session, "stream of thought").error()["message"]
    assert client.ask(session, "echo still here") == "still here"
    assert client.close() == 0


def test_it_shows_a_diff_a_plan_and_a_form(machine, client):
    session = client.new_session()
    turn = client.prompt(session, "edit")
    question = client.question()
    assert question["params"]["toolCall"]["content"][0]["type"] == "diff"
    client.choose(question)
    assert "I changed nothing" in turn.text() and not list(machine.workspace.iterdir())

    turn = client.prompt(session, "plan")
    client.choose(client.question())
    turn.result()
    steps = client.updates(kind="plan")[-1]["entries"]
    assert {step["status"] for step in steps} == {"completed"}

    turn = client.prompt(session, "form")
    client.answer(client.question("elicitation/create"), {"action": "accept", "content": {"a": 1}})
    assert '{"a": 1}' in turn.text()
