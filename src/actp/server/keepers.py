"""The server's side of each keeper: starting or adopting it, and carrying its channel."""

import asyncio
import errno
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import actp
from actp.agents import keeper
from actp.agents.launch import Launch
from actp.core import events, lifecycle
from actp.core.records import Run
from actp.errors import ActpError
from actp.server.gate import Gate
from actp.server.hub import Hub
from actp.server.sandbox_git import Patrolling, SandboxGit
from actp.system import processes, sockets
from actp.wire import keeper_frames as frames
from actp.wire.channel import Gap

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
STOP_SECONDS = 8.0  # a keeper needs five at most
_START = "import sys; sys.path.append(sys.argv.pop(1)); from actp.agents.keeper import main; main()"


def spawn(path: str, launch: Launch, orphan_seconds: float = keeper.ORPHAN_SECONDS) -> int:
    """Start a keeper and block until it listens. Gives its pid. Raises ActpError."""
    packages = os.path.dirname(os.path.dirname(actp.__file__))
    own = [packages, path, str(orphan_seconds), launch.env.get("LC_CTYPE", "")]
    try:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, *own, *launch.argv],
            env=launch.env | {processes.RUN_VARIABLE: os.path.basename(path)},
            cwd=launch.cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **processes.detached(),
        )
    except (OSError, ValueError) as error:
        raise ActpError(f"cannot start a process: {error}") from None
    assert process.stdout
    with process.stdout:  # whose end may not come: on Windows a launcher holds it open
        said = b"".join(takewhile(lambda line: line != keeper.READY, process.stdout))
    complaint = said.decode(errors="replace").strip()
    if complaint and not os.path.exists(path):
        process.wait()
        raise ActpError(f"its keeper did not start: {complaint.splitlines()[-1]}")
    process.returncode = 0  # reaped by pid, as an adopted one is
    return process.pid


class Keepers:
    def __init__(
        self,
        hub: Hub,
        folder: str,
        launch: Callable[[Run], Awaitable[Launch]],
        clear_up: Callable[[Run], None],
    ) -> None:
        """`launch` raises ActpError if the run cannot start."""
        self.hub = hub
        self.folder = folder
        self.launch = launch
        self.clear_up = clear_up
        self._tasks: set[asyncio.Task[None]] = set()
        self.git = SandboxGit(hub.rules.server.state_dir)
        self._patrolling = Patrolling(hub.rules.server.state_dir, self._armed_again)
        hub.start_run = self._start
        hub.listeners.append(self._observe)

    def _observe(self, event: events.Event) -> None:
        """A turn can end with no stop reason, and so pass the gate."""
        if isinstance(event, events.TurnEnded):
            run = self.hub.board.runs.get(event.session.run)
            if run and run.sandbox is not None:
                self._background(self.git.after_turn(run))

    def _armed_again(self, file: str, names: list[str]) -> None:
        with self.hub.step() as board:
            lifecycle.armed_again(board, file, names)

    def recover(self) -> None:
        """Adopt the keepers of the journal's runs, and end any others."""
        known = {run.name for run in self.hub.board.runs.values()}
        listening = {entry.partition(".")[0] for entry in os.listdir(self.folder)}
        for name in listening - known | self.git.forgotten(known):
            self._background(self.clear(name))
        for run in self.hub.board.runs.values():
            self._start(run)

    def _start(self, run: Run) -> None:
        if run.id not in self.hub.ports and run.id in self.hub.board.runs:
            self.hub.ports[run.id] = port = KeeperPort(self, run)
            self._background(port.serve())
            if run.sandbox is not None:
                self._patrolling.start()

    def _background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def clear(self, name: str) -> None:
        await asyncio.to_thread(processes.end_run_processes, name)
        await self.git.end_forgotten(name)
        self.remove_files(name)

    def remove_files(self, name: str) -> None:
        for suffix in ("", keeper.REMAINS_SUFFIX):
            Path(self.folder, name + suffix).unlink(missing_ok=True)

    async def wait_until_stopped(self) -> None:
        if self._tasks and self.hub.writable.is_set():
            await asyncio.wait(self._tasks, timeout=STOP_SECONDS)
        for run in list(self.hub.board.runs.values()):
            await asyncio.to_thread(processes.end_run_processes, run.name)

    def let_go(self) -> None:
        """Leave the keepers running, for the next server."""
        self._patrolling.stop()
        for task in self._tasks:
            task.cancel()


