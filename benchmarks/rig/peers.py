"""Ways to reach the scripted agent through a stdio command. Each cleans up through `stack`."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tests.support import ROOT, Server, clean_environment, wait_until
from tests.support.programs import search_path

from .client import Editor

AGENT = [sys.executable, "-S", str(Path(__file__).with_name("agent.py"))]
ACTP = str(Path(sys.executable).with_name("actp"))
MAX_LINKS = 1000


class Missing(Exception):
    """A peer cannot be run on this machine."""


@dataclass
class Peer:
    argv: list
    env: dict
    cwd: Path
    serving: Callable = list  # its processes on the agent's side
    settle: Callable = lambda: None  # waits until it is at rest, and ready for a client

    def open(self):
        return Editor(self.argv, self.env, self.cwd)

    def memory(self, editors):
        """The PSS in bytes of these editors' commands and the serving side, agents left out."""
        total = 0
        for process in {*self.serving(), *(psutil.Process(e.process.pid) for e in editors)}:
            with suppress(psutil.Error):
                if process.cmdline() != AGENT:
                    total += process.memory_full_info().pss
        return total


def direct(stack):
    home = _scratch(stack)
    return Peer(AGENT, clean_environment(home), home)


def ssh(stack):
    """A private sshd, which takes one throwaway key. The cipher is ssh's default."""
    sshd, client, keygen = map(_program, ("sshd", "ssh", "ssh-keygen"))
    home, port = _scratch(stack), _free_port()
    for key in ("host", "user"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    (home / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nAuthenticationMethods publickey\n"
        f"PermitUserRC no\nAllowTcpForwarding local\nPermitOpen 127.0.0.1:*\n"
        f"AllowAgentForwarding no\nAllowStreamLocalForwarding no\nSetEnv HOME={home}\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # as root, sshd will not start without it
    serving = _serve(stack, [sshd, "-D", "-e", "-f", home / "sshd_config"], home, port)
    options = [f"UserKnownHostsFile={home}/known", "IdentitiesOnly=yes", "BatchMode=yes"]
    argv = [client, "-F", "none", "-T", "-p", str(port), "-i", str(home / "user")]
    argv += [f"-o{option}" for option in options]
    argv += [f"{getpass.getuser()}@127.0.0.1", f"exec {shlex.join(AGENT)}"]
    return Peer(argv, clean_environment(home), home, serving)


def shared_ssh(stack, new):
    control = new.cwd / "control"
    shared = with_options(new, f"-oControlPath={control}")
    argv = with_options(shared, "-M", "-N").argv[:-1]
    master = subprocess.Popen(argv, env=new.env, stdin=subprocess.DEVNULL)
    stack.callback(master.wait)
    stack.callback(master.terminate)
    wait_until(control.exists, "ssh's shared connection")
    return shared


def with_options(peer, *options):
    return replace(peer, argv=[peer.argv[0], *options, *peer.argv[1:]])


def fastest_ssh(stack, new):
    """A shared connection with AES-GCM. On a new one, sshd spends most of the first bulk transfer
    on page faults, as it grows its buffers."""
    return shared_ssh(stack, with_options(new, "-caes128-gcm@openssh.com"))


def acpremote(stack):
    """`expose` on the agent's side, and `mirror` as the command."""
    program = str(_tool("python/acpremote") / "bin/acpremote")
    home, port = _scratch(stack), _free_port()
    token, secret = ["--token-env", "TOKEN"], {"TOKEN": os.urandom(16).hex()}
    expose = [program, "expose", "--host", "127.0.0.1", "--port", str(port), *token, "--", *AGENT]
    serving = _serve(stack, expose, home, port, **secret)
    mirror = [program, "mirror", f"ws://127.0.0.1:{port}/acp/ws", *token]
    return Peer(mirror, clean_environment(home, **secret), home, serving)


def acpremote_expose(stack):
    """The URL and the token of `expose` alone."""
    mirror = acpremote(stack)
    return mirror.argv[2], mirror.env["TOKEN"]


def stdio_to_ws(stack):
    """Its URL, and no token. It has no flag for its host, so a preload keeps it on loopback."""
    program = _tool("npm/stdio-to-ws") / "node_modules/.bin/stdio-to-ws"
    home, port = _scratch(stack), _free_port()
    (home / "loopback.cjs").write_text(
        'const server = require("net").Server.prototype, { listen } = server;'
        'server.listen = function (port, _, ...r) { listen.call(this, port, "127.0.0.1", ...r) };'
        # Even when quiet it pretty-prints every message, which would be most of its work.
        'console.log = require("util").inspect = () => "";'
        'require("module").syncBuiltinESMExports();'
    )
    argv = [_program("node"), "-r", home / "loopback.cjs", program, "-q", "-p", str(port)]
    _serve(stack, [*argv, shlex.join(AGENT)], home, port)
    return f"ws://127.0.0.1:{port}/", ""


def actp_server(stack, *, spare=True):
    """A running server whose agent `bench` is the scripted one."""
    agent = {"id": "bench", "command": AGENT[0], "args": AGENT[1:], "max_links": MAX_LINKS}
    server = Server(agents=[agent | {"spare": spare}])
    stack.callback(close_quietly, server)
    server.token = server.create_token("bench", max_links=MAX_LINKS)
    return server.start()


def actp(server, url=None):
    """The bridge, given a URL and ACTP_TOKEN."""
    spares = ["live"] if server.settings["agents"][0]["spare"] else []

    def at_rest():
        status = server.status()
        runs = [run["state"] for run in status["runs"] if run["spare"]]
        return runs == spares and len(status["runs"]) == len(spares)

    return Peer(
        [ACTP, f"bench@{url or server.url}"],
        server.client_env | {"ACTP_TOKEN": server.token},
        server.workspace,
        serving=lambda: [psutil.Process(server.process.pid), *server.processes()],
        settle=lambda: wait_until(at_rest, "the server to be at rest"),
    )


def actp_saved(server, url=None, name="workstation"):
    """The bridge, given the name of a saved remote whose token is in a file."""
    add = ["remote", "add", name, url or server.url, "--token-stdin"]
    server.client_actp(*add, input=server.token + "\n", check=True)
    return replace(actp(server), argv=[ACTP, f"bench@{name}"], env=server.client_env)


def close_quietly(server):
    with redirect_stdout(None):  # the harness prints the server's log, for pytest
        server.close()


def _tool(name):
    """Install what requirements/NAME.txt lists, and return its folder."""
    stamp = f".tools/{name}/.stamp"
    if subprocess.run([_program("make"), "-s", stamp], cwd=ROOT, stdout=sys.stderr).returncode:
        raise Missing("it could not be installed")
    return ROOT / ".tools" / name


def _program(name):
    if path := shutil.which(name, path=search_path()):
        return path
    raise Missing(f"{name} is not installed")


def _scratch(stack):
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="actp-bench-")))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def _serve(stack, argv, home, port, **env):
    """Start a listener, and return a function that lists its processes."""
    with open(home / "log", "wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = psutil.Popen(argv, env=clean_environment(home, **env), cwd=home, **streams)
    stack.callback(process.wait)
    stack.callback(lambda: process.poll() is None and process.terminate())

    def listening():
        if process.poll() is not None:
            raise Missing(f"it did not start: {(home / 'log').read_text().strip()}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listening, f"{argv[0]} to listen")
    return lambda: [psutil.Process(process.pid), *process.children(recursive=True)]
