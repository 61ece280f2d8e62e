"""A server with very many old sessions: its memory, and the longest pause of its event loop."""

import http.client
import threading
import time
import uuid
from contextlib import ExitStack, closing

import psutil

from actp.core.records import Choices, Session
from actp.core.states import State
from actp.store.archive import ArchiveJournal
from actp.store.journal import encode_record

from .rig import peers
from .rig.table import Goal, Table

SESSIONS = 200_000
DAY = 86400
PRUNING_SECONDS = 3


def run(quick):
    table = Table("actp")
    count = SESSIONS // 100 if quick else SESSIONS
    with ExitStack() as stack:
        server = peers.actp_server(stack, spare=False)
        server.stop()
        fill(server, count)
        server.start()
        jobs = {
            "pruning": lambda: time.sleep(PRUNING_SECONDS),
            "`actp sessions`": lambda: server.actp("sessions", check=True),
            "`actp status`": lambda: server.actp("status", check=True),
            "`actp token create`": lambda: server.actp(
                "token", "create", "--name", "x", check=True
            ),
            "the whole list over HTTP": lambda: server.http("/api/v1/sessions"),
        }
        for label, job in jobs.items():
            pause = longest_pause(server.port, job)
            table.add(
                f"{count:,} sessions, {label}: longest pause, ms", {"actp": pause}, Goal("<=", 50)
            )
        memory = psutil.Process(server.process.pid).memory_info().rss / 1e6
        table.add("the server's memory afterwards, MB", {"actp": memory}, Goal("<=", 80))
    return table


def fill(server, count):
    """Sessions of the last 100 days, so that most are due for pruning."""
    now = time.time()
    with closing(ArchiveJournal(str(server.home / "state/journal.db"))) as journal, journal:
        for id in range(1000, 1000 + count):
            name, made = str(uuid.uuid4()), now - 100 * DAY * id / count
            session = Session(
                id=id,
                agent=server.settings["agents"][0]["id"],
                client_session_id=name,
                agent_session_id=name,
                state=State.STOPPED,
                user="laptop",
                token="laptop",
                cwd=str(server.workspace),
                title=f"Session {id}",
                choices=Choices(offered=b'{"modes":{"padding":"%b"}}' % (b"x" * 500)),
                prompted=True,
                created_at=made,
                updated_at=made,
            )
            journal.put_record(id, encode_record(session))
            journal.put_entry(id, made, False, 1, b"{}\n")
        journal.put_fact("reserved_id", 1000 + count)


def longest_pause(port, job):
    """The slowest of the requests to /health that are made, one after another, during the job."""
    worker = threading.Thread(target=job)
    worker.start()
    slowest = 0.0
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while worker.is_alive():
            began = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            slowest = max(slowest, time.perf_counter() - began)
            time.sleep(0.002)
    return slowest * 1000