class KeeperPort(asyncio.Protocol):
    def __init__(self, keepers: Keepers, run: Run) -> None:
        self._keepers = keepers
        self._hub = keepers.hub
        self._run = run
        self._path = os.path.join(keepers.folder, run.name)
        self._channel = self._hub.engine.channels[run.id]
        self._reader = frames.Reader(self._channel)
        self._transport: asyncio.Transport | None = None
        self._lost = asyncio.Event()
        self._exit: tuple[int | None, str] | None = None
        self._greeted = False
        # With a sandbox, a prompt and the end of a turn wait until the commits before them pass.
        self._to_agent: Gate | None = None
        self._from_agent: Gate | None = None
        if run.sandbox is not None:
            git = keepers.git
            self._to_agent = Gate(b'"session/prompt"', partial(git.before_prompt, run), self._send)
            self._from_agent = Gate(b'"stopReason"', partial(git.after_turn, run), self._receive)

    async def serve(self) -> None:
        """From the run's start, or its adoption, until nothing of it is left."""
        run = self._run
        hub = self._hub
        try:
            await self._start_if_new()
        except ActpError as error:
            self._exit = frames.CANNOT_RUN, str(error)
        except Exception as error:  # otherwise its requests would wait for ever
            log.exception("could not start agent %s", run.agent)
            self._exit = frames.CANNOT_RUN, repr(error)
        while self._exit is None and await self._talk():
            pass
        if self._exit is None:
            await hub.writable.wait()
            with suppress(OSError):
                self._receive(Path(self._path + keeper.REMAINS_SUFFIX).read_bytes())
        if self._exit is None:
            log.warning("the keeper of agent %s is gone; ending what it left", run.agent)
            await self._keepers.clear(run.name)
            why = "its keeper was killed, or the machine restarted; last output may be missing"
            self._exit = None, why
        if run.sandbox is not None:
            await self._keepers.git.end(run)
        await hub.routed(run)  # its last lines come before its exit
        with hub.step() as board:
            lifecycle.run_exited(board, run, *self._exit)
        await hub.writable.wait()  # the keeper may go only once its exit is in the journal
        hub.ports.pop(run.id, None)
        self._keepers.clear_up(run)
        if self._transport:
            self._lost.clear()
            self._transport.write(frames.frame(frames.RELEASE))
            await self._lost.wait()
        self._keepers.remove_files(run.name)
        await asyncio.to_thread(processes.reap_keeper, run.name, run.keeper_pid)

    async def _start_if_new(self) -> None:
        run = self._run
        if run.state != "starting":
            return
        pid = 0
        if not os.path.exists(self._path):  # it does if the last server died just here
            launch = await self._keepers.launch(run)
            if run.state != "starting":
                raise ActpError("it had not started yet")
            pid = await asyncio.to_thread(spawn, self._path, launch)
        # Committed before any line is sent, so that no second process ever gets the same ones.
        with self._hub.step():
            run.keeper_pid = pid
            if run.state == "starting":
                run.state = "live"

    async def _talk(self) -> bool:
        """One socket's worth. False if no keeper answers."""
        self._lost.clear()
        self._greeted = False
        try:
            connected = socket.socket(fileno=sockets.connect(self._path))
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, connected)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                return False
            await asyncio.sleep(RETRY_SECONDS)  # the shortage is ours; the keeper may be well
            return True
        await self._lost.wait()
        return self._greeted

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(frames.hello(self._channel))
        if self._run.state == "stopping":
            self.end("", "")

    def data_received(self, data: bytes) -> None:
        if self._from_agent:
            self._from_agent.feed(data)
        else:
            self._receive(data)

    def _receive(self, data: bytes) -> None:
        try:
            lines, others = self._reader.feed(data)
        except Gap as error:
            return self._give_up(f"its output has a gap ({error})")
        if lines:
            self._hub.receive_soon(self._run, lines)
        for kind, seq, payload in others:
            if kind == frames.HELLO and seq != frames.VERSION:
                return self._give_up(f"it is from a newer actp (version {seq})")
            self._greeted |= kind == frames.HELLO
            if kind == frames.EXITED:
                code, _, stderr = payload.partition(b"\n")
                self._exit = int(code), stderr.decode(errors="replace")
                self._lost.set()
        if others or not lines:  # the window may have opened; after lines, their commit flushes
            self._hub.flush(self._run.id)
        if self._hub.engine.stalled:
            self.pause(True)
        return None

    def _give_up(self, reason: str) -> None:
        log.error("cannot go on with the keeper of agent %s: %s", self._run.agent, reason)
        self._greeted = False
        if self._transport:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        for gate in filter(None, (self._to_agent, self._from_agent)):
            gate.drop()
        self._transport = None
        self._reader = frames.Reader(self._channel)
        self._lost.set()

    def flush(self) -> None:
        if self._transport and self._greeted and not self._hub.engine.stalled:
            self._write(frames.outgoing(self._channel))

    def _write(self, data: bytes) -> None:
        if data and self._to_agent and self._transport:
            self._to_agent.feed(data)
        else:
            self._send(data)

    def _send(self, data: bytes) -> None:
        if data and self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def tick(self) -> None:
        if self._exit is None:
            self.flush()

    def pause(self, paused: bool) -> None:
        if self._transport and not self._transport.is_closing():
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def end(self, code: str, message: str) -> None:
        # The lines before the stop still count, and `flush` holds them until the keeper's hello.
        if self._transport and self._hub.writable.is_set() and not self._greeted:
            self._write(frames.outgoing(self._channel))
        self._write(frames.frame(frames.STOP))
