"""`actp.v1` as a native client sees it, and the bridge against a server that has nothing else."""

import json
import queue
import socket
import threading
from contextlib import suppress

import pytest
from support import agent_entry, counted, wait_until
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve


def dial(server, agent="test", token=None, protocol="actp.v1", **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return connect(
        f"ws://127.0.0.1:{server.port}/actp/v1/agents/{agent}/link",
        subprotocols=[protocol],
        additional_headers={"Authorization": f"Bearer {token or server.token}", **headers},
        max_size=16 << 20,
        max_queue=None,
    )


def refusal(server, **options):
    with pytest.raises(InvalidStatus) as caught, dial(server, **options):
        pass
    response = caught.value.response
    return response.status_code, json.loads(response.body)["error"]


def send(ws, seq, method, ack=0, **params):
    message = {"jsonrpc": "2.0", "id": seq, "method": method, "params": params}
    ws.send(json.dumps({"t": "msg", "seq": seq, "ack": ack, "msg": message}, indent=1))


def receive(ws, kind="msg"):
    while (frame := json.loads(ws.recv(30)))["t"] != kind:
        pass
    return frame


def close_code(ws):
    with pytest.raises(ConnectionClosed) as caught:
        receive(ws, "none")
    return caught.value.rcvd.code


def start_prompt(ws, text):
    send(ws, 1, "session/new", cwd="actp://project", mcpServers=[])
    session = receive(ws)["msg"]["result"]["sessionId"]
    send(ws, 2, "session/prompt", 1, sessionId=session, prompt=[{"type": "text", "text": text}])


def test_frames_are_numbered_and_a_resume_resends_from_the_clients_position(server):
    with dial(server, Actp_Client_Name="native") as old:
        headers = old.response.headers
        link = headers["Actp-Link-Id"]
        assert (len(link), headers["Actp-Last-Seq"], headers["Actp-Prompt-Timeout"]) == (
            48,
            "0",
            "86400",
        )
        for ignored in (b"binary", '{"t":"novel"}', '{"t":"ack"}'):
            old.send(ignored)
        send(old, 1, "_test/echo", n=1)
        assert receive(old) == {
            "t": "msg",
            "seq": 1,
            "ack": 1,
            "msg": {"jsonrpc": "2.0", "id": 1, "result": {"n": 1}},
        }
        send(old, 1, "_test/echo", n="a duplicate")
        send(old, 2, "_test/echo", n=2)
        assert receive(old)["msg"]["result"] == {"n": 2}
        with dial(server, Actp_Link_Id=link, Actp_Last_Seq=1) as new:
            assert close_code(old) == 4001
            assert new.response.headers["Actp-Last-Seq"] == "2"
            assert receive(new)["seq"] == 2
            send(new, 4, "_test/echo")
            assert (receive(new, "error")["code"], close_code(new)) == ("sequence_gap", 4003)
    with dial(server, Actp_Link_Id=link, Actp_Last_Seq=2) as last:
        last.send('{"t":"ping"}')
        assert receive(last, "pong") == {"t": "pong"}
        assert last.ping().wait(30)
        last.send('{"t":"bye"}')
        assert close_code(last) == 1000
    assert refusal(server, Actp_Link_Id=link, Actp_Last_Seq=2) == (410, "link_gone")


def test_the_window_is_1000_messages(server):
    with dial(server) as ws:
        start_prompt(ws, "flood 1500")
        assert [receive(ws)["seq"] for _ in range(1000)] == list(range(2, 1002))
        wait_until(lambda: server.status()["sessions"][0]["state"] == "idle")
        ws.send('{"t":"ping"}')
        assert json.loads(ws.recv(30)) == {"t": "pong"}
        ws.send('{"t":"ack","ack":1001}')
        assert [receive(ws)["seq"] for _ in range(501)][-1] == 1502


def test_a_message_over_16_mib_fails_alone(server):
    with dial(server) as ws:
        start_prompt(ws, f"big {17 << 20}")
        assert "limit of 16 MiB" in json.dumps(receive(ws))
        ws.send('{"t":"ack","ack":2}')
        assert receive(ws)["msg"]["result"] == {"stopReason": "end_turn"}


def test_the_server_itself_strips_files_and_terminals(server):
    with dial(server) as ws:
        send(ws, 1, "initialize", protocolVersion=1, clientCapabilities={"terminal": True})
        result = receive(ws)["msg"]["result"]
    assert "terminal" not in json.dumps(result["authMethods"]).lower()
    assert result["_meta"] == {"actp/droppedCapabilities": ["terminal"]}
    assert not [line for line in server.agent_lines() if b"terminal" in line]


def test_refusals(make_server):
    server = make_server(
        agents=[agent_entry(max_links=1), {"id": "gone", "command": "no-such-agent"}]
    )
    other = server.create_token("other", agents=["test"])
    assert refusal(server, token="actp_wrong") == (401, "unauthorized")
    assert refusal(server, Actp_Last_Seq="x") == (400, "bad_request")
    assert refusal(server, agent="nope") == (404, "unknown_agent")
    assert refusal(server, agent="gone", token=other) == (403, "forbidden")
    assert refusal(server, protocol="actp.v9") == (426, "no_common_version")
    assert server.http("/actp/v1/agents/test/link").json()["error"] == "upgrade_required"
    assert refusal(server, Actp_Link_Id="0" * 48) == (410, "link_gone")
    assert refusal(server, agent="gone") == (503, "agent_unavailable")
    with dial(server) as ws:
        link = ws.response.headers["Actp-Link-Id"]
        assert refusal(server, token=other, Actp_Link_Id=link) == (409, "wrong_token")
        assert refusal(server, Actp_Link_Id=link, Actp_Last_Seq=5) == (410, "link_gone")
        assert refusal(server) == (429, "too_many_links")
        ws.send("not json")
        assert (receive(ws, "error")["code"], close_code(ws)) == ("protocol_error", 4003)


def test_bad_tokens_are_slowed_and_good_ones_are_not_locked_out(server):
    from actp.server.auth import MAX_DELAY_SECONDS, Gate

    gate = Gate()
    delays = [gate._delay("stranger") for _ in range(40)]
    assert (delays[0], delays[-1], gate._delay("owner")) == (0, MAX_DELAY_SECONDS, 0)
    assert [server.http("/anything", token="wrong").status for _ in range(7)] == [401] * 7
    assert server.http("/api/v1/info").status == 200


def test_first_connections_that_fail_say_what_to_do(make_server):
    server = make_server(agents=[agent_entry(), {"id": "gone", "command": "no-such-agent"}])
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for target, token, advice in (
            (f"test@{server.url}", "actp_wrong", "actp token create"),
            (f"test@{server.url}/prefix", None, "no actp server answers"),
            (f"test@127.0.0.1:{unused.getsockname()[1]}", None, "`actp serve` runs there"),
            (f"test@https://127.0.0.1:{server.port}", None, "does not speak TLS"),
            (f"nope@{server.url}", None, "actp agents"),
            (f"gone@{server.url}", None, "no-such-agent"),
            ("test@http://workstation.invalid", None, "--insecure"),
            ("test@http://[", None, "actp remote list"),
        ):
            done = server.client_actp(target, token=token, input="")
            assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
            assert advice in done.stderr


@pytest.fixture
def old_server():
    """Speaks only actp.v1, and lets the test play the server on each socket."""
    sockets, done = queue.Queue(), threading.Event()

    def greet(connection, request, response):
        response.headers["Actp-Link-Id"] = "a" * 48
        response.headers["Actp-Last-Seq"] = "0"

    def hold(ws):
        sockets.put(ws)
        done.wait()

    with serve(hold, "127.0.0.1", 0, subprotocols=["actp.v1"], process_response=greet) as fake:
        threading.Thread(target=fake.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{fake.socket.getsockname()[1]}", sockets
        done.set()


def push(ws, seq, **message):
    ws.send(json.dumps({"t": "msg", "seq": seq, "msg": {"jsonrpc": "2.0", **message}}))


def test_the_bridge_speaks_v1_resumes_and_reports_the_end(make_server, old_server):
    url, sockets = old_server
    client = make_server(start=False).bridge(via=url)
    call, ws = client.start("x"), sockets.get(timeout=30)
    first = receive(ws)
    assert first == {
        "t": "msg",
        "seq": 1,
        "msg": {"jsonrpc": "2.0", "id": 1, "method": "x", "params": {}},
    }
    assert "16 MiB" in client.start("y", data="x" * (16 << 20)).error()["message"]
    update = {"sessionUpdate": "agent_message_chunk"}
    for seq in (1, 2, 2, 4):  # a duplicate, then a gap
        push(
            ws,
            seq,
            method="session/update",
            params={
                "sessionId": "s",
                "update": update | {"content": {"type": "text", "text": f"{seq - 1} "}},
            },
        )
        wait_until(lambda seq=seq: client.text() == counted(min(seq, 2)))
    ws = sockets.get(timeout=30)
    assert (ws.request.headers["Actp-Link-Id"], ws.request.headers["Actp-Last-Seq"]) == (
        "a" * 48,
        "2",
    )
    assert receive(ws)["msg"] == first["msg"]
    with suppress(ConnectionClosed):
        ws.send(
            json.dumps(
                {
                    "t": "error",
                    "code": "agent_exited",
                    "message": "it exited",
                    "data": {"stderr": "a\nboom\n"},
                }
            )
        )
    assert "remote session lost: it exited: boom" in call.error()["message"]
    assert (call.error()["code"], client.wait()) == (-32603, 1)


def test_the_bridge_protects_the_client_whatever_the_server_sends(make_server, old_server):
    url, sockets = old_server
    client = make_server(start=False).bridge(via=url)
    call = client.start("initialize", clientCapabilities={"fs": {"writeTextFile": True}})
    ws = sockets.get(timeout=30)
    assert receive(ws)["msg"]["params"] == {"clientCapabilities": {}}
    push(ws, 1, id=7, method="fs/write_text_file", params={})
    push(ws, 2, method="terminal/create", params={})
    push(
        ws,
        3,
        method="session/update",
        Method="terminal/create",
        params={"sessionId": "s", "update": {}},
    )
    ws.send('{"t":"msg","seq":4,"msg":[{"jsonrpc":"2.0","id":8,"method":"terminal/create"}]}')
    ws.send('{"t":"msg","seq":5,"msg":{"method":"_x","params":\r{"id":9,"method":"fs/x"}\r}}')
    push(ws, 6, id=1, result={"authMethods": [{"id": "t", "type": "terminal", "args": ["x"]}]})
    assert call.result() == {"authMethods": []}
    assert [message.get("method") for message in client.messages] == ["_x", None]
    assert b"\r" not in client.lines[0]
    assert receive(ws)["msg"]["error"]["code"] == -32601
