"""Unix sockets through which a run's processes reach the server.

Each run has a folder with one socket for each service, so the socket tells which run is calling.
A sandbox sees only its own folder, read-only. A restarted server listens at the same paths again;
connections that were open are lost, and while it is down new ones are refused.
"""

import asyncio
import logging
import os
import shutil
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from actp.agents import homes, mcp_command
from actp.config.tokens import Token
from actp.core.records import Run
from actp.errors import ActpError
from actp.system import bubblewrap
from actp.system.short_paths import short_path
from actp.system.sockets import unix_family
from actp.wire import forwarding

log = logging.getLogger(__name__)

RUNS = "runs"  # the folder in the state folder
FOLDER_VARIABLE = "ACTP_SOCKETS"  # names the folder in each run's environment
SSH_LINK = "ssh-auth"
MAX_NAME_BYTES = 16  # of a socket
MAX_CONNECTIONS = 128  # of one run

Handler = Callable[[Run, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


@dataclass
class _Listening:
    servers: list[asyncio.Server] = field(default_factory=list)
    connections: set[asyncio.Task[None]] = field(default_factory=set)


class RunSockets:
    """A connection is closed when its handler returns. Handlers are cancelled when their run
    ends. Windows has no such sockets."""

    def __init__(self, state_dir: str) -> None:
        self.handlers: dict[str, Handler] = {}  # by the socket's name; a feature adds its own
        self._root = os.path.join(os.path.realpath(state_dir), RUNS)
        self._listening: dict[str, _Listening] = {}  # by the run's name

    def folder(self, run: Run) -> str:
        """Where the server finds the run's sockets."""
        return os.path.join(self._root, run.name)

    def address(self, run: Run, *name: str) -> str:
        """The folder, or a socket in it, as the run's processes see it. Raises OSError."""
        folder = self._short_folder(run) if run.sandbox is None else bubblewrap.RUN_SOCKETS
        return os.path.join(folder, *name)

    def _short_folder(self, run: Run) -> str:
        return short_path(self._root, run.name, room=MAX_NAME_BYTES)

    async def open(self, run: Run) -> None:
        """Listens, unless it does already. Raises ActpError."""
        if sys.platform == "win32" or run.name in self._listening:
            return
        listening = self._listening[run.name] = _Listening()
        try:
            os.makedirs(self._root, 0o700, exist_ok=True)
            os.makedirs(self.folder(run), 0o700, exist_ok=True)
            folder = self._short_folder(run)
            for name, handler in self.handlers.items():
                bound = _bind(os.path.join(folder, name))
                accept = partial(_accept, listening, partial(handler, run))
                listening.servers.append(await asyncio.start_unix_server(accept, sock=bound))
        except OSError as error:
            raise ActpError(f"cannot make its sockets in {self._root}: {error}") from None

    def announce(self, run: Run, env: dict[str, str], token: Token) -> None:
        """Adds the paths to the environment of a run that is about to start. Raises ActpError.

        A client that forwards its ssh-agent may come later. So SSH_AUTH_SOCK is a link, which until
        then leads to the run's own agent if it has one, and needs no server.
        """
        if sys.platform == "win32":
            return
        try:
            env[FOLDER_VARIABLE] = self.address(run)
            if forwarding.SSH_AGENT not in token.forbidden:
                if own := env.get("SSH_AUTH_SOCK"):
                    homes.put_link(self.folder(run), SSH_LINK, own)
                env["SSH_AUTH_SOCK"] = self.address(run, SSH_LINK)
        except OSError as error:
            raise ActpError(f"cannot make its sockets in {self._root}: {error}") from None

    def take_over_ssh_agent(self, run: Run) -> None:
        """Points the run's SSH_AUTH_SOCK at our own socket, for good."""
        try:
            homes.put_link(self.folder(run), SSH_LINK, forwarding.SSH_AGENT)
        except OSError as error:
            log.warning("cannot forward ssh-agent to agent %s: %s", run.agent, error)

    def remove(self, run: Run) -> None:
        if listening := self._listening.pop(run.name, None):
            _stop(listening)
        shutil.rmtree(self.folder(run), ignore_errors=True)

    async def recover(self, runs: list[Run]) -> None:
        """Listens for the runs of an earlier server, and removes the folders of any others."""
        with suppress(OSError):
            for name in set(os.listdir(self._root)).difference(run.name for run in runs):
                shutil.rmtree(os.path.join(self._root, name), ignore_errors=True)
        for run in runs:
            try:
                await self.open(run)
            except ActpError as error:
                log.warning("agent %s: %s", run.agent, error)

    def close(self) -> None:
        """Leaves the folders for the next server."""
        for listening in self._listening.values():
            _stop(listening)


def mcp_shim(state_dir: str) -> Callable[[Run], list[str]] | None:
    """Gives the command by which a run's agent reaches a forwarded MCP server."""
    root = os.path.join(os.path.realpath(state_dir), RUNS)

    def command(run: Run) -> list[str]:
        folder = os.path.join(root, run.name) if run.sandbox is None else bubblewrap.RUN_SOCKETS
        return mcp_command.command(os.path.join(folder, forwarding.MCP))

    return None if sys.platform == "win32" else command


def _bind(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    bound = socket.socket(unix_family())
    try:
        bound.bind(path)
    except OSError:
        bound.close()
        raise
    return bound


def _accept(
    listening: _Listening,
    handler: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    async def handle() -> None:
        try:
            await handler(reader, writer)
        except (ActpError, OSError, EOFError):
            pass  # the caller or the client has gone
        except Exception:
            log.exception("could not serve an agent's process")
        finally:
            writer.close()

    if len(listening.connections) >= MAX_CONNECTIONS:
        writer.close()
        return
    task = asyncio.create_task(handle())
    listening.connections.add(task)
    task.add_done_callback(listening.connections.discard)


def _stop(listening: _Listening) -> None:
    for server in listening.servers:
        server.close()
    for task in listening.connections:
        task.cancel()
