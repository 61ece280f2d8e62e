"""Keeping a copy of a large repository in step, beside rsync and Unison, with no agent."""

import glob
import os
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.support import FAR, Proxy
from tests.support.copies import Pair, SocketStream, git, write

from .rig.table import Goal, Table

LINUX = "/usr/src/linux-source-*.tar.xz"  # from Debian's package linux-source
EDITS = 9
FIRST_COPIES = 2


def run(quick):
    table = Table("actp", "rsync -z", "Unison")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        if folder := small_repository(root / "small") if quick else large_repository(root):
            compare(table, root, folder)
        else:
            table.note("Install Debian's linux-source, or name a clone in ACTP_BENCH_REPOSITORY.")
        far(table, root / "far")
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


def tools(root, folder):
    """Each brings its own target up to date, and returns the bytes that it moved."""
    pair = Pair(root, folder=folder)

    def actp():
        pair.push()
        return pair.stream.sent + pair.stream.received

    def rsync():
        command = ["rsync", "-az", "--delete", "--stats", "--exclude=/.git", f"{folder}/", "rsync"]
        output = subprocess.check_output(command, cwd=root, text=True).replace(",", "")
        return sum(map(int, re.findall(r"Total bytes \w+: (\d+)", output)))

    def unison():
        command = ["unison", folder, "unison", "-batch", "-silent", "-ignore", "Path .git"]
        env = os.environ | {"UNISON": str(root / "archives")}
        subprocess.run(command, cwd=root, env=env, check=True, capture_output=True)

    peers = {"rsync -z": rsync, "Unison": unison}
    found = {name: tool for name, tool in peers.items() if shutil.which(tool.__name__)}
    return pair, {"actp": actp} | found


def timed(work):
    """Seconds on the clock, seconds of processor time, and the result."""
    before = sum(os.times()[:4])
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, sum(os.times()[:4]) - before, result


def compare(table, root, folder):
    names = git(folder, "ls-files").splitlines()
    first = {}
    for attempt in range(FIRST_COPIES):
        shutil.rmtree(root / f"run{attempt - 1}", ignore_errors=True)
        (root / f"run{attempt}").mkdir()
        pair, each = tools(root / f"run{attempt}", folder)
        for name, tool in each.items():
            os.sync()
            first.setdefault(name, []).append(timed(tool))
    add_rows(table, f"{len(names):,} files, the first copy", first, 0.6)
    edits = {}
    for number in range(EDITS):
        path = names[len(names) // EDITS * number + 1]
        with (folder / path).open("a") as file:
            file.write("an edit\n")
        for name, tool in each.items():
            edits.setdefault(name, []).append(timed(tool))
        if (pair.there / path).read_bytes() != (folder / path).read_bytes():
            table.failed("actp", "an edit", f"{path} differs")
    add_rows(table, "one edit, before a prompt", edits, 0.5)
    moved = {name: runs[-1][2] / 1000 for name, runs in edits.items() if runs[-1][2]}
    table.add("one edit, KB", moved, Goal("<=", 10))
    pulls = []
    for number in range(EDITS):
        write(pair.there, {"from-the-agent": str(number)})
        pulls.append(timed(pair.pull)[0] * 1000)
    table.add("one edit of the agent's, back, ms", {"actp": statistics.median(pulls)})
    forks = [timed(lambda n=n: pair.copy.fork(root / f"job{n}"))[0] * 1000 for n in range(3)]
    table.add("a job's copy, ms", {"actp": statistics.median(forks)})


def add_rows(table, label, runs, ratio):
    for index, unit in enumerate(("ms", "processor ms")):
        figures = {n: statistics.median(r[index] for r in runs[n]) * 1000 for n in runs}
        fastest = min(figures.keys() - {"actp"}, key=figures.get, default="rsync -z")
        goals = [] if index else [Goal("<=", ratio, fastest)]
        table.add(f"{label}, {unit}", figures, *goals)


def far(table, root):
    pair = Pair(root, folder=small_repository(root))
    pair.push()
    times = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            with listener.accept()[0] as connection, suppress(ConnectionError):
                pair.copy.serve(SocketStream(connection))

        server = threading.Thread(target=serve)
        server.start()
        with (
            Proxy(listener.getsockname()[1], network=FAR) as proxy,
            socket.create_connection(("127.0.0.1", proxy.port)) as connection,
        ):
            stream = SocketStream(connection)
            for number in range(EDITS):
                write(pair.here, {"part1/file1.txt": f"edit {number}\n"})
                times.append(timed(lambda: pair.checkout.sync(stream, receive=False))[0] * 1000)
        server.join()
    goal = Goal("<=", FAR.round_trip * 1000 + 30)
    table.add("500 files, far: one edit, ms", {"actp": statistics.median(times)}, goal)
