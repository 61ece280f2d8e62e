"""Side streams between a real server and a bridge in this process."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ACTP, wait_until
from support.fleet import Fleet
from support.released import released_actp
from support.stream_services import SERVE_STREAMS
from support.waiting import PATIENCE_SECONDS

from actp.client.bridge import Bridge, StreamsBridge
from actp.client.target import Target
from actp.errors import StreamReset
from actp.wire.streams import MAX_STREAMS


@pytest.fixture
def serving(make_server):
    server = make_server(start=False)
    return server.start(command=SERVE_STREAMS)


@pytest.fixture
def link():
    bridges = []

    def start(server, agent=None, via=None, token=None, **options):
        target = Target("workstation", (via or server).url, token or server.token)
        if agent:
            bridges.append(Bridge(target, agent, lambda lines: None, **options))
        else:
            bridges.append(StreamsBridge(target, **options))
        try:
            bridges[-1].start()
        except StreamReset:
            bridges.pop()
            raise
        return bridges[-1]

    yield start
    for bridge in bridges:
        bridge.close()


def read_all(stream):
    return b"".join(iter(lambda: stream.read(timeout=PATIENCE_SECONDS), b""))


def reset_of(stream):
    with pytest.raises(StreamReset) as caught, stream:
        read_all(stream)
    return caught.value


def test_a_handler_gets_the_link_the_token_and_the_parameters(serving, link):
    with link(serving).open_stream("who", {"a": 1}) as stream:
        assert read_all(stream) == b"laptop None {'a': 1}"
    assert serving.status()["links"] == []
    with link(serving, "test").open_stream("who") as stream:
        assert read_all(stream) == b"laptop test {}"


@pytest.mark.parametrize("agent", [None, "test"])
def test_a_stream_rides_out_cuts_and_is_reset_by_a_restart(serving, link, agent):
    proxy = serving.proxy()
    bridge = link(serving, agent, via=proxy)
    data = random.Random(1).randbytes(12 << 20)
    with bridge.open_stream("echo") as stream, ThreadPoolExecutor() as pool:
        pool.submit(lambda: (stream.write(data), stream.write_eof()))
        echoed = bytearray()
        while part := stream.read(timeout=PATIENCE_SECONDS):
            if len(echoed) >> 22 != (len(echoed) + len(part)) >> 22:
                proxy.cut()
            echoed += part
        assert echoed == data

    stream = bridge.open_stream("echo")
    stream.write(b"a")
    assert stream.read() == b"a"
    serving.kill()
    wait_until(lambda: not bridge.online)
    with bridge.open_stream("who") as opened_meanwhile:
        serving.start(command=SERVE_STREAMS)
        assert reset_of(stream).code == "restarted"
        assert read_all(opened_meanwhile).startswith(b"laptop")


def test_each_end_serves_only_what_it_was_told_to(serving, link):
    bridge = link(serving, services={"greet": lambda s: s.write(repr(s.params).encode())})
    with bridge.open_stream("call_back", {"service": "greet"}) as stream:
        assert read_all(stream) == b"{'from': 'server'}"
    assert reset_of(bridge.open_stream("call_back", {"service": "keys"})).code == "unknown_service"
    assert "does not offer 'nothing'" in str(reset_of(bridge.open_stream("nothing")))
    assert str(reset_of(bridge.open_stream("fail", {"message": "no room"}))) == "no room"


def test_streams_that_nobody_reads_hold_up_no_other_and_are_limited(serving, link):
    bridge = link(serving)
    floods = [bridge.open_stream("flood") for _ in range(MAX_STREAMS - 1)]
    with bridge.open_stream("who") as stream:
        with pytest.raises(StreamReset, match="limit of 128 streams"):
            bridge.open_stream("who")
        assert read_all(stream).startswith(b"laptop")
    for stream in floods:
        stream.close()
    with bridge.open_stream("who") as stream:
        assert read_all(stream).startswith(b"laptop")


def test_revoking_a_token_ends_its_streams(serving, link):
    bridge = link(serving, token=serving.create_token("guest"))
    stream = bridge.open_stream("ignore")
    serving.actp("token", "revoke", "guest")
    assert "revoked" in str(reset_of(stream))


def test_streams_pass_through_a_gateway(link):
    with Fleet() as fleet:
        fleet.host("ws1", command=SERVE_STREAMS)
        gateway = fleet.gateway()
        data = random.Random(2).randbytes(3 << 20)
        for agent in (None, "test"):
            bridge = link(gateway, agent, token=fleet.token)
            with bridge.open_stream("echo") as stream, ThreadPoolExecutor() as pool:
                pool.submit(lambda: (stream.write(data), stream.write_eof()))
                assert read_all(stream) == data
            bridge.close()


def test_the_released_server_is_said_to_be_too_old(make_server, link):
    server = make_server(start=False).start(command=released_actp())
    with pytest.raises(StreamReset, match="upgrade actp there"):
        link(server)
    with pytest.raises(StreamReset, match="upgrade actp there"):
        link(server, "test").open_stream("echo")


@pytest.mark.parametrize("released", ["server", "bridge"])
def test_long_messages_pass_between_this_version_and_the_released_one(make_server, released):
    server = make_server(start=False)
    server.start(command=released_actp() if released == "server" else ACTP)
    proxy = server.proxy()
    command = released_actp() if released == "bridge" else ACTP
    client = server.client([*command, f"test@{proxy.url}"], {"ACTP_TOKEN": server.token})
    client.initialize()
    session = client.new_session()
    for size in (1_000_000, 3_000_000):  # one is compressed, and one is not
        text = random.Random(size).randbytes(size // 2).hex()
        turn = client.prompt(session, f"echo {text}")
        proxy.cut()
        assert turn.text() == text
