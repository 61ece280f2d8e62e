"""The channel, the codecs and the parsers under them, with no sockets."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actp.net.liveness import LinkLiveness
from actp.wire import acp, codecs, jsontext, keeper_frames, lines, rpc, websocket
from actp.wire.channel import WINDOW_BYTES, Batch, Channel, Gap
from actp.wire.connection import LinkProtocol

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


class End:
    def __init__(self):
        self.channel, self.wrote, self.read, self.wire = Channel(), [], [], []

    def write(self, count):
        new = [b'{"n":%d}' % (len(self.wrote) + i) for i in range(count)]
        self.wrote += new
        self.channel.queue(lines.join(new))


def reconnect(ends, codec):
    acks = [end.channel.ack() for end in ends]
    for end, ack in zip(ends, reversed(acks), strict=True):
        assert end.channel.can_resume_from(ack)
        end.connection, end.wire = LinkProtocol(end.channel, codec(), ack, 0), []


def deliver(ends, side, codec, frames):
    receiver = ends[1 - side]
    try:
        data, _ = receiver.connection.receive(frames)
    except Gap:
        return reconnect(ends, codec)
    receiver.read += lines.split(data)
    return receiver.channel.settle()


class Compressed(codecs.BatchCodec):
    SHORT_BYTES = 0


class Uncompressed(codecs.BatchCodec):
    """A compressor's history needs every frame once, as a socket gives them."""

    LONG_LINE_BYTES = -codecs.BatchCodec.FRAME_BYTES


ACTIONS = ["write", "write", "send", "send", "deliver", "deliver", "tick", "reconnect"]


@seeded
@given(
    st.sampled_from([codecs.Codec, Compressed, Uncompressed]),
    st.lists(
        st.tuples(
            st.sampled_from([*ACTIONS, "lose", "duplicate"]),
            st.integers(0, 1),
            st.sampled_from([1, 2, 7, 700]),
        ),
        max_size=60,
    ),
)
def test_lines_arrive_once_and_in_order_through_loss_duplication_and_reconnects(codec, script):
    ends = End(), End()
    reconnect(ends, codec)
    for action, side, size in script:
        end = ends[side]
        if action == "write":
            end.write(size)
        elif action == "send":
            end.wire += end.connection.outgoing(0)
        elif action == "tick":
            end.connection.queue_heartbeat(0)
        elif action == "deliver":
            frames, end.wire = end.wire[:size], end.wire[size:]
            deliver(ends, side, codec, frames)
        elif action == "reconnect" or codec is Compressed:
            reconnect(ends, codec)
        elif action == "lose":
            del end.wire[:size]
        else:
            end.wire[:0] = end.wire[:size]
        assert ends[1 - side].read == end.wrote[: len(ends[1 - side].read)]
    reconnect(ends, codec)
    while any(end.channel.acked < end.channel.queued for end in ends):
        for side, end in enumerate(ends):
            end.connection.queue_heartbeat(0)
            deliver(ends, side, codec, end.connection.outgoing(0))
    assert [end.read for end in ends] == [end.wrote for end in reversed(ends)]
    assert [end.channel.outbox.size for end in ends] == [0, 0]


def test_the_window_lets_one_large_line_pass_and_then_waits_for_its_ack():
    channel = Channel()
    channel.queue(b"x" * WINDOW_BYTES * 2 + b"\n")
    channel.queue(b"y\n")
    assert channel.take().seq == 1
    assert channel.take() is None
    channel.acknowledge(99)  # clamped to what was sent
    assert channel.take().data == b"y\n"


def test_only_settled_lines_are_acknowledged():
    channel = Channel()
    channel.accept(Batch(1, 2, b"a\nb\n"))
    assert (channel.owes_ack(), channel.ack()) == (False, 0)
    channel.settle()
    assert (channel.owes_ack(), channel.ack()) == (True, 2)


def test_only_lines_that_were_never_sent_can_be_withdrawn():
    channel = Channel()
    channel.queue(b"a\nb\nc\n")
    channel.take(window_lines=1)
    channel.rewind(0)
    assert channel.withdraw() == b"b\nc\n"
    channel.queue(b"d\n")
    assert [(b.seq, b.data) for b in iter(channel.take, None)] == [(1, b"a\n"), (2, b"d\n")]


def test_silence_is_questioned_early_only_while_an_answer_is_awaited():
    patient, waiting = (LinkProtocol(Channel(), codecs.Codec(), 0, 0) for _ in range(2))
    liveness = LinkLiveness(patient, 0)
    assert [liveness.tick(now) for now in (4, 24.5, 25)] == [True, True, False]
    assert (websocket.TEXT, b'{"t":"ack"}') in patient.outgoing(25)
    liveness = LinkLiveness(waiting, 0)
    assert liveness.tick(3.5, awaiting_reply=True)
    assert waiting.outgoing(3.5) == [(websocket.TEXT, b'{"t":"ping"}')]
    assert [liveness.tick(now, awaiting_reply=True) for now in (7.5, 8)] == [True, False]


