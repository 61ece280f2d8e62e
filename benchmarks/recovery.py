"""Cuts, silence, a killed server and many links. Every chunk is checked to come once, in order."""

import time
from contextlib import ExitStack
from statistics import median, quantiles

import psutil

from .rig import agent, peers
from .rig.client import Failed, Streams
from .rig.native import NativeEditor
from .rig.table import Goal, Table

CUTS, PIECES, LIVE_LINKS, BUSY_LINKS, BUSY_SECONDS = 20, 2000, 50, 200, 10
CHUNKS_A_SECOND = 50
PROBES_A_SECOND = 500  # sets how finely a recovery is timed
CALM_SECONDS = 0.3  # between two cuts
DOWN_SECONDS = 0.5  # between the kill and the start
LINK_BYTES = 30e6  # bridge, keeper and agent


def run(quick):
    table, scale = Table("actp"), 10 if quick else 1
    live, busy = LIVE_LINKS // scale, BUSY_LINKS // scale
    rows = [
        ("traffic flows again after a cut, median ms", after_cut, CUTS // scale, 100),
        ("a silent link is replaced, s", after_silence, 1, 10),
        ("bytes on the wire for each byte of streamed ACP", wire_share, PIECES // scale, 0.25),
        (f"server started after kill -9 to traffic on {live} links, s", after_kill, live, 2),
        *(
            (f"{count} links at {CHUNKS_A_SECOND} chunks a second, p99 ms", under_load, count, 50)
            for count in (live, 2 * live, busy)
        ),
        (f"the same {busy} with their clients in one process, p99 ms", without_bridges, busy, 50),
    ]
    for label, measure, size, limit in rows:
        with ExitStack() as stack:
            try:
                figure = measure(stack, peers.actp_server(stack, spare=False), size)
            except peers.Missing as reason:
                table.note(f'"{label}" is left out: {reason}')
                continue
            except Failed as error:
                figure = table.failed("actp", f'"{label}"', error)
        table.add(label, {"actp": figure}, Goal("<=", limit))
    return table


def need_memory(links):
    if psutil.virtual_memory().available < links * LINK_BYTES:
        raise peers.Missing(f"it needs {links * LINK_BYTES / 1e9:.1f} GB of free memory")


def open_links(stack, server, count, url=None):
    need_memory(count)
    return [stack.enter_context(peers.actp(server, url).open()) for _ in range(count)]


def recovery_seconds(stack, server, fault, times):
    proxy = server.proxy()
    streams = Streams(open_links(stack, server, 1, proxy.url), PROBES_A_SECOND)
    samples = []
    for _ in range(times):
        time.sleep(CALM_SECONDS)
        getattr(proxy, fault)()
        samples.append(streams.seconds_to_flow(time.monotonic()))
    streams.finish()
    return median(samples)


def after_cut(stack, server, times):
    return recovery_seconds(stack, server, "cut", times) * 1e3


def after_silence(stack, server, times):
    return recovery_seconds(stack, server, "black_hole", times)


def wire_share(stack, server, pieces):
    """TCP payload both ways, acks included. The pace leaves little to batch, as a model's does."""
    proxy = server.proxy()
    [editor] = open_links(stack, server, 1, proxy.url)
    before = sum(proxy.passed.values())
    editor.prompt(f"prose {pieces} {2 * CHUNKS_A_SECOND}")
    if editor.chunks() != list(agent.pieces(pieces)):
        raise Failed("the text was changed")
    return (sum(proxy.passed.values()) - before) / len(editor.received)


def after_kill(stack, server, links):
    streams = Streams(open_links(stack, server, links), CHUNKS_A_SECOND)
    server.kill()
    time.sleep(DOWN_SECONDS)
    started = time.monotonic()
    server.start()
    seconds = streams.seconds_to_flow(started)
    streams.finish()
    return seconds


def under_load(stack, server, links):
    return worst_delay(open_links(stack, server, links))


def without_bridges(stack, server, links):
    """A server's load in use, where its bridges run on other machines."""
    need_memory(links)
    return worst_delay([stack.enter_context(NativeEditor(server)) for _ in range(links)])


def worst_delay(editors):
    streams, links = Streams(editors, CHUNKS_A_SECOND), len(editors)
    all_streaming = time.monotonic()
    time.sleep(BUSY_SECONDS * min(1, links / LIVE_LINKS))
    delays = streams.finish(all_streaming)
    if len(delays) < links:
        raise Failed("the machine could not get all the links streaming at once")
    return quantiles(delays, n=100)[-1] * 1e3
