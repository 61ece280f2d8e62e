"""Through /ahp, beside the bridge.

AHP joins the chunks that arrive together into one action, and a history into one snapshot. The
bridge passes every chunk, and its snapshot is `session/load` from a second editor. The AHP client's
time includes decoding what it gets; the bridge's client decodes after the clock has stopped.
"""

import time
from contextlib import ExitStack
from statistics import median

from tests.support.ahp import Bare, said, turn_started

from .rig import peers
from .rig.client import Failed
from .rig.table import Table

ROUNDS, CHUNKS = 5, 100_000


def run(quick):
    rounds, count = (1, CHUNKS // 10) if quick else (ROUNDS, CHUNKS)
    table, samples = Table("bridge", "AHP"), {"bridge": [], "AHP": []}
    with ExitStack() as stack:
        server = peers.actp_server(stack, spare=False)
        try:
            for _ in range(rounds):
                samples["bridge"].append(through_bridge(peers.actp(server), count))
                samples["AHP"].append(through_ahp(server, count))
        except Failed as error:
            table.failed("actp", "a stream", error)
            return table
    rate = {name: count / median(s[0] for s in taken) for name, taken in samples.items()}
    wait = {name: 1e3 * median(s[1] for s in taken) for name, taken in samples.items()}
    for label, figures in ("chunks a second", rate), (f"a history of {count:,} chunks, ms", wait):
        table.add(label, figures)
        table.note(f"{label}: AHP is {figures['AHP'] / figures['bridge']:.2f} x the bridge")
    return table


def check(text, count):
    if [int(number) for number in text.replace("x", " ").split()] != list(range(count)):
        raise Failed("chunks were lost, repeated or out of order")


def through_bridge(bridge, count):
    with bridge.open() as editor, bridge.open() as second:
        editor.prompt(f"flood {count}")
        setup = {"sessionId": editor.session, "cwd": str(bridge.cwd), "mcpServers": []}
        second.call("session/load", setup)
    check("".join(editor.chunks()), count)
    check("".join(second.chunks()[1:]), count)
    return editor.seconds, second.seconds


def through_ahp(server, count):
    with Bare(server) as client, Bare(server) as second:
        client.initialize()
        second.initialize()
        _, chat = client.create()
        started = time.perf_counter()
        client.dispatch(chat, turn_started(f"flood {count}"))
        client.wait_for_action("chat/turnComplete")
        streamed = time.perf_counter()
        [turn] = second.snapshot(chat)["turns"]
        loaded = time.perf_counter()
    actions = [m["params"]["action"] for m in client.heard if m.get("method") == "action"]
    check("".join(a["content"] for a in actions if a["type"] == "chat/delta"), count)
    check(said(turn), count)
    return streamed - started, loaded - streamed
