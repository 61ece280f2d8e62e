"""Lets the server list this machine's ssh keys and sign with them, and nothing else."""

import os
import socket
import sys
from collections.abc import Callable
from functools import partial

from actp.client.streams import BlockingStream, Service
from actp.errors import ActpError
from actp.system.sockets import unix_family
from actp.wire import ssh_agent


def service() -> Service:
    """Raises ActpError if this machine has no agent."""
    if sys.platform == "win32":
        raise ActpError("--forward ssh-agent does not work on Windows; leave it out")
    path = os.environ.get("SSH_AUTH_SOCK")
    if not path:
        raise ActpError(
            "--forward ssh-agent: SSH_AUTH_SOCK is not set here. Start ssh-agent and add your key "
            "with `ssh-add`, or leave the flag out."
        )
    return partial(_serve, path)


def _serve(path: str, stream: BlockingStream) -> None:
    try:
        with socket.socket(unix_family()) as agent:
            agent.connect(path)
            while request := _read_message(stream.read):
                if ssh_agent.only_uses_keys(request):
                    agent.sendall(request)
                    stream.write(_read_message(agent.recv) or ssh_agent.FAILURE)
                else:
                    stream.write(ssh_agent.FAILURE)
    except OSError:
        raise ActpError("the client's ssh-agent does not answer") from None


def _read_message(read: Callable[[int], bytes]) -> bytes:
    """Empty at the end."""
    message = b""
    while lacking := ssh_agent.lacking(message):
        if not (more := read(lacking)):
            return b""
        message += more
    return message
