"""What people wait for: each command, `-p`, joining a long session, and translating paths."""

import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

from .rig import peers
from .rig.client import Failed
from .rig.table import Table

ROUNDS = 5
UPDATES = 20_000, 200_000  # a long session, and ten times that
CHUNKS = 100_000


def run(quick):
    table = Table("actp", "beside", "which is")
    rounds, scale = (1, 10) if quick else (ROUNDS, 1)

    def row(label, ours, theirs, what):
        pairs = [(ours(), theirs()) for _ in range(rounds)]
        figures = [median(side) * 1e3 for side in zip(*pairs, strict=True)]
        table.add(f"{label}, ms", dict(zip(table.columns, [*figures, what], strict=True)))

    with ExitStack() as stack:
        server = peers.actp_server(stack)
        saved = peers.actp_saved(server)

        def command(env, *words):
            return partial(seconds, [peers.ACTP, *words], env)

        def python():
            return seconds([sys.executable, "-c", "import json"], server.env)

        saved.open().close()  # so that a spare is kept
        for env, *words in (
            (server.env, "version"),
            (server.env, "status"),
            (server.env, "token", "list"),
            (saved.env, "agents", "workstation"),
            (saved.env, "sessions", "workstation"),
            (saved.env, "bench@workstation", "-p", "nothing"),
        ):
            saved.settle()
            row(f"actp {' '.join(words)}", command(env, *words), python, "starting Python")
        for count in (size // scale for size in UPDATES):
            with saved.open() as first:
                first.prompt(f"flood {count}")
                session = first.session
                live = partial(float, first.seconds), "streaming them live"
                row(f"joining {count:,} updates", joining(saved, session, count), *live)
                show = command(saved.env, "sessions", "workstation", "show", session)
                row(f"actp sessions show, {count:,} updates", show, *live)
        mapped = replace(saved, argv=[*saved.argv, "--map", f"{saved.cwd}/x=actp://project"])
        floods = (flood(peer, CHUNKS // scale) for peer in (mapped, saved))
        row(f"{CHUNKS // scale:,} chunks with --map", *floods, "without")
    return table


def seconds(argv, env):
    started = time.perf_counter()
    subprocess.run(argv, env=env, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - started


def joining(peer, session, count):
    def measure():
        with peer.open() as editor:
            editor.call("session/load", {"sessionId": session, "cwd": str(peer.cwd)})
        if len(editor.chunks()) != count + 1:  # and the prompt
            raise Failed("the replay was not whole")
        return editor.seconds

    return measure


def flood(peer, count):
    def measure():
        with peer.open() as editor:
            editor.prompt(f"flood {count}")
        return editor.seconds

    return measure
