"""What the last release left running and stored is taken up whole."""

import signal

import pytest
from support import counted
from support.released import released_actp


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_upgrade_in_mid_turn_with_a_question_open(make_server, how):
    server = make_server(start=False)
    stranger = server.create_token("stranger")
    server.start(command=released_actp())
    assert server.http("/api/v1/info").json()["version"] == "0.2.0"
    client = server.client([*released_actp(), f"test@{server.url}"], {"ACTP_TOKEN": server.token})
    client.initialize()
    stopped, removed, session = (client.new_session() for _ in range(3))
    client.request("session/set_mode", sessionId=stopped, modeId="plan")
    client.ask(stopped, "echo earlier")
    client.request("session/close", sessionId=stopped)
    assert server.http(f"/api/v1/agents/test/sessions/{removed}", "DELETE").status == 200
    pid = client.ask_json(session, "pid")
    turn = client.prompt(session, "stream 100\npermission\nstream 100")
    question = client.question()
    other = server.connect()
    other.load(session)
    queued = other.prompt(session, "echo queued")
    other.request("_test/echo")  # so the server has the prompt

    server.stop(how)
    server.start()

    listed = server.http("/api/v1/sessions").json()["sessions"]
    assert {s["id"]: s["state"] for s in listed} == {session: "waiting", stopped: "stopped"}
    client.choose(question)
    assert turn.text() == counted(100) + "permission: allow" + counted(100)
    assert queued.text().endswith("queued")
    client.wait_for_text("queued")
    assert len(client.received(question["method"])) == 1
    assert client.ask_json(session, "pid") == pid
    assert other.load(stopped) == "earlier"
    assert other.ask_json(stopped, "mode")["mode"] == "plan"
    intruder = server.connect(token=stranger)
    for name in (stopped, removed):
        assert intruder.setup("session/load", sessionId=name).error()["code"] == -32002
