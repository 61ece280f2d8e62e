"""Properties of the parsers that we wrote, for any bytes. With atheris installed:

    python tests/support/fuzz.py NAME -max_total_time=60

test_fuzz.py runs them on seeded mutations, and on the inputs that once broke them.
"""

import json
import logging
import struct
import sys
from contextlib import nullcontext, suppress

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["actp"]) if __name__ == "__main__" else nullcontext():
    from actp.client.guard import Guard
    from actp.client.login_help import LoginHelp
    from actp.client.paths import Paths
    from actp.client.target import Target
    from actp.config.schema import Agent, ServerSettings, Token, Workspace
    from actp.core import lifecycle
    from actp.core.effects import LookUpFolders
    from actp.core.folders import Found
    from actp.core.policy import Rules
    from actp.errors import ActpError
    from actp.server.engine import Engine
    from actp.store.steps import StepJournal
    from actp.wire import codecs, handshake, jsontext, keeper_frames, lines, rpc, websocket
    from actp.wire.channel import Channel, Gap
    from actp.wire.connection import LinkProtocol
    from actp.wire.multiplexed import LinkEnd, MultiplexedProtocol
    from actp.wire.pieces import read_progress


def refuse(name):
    raise ValueError(name)


def splitter(data):
    cut, step = lines.LineSplitter(limit=16), len(data) % 15 + 1
    whole = b"".join(cut.feed(data[at : at + step]) for at in range(0, len(data), step))
    found = lines.split(whole + cut.finish())
    for line, got in zip(data.removesuffix(b"\n").split(b"\n") if data else [], found, strict=True):
        assert got == line or len(line) > 16
        rpc.salvage(got)


def members(data):
    try:
        expected = json.loads(data.decode(errors="replace"), parse_constant=refuse)
    except RecursionError:
        return
    except ValueError:
        expected = None
    found = jsontext.members(data)
    assert (found is None) == (not isinstance(expected, dict))
    assert found is None or found.keys() == expected.keys()


def frames(data):
    for masked in (False, True):
        with suppress(websocket.Violation):
            whole = websocket.Reader(1 << 16, masked=masked).feed(data)
            reader = websocket.Reader(1 << 16, masked=masked)
            assert whole == [frame for byte in data for frame in reader.feed(bytes([byte]))]
    with suppress(handshake.BadResponse):
        handshake.HeadReader().feed(b"HTTP/1." + data)
    with suppress(Gap):
        keeper_frames.Reader(Channel()).feed(data)
    for codec in codecs.CODECS.values():
        parts = [
            (websocket.TEXT if p[:1] == b"{" else websocket.BINARY, p) for p in data.split(b"|")
        ]
        connection = LinkProtocol(Channel(), codec(), 0, 0)
        with suppress(websocket.Violation, Gap):
            received, _ = connection.receive(parts)
            assert received.count(b"\n") == connection.channel.received


def multiplexed(data):
    """A progress header and frames, separated by `|`, for either end of `actp.streams.v1`.

    The end echoes all that it gets. A violation costs the socket, and the next one goes on.
    """
    header, *payloads = data.split(b"|")
    for dials in (True, False):
        end = LinkEnd(dials=dials)
        end.streams.on_open = lambda stream: None
        channel = Channel()
        channel.queue(b'{"method":"a","params":{"sessionId":"%b"}}\n{}\n' % (b"s" * 200_000))
        protocol = None
        delivered = 0
        for now, payload in enumerate(payloads):
            if protocol is None:
                theirs = read_progress(header.decode(errors="surrogateescape"))
                protocol = MultiplexedProtocol(channel, codecs.StreamsCodec(), 0, now, end, theirs)
            try:
                received, _ = protocol.receive([(websocket.BINARY, payload)], now)
            except (websocket.Violation, Gap):
                if dials:
                    protocol.release()
                protocol = None
                continue
            delivered += received.count(b"\n")
            early = sum(last - first + 1 for first, last in end.early.ranges)
            assert delivered == channel.received + early
            if received:
                channel.queue(received)
            for stream in list(end.streams.streams.values()):
                try:
                    if (part := stream.read(100)) == b"":
                        stream.close()
                    elif part:
                        stream.write(part)
                except ActpError:
                    stream.close()
            protocol.outgoing(now)
        end.progress().header()


def record(seq, kind, stream, body=b""):
    return struct.pack("!BQBQ", 2, seq, kind, stream) + body


OPEN_STREAM = b'{"service":"a","params":{}}'
MULTIPLEXED = [
    b'{"parts":[[0,200041,5,"a"]],"early":[[2,2]]}',
    record(1, 0, 3, OPEN_STREAM),
    record(2, 0, 2, OPEN_STREAM),
    record(3, 1, 3, b"data"),
    record(4, 2, 2, b"\0\0\1\0"),
    record(5, 3, 3),
    record(6, 4, 2, b'{"code":"a","message":"b"}'),
    struct.pack("!BBIIQ", 4, 1, 3, 0, 0) + b"{",
    struct.pack("!BBIIQ", 4, 1, 3, 1, 1) + b"}\n",
    struct.pack("!BQQ", 3, 200, 1),
    b'\x004 1\n{"id":1,"result":{}}\n',
    b'\x002 0\n{"id":1,"method":"a","params":{"sessionId":"s"}}\n{}\n{}\n',
]


def url(data):
    with suppress(ActpError):
        target = Target("name", data.decode(errors="surrogateescape"), "")
        assert (target.host + target.prefix).isascii()


