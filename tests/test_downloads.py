"""A client that is still downloading is alive, on every door that has no heartbeats of its own."""

import json
import sys

import pytest
from support import Network, wait_until
from support.ahp import Bare, chat_of
from support.web import INITIALIZE
from websockets.sync.client import connect

from actp.net.probes import PROBE_BYTES, Probes
from actp.wire import rpc, websocket
from actp.wire.websocket import PING, TEXT

# The download takes 4 s, twice as long as these servers bear silence.
NETWORK = Network(round_trip=0.02, bits_per_second=8e6, buffer_bytes=20_000)
SIZE = 4_000_000
IMPATIENT = """
from actp.doors import acp_websocket
from actp.doors.ahp import connection
from actp.doors.chat import socket
for door in (acp_websocket, connection, socket):
    door.PING_SECONDS = 0.5
    door.SILENCE_SECONDS = 2
import actp.__main__
"""


@pytest.fixture
def impatient(make_server):
    return make_server(start=False).start(command=[sys.executable, "-c", IMPATIENT])


def open_slowly(server, path, **options):
    url = f"ws://127.0.0.1:{server.proxy(network=NETWORK).port}{path}"
    headers = {"Authorization": f"Bearer {server.token}"}
    return connect(url, additional_headers=headers, max_size=None, ping_interval=None, **options)


def call(socket, method, /, **params):
    """Returns the result, and the size of all that came."""
    socket.send(rpc.request(method, method, params).decode())
    size = 0
    while True:
        size += len(frame := socket.recv(30))
        if (message := json.loads(frame)).get("id") == method:
            return message["result"], size


def prompt(socket, text):
    call(socket, "initialize", **INITIALIZE)
    session = call(socket, "session/new", cwd="actp://project", mcpServers=[])[0]["sessionId"]
    blocks = [{"type": "text", "text": text}]
    return session, call(socket, "session/prompt", sessionId=session, prompt=blocks)[1]


def test_a_long_update_does_not_cut_an_acp_client(impatient):
    with open_slowly(impatient, "/acp/test") as socket:
        session, size = prompt(socket, f"big {SIZE}")
        assert size > SIZE
        assert call(socket, "session/prompt", sessionId=session, prompt=[])
        assert not impatient.audit("link_ended")


def test_a_client_that_reads_nothing_is_still_cut(impatient):
    proxy = impatient.proxy()
    headers = {"Authorization": f"Bearer {impatient.token}"}
    url = f"ws://127.0.0.1:{proxy.port}/acp/test"
    with connect(url, additional_headers=headers, close_timeout=0) as socket:
        prompt(socket, f"big {2 * PROBE_BYTES}")
        proxy.black_hole()
        wait_until(lambda: impatient.audit("link_ended"))


@pytest.mark.full
def test_a_long_snapshot_does_not_cut_an_ahp_client(impatient):
    editor = impatient.connect()
    editor.ask(editor.new_session(), f"big {SIZE}")
    with Bare(impatient, port=impatient.proxy(network=NETWORK).port) as client:
        client.initialize()
        [entry] = client.request("listSessions")["items"]
        assert len(json.dumps(client.snapshot(chat_of(entry["resource"])))) > SIZE
        assert client.request("listSessions")["items"]


@pytest.mark.full
def test_the_chat_page_gets_a_long_state_in_pieces(impatient):
    editor = impatient.connect()
    session = editor.new_session()
    editor.ask(session, "big 50000")
    path = f"/chat/socket?agent=test&session={session}&pieces"
    with open_slowly(impatient, path, subprotocols=["actp.chat"]) as page:
        frames = [page.recv(30)]
        while frames[-1][0] != "=":
            frames.append(page.recv(30))
        pieces = [frame[1:] for frame in frames if frame[0] in "+="]
        assert len(pieces) > 1
        assert "x" * 1000 in json.dumps(json.loads("".join(pieces)))


def test_probes_leave_messages_whole():
    messages = [(TEXT, "é".encode() * size) for size in (0, 5, PROBE_BYTES, 7, PROBE_BYTES * 2 + 1)]
    frames = websocket.Reader(1 << 20).feed(Probes().encode(messages))
    assert [frame for frame in frames if frame[0] != PING] == messages
    assert len(frames) - len(messages) >= 6
