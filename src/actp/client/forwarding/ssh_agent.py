"""Lets the server list this machine's ssh keys and sign with them, and nothing else."""

import io
import os
import socket
import sys
from collections.abc import Callable
from functools import partial

from actp.client.streams import BlockingStream, Service
from actp.errors import ActpError
from actp.wire import ssh_agent

_PIPES = "\\\\.\\pipe\\"


def service() -> Service:
    """Raises ActpError if this machine has no agent."""
    if sys.platform == "win32":
        return partial(_serve, _windows_pipe())
    path = os.environ.get("SSH_AUTH_SOCK")
    if not path:
        raise ActpError(
            "--forward ssh-agent: SSH_AUTH_SOCK is not set here. Start ssh-agent and add your key "
            "with `ssh-add`, or leave the flag out."
        )
    return partial(_serve, path)


def _windows_pipe() -> str:
    """As Windows' ssh chooses it. Git Bash's agent, which is no pipe, cannot be reached."""
    named = os.environ.get("SSH_AUTH_SOCK", "")
    return named if named.replace("/", "\\").startswith(_PIPES) else f"{_PIPES}openssh-ssh-agent"


def _connect(path: str) -> io.BufferedRWPair:
    if sys.platform == "win32":
        pipe = io.FileIO(path, "r+")
        return io.BufferedRWPair(pipe, pipe)
    with socket.socket(socket.AF_UNIX) as agent:  # it stays open until its file is closed
        agent.connect(path)
        return agent.makefile("rwb")


def _serve(path: str, stream: BlockingStream) -> None:
    try:
        with _connect(path) as agent:
            while request := _read_message(stream.read):
                if ssh_agent.only_uses_keys(request):
                    agent.write(request)
                    agent.flush()
                    stream.write(_read_message(agent.read) or ssh_agent.FAILURE)
                else:
                    stream.write(ssh_agent.FAILURE)
    except OSError:
        raise ActpError("the client's ssh-agent does not answer") from None


def _read_message(read: Callable[[int], bytes]) -> bytes:
    """Empty at the end."""
    message = b""
    while missing := ssh_agent.missing_bytes(message):
        if not (more := read(missing)):
            return b""
        message += more
    return message
