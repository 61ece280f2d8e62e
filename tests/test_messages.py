"""Messages pass as they are, whatever their size, shape or id; what cannot pass fails alone."""

import json

import pytest
from support import agent_entry, wait_until


@pytest.fixture
def client(server):
    return server.connect()


def raw(line):
    return "raw " + json.dumps(line + "\n")


def image(size):
    return {"type": "image", "mimeType": "image/png", "data": "A" * size}


def test_long_lines_arrive_intact_both_ways(client):
    session = client.new_session()
    for size in (65_537, 20 << 20):
        assert client.ask_json(session, "size", image(size)) == [4, size]
        assert client.ask(session, f"big {size}") == "x" * size


def test_a_prompt_over_the_limit_fails_alone_and_is_never_sent(server, client):
    session = client.new_session()
    assert client.ask_json(session, "size", image(26_000_000)) == [4, 26_000_000]
    assert "limit of 64 MiB" in client.prompt(session, "size", image(64 << 20)).error()["message"]
    assert client.ask(session, "echo small") == "small"
    assert len(server.agent_received("session/prompt")) == 2


def test_an_update_over_the_limit_fails_alone(client):
    assert client.ask(client.new_session(), f"big {64 << 20}\necho after") == "after"
    assert "limit of 64 MiB" in client.text(kind="agent_thought_chunk")


def test_pipe_reads_are_not_taken_for_messages(client):
    assert client.ask(client.new_session(), "half") == "one two"


def test_noise_is_logged_and_not_forwarded(make_server):
    server = make_server(agents=[agent_entry("test", "--noisy")])
    client = server.connect()
    assert client.ask(client.new_session(), "noise\necho fine") == "fine"
    assert all(message.get("jsonrpc") == "2.0" for message in client.messages)
    assert "Welcome to the agent" in server.log()
    assert "\x1b" not in server.log()


def test_any_id_comes_back_as_it_was_sent(client):
    ids = [0, "0", -1, 1.5, 2**70, "actp-1", "", None, "\ud800", [1], 1, "1"]
    calls = [client.start("_test/echo", id=id, n=n) for n, id in enumerate(ids)]
    assert [call.result() for call in calls] == [{"n": n} for n in range(len(ids))]


def test_notifications_pass_byte_for_byte(server, client):
    session = client.new_session()
    deep = "[" * 3000 + "]" * 3000
    for line in (
        '{ "method" : "_x/odd", "jsonrpc":"2.0", "params":[1.0, 1e999, "\\u00e9\u00e9"], "x":1 }',
        '{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"$SESSION",'
        '"update":{"sessionUpdate":"new_kind","text":"\\ud83d"}}}',
        f'{{"jsonrpc":"2.0","method":"_x/deep","params":{deep}}}',
    ):
        client.ask(session, raw(line))
        assert line.replace("$SESSION", session).encode() + b"\n" in client.lines
    upward = b'{ "method":"_x/up" ,"jsonrpc":"2.0","params":{"a":"\\ud83d","n":1.50}}'
    client.write(upward + b"\r\n")
    wait_until(lambda: upward in server.agent_lines())


def test_a_malformed_line_harms_nothing_else(client):
    client.write(b'garbage\n\n[1]\n{"jsonrpc":"2.0","id":"bad","method":"x","params":{oops}}\n')
    assert client.request("_test/echo", fine=True) == {"fine": True}
    assert client.wait_for(lambda m: m.get("id") == "bad")["error"]["code"] == -32700


def test_request_ids_inside_messages_are_mapped(server, client):
    session = client.new_session()
    turn = client.start(
        "session/prompt",
        id="mine",
        sessionId=session,
        prompt=[{"type": "text", "text": "withdraw go"}],
    )
    question = client.question()
    client.notify("$/cancel_request", requestId="mine")
    (cancel,) = wait_until(lambda: server.agent_received("$/cancel_request"))
    assert cancel["params"]["requestId"] == server.agent_received("session/prompt")[0]["id"]
    server.open_gate("go")
    turn.result()
    assert client.received("$/cancel_request")[0]["params"]["requestId"] == question["id"]


def test_a_question_outside_any_session_reaches_the_client(client):
    call = client.start("_test/ask", method="elicitation/create", params={"message": "code?"})
    client.answer(client.question("elicitation/create"), {"action": "accept"})
    assert call.result()["result"] == {"action": "accept"}


def test_acp_v2_passes_through_a_drop_and_a_restart_but_is_not_shared(server):
    proxy = server.proxy()
    client, second = server.bridge(via=proxy), server.bridge()
    for each in (client, second):
        assert each.initialize(protocolVersion=2)["protocolVersion"] == 2
    session = client.new_session()
    assert "messageId" in client.prompt(session, "echo a\ngate go\necho b").result()
    client.wait_for_text("a")
    assert server.status()["sessions"][0]["state"] == "running"
    assert "only ACP v1" in second.setup("session/resume", sessionId=session).error()["message"]
    proxy.cut()
    server.kill()
    server.start().open_gate("go")
    client.wait_for_text("ab")
    wait_until(lambda: server.status()["sessions"][0]["state"] == "idle")
