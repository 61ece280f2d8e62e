"""A forwarded port over 80 ms and 10 Mbit/s: `actp forward` with TLS, beside `ssh -L`."""

import os
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

from tests.support import wait_until
from tests.support.ports import unused_port

from .far import far_actp, far_ssh, with_options
from .rig import peers
from .rig.table import Goal, Table
from .stdio import compare

ROUNDS = 7
BULK_BYTES = 8_000_000
SSH = "ssh -L"
SIZE_BYTES = 4
NOISE = os.urandom(BULK_BYTES)


class Source(socketserver.BaseRequestHandler):
    """Sends as many bytes as it is asked for."""

    def handle(self):
        size = int.from_bytes(self.request.recv(SIZE_BYTES, socket.MSG_WAITALL))
        self.request.sendall(NOISE[:size])


def run(quick):
    table = Table(SSH, "actp")
    with ExitStack() as stack:
        try:
            ssh = far_ssh(stack, peers.ssh(stack))
        except peers.Missing as reason:
            table.note(f"ssh is left out: {reason}")
            return table
        source = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Source))
        threading.Thread(target=source.serve_forever, daemon=True).start()
        stack.callback(source.shutdown)
        remote = source.server_address[1]
        ours = far_actp(stack, peers.actp_server(stack))
        url = ours.argv[1].partition("@")[2]
        ports = {
            SSH: forwarded(stack, ssh, lambda local: ssh_command(ssh, local, remote)),
            "actp": forwarded(
                stack, ours, lambda local: [peers.ACTP, "forward", url, f"{local}:{remote}"]
            ),
        }

        label = "a new connection's first byte, ms"
        rounds = 1 if quick else ROUNDS
        figures = compare(table, label, ports, lambda port: fetch(port, 1) * 1e3, rounds)
        table.add(label, figures, Goal("<=", 1, SSH))

        size = BULK_BYTES // 8 if quick else BULK_BYTES
        label = f"{size // 10**6} MB on a new connection, kB/s"
        rounds = min(rounds, 3)
        figures = compare(table, label, ports, lambda port: size / fetch(port, size) / 1e3, rounds)
        table.add(label, figures, Goal(">=", 0.9, SSH))
    return table


def ssh_command(ssh, local, remote):
    return with_options(ssh, "-N", f"-L127.0.0.1:{local}:127.0.0.1:{remote}").argv[:-1]


def forwarded(stack, peer, command):
    """Starts `command(port)`, and returns that port once it works."""
    port = unused_port()
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    process = subprocess.Popen(command(port), env=peer.env, **quiet)
    stack.callback(process.wait)
    stack.callback(process.terminate)

    def works():
        with suppress(ConnectionRefusedError):
            return fetch(port, 1)
        return False

    wait_until(works, "the forwarded port")
    return port


def fetch(port, size):
    """The seconds from connecting to the last byte."""
    began = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(size.to_bytes(SIZE_BYTES))
        with connection.makefile("rb") as answer:
            received = answer.read(size)
        seconds = time.perf_counter() - began
    assert received == NOISE[:size]
    return seconds
