"""A link of 300 ms and 1 Mbit/s, where one session moves bulk and another must get through."""

import base64
import json
import os
import time
from contextlib import ExitStack

from tests.support import SLOW, Server

from .rig.peers import close_quietly
from .rig.table import Goal, Table

BULK_BYTES = 10_000_000
HEAD_START_SECONDS = 2
RESUMED_BYTES = 2_000_000
CUT_EVERY_SECONDS = 8
GIVE_UP_SECONDS = 90


def run(quick):
    table = Table("actp")
    rows = [
        ("Stop's reply behind another session's 10 MB upload, s", upload, stop),
        ("Stop's reply behind 20 MB of its output, s", output, stop),
        ("a question behind that output, s", output, question),
    ]
    for label, load, measure in rows[:1] if quick else rows:
        with ExitStack() as stack:
            server, _, client = connect(stack)
            session = client.new_session()
            turn = client.prompt(session, "echo ready\ngate ask\npermission Go on?")
            client.wait_for_text("ready")
            load(server, client)
            time.sleep(HEAD_START_SECONDS)
            started = time.monotonic()
            measure(server, client, session, turn)
            table.add(label, {"actp": time.monotonic() - started}, Goal("<=", 2))
    if not quick:
        label = "2 MB up and then down, cut every 8 s, s"
        table.add(label, {"actp": through_cuts(table)}, Goal("<=", GIVE_UP_SECONDS))
    return table


def connect(stack):
    server = Server()
    stack.callback(close_quietly, server)
    proxy = server.start().proxy(network=SLOW)
    return server, proxy, server.connect(via=proxy)


def noise(size):
    return base64.b64encode(os.urandom(size * 3 // 4)).decode()


def upload(server, client):
    image = {"type": "image", "mimeType": "image/png", "data": noise(BULK_BYTES)}
    client.prompt(client.new_session(), "size", image)


def output(server, client):
    """Another client's long prompt, and the agent's echo of it."""
    near = server.connect()
    session = near.new_session()
    client.load(session)
    content = {"type": "text", "text": noise(BULK_BYTES)}
    near.ask(
        session,
        "update " + json.dumps({"sessionUpdate": "agent_message_chunk", "content": content}),
    )


def stop(server, client, session, turn):
    client.cancel(session)
    turn.result(GIVE_UP_SECONDS)


def question(server, client, session, turn):
    server.open_gate("ask")
    client.question()


def through_cuts(table):
    with ExitStack() as stack:
        _, proxy, client = connect(stack)
        text = noise(RESUMED_BYTES)
        turn = client.prompt(client.new_session(), f"echo {text}")
        started = time.monotonic()
        cut_at = started + CUT_EVERY_SECONDS
        while not turn.done() and (now := time.monotonic()) < started + GIVE_UP_SECONDS:
            if now >= cut_at:
                proxy.cut()
                cut_at += CUT_EVERY_SECONDS
            time.sleep(0.05)
        if not turn.done() or turn.text() != text:
            return table.failed("actp", "through cuts", "the text did not come back whole")
        return time.monotonic() - started
