"""`--here` end to end, through the real bridge and server, beside rsync and Unison.

actp's figures are what a client waits for, so they include the agent's answer.
"""

import os
import shutil
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support import FAR, Server
from tests.support.copies import git, write
from tests.support.here import copy_of

from .copies import EDITS, FIRST_COPIES, large_repository, small_repository, timed, tools
from .rig.peers import close_quietly
from .rig.table import Goal, Table

PATIENCE_SECONDS = 600


def run(quick):
    table = Table("actp", "rsync -z", "Unison")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        root = Path(scratch)
        server = Server()
        stack.callback(close_quietly, server)
        server.start()
        if folder := small_repository(root / "small") if quick else large_repository(root):
            near(table, server, root, folder, 1 if quick else FIRST_COPIES)
            baseline(table, server, folder)
        else:
            table.note("Install Debian's linux-source, or name a clone in ACTP_BENCH_REPOSITORY.")
        far(table, server, small_repository(root / "far"))
    return table


class Editor:
    """`sync` opens a session the first time, and later sends a prompt up to the agent's reply."""

    def __init__(self, server, folder, *flags, **options):
        self.client = server.connect("test", *flags, **options)
        self.client.cwd = str(folder)
        self.session = None
        self.turn = None
        self.prompts = 0

    def sync(self):
        if self.session is None:
            self.session = self.client.setup("session/new").result(PATIENCE_SECONDS)["sessionId"]
            return
        self.prompts += 1
        self.turn = self.client.prompt(self.session, f"echo <{self.prompts}>")
        self.client.wait_for_text(f"<{self.prompts}>", timeout=PATIENCE_SECONDS)

    def settle(self):
        if self.turn:
            self.turn.result(PATIENCE_SECONDS)


def near(table, server, root, folder, attempts):
    names = git(folder, "ls-files").splitlines()
    proxy = server.proxy()
    first = {}
    editor = None
    for attempt in range(attempts):
        if editor:
            editor.client.close()
            shutil.rmtree(server.root / "laptop/.actp/checkouts")
            shutil.rmtree(server.home / "copies")
            shutil.rmtree(root / f"run{attempt - 1}")
        (root / f"run{attempt}").mkdir()
        editor = Editor(server, folder, "--here", via=proxy)
        everyone = tools(root / f"run{attempt}", folder)[1] | {"actp": editor.sync}
        for name, tool in everyone.items():
            os.sync()
            first.setdefault(name, []).append(timed(tool)[0])
            if name == "actp":  # its background work must not slow the others
                editor.sync()
                editor.settle()
    add_row(table, f"{len(names):,} files, the first copy, to the session's start, ms", first, 0.6)
    edits = {}
    for number in range(EDITS):
        path = names[len(names) // EDITS * number + 1]
        with (folder / path).open("a") as file:
            file.write("an edit\n")
        for name, tool in everyone.items():
            edits.setdefault(name, []).append(timed(tool)[0])
            editor.settle()
        if (copy_of(server, folder.name) / path).read_bytes() != (folder / path).read_bytes():
            table.failed("actp", "an edit", f"{path} differs")
    add_row(table, "one edit, from a prompt to its first chunk, ms", edits, 0.5)


def baseline(table, server, folder):
    """What `actp diff` costs a session that works in the server's own checkout."""
    server.configure(workspaces=[*server.settings["workspaces"], {"name": "big", "path": folder}])
    server.restart()
    times = []
    for _ in range(EDITS):
        editor = Editor(server, folder)
        editor.sync()
        times.append(timed(editor.sync)[0] * 1000)
        editor.settle()
        editor.client.close()
    table.add("no --here: a workspace's very first prompt, ms", {"actp": times[0]})
    table.add("no --here: a later session's first prompt, ms", {"actp": statistics.median(times)})


def add_row(table, label, runs, ratio):
    figures = {name: statistics.median(times) * 1000 for name, times in runs.items()}
    fastest = min(figures.keys() - {"actp"}, key=figures.get, default="rsync -z")
    table.add(label, figures, Goal("<=", ratio, fastest))


def far(table, server, folder):
    proxy = server.proxy(network=FAR)
    editors = (
        Editor(server, folder, "--here", via=proxy),
        Editor(server, server.workspace, via=proxy),
    )
    added = []
    for number in range(EDITS + 2):
        write(folder, {"part1/file1.txt": f"edit {number}\n"})
        times = []
        for editor in editors:
            times.append(timed(editor.sync)[0] * 1000)
            editor.settle()
        added.append(times[0] - times[1])
    goal = Goal("<=", FAR.round_trip * 1000 + 30)
    table.add("500 files, far: added to a prompt, ms", {"actp": statistics.median(added[2:])}, goal)
