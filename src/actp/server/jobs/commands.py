"""Runs a job's set-up command or check in its folder, confined as its agent is."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from typing import IO, NamedTuple

from actp.agents.launch import Launch
from actp.core.records import CommandResult, Link, Run, Session
from actp.errors import ActpError
from actp.server.launcher import Launcher
from actp.system import processes
from actp.system.background import off_loop

KEPT_OUTPUT_BYTES = 16 << 10  # from the end
READ_BYTES = 64 << 10
DRAIN_SECONDS = 2.0  # for the last output, which a process that got away may hold open
# The command is no argument, since a sandbox shows the files that its arguments name.
SHELL = ["/bin/sh", "-c", 'cd "$ACTP_FOLDER" && eval "$ACTP_COMMAND"']


class Command(NamedTuple):
    words: str
    folder: str
    timeout: float  # 0 is no limit
    tag: str  # for its processes


async def end_leftovers(tag: str) -> None:
    if tag:
        await asyncio.to_thread(processes.end_run_processes, tag)


async def run_command(
    launcher: Launcher, link: Link, session: Session, command: Command
) -> CommandResult:
    """Nothing that the command started outlives the call. Raises ActpError if it cannot start."""
    run = Run(
        id=link.id,
        name=command.tag,
        agent=link.agent,
        token=link.token,
        user=link.user,
        sandbox=session.sandbox,
        since=0.0,
    )
    async with launcher.command(run, SHELL) as launch:
        launch.env |= {
            "ACTP_COMMAND": command.words,
            "ACTP_FOLDER": command.folder,
            "ACTP_JOB": session.client_session_id,
            processes.RUN_VARIABLE: run.name,
        }
        process = _start(launch, command.words, command.folder)
        assert process.stdout
        tail = bytearray()
        reading = off_loop(lambda: _keep_tail(process.stdout, tail))
        try:
            code = await _wait(process, command.timeout)
        finally:
            await end_leftovers(command.tag)
            process.kill()
        await asyncio.wait([reading], timeout=DRAIN_SECONDS)
    return CommandResult(
        command=command.words, exit_code=code, output=tail.decode(errors="replace")
    )


def _start(launch: Launch, command: str, folder: str) -> "subprocess.Popen[bytes]":
    on_windows = sys.platform == "win32"
    try:
        return subprocess.Popen(
            command if on_windows else launch.argv,
            shell=on_windows,
            env=launch.env,
            cwd=folder if on_windows else os.sep,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            **processes.detached(),
        )
    except (OSError, ValueError) as error:
        raise ActpError(f"cannot start `{command}`: {error}") from None


async def _wait(process: "subprocess.Popen[bytes]", timeout: float) -> int | None:
    """None if it is still running after `timeout`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout or None):
            return await off_loop(process.wait)
    return None


def _keep_tail(pipe: IO[bytes] | None, tail: bytearray) -> None:
    assert pipe
    with pipe:
        while data := pipe.read(READ_BYTES):
            tail += data
            del tail[:-KEPT_OUTPUT_BYTES]