def bridge(data):
    paths = Paths(None, ["/w/app=actp://app", "C:\\w=actp://w"])
    logins = LoginHelp("claude", "devbox", arguments=["claude@devbox"])
    logins.connected({"actp-login": "1"})
    guard = Guard(paths, logins, lambda words: None)
    guard.from_client(data + b"\n", 1 << 20, 0)
    data += b"\n"
    passed = data if rpc.only_updates(data) else guard.from_server(data)[0]
    for line in lines.split(passed):
        with suppress(RecursionError):
            method = json.loads(line.decode(errors="replace")).get("method")
            assert not str(method).startswith(("fs/", "terminal/"))


class Faults(logging.Handler):
    def emit(self, record):
        assert not record.exc_info, record.exc_info


def commit(engine):
    """Every folder exists."""
    while lookups := [c for c in engine.commit()[1] if isinstance(c, LookUpFolders)]:
        for lookup in lookups:
            found = {path: Found(path, True) for path in lookup.paths}
            lifecycle.folders_found(engine.board, lookup.waiter, found)


def switchboard(data):
    """Lines from a client, or after `<` from its agent, in which `#` is the newest open id."""
    token = Token(name="t", hash="h", agents=["*"], workspaces=["*"])
    settings = ServerSettings(
        workspaces=[Workspace("w", "/w")], agents=[Agent(id="a", command="a")]
    )
    engine = Engine(
        StepJournal(":memory:"), Rules(settings, {"t": token}, {"w": "/w"}), 1.0, "boot"
    )
    board, logger = engine.board, logging.getLogger("actp.core")
    link = lifecycle.open_link(board, lifecycle.Caller(token, "a", "", 1 << 20))
    logger.addHandler(faults := Faults())
    try:
        for line in [*OPENING, *data.split(b"\n")]:
            commit(engine)
            line = line.replace(b"#", b"%d" % board.last_id).replace(
                b"%", b"%d" % max([0, *board.requests])
            )
            run = board.runs.get(link.home)
            if line == b"!" and run:
                lifecycle.run_exited(board, run, 1, "")
            elif line.startswith(b"<") and run:
                engine.receive(run, line[1:] + b"\n")
            else:
                engine.receive(link, line + b"\n")
            engine.tick()
        lifecycle.leave(board, link)
        commit(engine)
        commit(Engine(engine.journal, board.rules, 2.0, "boot"))
    finally:
        logger.removeHandler(faults)
        engine.close()


OPENING = b"""{"id":0,"method":"initialize","params":{"protocolVersion":1}}
<{"id":%,"result":{"protocolVersion":1,"agentCapabilities":{"loadSession":true}}}
{"id":1,"method":"session/new","params":{"cwd":"/w"}}
<{"id":%,"result":{"sessionId":"s","modes":{"currentModeId":"default"}}}""".split(b"\n")

TALK = b"""{"id":2,"method":"session/prompt","params":{"sessionId":"s","prompt":[{"type":"text","text":"a"}]}}
<{"method":"session/update","params":{"sessionId":"s","update":{"sessionUpdate":"subagent_update","sessionId":"c"}}}
<{"id":1,"method":"session/request_permission","params":{"sessionId":"c","options":[{"optionId":"a"}]}}
{"id":#,"result":{"outcome":{"outcome":"selected","optionId":"a"}}}
<{"method":"session/update","params":{"sessionId":"s","update":{"sessionUpdate":"current_mode_update","currentModeId":"plan"}}}
<{"id":%,"result":{"stopReason":"end_turn"}}
{"id":3,"method":"session/set_config_option","params":{"sessionId":"s","configId":"m","value":"v"}}
<{"id":%,"result":{"configOptions":[{"id":"mode","currentValue":"plan","options":[{"value":"plan"}]}]}}
!
{"id":4,"method":"session/load","params":{"sessionId":"s","cwd":"actp://w","additionalDirectories":["/w"],"mcpServers":[{"type":"http","url":"http://a"}]}}
<{"id":%,"result":{"agentCapabilities":{"loadSession":true,"sessionCapabilities":{"close":{}}}}}
<{"id":%,"result":{"modes":{"currentModeId":"yolo"}}}
<{"id":%,"error":{"code":-32002,"message":"not found"}}
<{"id":%,"result":{}}
{"id":5,"method":"session/list","params":{"cwd":"/w/app"}}
<{"id":%,"result":{"sessions":[{"sessionId":"s","cwd":"/w"}]}}
{"method":"$/cancel_request","params":{"requestId":5}}
{"id":6,"method":"session/close","params":{"sessionId":"s"}}
<{"id":%,"result":{}}"""  # noqa: E501

# Each property, and an input to start from.
TARGETS = {
    splitter: b'{"id":1,"method":"a long line of text"}\nb\n',
    members: b'{"a": [1, {"b": "\\ud800"}], "c": -1.5e3}',
    frames: b'\x81\x82abcdef|{"t":"msg","seq":1,"msg":{}}|\x002 0\n{}\n|{"t":"ping"}',
    multiplexed: b"|".join(MULTIPLEXED),
    url: b"https://host.example:7860/prefix#sha256=" + b"a" * 64,
    bridge: TALK.replace(b"<", b"").replace(b"%", b"1").replace(b"#", b"2"),
    switchboard: TALK,
}

if __name__ == "__main__":
    logging.getLogger("actp").propagate = False
    check = next(target for target in TARGETS if target.__name__ == sys.argv[1])
    atheris.Setup(sys.argv[1:], lambda data: check(data or TARGETS[check]))
    atheris.Fuzz()