@seeded
@given(st.lists(st.binary(max_size=30).map(lambda b: b.replace(b"\n", b""))), st.integers(1, 20))
def test_lines_are_whole_however_the_stream_is_cut(wanted, step):
    stream, splitter = lines.join(wanted), lines.LineSplitter(limit=20)
    found = b"".join(splitter.feed(stream[at : at + step]) for at in range(0, len(stream), step))
    for line, got in zip(wanted, lines.split(found), strict=True):
        assert got == line if len(line) <= 20 else got.startswith(b"\0%d " % len(line))


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([1, 2]), st.sampled_from([0, 1, 125, 126, 65535, 65536]))),
    st.booleans(),
    st.integers(0, 99),
)
def test_websocket_frames_survive_any_cut(shapes, masked, seed):
    rng = random.Random(seed)
    frames = [(opcode, rng.randbytes(size)) for opcode, size in shapes]
    frames = [(op, websocket.as_text(data) if op == 1 else data) for op, data in frames]
    stream, found = websocket.encode(frames, masked=masked), []
    reader = websocket.Reader(1 << 20, masked=masked)
    while stream:
        size = rng.choice([1, 3, 50_000])
        found += reader.feed(stream[:size])
        stream = stream[size:]
    assert found == frames


@seeded
@given(st.lists(st.sampled_from([0, 1, 20, 70_000]), max_size=8), st.integers(0, 99))
def test_keeper_frames_survive_any_cut_and_are_acknowledged_within_the_window(sizes, seed):
    rng, keeper, server = random.Random(seed), Channel(), Channel()
    at_keeper, at_server, found = keeper_frames.Reader(keeper), keeper_frames.Reader(server), b""
    for size in sizes:
        assert len(keeper.flight) < keeper_frames.WINDOW_FRAMES
        keeper.queue(b"x" * size + b"\n")
        stream = keeper_frames.outgoing(keeper)
        while stream:
            cut = rng.choice([1, 3, 50_000])
            found, stream = found + at_server.feed(stream[:cut])[0], stream[cut:]
        server.settle()
        at_keeper.feed(keeper_frames.outgoing(server))
    assert found == b"".join(b"x" * size + b"\n" for size in sizes)


def test_updates_are_grouped_by_session_but_for_the_kinds_set_apart():
    sent = [("a", "x"), ("a", "y"), ("a", "mode"), ("a", "x"), ("b", "x")]
    batch = [*(acp.update(*each) for each in sent), rpc.result(1, {"update": 1})]
    groups = rpc.scan(lines.join(batch), {"mode"})
    assert [(session, kind, len(group)) for session, kind, group in groups] == [
        ("a", "", 2), ("a", "mode", 1), ("a", "", 1), ("b", "", 1), ("", "", 1)
    ]  # fmt: skip
    assert [line for _, _, group in groups for line in group] == batch


def test_websocket_fragments_are_joined_and_violations_refused():
    fragments = b"\x01\x02ab" + b"\x89\x00" + b"\x80\x01c"
    assert websocket.Reader(9).feed(fragments) == [(websocket.PING, b""), (websocket.TEXT, b"abc")]
    for bad in (b"\x80\x00", b"\xc1\x00", b"\x01\x00\x81\x00", b"\x81\x7f" + b"\xff" * 8):
        with pytest.raises(websocket.Violation):
            websocket.Reader(9).feed(bad)


KEYS = st.sampled_from(["a", "", "é", '"', "}"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(KEYS, JSON, max_size=3), st.sampled_from(["", "\ud800"]))
def test_members_read_what_json_reads(document, half_pair):
    document["half"] = half_pair
    found = jsontext.members(json.dumps(document, indent=1).encode())
    assert {key: jsontext.value(item) for key, item in found.items()} == document
    assert json.loads(jsontext.encode(found)) == document


@pytest.mark.parametrize(
    ("inner", "valid"),
    [
        (b'{"a":"]"}', True),
        (b"1,", False),
        (b"NaN", False),
        (b'"', False),
        (b"[}", False),
        (b"1[]", False),
    ],
)
def test_deep_nesting_is_still_checked(inner, valid):
    deep = b"[" * 20_000 + inner + b"]" * 20_000
    found = jsontext.members(b'{"a":%b,"b":1}' % deep)
    assert (found and bytes(found["a"])) == (deep if valid else None)


def test_the_id_of_an_oversize_message_is_found_at_either_end():
    for line in (
        b'{"id":7,"method":"m","params":{"id":1,"x":"@"}}',
        b'{"method":"m","params":{"x":"@","id":1},"id":7}',
    ):
        line = line.replace(b"@", b"x" * 5000)
        envelope = rpc.salvage(lines.stub(len(line), line, line))
        assert (envelope.id, envelope.method) == (b"7", "m")


def test_a_reader_follows_a_sender_that_begins_to_compress_harder():
    sender, reader = codecs.BatchCodec(), codecs.BatchCodec()
    data = lines.join([acp.update("s", "chunk", text=str(number)) for number in range(2000)])
    sizes = []
    for _ in range(3):
        [frame] = sender.encode(Batch(1, 2000, data), 0)
        assert reader.decode(*frame)[1].data == data
        sizes.append(len(frame[1]))
        sender.compress_harder()
    assert sizes[1] < 0.8 * sizes[0]
