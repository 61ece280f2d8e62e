"""Over 80 ms and 10 Mbit/s: actp by TLS and ssh://, beside a new and a shared ssh connection.

ssh gets its quickest key exchange. ssh:// uses the same sshd, and is timed from its second window.
"""

import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from actp.config.ssh_url import SshAddress
from actp.net import tls
from tests.support import FAR, Proxy, real_agents
from tests.support.programs import search_path
from tests.support.scripted_model import ScriptedModel

from .claude import SPARE_START_SECONDS
from .rig import peers
from .rig.peers import shared_ssh, with_options
from .rig.table import Goal, Table
from .stdio import AGENT_START_SECONDS, compare, throughput

ROUNDS = 7
CHUNKS = 20_000
NEW = "ssh"
SHARED = "shared ssh"
COMPRESSED = "ssh -C"
BY_SSH = "actp by ssh://"


def run(quick):
    table = Table(NEW, SHARED, COMPRESSED, "actp")
    rounds = 1 if quick else ROUNDS
    with ExitStack() as stack:
        try:
            near = peers.ssh(stack)
        except peers.Missing as reason:
            table.note(f"ssh is left out: {reason}")
            return table
        new = far_ssh(stack, near)
        others = {NEW: new, SHARED: shared_ssh(stack, new)}
        server = peers.actp_server(stack)
        ours = far_actp(stack, server)
        everyone = others | {"actp": ours, BY_SSH: actp_by_ssh(stack, server, new)}
        figures = starts(table, everyone, AGENT_START_SECONDS, rounds)
        label = "spawn to session/new reply"
        table.add(f"{label}, TLS, ms", figures, Goal("<=", 0.4, NEW))
        figures["actp"] = figures[BY_SSH]
        table.add(f"{label}, ssh://, ms", figures, Goal("<=", 1.2, SHARED))

        label = f"{CHUNKS:,} chunks, ms"
        everyone = {NEW: new, COMPRESSED: with_options(new, "-C"), "actp": ours}
        rates = compare(table, label, everyone, partial(throughput, CHUNKS), min(rounds, 3))
        times = {name: r if isinstance(r, str) else CHUNKS / r * 1e3 for name, r in rates.items()}
        table.add(label, times, Goal("<=", 1, COMPRESSED))
        claude_row(stack, table, others, rounds)
    return table


def starts(table, everyone, rest_seconds, rounds):
    def spawn(peer):
        everyone["actp"].settle()
        time.sleep(rest_seconds)
        with peer.open() as editor:
            return editor.spawn_seconds * 1e3

    # This warms caches, and starts a spare.
    compare(table, "to start", everyone, lambda peer: peer.open().close() or 0, 1)
    return compare(table, "to start", everyone, spawn, rounds)


def claude_row(stack, table, others, rounds):
    if not (program := shutil.which("claude-agent-acp", path=search_path())):
        table.note("Claude Code is not installed: run `make tools`")
        return
    model = stack.enter_context(ScriptedModel())
    everyone = {}
    for name, peer in others.items():
        env = peer.env | real_agents.claude(peer.cwd, model.url)["env"]
        command = ["env", "-i", *(f"{key}={item}" for key, item in env.items()), program]
        everyone[name] = replace(peer, argv=[*peer.argv[:-1], f"exec {shlex.join(command)}"])
    server = peers.actp_server(stack)
    entry = real_agents.claude(server.home.parent, model.url)
    server.configure(agents=[entry | {"id": "bench", "spare": True}])
    everyone["actp"] = far_actp(stack, server)
    everyone[BY_SSH] = actp_by_ssh(stack, server, others[NEW])
    figures = starts(table, everyone, SPARE_START_SECONDS, rounds)
    goals = Goal("<=", 0.4, NEW), Goal("<=", 0.75, SHARED)
    for way, name in (("TLS", "actp"), ("ssh://", BY_SSH)):
        label = f"spawn to session/new reply with Claude Code, {way}, ms"
        table.add(label, figures | {"actp": figures[name]}, *goals)


def far_actp(stack, server):
    certificate = str(server.root / "own.pem")
    pin = tls.own_certificate(certificate)
    server.stop()
    server.configure(tls_cert=certificate, tls_key=certificate)
    proxy = stack.enter_context(Proxy(server.start().port, network=FAR))
    return peers.actp_saved(server, f"https://127.0.0.1:{proxy.port}#sha256={pin}")


def actp_by_ssh(stack, server, ssh):
    """This environment stands in for the upload of `actp up`, and `ssh` for the user's own."""
    *command, destination, _ = ssh.argv
    (server.folder("host/.actp/programs") / "current").symlink_to(sys.prefix)
    wrapper = server.folder("laptop/bin") / "ssh"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    wrapper.chmod(0o755)
    user, _, host = destination.partition("@")
    server.client_env["PATH"] = f"{wrapper.parent}:{server.client_env['PATH']}"
    stack.callback(stop_masters, server, wrapper)
    url = SshAddress(host, user, folder=str(server.home)).url
    return peers.actp_saved(server, url, name="devbox")


def stop_masters(server, ssh):
    for socket in Path(server.client_env["ACTP_HOME"], "ssh").iterdir():
        if socket.is_socket():
            subprocess.run([ssh, "-qOexit", f"-S{socket}", "devbox"], check=True)


def far_ssh(stack, near):
    argv = list(near.argv)
    at = argv.index("-p") + 1
    port = argv[at]
    argv[at] = str(stack.enter_context(Proxy(int(port), network=FAR)).port)
    options = f"-oHostKeyAlias=[127.0.0.1]:{port}", "-oKexAlgorithms=curve25519-sha256"
    return with_options(replace(near, argv=argv), *options)
