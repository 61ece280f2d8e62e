"""Runs a test's function as some user, in namespaces of its own from which no route leads out.

Every address there is a mock. The machine itself has OWN_ADDRESS, and 203.0.113.1 is the internet,
to which every name resolves.
"""

import ctypes
import encodings.idna  # noqa: F401 - an ordinary user may be unable to import it later
import importlib
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import actp
from actp.agents import sandbox
from actp.agents.launch import Launch
from actp.config.schema import Agent, ServerSettings, Workspace

from .programs import ROOT, need

NOBODY = 65534
PYTHON = "/usr/bin/python3"  # which any user can run
OWN_ADDRESS = "198.51.100.7"
PR_SET_DUMPABLE = 4
_START = "import sys; from support.world import main; main(*sys.argv[1:])"

as_each_user = pytest.mark.parametrize("user", [0, NOBODY], ids=["root", "ordinary"])


def run_in_a_world(function, user, tun_mode=0o666):
    """Calls `function` with an empty folder. User 0 is whoever runs the tests."""
    if user and os.geteuid() != 0:
        pytest.skip("changing user needs root; the other tests run as an ordinary one")
    if not os.path.exists(PYTHON):
        pytest.skip("there is no system Python")
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        shutil.copytree(ROOT / "src/actp/system", f"{root}/code/actp/system")
        apart = [need("unshare"), "--net", "--mount"]
        apart += ["--map-root-user"] if os.geteuid() else []
        words = [function.__module__, function.__name__, root, need("ip"), user, tun_mode]
        env = {"PYTHONPATH": f"{ROOT}/tests", "PATH": "/usr/bin:/bin", "HOME": f"{root}/user/home"}
        argv = [*apart, sys.executable, "-c", _START, *map(str, words)]
        done = subprocess.run(argv, env=env, cwd="/", capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def main(module, name, root, ip, user, tun_mode):
    function = getattr(importlib.import_module(module), name)
    folder = Path(root, "user").resolve()
    folder.mkdir()
    _make_network(ip, Path(root, "resolv.conf"))
    if int(user):
        _make_tun_device(int(tun_mode))
        os.chown(folder, int(user), int(user))
        sys.executable = PYTHON
        actp.__file__ = f"{root}/code/actp/__init__.py"
        os.setgroups([])
        os.setgid(int(user))
        os.setuid(int(user))
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
    (folder / "home").mkdir()
    function(folder)


def _make_network(ip, resolver):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    resolver.write_text("nameserver 127.0.0.53\n")
    subprocess.run(["/bin/mount", "--bind", resolver, "/etc/resolv.conf"], check=True)
    for words in (
        "link set lo up",
        f"address add {OWN_ADDRESS}/28 dev lo",
        "route add local 0.0.0.0/0 dev lo",
    ):
        subprocess.run([ip, *words.split()], check=True)
    subprocess.run([ip, "-6", "route", "add", "local", "::/0", "dev", "lo"], check=False)
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind(("127.0.0.53", 53))
    threading.Thread(target=_answer, args=[names], daemon=True).start()


def _answer(names):
    while True:
        query, asker = names.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        record = bytes.fromhex("c00c 0001 0001 00000001 0004 cb007101")
        head = query[:2] + bytes.fromhex("8180 0001 0001 0000 0000")
        names.sendto(head + question + record, asker)


def _make_tun_device(mode):
    """One of this world's own, since machines differ in its mode."""
    device = os.stat("/dev/net/tun").st_rdev
    subprocess.run(["/bin/mount", "-t", "tmpfs", "tmpfs", "/dev/net"], check=True)
    os.mknod("/dev/net/tun", stat.S_IFCHR, device)
    os.chmod("/dev/net/tun", mode)


def run_sandboxed(folder, script, token=None, user="guest", **fields):
    """Runs a shell script as an agent with those settings, in the workspace `folder/project`."""
    launch = sandboxed(folder, script, token, user, **fields)
    return subprocess.run(launch.argv, env=launch.env, capture_output=True, text=True, timeout=60)


def sandboxed(folder, script, token=None, user="guest", **fields):
    (project := folder / "project").mkdir(exist_ok=True)
    agent = Agent(id="test", command="/bin/sh", args=["-c", script], **fields)
    server = ServerSettings(agents=[agent], workspaces=[Workspace("project", str(project))])
    launch = Launch([agent.command, *agent.args], dict(os.environ), str(project))
    settings = str(folder / "home/actp.yaml")
    return sandbox.confine(launch, server, settings, agent, user, [str(project)], token)
