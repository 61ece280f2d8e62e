"""The commands around copies and jobs, on a usual project and on one ten times its size."""

import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from tests.support import Server
from tests.support.copies import Pair, git

from .rig.client import Failed
from .rig.peers import close_quietly
from .rig.table import Table

ROUNDS = 5
USUAL_FILES = 500
CHANGED_SHARE = 50  # one file in so many
SESSIONS_SHARE = 25  # one earlier session for so many files


def run(quick):
    sizes = (USUAL_FILES // 10, USUAL_FILES) if quick else (USUAL_FILES, USUAL_FILES * 10)
    columns = {f"{files:,} files": measure(files, 1 if quick else ROUNDS) for files in sizes}
    table = Table(*columns)
    for label in next(iter(columns.values())):
        table.add(f"{label}, ms", {name: times[label] for name, times in columns.items()})
    table.note(
        f"The agent edits one file in {CHANGED_SHARE}. The server has one earlier session for "
        f"every {SESSIONS_SHARE} files."
    )
    return table


def measure(files, rounds):
    with ExitStack() as stack:
        server = Server()
        stack.callback(close_quietly, server)
        server.start()
        add = "remote", "add", "devbox", server.url, "--token-stdin"
        server.client_actp(*add, input=server.token + "\n", check=True)
        editor = server.connect()
        for _ in range(files // SESSIONS_SHARE):
            editor.ask(editor.new_session(), "echo earlier")
        editor.close()
        contents = {f"part{n % CHANGED_SHARE}/{n}.txt": f"line {n}\n" * 200 for n in range(files)}
        project = Pair(server.root / "project").init(contents).here
        times = defaultdict(list)

        def timed(label, *words):
            started = time.perf_counter()
            done = server.client_actp(*words, cwd=project, check=True)
            times[label].append((time.perf_counter() - started) * 1e3)
            return done.stdout

        timed("-p --here, the first time", "test@devbox", "--here", "-p", "echo first")
        for number in range(rounds):
            one_round(timed, project, f"round{number}")
        return {label: median(each) for label, each in times.items()}


def one_round(timed, project, name):
    edit = f"shell sed -i '1s/^/{name} /' part0/*"
    timed("-p --here, with edits", "test@devbox", "--here", "--title", name, "-p", edit)
    diff = timed("diff", "diff", name)
    timed("undo", "undo", name)
    if name not in diff or git(project, "status", "--porcelain"):
        raise Failed("the edits were not shown, or not taken back")
    job = timed("run --here", "run", "test@devbox", "--here", "--yes", edit).strip()
    timed("wait, for that job's copy and turn", "wait", job)
    timed("take", "take", job)
    if name not in git(project, "diff"):
        raise Failed("the job's edits were not taken")
    git(project, "checkout", "--", ".")
    for command in ("sessions", "copies", "usage"):
        timed(command, command, "devbox")
