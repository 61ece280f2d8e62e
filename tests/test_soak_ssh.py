"""`--here` edits, jobs and a forwarded port over ssh for 20 minutes, while ssh and the server die.

SOAK_MINUTES changes its length. With `-s` it prints what it measured.
"""

import itertools
import os
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import psutil
import pytest
from support import wait_until
from support.copies import commit, git
from support.ports import page_at, unused_port
from support.server import AGENT, write_yaml
from support.soak import SECONDS, assert_level, samples_between
from support.sshd import HOME

EDITORS = 2
# At most, between one user's turns. A copy keeps the last 800, so it levels off only after those.
THINK_SECONDS = 0.3
JOB_PAUSE_SECONDS = 6
PATIENCE_SECONDS = 180
EDIT_BYTES = 10_000
LOOKS = 20  # in a second


def make_project(laptop, name):
    project = laptop.home / name
    project.mkdir()
    git(project, "init", "-qb", "main")
    commit(project, {f"src/{number}.txt": f"{number}\n" for number in range(200)})
    return project


def edit(project):
    """Replaces the user's file with text that no store has yet, and returns that."""
    text = os.urandom(EDIT_BYTES // 2).hex() + "\n"
    (project / "user.txt").write_text(text)
    return text


def copying(log, number):
    return f"shell cp user.txt agent.txt && echo {number} >> {HOME}/{log}"


def use_an_editor(client, session, host, until):
    project = Path(client.cwd)
    turns = 0
    while time.monotonic() < until:
        time.sleep(random.random() * THINK_SECONDS)
        text = edit(project)
        client.prompt(session, copying(project.name, turns)).result(PATIENCE_SECONDS)
        assert (project / "agent.txt").read_text() == text
        assert (project / "user.txt").read_text() == text
        turns += 1
    assert (host.home / project.name).read_text().split() == [str(n) for n in range(turns)]
    return Counter(turns=turns)


def run_jobs(laptop, host, until):
    project = make_project(laptop, "jobs")

    def insist(*args):
        """A command fails if ssh dies under it. A user then types it again."""
        for _ in range(10):
            done = laptop.actp(*args, cwd=project)
            if not done.returncode or ("rm" in args and "no session starts" in done.stderr):
                return
        raise AssertionError(done.stderr)

    done = Counter()
    for number in itertools.takewhile(lambda _: time.monotonic() < until, itertools.count()):
        text = edit(project)
        flags = "--here", "--yes", "--check", "cmp user.txt agent.txt", "--title", "job"
        prompt = copying("jobs", number)
        started = laptop.actp("run", "test@devbox", *flags, prompt, cwd=project)
        if id := started.stdout.strip():
            insist("wait", id)
            insist("take", id)
            assert (project / "agent.txt").read_text() == text
            assert (host.home / "jobs").read_text().split().count(str(number)) == 1
            insist("sessions", "rm", id)
        done["jobs" if id else "jobs not started"] += 1
        time.sleep(random.random() * JOB_PAUSE_SECONDS)
    return done


def browse(port, until):
    def loads():
        with suppress(OSError, HTTPException):
            return page_at(port) == "site"

    pages = 0
    while time.monotonic() < until:
        wait_until(loads, "the forwarded page", timeout=PATIENCE_SECONDS)
        pages += 1
        time.sleep(random.random())
    return Counter(pages=pages)


def disk_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total


def at_rest(count):
    """The lowest of several counts, which leaves out the Git commands that are under way."""
    counts = []
    for _ in range(LOOKS):
        counts.append(count())
        time.sleep(1 / LOOKS)
    return min(counts)


def measure(host, laptop, clients):
    (server,) = wait_until(host.servers, "the server")
    return {
        "memory": server.memory_info().rss,
        "descriptors": at_rest(server.num_fds),
        "processes": len(host.processes()),
        "copies and snapshots": disk_bytes(host.home / ".actp/copies"),
        "the laptop's snapshots": disk_bytes(laptop.home / ".actp/checkouts"),
        "clients' memory": sum(client.memory_info().rss for client in clients),
        "clients' descriptors": at_rest(lambda: sum(each.num_fds() for each in clients)),
    }


@pytest.mark.full
@pytest.mark.timeout(SECONDS + 600)
def test_no_edit_or_job_is_lost_and_both_machines_level_off(make_host, laptop):
    host = make_host().preinstall()
    for script in (AGENT, AGENT.with_name("dev_server.py")):
        shutil.copy(script, host.home)
    agent = {"id": "test", "command": sys.executable, "args": [f"{HOME}/agent.py"]}
    settings = {"listen": "off", "agents": [agent], "workspaces": [{"name": "home", "path": HOME}]}
    write_yaml(host.home / ".actp/actp.yaml", {"version": 1, "server": settings})
    laptop.knows(host).up()
    editors = []
    for number in range(EDITORS):
        client = laptop.client("test@devbox", "--here", cwd=make_project(laptop, f"app{number}"))
        client.initialize()
        editors.append((client, client.new_session()))
    port = unused_port()
    serve = f"{sys.executable} {HOME}/dev_server.py 127.0.0.1 {port} site >/dev/null 2>&1 &"
    editors[0][0].ask(editors[0][1], f"shell {serve}")
    forward = laptop.client("forward", "devbox", str(port))
    clients = [psutil.Process(each.process.pid) for each in (forward, *dict(editors))]

    def kill_server():
        for server in host.servers():
            server.kill()

    until = time.monotonic() + SECONDS
    with ThreadPoolExecutor(EDITORS + 2) as pool:
        work = [pool.submit(use_an_editor, *editor, host, until) for editor in editors]
        work += [pool.submit(run_jobs, laptop, host, until), pool.submit(browse, port, until)]
        faults = [laptop.kill_ssh, host.cut_connections]
        samples = samples_between(faults, kill_server, lambda: measure(host, laptop, clients))
        print(dict(sum((each.result() for each in work), Counter())))
    assert_level(samples)
