"""The chat page in Chromium: opening a long session, and what a streamed answer costs in one."""

import shutil
import time
from contextlib import ExitStack
from statistics import median

from tests.support.programs import search_path

from .rig import peers
from .rig.table import Goal, Table

UPDATES, OPENINGS, LIMIT_MS = 20_000, 5, 1000
SHAPES = {"one long message": "flood {}", "messages of Markdown": "prose {} 100000"}
GROWTH = 10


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
        small = streaming_ms(phone, server, updates // GROWTH)
        large = streaming_ms(phone, server, updates)
        label = (
            f"the page's CPU time for an answer, with {GROWTH} times the rows loaded, as a ratio"
        )
        table.add(label, {"actp": large / small}, Goal("<=", 2))
    return table


def streaming_ms(phone, server, updates):
    """Of the page's main thread, once all of a session's rows are loaded."""
    page = phone.page
    with peers.actp(server).open() as editor:
        editor.prompt(f"mixed {updates}")
        session = server.status()["sessions"][0]
        phone.open(session["id"], session["agent"])
        page.evaluate("document.getElementById('start').click()")
        page.locator("#history").wait_for(state="hidden")
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        editor.prompt("prose 100 30")
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        devtools.detach()
    return next(each["value"] for each in metrics if each["name"] == "TaskDuration") * 1e3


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
