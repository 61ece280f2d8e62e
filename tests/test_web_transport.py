"""ACP's official transport at /acp/{agent}, with plain clients."""

import json
import socket
import sys
import time

import pytest
from support import agent_entry, counted, wait_until
from support.client import text_in
from support.web import INITIALIZE, HttpConnection, open_socket, socket_client
from websockets.exceptions import InvalidStatus

from actp.doors.acp_connection import OPENING_SECONDS

JSON = {"Content-Type": "application/json"}
EVENTS = {"Accept": "text/event-stream"}


def attached(server):
    return [link for link in server.status()["links"] if link["state"] == "attached"]


def message(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


# WebSocket


def test_sockets_and_their_sessions_stay_apart(server):
    clients = [socket_client(server) for _ in range(3)]
    pairs = [(client, client.new_session()) for client in clients for _ in range(2)]
    turns = [client.prompt(s, f"stream {300 + n}") for n, (client, s) in enumerate(pairs)]
    assert [turn.text() for turn in turns] == [counted(300 + n) for n in range(6)]
    assert len({client.ask(session, "pid") for client, session in pairs}) == 3


def test_a_socket_lost_in_a_turn_is_a_client_that_quit(server):
    first = socket_client(server)
    session = first.new_session()
    first.prompt(session, "echo one\ngate go\necho two")
    first.wait_for_text("one")
    first.kill()
    assert wait_until(lambda: server.audit("link_ended"))[0]["code"] == "bye"

    editor = server.connect()
    assert editor.load(session) == "one"
    server.open_gate("go")
    editor.wait_for_text("onetwo")


def test_a_question_open_at_a_disconnect_is_asked_again(server):
    first = socket_client(server)
    session = first.new_session()
    first.prompt(session, "permission\necho done")
    first.question()
    first.kill()
    wait_until(lambda: not attached(server))

    second = socket_client(server)
    second.load(session)
    second.choose(second.question())
    second.wait_for_text("done")


def test_cwd_in_the_url_replaces_the_clients(server):
    client = socket_client(server, "/acp/test?cwd=actp://project")
    session = client.new_session(cwd="C:\\work")
    assert client.ask_json(session, "cwd") == str(server.workspace)
    [listed] = client.request("session/list", cwd="C:\\work")["sessions"]
    assert (listed["sessionId"], listed["cwd"]) == (session, "C:\\work")

    connection = HttpConnection(server, "/acp/test?cwd=actp://project")
    events = connection.events()
    connection.prompt(connection.new_session(events, cwd="/elsewhere"), "cwd")
    assert json.loads(text_in(events.until_reply())) == str(server.workspace)


def test_a_bad_frame_fails_alone(server):
    with open_socket(server, "/acp/test") as web:
        assert web.response.headers["Acp-Connection-Id"]
        for frame, code in (("{nope", -32700), (" [{}]", -32600)):
            web.send(frame)
            assert json.loads(web.recv())["error"]["code"] == code
        web.send(message("_test/echo"))  # binary, and so ignored
        web.send(json.dumps(json.loads(message("initialize", **INITIALIZE)), indent=2))
        assert json.loads(web.recv())["result"]["protocolVersion"] == 1


def test_a_frame_over_the_limit_is_refused_by_its_header(server):
    with open_socket(server, "/acp/test") as web:
        web.socket.sendall(b"\x81\xff" + (65 << 20).to_bytes(8) + b"mask")
        wait_until(lambda: web.close_code)
        assert (web.close_code, "64 MiB" in web.close_reason) == (1009, True)


def test_a_client_that_reads_late_loses_nothing(server):
    client = socket_client(server)
    session = client.new_session()
    client.stop_reading()
    turn = client.prompt(session, f"big {12 << 20}\nflood 20000\nshell touch finished")
    wait_until((server.workspace / "finished").exists)
    client.resume_reading()
    assert turn.text().startswith("x" * (12 << 20) + counted(20000))


def test_the_handshake_checks_the_token_and_the_agent(make_server):
    server = make_server(agents=[agent_entry(), agent_entry("other")])
    narrow = server.create_token("narrow", agents=["test"], max_links=1)
    client = socket_client(server, token=narrow)
    for path, token, status in (
        ("/acp/test", None, 401),
        ("/acp/test/ws", "actp_wrong", 401),
        ("/acp/nobody", narrow, 404),
        ("/acp/other", narrow, 403),
        ("/acp/test", narrow, 429),
    ):
        with pytest.raises(InvalidStatus) as refusal:
            open_socket(server, path, token)
        assert refusal.value.response.status_code == status

    server.actp("token", "revoke", "narrow", check=True)
    client.wait()
    assert client.stderr == "closed 1008 token narrow was revoked\n"


@pytest.mark.full
def test_a_socket_that_answers_no_ping_is_dropped(server):
    proxy = server.proxy()
    with open_socket(server, "/acp/test", ping_interval=None) as healthy:
        raw = socket.create_connection(("127.0.0.1", proxy.port))
        with open_socket(server, "/acp/test", sock=raw, ping_interval=None, close_timeout=0):
            proxy.drop("up", "down")
            wait_until(lambda: server.audit("link_ended"), timeout=60)
        healthy.send(message("initialize", **INITIALIZE).decode())
        assert "result" in json.loads(healthy.recv())


# Streamable HTTP


def test_a_reopened_stream_misses_nothing(server):
    proxy, connection = server.proxy(), HttpConnection(server)
    events = connection.events(port=proxy.port)
    connection.prompt(connection.new_session(events), "bursts 3 1000")
    server.open_gate("burst-0")
    seen = events.until(lambda m: text_in([m]) == "400 ")

    proxy.drop("down")  # the server goes on writing, and does not know
    server.open_gate("burst-1")
    wait_until(lambda: proxy.dropped["down"])
    events = connection.events(events.last_id)
    seen += events.until(lambda m: text_in([m]) == "1500 ")

    server.kill()
    server.open_gate("burst-2")
    server.start()
    assert connection.events().status == 409, "it cannot know what the client has"
    seen += connection.events(events.last_id).until_reply()
    assert text_in(seen) == counted(3000)
    assert seen[-1]["result"]["stopReason"] == "end_turn"


GREETS_FIRST = """
import json, sys
for line in sys.stdin:
    print(json.dumps({"jsonrpc": "2.0", "method": "_test/hello"}))
    answer = {"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": {"protocolVersion": 1}}
    print(json.dumps(answer), flush=True)
"""


def test_the_answer_to_initialize_never_comes_on_the_stream(make_server):
    agent = {"id": "test", "command": sys.executable, "args": ["-c", GREETS_FIRST], "spare": False}
    connection = HttpConnection(server := make_server(agents=[agent]))
    connection.post("_test/next")
    before = connection.events().until_reply()
    assert [m.get("id") for m in before] == [None, None, "_test/next"]
    server.restart()
    assert connection.events("0").until_reply() == before


def test_only_recent_events_are_kept(make_server):
    connection = HttpConnection(make_server(spool_limit="4MB"))
    events = connection.events()
    session, early = connection.new_session(events), events.last_id
    for _ in range(10):
        connection.prompt(session, "big 500000")
        before = events.last_id
        assert len(text_in(events.until_reply())) == 500000
    assert connection.events(early).status == 409
    assert len(text_in(connection.events(before).until_reply())) == 500000


def test_messages_wait_for_the_stream_and_a_question_survives_its_loss(server):
    connection = HttpConnection(server)
    connection.post("session/new", cwd="actp://project", mcpServers=[])
    events = connection.events()
    session = events.until_reply()[-1]["result"]["sessionId"]
    connection.prompt(session, "permission\necho done")
    question = events.until(lambda m: m["method"] == "session/request_permission")[-1]
    events.close()

    outcome = {"outcome": "selected", "optionId": question["params"]["options"][0]["optionId"]}
    assert connection.send(id=question["id"], result={"outcome": outcome}).status == 202
    assert text_in(connection.events(events.last_id).until_reply()).endswith("done")


def test_bad_requests_get_the_transports_statuses(server):
    connection, stranger = HttpConnection(server), server.create_token("stranger")
    known, unknown = connection.headers, {"Acp-Connection-Id": "0" * 48}
    listing, prompt = message("session/list"), message("session/prompt", sessionId="a")
    for status, method, headers, body in (
        (415, "POST", known | {"Content-Type": "text/plain"}, listing),
        (400, "POST", JSON, listing),
        (404, "POST", JSON | unknown, listing),
        (400, "POST", JSON | known, b"{nope"),
        (400, "POST", JSON | known | {"Content-Encoding": "gzip"}, listing),
        (501, "POST", JSON | known, b"[%b]" % listing),
        (400, "POST", JSON | known, message("initialize", **INITIALIZE)),
        (400, "POST", JSON | known | {"Acp-Session-Id": "b"}, prompt),
        (413, "POST", JSON | known | {"Content-Length": str(65 << 20)}, b"{"),
        (406, "GET", known, None),
        (400, "GET", EVENTS, None),
        (404, "GET", EVENTS | unknown, None),
        (400, "GET", EVENTS | known | {"Last-Event-ID": "soon"}, None),
        (409, "GET", EVENTS | known | {"Last-Event-ID": "999"}, None),
        (400, "DELETE", {}, None),
        (404, "DELETE", unknown, None),
    ):
        answer = server.http("/acp/test", method, headers=headers, body=body)
        assert (answer.status, "message" in answer.json()) == (status, True), (method, headers)
    assert server.http("/acp/test", "DELETE", token=stranger, headers=known).status == 404
    assert server.http("/acp/test", "DELETE", token=None, headers=known).status == 401

    streams = [connection.events(), connection.events(session="not-seen-yet")]
    assert [stream.status for stream in streams] == [200, 200]
    assert connection.events().status == connection.events(session="not-seen-yet").status == 409
    assert connection.post("session/new", cwd="/", mcpServers=[]).status == 202
    assert "not allowed" in streams[0].until_reply()[-1]["error"]["message"]

    assert server.http("/acp/test", "DELETE", headers=known).status == 202
    assert [list(stream) for stream in streams] == [[], []]
    assert connection.post("session/list").status == 404


def test_an_abandoned_connection_expires(make_server):
    server = make_server(reopen_grace="2s")
    watched = HttpConnection(server)
    events, abandoned = watched.events(), HttpConnection(server)
    wait_until(lambda: len(attached(server)) == 1)
    assert abandoned.post("session/list").status == 404
    assert watched.new_session(events)

    server.restart()
    wait_until(lambda: not attached(server))
    assert watched.post("session/list").status == 404


def test_a_connection_has_time_to_open_its_stream_whatever_the_grace(make_server):
    server = make_server(reopen_grace="1ms")
    opened, abandoned = time.monotonic(), HttpConnection(server)
    wait_until(lambda: not attached(server))
    assert time.monotonic() - opened >= OPENING_SECONDS
    assert abandoned.post("session/list").status == 404


def test_a_cwd_of_a_megabyte_is_refused_unread(server):
    error = socket_client(server).setup("session/new", cwd="/a" * 500_000).error()
    assert "4,096 characters" in error["message"]
    assert len(error["message"]) < 5000


def test_an_agent_that_dies_at_initialize_leaves_no_connection(make_server):
    server = make_server(agents=[agent_entry("test", "--crash-on", "initialize")])
    body = message("initialize", **INITIALIZE)
    answer = server.http("/acp/test", "POST", headers=JSON, body=body)
    assert "fatal error" in answer.json()["error"]["message"]
    assert not attached(server)
