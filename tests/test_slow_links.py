"""Bulk on a slow link delays no other session, and gets through cuts. Time is simulated."""

import base64
import random

import pytest
from support import wait_until
from support.bottleneck import Network
from support.slow_path import BYTES_A_SECOND, End, SlowPath

from actp.wire import acp
from actp.wire.codecs import Receipt, StreamsCodec
from actp.wire.pacing import FIRST_WINDOW_BYTES

PROMPT = "session/prompt"
QUESTION = "session/request_permission"
WORDY_UPDATE = acp.update("s", "agent_message_chunk", text="word " * 20) + b"\n"


def noise(size, seed=0):
    return base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()


def say(end, session, text, kind="agent_message_chunk", **fields):
    update = {"sessionUpdate": kind, "text": text, **fields}
    end.send(method="session/update", params={"sessionId": session, "update": update})


def got(end, **fields):
    return lambda: any(fields.items() <= message.items() for message in end.messages[-50:])


@pytest.fixture
def path():
    """The sessions `bulky` and `other` each have a prompt open, with their name as its id."""
    path = SlowPath()
    for session in ("bulky", "other"):
        path.client.send(id=session, method=PROMPT, params={"sessionId": session})
    path.run(1)
    return path


def upload(path):
    path.client.send(id=1, method=PROMPT, params={"sessionId": "bulky", "data": noise(10_000_000)})


def one_long_update(path):
    say(path.server, "bulky", noise(10_000_000))
    path.server.send(id="bulky", result={})


def many_updates(path):
    for number in range(5000):
        say(path.server, "bulky", noise(2000, number))
    path.server.send(id="bulky", result={})


def side_streams(path):
    streams = []
    for end in (path.client, path.server):
        end.memory.streams.on_open = streams.append
        streams += [end.memory.streams.open("bulk", {}) for _ in range(5)]

    def work():
        for stream in streams:
            stream.write(bytes(4096))
            stream.read(1 << 20)

    path.each_step = work


def everything(path):
    for load in (upload, one_long_update, side_streams):
        load(path)


@pytest.mark.parametrize("after", [0.01, 1, 6])
@pytest.mark.parametrize("load", [upload, one_long_update, many_updates, side_streams, everything])
def test_stop_and_a_question_pass_bulk_within_two_seconds(path, load, after):
    load(path)
    path.run(after)
    started = path.now
    path.client.send(method="session/cancel", params={"sessionId": "other"})
    assert path.run(2, got(path.server, method="session/cancel"))
    path.server.send(id="other", result={})
    assert path.run(started + 2 - path.now, got(path.client, id="other"))

    path.server.send(id=7, method=QUESTION, params={"sessionId": "other"})
    assert path.run(2, got(path.client, id=7))
    path.client.send(id=7, result={})
    assert path.run(2, got(path.server, id=7))
    assert not got(path.client, id="bulky")(), "a reply passed its own session's updates"


def test_only_what_is_known_to_be_independent_passes(path):
    server = path.server
    path.client.send(id="new", method="session/new", params={})
    path.run(1)
    say(server, "bulky", noise(500_000))
    say(server, "bulky", "", "subagent_update", sessionId="child")
    say(server, "child", "from the child")
    server.send(id="new", result={"sessionId": "made"})
    say(server, "made", "commands")
    server.send(method="_unknown", params={})
    say(server, "other", "last")
    path.run(10)
    order = [m.get("params", {}).get("sessionId") or m.get("id") for m in path.client.messages]
    assert order == ["new", "made", "bulky", "bulky", "child", None, "other"]


@pytest.mark.parametrize(("way", "restart"), [("up", False), ("down", False), ("down", True)])
def test_two_megabytes_arrive_though_the_link_is_cut_every_eight_seconds(path, way, restart):
    sender, receiver = (path.client, path.server) if way == "up" else (path.server, path.client)
    receiver.messages.clear()
    text = noise(2_000_000)
    say(sender, "bulky", text)
    for number in range(3):
        say(sender, "other", str(number))
        path.run(7.4)
        path.cut(restart=restart)
    path.run(1)
    texts = [message["params"]["update"]["text"] for message in receiver.messages]
    assert [each for each in texts if each != text] == ["0", "1", "2"]
    assert texts.count(text) == 1
    assert sender.written < len(text)


def test_pacing_keeps_the_path_busy(path):
    one_long_update(path)
    path.run(20)
    assert path.server.written > 0.95 * 20 * BYTES_A_SECOND


@pytest.mark.parametrize(
    ("round_trip", "updates", "is_compressed"),
    [(0.001, 100, False), (0.001, 1, True), (0.01, 100, True)],
    ids=["local bulk", "local streaming", "distant bulk"],
)
def test_only_bulk_on_a_local_path_is_not_compressed(round_trip, updates, is_compressed):
    server = server_that_has_timed_its_path(round_trip)
    server.channel.queue(WORDY_UPDATE * updates)
    server.write(1)
    _, first_frame = server.on_the_way[0][1]
    assert first_frame.startswith(StreamsCodec.DEFLATED) == is_compressed


def test_a_local_path_that_falls_behind_gets_compressed_bulk():
    server = server_that_has_timed_its_path(0.001)
    server.channel.queue(WORDY_UPDATE * 2000)
    server.write(1)
    assert server.protocol.all_sent
    assert server.written < FIRST_WINDOW_BYTES


def server_that_has_timed_its_path(round_trip):
    server = End(dials=False)
    server.attach(0, {}, 0)
    server.send(id=1, result={})
    server.write(0)
    receipt = StreamsCodec().encode_receipt(Receipt(server.written, 0))
    server.protocol.receive([receipt], round_trip)
    server.on_the_way.clear()
    return server


def test_long_messages_resume_between_real_processes(server):
    """No socket lasts long enough to carry a whole one."""
    proxy = server.proxy(network=Network(0.02, 20e6, 50_000))
    client = server.connect(via=proxy)
    session = client.new_session()
    text = noise(2_000_000)
    turn = client.prompt(session, f"echo {text}")
    while not turn.done():
        limit = sum(proxy.passed.values()) + 900_000
        wait_until(lambda limit=limit: turn.done() or sum(proxy.passed.values()) > limit)
        proxy.cut()
        assert sum(proxy.passed.values()) < 20 * len(text), "it starts again after each cut"
    assert turn.text() == text
    assert len(server.agent_received(PROMPT)) == 1
