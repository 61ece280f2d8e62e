"""`--here` end to end, through the real bridge and server, beside rsync and Unison.

actp's figures are what a client waits for, so they include the agent's answer. The peers work
between local folders, with no network and no server.
"""

import glob
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.support import FAR, Server
from tests.support.copies import Pair, git, write
from tests.support.here import copy_of

from .rig.peers import close_quietly
from .rig.table import Goal, Table

LINUX = "/usr/src/linux-source-*.tar.xz"
EDITS = 9
FIRST_COPIES = 3
PATIENCE_SECONDS = 600


def run(quick):
    table = Table("actp", "rsync", "rsync -z", "Unison")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        root = Path(scratch)
        server = Server()
        stack.callback(close_quietly, server)
        server.start()
        if folder := small_repository(root / "small") if quick else large_repository(root):
            first_copy(table, server, root / "peers", folder, 1 if quick else FIRST_COPIES)
            one_edit(table, server, root / "peers", folder)
            baseline(table, server, folder)
        else:
            table.note("Run `make bench-packages`, or name a clone in ACTP_BENCH_REPOSITORY.")
        far(table, server, small_repository(root / "far"))
    return table


def small_repository(folder):
    files = {f"part{n % 25}/file{n}.txt": f"line {n}\n" * 200 for n in range(500)}
    return Pair(folder).init(files).here


def large_repository(root):
    """Linux without its drivers and manual has about 38,000 files."""
    folder = root / "large"
    if source := os.environ.get("ACTP_BENCH_REPOSITORY"):
        git(root, "clone", "-q", source, folder)
    elif archives := glob.glob(LINUX):
        folder.mkdir()
        omit = ["--no-wildcards-match-slash", "--anchored"]
        omit += ["--exclude=*/drivers", "--exclude=*/Documentation", "--exclude=*/.gitignore"]
        tar = ["tar", "-xf", archives[0], "--strip-components=1", *omit]
        subprocess.run(tar, cwd=folder, check=True)
        for command in ("init -q", "add -A", "-c gc.auto=0 commit -qm Linux", "gc -q"):
            git(folder, *command.split())
    else:
        return None
    time.sleep(1.1)  # Git distrusts an index that is as new as its files
    git(folder, "update-index", "--refresh", "--force-write-index")
    return folder


def peers(root, folder):
    """Each brings its own target in `root` up to date. rsync returns the bytes that it moved."""

    def rsync(flags):
        options = [flags, "--delete", "--stats", "--exclude=/.git"]
        output = subprocess.check_output(["rsync", *options, f"{folder}/", root / flags], text=True)
        return sum(map(int, re.findall(r"Total bytes \w+: (\d+)", output.replace(",", ""))))

    def unison():
        command = ["unison", folder, root / "unison", "-batch", "-silent", "-ignore", "Path .git"]
        env = os.environ | {"UNISON": str(root / "archives")}
        subprocess.run(command, env=env, check=True, capture_output=True)

    found = {}
    if shutil.which("rsync"):
        found |= {"rsync": partial(rsync, "-a"), "rsync -z": partial(rsync, "-az")}
    if shutil.which("unison"):
        found["Unison"] = unison
    return found


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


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


def first_copy(table, server, root, folder, attempts):
    times = {}
    for _ in range(attempts):
        for made in (root, server.root / "laptop/.actp/checkouts", server.home / "copies"):
            shutil.rmtree(made, ignore_errors=True)
        root.mkdir()
        editor = Editor(server, folder, "--here")
        for name, tool in (peers(root, folder) | {"actp": editor.sync}).items():
            os.sync()
            times.setdefault(name, []).append(timed(tool))
        editor.sync()  # it waits for the server's work in the background
        editor.settle()
        editor.client.close()
    count = len(git(folder, "ls-files").splitlines())
    add_row(table, f"{count:,} files, the first copy, to the session's start, ms", times, 0.6)


def one_edit(table, server, root, folder):
    names = git(folder, "ls-files").splitlines()
    proxy = server.proxy()
    editor = Editor(server, folder, "--here", via=proxy)
    for _ in range(2):  # it opens a session, and has a first turn
        editor.sync()
        editor.settle()
    others = peers(root, folder)
    times = {}
    for number in range(EDITS):
        path = names[len(names) // EDITS * number + 1]
        with (folder / path).open("a") as file:
            file.write("an edit\n")
        before = sum(proxy.passed.values())
        for name, tool in (others | {"actp": editor.sync}).items():
            times.setdefault(name, []).append(timed(tool))
        editor.settle()
        moved = {"actp": (sum(proxy.passed.values()) - before) / 1000}
        if (copy_of(server, folder.name) / path).read_bytes() != (folder / path).read_bytes():
            table.failed("actp", "an edit", f"{path} differs")
    add_row(table, "one edit, from a prompt to its first chunk, ms", times, 0.5)
    write(folder, {path: "the last edit\n"})
    moved |= {name: size / 1000 for name, tool in others.items() if (size := tool())}
    table.add("one edit, KB (actp: the whole turn)", moved, Goal("<=", 10))


def baseline(table, server, folder):
    """What `actp diff` costs a session that works in the server's own checkout."""
    server.configure(workspaces=[*server.settings["workspaces"], {"name": "big", "path": folder}])
    server.restart()
    times = []
    for _ in range(EDITS):
        editor = Editor(server, folder)
        editor.sync()
        times.append(timed(editor.sync) * 1000)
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
            times.append(timed(editor.sync) * 1000)
            editor.settle()
        added.append(times[0] - times[1])
    goal = Goal("<=", FAR.round_trip * 1000 + 30)
    table.add("500 files, far: added to a prompt, ms", {"actp": statistics.median(added[2:])}, goal)
