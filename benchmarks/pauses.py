"""The longest that one client's or agent's flood keeps another client waiting, in milliseconds.

The other client asks for /health again and again on one connection.
"""

import http.client
import threading
import time
from contextlib import ExitStack, contextmanager

from tests.support import floods
from tests.support.ahp import Bare, chat_of
from tests.support.floods import RawLink, repeated
from tests.support.server import Server
from tests.support.web import open_socket

from .rig.peers import close_quietly
from .rig.table import Goal, Table

GOAL = Goal("<=", 100)
PROBE_SECONDS = 0.002


def run(quick):
    table = Table("actp")
    scale = 10 if quick else 1
    for label, count, flood in CASES:
        with ExitStack() as stack:
            server = Server()
            stack.callback(close_quietly, server)
            floods.start_with_few_descriptors(server, 256)
            with longest_wait(server) as waits:
                flood(server, count // scale)
        table.add(label.format(count // scale), {"actp": max(waits) * 1e3}, GOAL)
    return table


@contextmanager
def longest_wait(server):
    waits = []
    done = threading.Event()

    def ask(connection):
        connection.request("GET", "/health")
        connection.getresponse().read()

    def probe():
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        while not done.wait(PROBE_SECONDS):
            began = time.perf_counter()
            try:
                ask(connection)
            except ConnectionError:  # as an idle connection, it may be closed to make room
                connection.close()
                ask(connection)
            waits.append(time.perf_counter() - began)
        connection.close()

    prober = threading.Thread(target=probe)
    prober.start()
    time.sleep(10 * PROBE_SECONDS)
    try:
        yield waits
    finally:
        done.set()
        prober.join()


def nested(depth):
    return b'{"code":%b%b}' % (b"[" * depth, b"]" * depth)


def brackets_from_a_stranger(server, count):
    server.http("/chat/pair", "POST", token=None, body=nested(count // 2))


def on_a_link(make_lines):
    def flood(server, count):
        with RawLink(server) as link:
            link.send(make_lines(count))
            link.catch_up()

    return flood


def tiny_frames(server, count):
    with open_socket(server, "/acp/test", max_queue=None) as socket:
        for _ in range(count):
            socket.send("x")
        socket.send(repeated(1, "_test/last").decode())
        while '"id":0' not in socket.recv():
            pass


def noise_from_an_agent(server, count):
    client = server.connect()
    client.ask(client.new_session(), floods.agent_writes("x\n", count))


def replays(server, count):
    with RawLink(server) as link:
        session = link.new_session()
        link.call("session/prompt", sessionId=session, prompt=[text_block("flood 2000")])
        link.send(repeated(count, "session/load", sessionId=session, cwd="actp://project"))
        link.catch_up()


def text_block(text):
    return {"type": "text", "text": text}


def snapshots(server, count):
    client = server.connect()
    client.ask(client.new_session(), "flood 20000")
    with Bare(server) as viewer:
        viewer.initialize()
        [entry] = viewer.request("listSessions")["items"]
        request = repeated(1, "subscribe", channel=chat_of(entry["resource"]))
        viewer.write(*[request] * count)
        viewer.request("ping")


def idle_strangers(server, count):
    with floods.idle_connections(server, count):
        server.connect().new_session()


CASES = [
    ("{:,} brackets to /chat/pair", 480_000, brackets_from_a_stranger),
    ("{:,} brackets on a link", 480_000, on_a_link(lambda count: nested(count // 2) + b"\n")),
    ("{:,} malformed lines in one frame", 200_000, on_a_link(lambda count: b"x\n" * count)),
    (
        "{:,} refused requests in one frame",
        5000,
        on_a_link(lambda count: repeated(count, "session/new", cwd="actp://elsewhere")),
    ),
    ("{:,} requests in one frame", 5000, on_a_link(lambda count: repeated(count, "_test/x"))),
    ("{:,} malformed frames on /acp/AGENT", 50_000, tiny_frames),
    ("{:,} lines of noise from an agent", 500_000, noise_from_an_agent),
    ("{:,} loads of one session", 1000, replays),
    ("{:,} AHP snapshots of one session", 500, snapshots),
    ("{:,} idle connections, with 256 descriptors", 300, idle_strangers),
]
