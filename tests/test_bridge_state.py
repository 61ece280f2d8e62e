"""The bridge's state machine against the server's port, with no socket, thread or clock."""

import json
from types import SimpleNamespace

import pytest
from support.memory_socket import MemorySocket

from actp.client import bridge_state
from actp.client.bridge_state import BridgeState, Dial, Stop, Wait
from actp.config.schema import Token
from actp.doors.link import Handshake, LinkPort, choose_codec
from actp.errors import ActpError, Refused
from actp.server.streams import StreamLink
from actp.wire import codecs, lines, rpc, websocket
from actp.wire.channel import Channel
from actp.wire.connection import TICK_SECONDS

UNREACHABLE = ActpError("no route")


class Pair:
    """A bridge, and as much of a hub as its port needs. The hub stores lines at once."""

    def __init__(self, **options):
        self.now = 0.0
        self.bridge = BridgeState("w", "editor", jitter=lambda: 0.0, **options)
        self.server_channel = Channel()
        self.received = []
        self.ports = {}
        self.rules = SimpleNamespace(server=SimpleNamespace(prompt_timeout=60))
        self.writable = SimpleNamespace(is_set=lambda: True)
        self.link = SimpleNamespace(id=1, secret="s", label="1", agent="a", offers=())
        self.streams = StreamLink(Token(name="t", hash="h"), self.link)

    def channel(self, link):
        return self.server_channel

    def flush(self, id):
        self.ports[id].flush()

    def receive_soon(self, link, data):
        self.received += map(json.loads, lines.split(data))
        self.server_channel.settle()

    def leave(self, link):
        self.port.end("", "bye")

    def detach(self, link, port):
        pass

    def next_dial(self):
        while isinstance(action := self.bridge.next_action(self.now), Wait):
            self.now += action.seconds + 1e-9
        assert isinstance(action, Dial)
        return action

    def connect(self):
        headers = self.next_dial().headers
        codec = choose_codec(headers["Sec-WebSocket-Protocol"].split(", "))
        self.socket = MemorySocket(self.bridge, lambda: self.now)
        self.port = LinkPort(
            self, self.link, self.socket, codec, Handshake(headers), lambda: self.now, self.streams
        )
        self.socket.finish_handshake(codec, self.port)

    def cut(self):
        self.bridge.socket_lost("cut", self.now)

    def request(self, id):
        self.bridge.client_sent(rpc.request(id, "session/prompt", {}) + b"\n")

    def reply(self, id):
        self.server_channel.queue(rpc.result(id, {}) + b"\n")
        self.port.flush()

    def pass_time(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.bridge.tick(self.now)

    def errors(self):
        replies = map(json.loads, lines.split(self.bridge.take_lines()))
        return {reply["id"]: reply["error"]["message"] for reply in replies}


@pytest.fixture
def pair():
    pair = Pair()
    pair.connect()
    return pair


def test_a_request_and_its_reply_arrive_once_when_both_acks_are_lost(pair):
    pair.request(1)
    pair.socket.carry_up()
    pair.reply(1)
    pair.cut()
    pair.connect()
    pair.socket.carry_up()
    assert json.loads(pair.socket.carry_down())["id"] == 1
    pair.cut()
    pair.connect()
    assert pair.socket.carry_down() == b""
    assert [message["id"] for message in pair.received] == [1]
    assert pair.bridge.take_status()[:2] == [
        "lost the connection to w (cut); reconnecting",
        "reconnected to w",
    ]


UPDATE = rpc.notification("session/update", {"sessionId": "s"})
WRITE = rpc.request(1, "fs/write_text_file", {"path": "/update"})


@pytest.mark.parametrize(
    "line",
    [
        WRITE,
        UPDATE + WRITE,
        UPDATE + b"\r" + WRITE,
        UPDATE[:-1] + b',"method":"fs/write_text_file"}',
        UPDATE[:-1] + b',"Method":"fs/write_text_file"}',
    ],
)
def test_a_call_on_the_clients_machine_cannot_hide_among_updates(pair, line):
    pair.server_channel.queue(lines.join([UPDATE, line, UPDATE]))
    pair.port.flush()
    assert pair.socket.carry_down() == lines.join([UPDATE, UPDATE])


def test_an_answer_passes_another_sessions_upload(pair):
    question = rpc.request(7, "session/request_permission", {"sessionId": "other"})
    pair.server_channel.queue(question + b"\n")
    pair.port.flush()
    pair.socket.carry_down()
    upload = rpc.request(1, "session/prompt", {"sessionId": "bulky", "data": "x" * 4_000_000})
    pair.bridge.client_sent(lines.join([upload, rpc.result(7, {})]))
    while not pair.received:
        pair.socket.carry_up()
        pair.now += 1
        pair.socket.carry_down()
    assert pair.received[0]["id"] == 7


def test_lines_are_acknowledged_only_once_the_client_has_them(pair):
    pair.request(1)
    pair.reply(1)
    pair.bridge.frames_received(list(pair.socket.down), pair.now)
    pair.pass_time(60)
    pair.socket.carry_up()
    assert pair.bridge.online  # a slow client is not a silent server
    assert pair.server_channel.acked == 0
    pair.bridge.delivered(pair.now)
    pair.pass_time(TICK_SECONDS)
    pair.socket.carry_up()
    assert pair.server_channel.acked == 1


@pytest.mark.parametrize(("request_open", "limit"), [(True, 8), (False, 25)])
def test_the_bridge_drops_a_silent_socket(pair, request_open, limit):
    if request_open:
        pair.request(1)
    pair.pass_time(limit - TICK_SECONDS)
    assert pair.bridge.online
    pair.pass_time(TICK_SECONDS)
    assert not pair.bridge.online
    assert "went silent" in pair.bridge.take_status()[0]


def test_the_server_drops_a_silent_socket(pair):
    pair.now = 24.5
    pair.port.tick()
    assert pair.socket.closed_with is None
    pair.now = 25
    pair.port.tick()
    assert pair.socket.closed_with == codecs.CLOSE_SILENT


def test_redials_slow_down_and_a_waiting_client_hurries_them(pair):
    pair.cut()
    times = []
    for _ in range(100):
        pair.next_dial()
        times.append(pair.now)
        pair.bridge.dial_failed(UNREACHABLE, pair.now)
    assert times[1] - times[0] < 0.1
    assert times[-1] - times[-2] == pytest.approx(5)
    pair.request(1)
    assert pair.bridge.next_action(pair.now).seconds < 0.1


def test_requests_fail_only_after_a_long_time_awake_and_offline(pair):
    pair.request(1)
    pair.socket.carry_up()
    pair.cut()
    pair.request(2)
    pair.now += 86400  # asleep, so no ticks
    pair.bridge.dial_failed(UNREACHABLE, pair.now)
    assert pair.errors() == {}
    pair.pass_time(bridge_state.OFFLINE_SECONDS)
    pair.bridge.dial_failed(UNREACHABLE, pair.now)
    errors = pair.errors()
    assert "may still be running" in errors[1]
    assert "never sent" in errors[2]
    pair.connect()
    pair.socket.carry_up()
    pair.reply(1)
    assert pair.socket.carry_down() == b""
    assert [message["id"] for message in pair.received] == [1]


@pytest.mark.parametrize(
    ("status", "final"), [(401, True), (410, True), (429, False), (503, False)]
)
def test_only_a_final_refusal_ends_the_link(pair, status, final):
    pair.request(1)
    pair.cut()
    pair.bridge.dial_failed(Refused(status, "code", "refused"), pair.now)
    assert isinstance(pair.bridge.next_action(pair.now), Stop) == final
    assert list(pair.errors()) == ([1] if final else [])


def test_a_server_that_forgot_acknowledged_lines_is_not_resumed(pair):
    pair.request(1)
    pair.socket.carry_up()
    pair.reply(1)
    pair.socket.carry_down()
    pair.cut()
    pair.server_channel = Channel()
    with pytest.raises(Refused, match="has lost messages"):
        pair.connect()


def test_an_ended_link_fails_open_and_later_requests(pair):
    pair.request(1)
    pair.port.end("ended_by_admin", "an admin ended it")
    assert b"remote session lost: an admin ended it" in pair.socket.carry_down()
    pair.request(2)
    assert "never sent" in pair.errors()[2]
    assert pair.bridge.loss == "an admin ended it"


def test_a_bad_frame_costs_only_the_socket(pair):
    pair.request(1)
    pair.socket.send([(websocket.BINARY, b"\0nonsense")])
    pair.reply(1)
    assert pair.socket.carry_down() == b""
    assert pair.bridge.next_action(pair.now) == Wait(bridge_state.VIOLATION_SPACING_SECONDS)
    pair.connect()
    assert json.loads(pair.socket.carry_down())["id"] == 1


def test_bye_follows_the_last_line_and_is_said_again_on_a_new_socket(pair):
    pair.request(1)
    pair.bridge.client_quit()
    assert pair.bridge.take_frames(pair.now)[-1] == codecs.control("bye")
    pair.cut()
    pair.connect()
    pair.socket.carry_up()
    pair.socket.carry_down()
    assert len(pair.received) == 1
    assert pair.bridge.next_action(pair.now) == Stop()
    assert pair.bridge.loss is None
    assert pair.bridge.take_status() == []


def test_only_credentials_that_are_offered_and_asked_for_are_sent():
    pair = Pair(offered={"A": "1", "B": "2"})
    pair.connect()
    pair.socket.send([codecs.control("credentials", names=["A", "C"])])
    pair.socket.carry_down()
    assert pair.bridge.take_frames(0) == [codecs.control("credentials", values={"A": "1"})]


@pytest.mark.parametrize("offer_mcp", [False, True])
def test_only_the_names_of_private_mcp_servers_are_sent_without_a_flag(offer_mcp):
    secrets = [{"name": "KEY", "value": "secret"}]
    command = {"name": "a", "command": "tool", "args": ["secret"], "env": secrets}
    loopback = {"type": "http", "name": "b", "url": "http://127.0.0.1:1/", "headers": secrets}
    remote = {"type": "http", "name": "c", "url": "https://docs.example/", "headers": []}
    with_keys = [
        remote | {"name": "d", "headers": secrets},
        remote | {"name": "e", "url": "https://docs.example/?key=secret"},
        remote | {"name": "f", "url": "https://me:secret@docs.example/"},
    ]
    pair = Pair(offer_mcp=offer_mcp)
    pair.connect()
    setup = {"cwd": "/", "mcpServers": [command, loopback, *with_keys, remote]}
    pair.bridge.client_sent(rpc.request(1, "session/load", setup) + b"\n")
    pair.socket.carry_up()
    names = [{"type": "actp/withheld", "name": name} for name in "abdef"]
    expected = setup if offer_mcp else {"cwd": "/", "mcpServers": [*names, remote]}
    assert [message["params"] for message in pair.received] == [expected]
