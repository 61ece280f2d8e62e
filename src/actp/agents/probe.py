"""Check that an agent starts and answers `initialize`, and leave nothing of it running."""

import asyncio
import contextlib
import os
import secrets
import tempfile
from typing import IO, Any

import msgspec

from actp.acp.client import Agent, Call, Client
from actp.agents.launch import Launch
from actp.system.processes import RUN_VARIABLE, end_run_processes
from actp.wire.rpc import LOGIN_NEEDED

ANSWER_TIMEOUT_SECONDS = 10
EXIT_TIMEOUT_SECONDS = 3
LONGEST_LINE_BYTES = 2**24
STDERR_TAIL_BYTES = 4096
STDERR_SHOWN_LINES = 3


class Probe(msgspec.Struct):
    status: str  # ready, auth_required or unavailable
    auth_hint: str = ""
    error: str = ""
    agent_info: dict[str, Any] | None = None
    agent_capabilities: dict[str, Any] | None = None


async def probe(launch: Launch) -> Probe:
    """Never raises for what the agent does: a failure is the status `unavailable`."""
    run_id = f"probe-{secrets.token_hex(8)}"
    with tempfile.TemporaryFile() as stderr:
        try:
            process = await asyncio.create_subprocess_exec(
                *launch.argv,
                env=launch.env | {RUN_VARIABLE: run_id},
                cwd=launch.cwd,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=stderr,
                limit=LONGEST_LINE_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            return Probe("unavailable", error=_explain_start(launch, error))
        try:
            answer = await _ask(process)
        finally:
            await _stop(process, run_id)
        if isinstance(answer, Call):
            return _read_answer(answer)
        problem = answer or f"exited with code {process.returncode} before it answered"
        return Probe("unavailable", error=": ".join(filter(None, [problem, _tail(stderr)])))


def _explain_start(launch: Launch, error: OSError) -> str:
    # The program itself was found, so what is missing is the one on its #! line.
    reason = (
        "its interpreter is missing" if isinstance(error, FileNotFoundError) else error.strerror
    )
    return f"cannot start {launch.argv[0]}: {reason}"


async def _ask(process: asyncio.subprocess.Process) -> Call | str:
    """The answered call; or why there is none, which is "" if the agent closed its output."""
    assert process.stdin and process.stdout
    client = Client()
    call = client.initialize("actp", {})
    with contextlib.suppress(OSError, RuntimeError):  # An agent that has gone is reported below.
        process.stdin.write(client.take_output())
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT_SECONDS):
            async for line in process.stdout:
                if client.receive(line) is call:
                    return call
    except TimeoutError:
        return f"did not answer ACP's initialize within {ANSWER_TIMEOUT_SECONDS} s"
    except ValueError:
        return f"wrote a line of over {LONGEST_LINE_BYTES >> 20} MiB in place of an answer"
    return ""


async def _stop(process: asyncio.subprocess.Process, run_id: str) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), EXIT_TIMEOUT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await asyncio.to_thread(end_run_processes, run_id)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), EXIT_TIMEOUT_SECONDS)


def _read_answer(call: Call) -> Probe:
    if call.error:
        status = "auth_required" if call.error.code == LOGIN_NEEDED else "unavailable"
        return Probe(status, error=f"refused initialize: {call.error.message}")
    agent = Agent(call.result())
    return Probe(
        "ready",
        auth_hint=agent.login_hint,
        agent_info=agent.info or None,
        agent_capabilities=agent.capabilities or None,
    )


def _tail(stderr: IO[bytes]) -> str:
    stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - STDERR_TAIL_BYTES))
    lines = stderr.read().decode(errors="replace").splitlines()
    # A stack trace's frames are indented, and would crowd out the cause.
    telling = [line for line in lines if line[:1].strip()] or lines
    return " ".join(telling[-STDERR_SHOWN_LINES:]).strip()
