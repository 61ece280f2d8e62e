"""`actp up` on loopback, to a real sshd in namespaces of its own: a new host, and the same again.

A first round, which is not counted, fills the laptop's caches of packages.
"""

import shutil
import time
from contextlib import closing, redirect_stdout
from statistics import median

from tests.support.programs import search_path
from tests.support.sshd import Host, Laptop

from .rig.table import Goal, Table

ROUNDS = 3
FIRST_SECONDS = 10
AGAIN_SECONDS = 2
# What each kind of host has, and what it lacks.
HOSTS = {
    "Python, Node and Git": [],
    "Python and Git": ["node"],
    "none of them": ["python", "node", "git"],
}


def run(quick):
    table = Table("actp")
    for program in ("bwrap", "sshd", "ssh"):
        if not shutil.which(program, path=search_path()):
            table.note(f"{program} is not installed: run `make system-packages`")
            return table
    for has, lacks in list(HOSTS.items())[: 1 if quick else None]:
        rounds = [first_and_again(lacks) for _ in range(1 if quick else 1 + ROUNDS)]
        first, again = map(median, zip(*rounds[-ROUNDS:], strict=True))
        goals = [] if "python" in lacks else [Goal("<=", FIRST_SECONDS)]
        table.add(f"a new host with {has}, s", {"actp": first}, *goals)
        table.add("the same host again, s", {"actp": again}, Goal("<=", AGAIN_SECONDS))
    return table


def first_and_again(lacks):
    # The harness prints the server's log, for pytest.
    with redirect_stdout(None), closing(Host(without=lacks)) as host, closing(Laptop()) as laptop:
        if "node" not in lacks:
            host.pretend_to_have_node()
        laptop.knows(host)
        return seconds_to_set_up(laptop), seconds_to_set_up(laptop)


def seconds_to_set_up(laptop):
    started = time.perf_counter()
    done = laptop.up()
    assert "Warning" not in done.stderr, done.stderr
    return time.perf_counter() - started
