"""Starting ten jobs on a large repository, beside ten Git worktrees, with the test agent."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.support import ACTP, Server
from tests.support.copies import git

from .here import large_repository, small_repository, timed
from .rig.peers import close_quietly
from .rig.table import Goal, Table

JOBS = 10
PEER = "git worktree"


def run(quick):
    table = Table("actp", PEER)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        root = Path(scratch)
        if folder := small_repository(root / "small") if quick else large_repository(root):
            server = Server(workspaces=[{"name": "project", "path": str(folder)}])
            stack.callback(close_quietly, server)
            compare(table, server.start(), root, folder)
        else:
            table.note("Run `make bench-packages`, or name a clone in ACTP_BENCH_REPOSITORY.")
    return table


def add_worktrees(root, folder):
    for number in range(JOBS):
        place = root / f"worktree{number}"
        git(folder, "-c", "checkout.workers=0", "worktree", "add", "-q", "--detach", place)


class User:
    def __init__(self, server, folder):
        self._server = server
        self._folder = folder
        self._ids = []

    def _actp(self, *args):
        env = self._server.client_env | {"ACTP_TOKEN": self._server.token}
        return subprocess.check_output([*ACTP, *args], env=env, cwd=self._folder, text=True)

    def run(self, count, *flags):
        address = f"test@{self._server.url}"
        self._ids = self._actp("run", address, "-n", str(count), *flags, "echo").split()

    def wait(self):
        self._actp("wait", *(f"{id}@{self._server.url}" for id in self._ids))


def compare(table, server, root, folder):
    files = len(git(folder, "ls-files").splitlines())
    user = User(server, folder)
    os.sync()
    peer = timed(partial(add_worktrees, root, folder)) * 1000
    for source, flags in (("in a workspace", []), ("with --here", ["--here"])):
        label = f"{files:,} files {source}"
        first = timed(partial(user.run, 1, *flags)) * 1000
        table.add(f"{label}: the first job is queued, ms", {"actp": first})
        user.wait()
        os.sync()
        queued = timed(partial(user.run, JOBS, *flags)) * 1000
        table.add(f"{label}: {JOBS} more are queued, ms", {"actp": queued})
        ended = queued + timed(user.wait) * 1000
        figures = {"actp": ended, PEER: peer}
        table.add(f"{label}: those {JOBS} have ended, ms", figures, Goal("<=", 1.5, PEER))
    table.note("Git only writes the files. A job also starts its agent, and has a turn and a diff.")
