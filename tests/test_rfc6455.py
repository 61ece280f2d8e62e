"""Our WebSockets against those of the `websockets` package."""

import queue
import random
import threading
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.protocol import Protocol, Side
from websockets.sync.client import connect
from websockets.sync.server import serve

from actp.net import http_client
from actp.net.blocking_socket import Closed
from actp.net.dialler import TcpDialler
from actp.net.endpoint import Endpoint
from actp.wire import masking, websocket
from actp.wire.handshake import BadResponse, HeadReader
from actp.wire.websocket import BINARY, CLOSE, PING, TEXT, Violation


@contextmanager
def dialled(handler, **options):
    with serve(handler, "127.0.0.1", 0, max_size=None, **options) as theirs:
        threading.Thread(target=theirs.serve_forever, daemon=True).start()
        endpoint = Endpoint(*theirs.socket.getsockname())
        headers = {"Host": endpoint.host_header}
        ours, _ = http_client.open_websocket(TcpDialler(endpoint), "/", headers, 30)
        try:
            yield ours
        finally:
            ours.close()


def test_our_client_talks_to_their_server():
    close_codes = queue.Queue()

    def echo_in_fragments(connection):
        while (message := connection.recv()) != "end":
            assert connection.ping().wait(30)
            connection.send([message[:1], message[1:]])
        connection.close(4000, "adiós")
        close_codes.put(connection.close_code)

    sizes = [0, 125, 126, 513, 65535, 65536, 1 << 20]
    frames = [(TEXT, "é€😀".encode()), *((BINARY, random.Random(n).randbytes(n)) for n in sizes)]
    with dialled(echo_in_fragments) as ours:
        for frame in frames:
            ours.send([frame])
            assert ours.receive() == [frame]
        ours.send([(TEXT, b"end")])
        with pytest.raises(Closed, match="adiós"):
            ours.receive()
    assert close_codes.get(timeout=30) == 4000


@pytest.mark.parametrize(
    "header",
    [
        "Sec-WebSocket-Accept",
        "Upgrade",
        "Connection",
        "Sec-WebSocket-Extensions",
        "Sec-WebSocket-Protocol",
    ],
)
def test_a_wrong_handshake_is_refused(header):
    def spoil(connection, request, response):
        response.headers.pop(header, None)
        response.headers[header] = "other"

    with pytest.raises(BadResponse), dialled(lambda connection: None, process_response=spoil):
        pass


def test_a_response_head_may_come_a_byte_at_a_time():
    reader = HeadReader()
    response = b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 101 Go\r\nA: 1\r\na: 2\r\n\r\n"
    *before, head = [reader.feed(bytes([byte])) for byte in response]
    assert not any(before)
    assert (head.status, head.headers) == (101, {"a": "1, 2"})
    with pytest.raises(BadResponse):
        HeadReader().feed(b"SSH-2.0")


def test_each_frame_has_a_new_mask():
    assert len({websocket.encode([(TEXT, b"same")], masked=True) for _ in range(20)}) > 15


def test_the_mask_in_c_is_found_and_equals_the_one_in_python():
    assert masking._fastest_mask() is not masking._mask_in_python
    payload = random.Random(0).randbytes(1001)
    assert masking.apply_mask(payload, b"abcd") == masking._mask_in_python(payload, b"abcd")


def masked(opcode, payload):
    return websocket.encode([(opcode, payload)], masked=True)


def test_their_client_is_told_which_rule_it_broke(server):
    cases = [
        (websocket.encode([(TEXT, b"{}")]), 1002),
        (masked(TEXT, b'{"t":"\xff"}'), 1007),
        (masked(CLOSE, (1005).to_bytes(2)), 1002),
        (masked(CLOSE, b"\x03"), 1002),
        (masked(CLOSE, (1000).to_bytes(2) + b"\xff"), 1007),
        (masked(PING, bytes(126)), 1002),
        (masked(CLOSE, (3001).to_bytes(2)), 3001),
    ]
    url = server.url.replace("http", "ws", 1) + "/actp/v1/agents/test/link"
    headers = {"Authorization": f"Bearer {server.token}"}
    for data, code in cases:
        with connect(url, subprotocols=["actp.v1"], additional_headers=headers) as theirs:
            theirs.socket.sendall(data)
            with pytest.raises(ConnectionClosed) as raised:
                while True:
                    theirs.recv(30)
        assert raised.value.rcvd.code == code


@pytest.mark.parametrize("side", [Side.SERVER, Side.CLIENT])
def test_we_refuse_the_frames_that_they_refuse(side):
    rng = random.Random(1)
    firsts = [0x00, 0x80, 0x02, 0x82, 0x82, 0x83, 0x88, 0x08, 0x89, 0x09, 0x8A, 0x8B, 0xC2, 0x92]
    codes = [999, 1000, 1003, 1004, 1006, 1007, 1014, 1015, 2999, 3000, 4999, 5000]
    payloads = [b"", b"x", b"\x03\xe8\xff", bytes(126), *(code.to_bytes(2) for code in codes)]
    is_server = side is Side.SERVER
    for _ in range(2000):
        theirs = Protocol(side)
        ours = websocket.Reader(1 << 20, masked=is_server)
        for _ in range(3):
            first = rng.choice(firsts)
            mask = is_server != (rng.random() < 0.05)
            data = bytes([first]) + websocket.encode([(0, rng.choice(payloads))], masked=mask)[1:]
            theirs.receive_data(data)
            try:
                ours.feed(data)
            except Violation:
                assert theirs.parser_exc, data
                break
            if first == 0x88:  # they also refuse a legal close in the middle of a message
                assert not theirs.parser_exc or "incomplete" in str(theirs.parser_exc), data
                break
            assert not theirs.parser_exc, data
