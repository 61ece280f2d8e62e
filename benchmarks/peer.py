"""Messages between two peer nodes: synced to disk at both, over TLS, and checked on the stream."""

import asyncio
import json
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median, quantiles

from actp.peer.store import sync_file
from actp.system.processes import run_loop
from tests.support.nodes import Node

from .rig.client import Failed
from .rig.table import Goal, Table

MESSAGES, TIMED_MESSAGES, MANY_SENDERS = 20_000, 1000, 50
CALM_SECONDS = 0.005  # between two timed messages
PATIENCE_SECONDS = 50
TIMED_SYNCS = 200
COMMIT_BYTES = 5000  # about what a lone message adds to the journal's log
CONTENT = re.compile(rb'"content":"(\d+) (\d+) ')


def run(quick):
    table, scale = Table("actp"), 10 if quick else 1
    with (
        tempfile.TemporaryDirectory() as home,
        closing(Node(Path(home), "A")) as a,
        closing(Node(Path(home), "B")) as b,
    ):
        table.add("one sync of this disk, median ms", {"actp": sync_milliseconds(home)})
        b.start().client.connect(a.start().link)
        try:
            for senders, target in ((1, 2000), (MANY_SENDERS, 5000)):
                sent, arrived = run_loop(exchange(b, a, senders, MESSAGES // scale // senders))
                rate = len(sent) / (max(arrived.values()) - min(sent.values()))
                table.add(
                    f"messages a second, {senders} sending", {"actp": rate}, Goal(">=", target)
                )
            sent, arrived = run_loop(exchange(b, a, 1, TIMED_MESSAGES // scale, CALM_SECONDS))
            delays = [(arrived[key] - sent[key]) * 1e3 for key in sent]
            table.add("send to stream, median ms", {"actp": median(delays)})
            table.add("send to stream, p99 ms", {"actp": quantiles(delays, n=100)[-1]})
        except Failed as error:
            table.failed("actp", "to deliver", error)
    return table


def sync_milliseconds(folder):
    """A lone sender waits this long for the disk at each message."""
    delays = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(TIMED_SYNCS):
            file.write(bytes(COMMIT_BYTES))
            started = time.perf_counter()
            sync_file(file.fileno())
            delays.append((time.perf_counter() - started) * 1e3)
    return median(delays)


async def exchange(source, sink, senders, each, pause=0):
    """When each message was sent, and when it came. Raises Failed unless once and in order."""
    sent = {}
    stream, writer = await asyncio.open_connection("127.0.0.1", sink.http_port)
    with closing(writer):
        writer.write(b"GET /stream HTTP/1.0\r\n\r\n")
        await stream.readuntil(b"acp.ready")
        sending = (send(source.http_port, n, each, pause, sent) for n in range(senders))
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                arrived, *_ = await asyncio.gather(receive(stream, senders, each), *sending)
        except TimeoutError:
            raise Failed(f"not all had come after {PATIENCE_SECONDS} s") from None
    return sent, arrived


async def send(port, sender, count, pause, sent):
    """One request at a time on one connection, each waiting for its `ok`."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /message:send HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
    with closing(writer):
        for number in range(count):
            body = json.dumps({"role": "agent", "text": f"{sender} {number} {'x' * 100}"}).encode()
            sent[sender, number] = time.perf_counter()
            writer.write(head % (len(body), body))
            if not (answer := await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200"):
                raise Failed(answer.decode())
            if pause:
                await asyncio.sleep(pause)


async def receive(stream, senders, each):
    arrived, expected, rest = {}, [0] * senders, b""
    while len(arrived) < senders * each:
        if not (data := await stream.read(1 << 20)):
            raise Failed("the stream ended")
        whole, _, rest = (rest + data).rpartition(b"\n")
        for sender, number in (map(int, found) for found in CONTENT.findall(whole)):
            if number != expected[sender]:
                raise Failed(f"message {number} came in place of {expected[sender]}")
            expected[sender] += 1
            arrived[sender, number] = time.perf_counter()
    return arrived
