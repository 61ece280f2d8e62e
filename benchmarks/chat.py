"""The chat page in Chromium, from asking for the page to seeing the end of a long session."""

import shutil
import time
from contextlib import ExitStack
from statistics import median

from tests.support.programs import search_path

from .rig import peers
from .rig.table import Goal, Table

UPDATES, OPENINGS, LIMIT_MS = 20_000, 5, 1000
SHAPES = {"one long message": "flood {}", "messages of Markdown": "prose {} 100000"}


def run(quick):
    table, updates = Table("actp"), UPDATES // (10 if quick else 1)
    if not shutil.which("chromium", path=search_path()):
        table.note("Left out: chromium is not installed.")
        return table
    from tests.support.browser import chromium
    from tests.support.phone import Phone

    with ExitStack() as stack:
        server = peers.actp_server(stack, spare=False)
        url = server.admin("POST", "/pair?token=bench").json()["url"]
        phone = Phone(stack.enter_context(chromium()), server, url)
        for shape, prompt in SHAPES.items():
            with peers.actp(server).open() as editor:
                editor.prompt(prompt.format(updates))
                session = server.status()["sessions"][0]
                times = [open_ms(phone, session) for _ in range(1 if quick else OPENINGS)]
            label = f"{updates:,} updates, {shape}: opens in ms"
            table.add(f"{label}, median", {"actp": median(times)}, Goal("<=", LIMIT_MS))
            table.add(f"{label}, slowest", {"actp": max(times)}, Goal("<=", LIMIT_MS))
    return table


def open_ms(phone, session):
    phone.page.goto("about:blank")
    started = time.monotonic()
    phone.page.goto(f"{phone.address}#agent={session['agent']}&session={session['id']}")
    # The rows come in one frame, after the server has read the whole session.
    phone.page.evaluate(
        """() => new Promise(function look(done) {
            const shown = document.querySelector("#log .prose");
            requestAnimationFrame(() => (shown ? done() : look(done)));
        })"""
    )
    return (time.monotonic() - started) * 1e3
