"""Through a stdio command, beside a direct pipe, ssh and acpremote.

Peers take turns within each round, so that a noisy moment falls on all of them. A figure is the
median of its rounds.
"""

import base64
import os
import time
import zlib
from contextlib import ExitStack
from functools import partial
from statistics import median

from .rig import peers
from .rig.client import Failed
from .rig.table import Goal, Table

ROUNDS, SPAWN_ROUNDS = 5, 11
REQUESTS, CHUNKS, UPDATES, LINKS = 1000, 100_000, 30_000, 10
IMAGE_BYTES = 4 << 20  # as base64
AGENT_START_SECONDS = 0.2  # a spare's own start cannot be seen from outside
OTHERS = {"direct": peers.direct, "ssh": peers.ssh, "acpremote": peers.acpremote}


def run(quick):
    table = Table(*OTHERS, "best ssh", "actp")
    rounds, scale = (1, 10) if quick else (ROUNDS, 1)
    with ExitStack() as stack:
        others = {}
        for name, start in OTHERS.items():
            try:
                others[name] = start(stack)
            except peers.Missing as reason:
                table.note(f"{name} is left out: {reason}")
        with_spare, no_spare = peers.actp_server(stack), peers.actp_server(stack, spare=False)
        spawn_rows(table, others, with_spare, no_spare, 1 if quick else SPAWN_ROUNDS)
        everyone = others | {"actp": peers.actp(with_spare)}
        if "ssh" in others:
            everyone["best ssh"] = peers.fastest_ssh(stack, others["ssh"])

        def row(label, measure, *goals):
            table.add(label, compare(table, label, everyone, measure, rounds), *goals)

        quicker = Goal("<=", 1, "acpremote")
        row("request and reply, median µs", partial(round_trip, ping, REQUESTS // scale), quicker)
        row("an empty turn, median µs", partial(round_trip, empty_turn, REQUESTS // scale), quicker)
        near_ssh = Goal(">=", 0.8, "best ssh")
        faster = Goal(">=", 25, "acpremote"), near_ssh
        row("chunks a second", partial(throughput, CHUNKS // scale), *faster)
        row("real agents' updates a second", partial(mixed, UPDATES // scale), near_ssh)
        row("4 MiB image prompt, ms", image, Goal("<=", 2, "best ssh"))
        if os.path.exists("/proc/self/smaps"):
            relays = {name: peer for name, peer in others.items() if name != "direct"}
            relays["actp"] = peers.actp(no_spare)
            label = "memory a link, agent excluded (PSS), MB"
            figures = compare(table, label, relays, partial(memory, 2 if quick else LINKS), 1)
            table.add(label, figures, Goal("<=", 20))
    return table


def compare(table, label, contenders, measure, rounds):
    samples, failures = {name: [] for name in contenders}, {}
    for _ in range(rounds):
        for name, peer in contenders.items():
            try:
                if name not in failures:
                    samples[name].append(measure(peer))
            except Failed as error:
                failures[name] = table.failed(name, f'"{label}"', error)
    return {name: failures.get(name) or median(samples[name]) for name in contenders}


def spawn_rows(table, others, with_spare, no_spare, rounds):
    ours = {}
    for server, state in ((with_spare, "spare ready"), (no_spare, "no spare")):
        ours[f"actp URL, {state}"] = peers.actp(server)
        ours[f"actp saved remote, {state}"] = peers.actp_saved(server)
    everyone = others | ours
    compare(table, "to start", everyone, lambda peer: peer.open().close() or 0, 1)  # warms caches

    def spawn(peer):
        for each in ours.values():
            each.settle()
        time.sleep(AGENT_START_SECONDS)
        with peer.open() as editor:
            return editor.spawn_seconds * 1e3

    figures = compare(table, "to start", everyone, spawn, rounds)
    for name in ours:
        label = f"spawn to session/new reply, ms ({name.removeprefix('actp ')})"
        table.add(label, figures | {"actp": figures[name]}, Goal("<=", 0.5, "ssh"))


def ping(editor, number):
    if editor.call("_bench/ping", {"number": number}) != {"number": number}:
        raise Failed("a reply was not its request's")


def empty_turn(editor, _):
    editor.prompt("nothing")


def round_trip(exchange, count, peer):
    with peer.open() as editor:
        return median(exchange(editor, number) or editor.seconds for number in range(count)) * 1e6


def throughput(count, peer):
    with peer.open() as editor:
        editor.prompt(f"flood {count}")
    numbers = [int(text[:8]) for text in editor.chunks()]
    if numbers != list(range(count)):
        raise Failed(f"{len(numbers)} of {count} chunks came before the reply, or out of order")
    return count / editor.seconds


def mixed(count, peer):
    with peer.open() as editor:
        editor.prompt("mixed 0")  # the agent loads its text
        editor.prompt(f"mixed {count}")
    if (came := editor.received.count(b'"session/update"')) != count:
        raise Failed(f"{came} of {count} updates came before the reply")
    return count / editor.seconds


def image(peer):
    data = base64.b64encode(os.urandom(IMAGE_BYTES * 3 // 4))
    with peer.open() as editor:
        time.sleep(AGENT_START_SECONDS)  # the next spare starts just now
        checksum = editor.prompt(
            "size", {"type": "image", "mimeType": "image/png", "data": data.decode()}
        )
    if checksum != zlib.crc32(data):
        raise Failed("the image was changed")
    return editor.seconds * 1e3


def memory(links, peer):
    """What `links` more links add on both sides: for actp, bridges, keepers and the server."""
    peer.settle()
    before = peer.memory([])
    with ExitStack() as stack:
        editors = [stack.enter_context(peer.open()) for _ in range(links)]
        for editor in editors:
            editor.prompt("flood 100")
        return (peer.memory(editors) - before) / links / 1e6
