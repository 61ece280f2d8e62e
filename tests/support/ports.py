"""Ports for the tests of forwarding, and the user's side of it."""

import http.client
import random
import re
import shutil
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

from .programs import ACTP
from .waiting import PATIENCE_SECONDS, wait_until

FIXED_PORTS = range(10_000, 30_000, 50)  # below those that the system picks


def unused_port():
    """Like a dev server's. The ports just above it are unlikely to be taken either."""
    while True:
        port = random.SystemRandom().choice(FIXED_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def start_dev_server(server, port, name="site", host="127.0.0.1"):
    """A shell command that leaves one running, and returns once it listens."""
    shutil.copy(Path(__file__).with_name("dev_server.py"), server.workspace)
    log = f"{name}.log"
    return (
        f": >{log}; {sys.executable} dev_server.py {host} {port} {name} >{log} 2>&1 </dev/null & "
        f"until grep -q listening {log}; do kill -0 $! || exit; sleep 0.02; done; echo $!"
    )


def announced(client, port):
    """Waits until the session says where that port is, and returns the port here."""
    pattern = rf"Port {port} \(.*?\) is at http://localhost:(\d+)"
    found = wait_until(lambda: re.search(pattern, str(client.updates())), f"word of port {port}")
    return int(found[1])


def forward(server, *ports, token=None, via=None):
    """Starts `actp forward`. Returns its Client, and the port here for each of `ports`."""
    argv = [*ACTP, "forward", (via or server).url, *map(str, ports)]
    command = server.client(argv, {"ACTP_TOKEN": token or server.token})
    wait_until(lambda: len(command.lines) == len(ports), "the forwarded ports")
    return command, *(int(re.match(rb"http://localhost:(\d+)", line)[1]) for line in command.lines)


def page_at(port, host="127.0.0.1"):
    """The name of the dev server that answers there, or None."""
    connection = http.client.HTTPConnection(host, port, timeout=PATIENCE_SECONDS)
    with closing(connection), suppress(ConnectionError):
        connection.request("GET", "/")
        return re.search("<h1>(.*)</h1>", connection.getresponse().read().decode())[1]
    return None


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
