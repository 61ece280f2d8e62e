"""Check that an agent starts and answers `initialize`, and leave nothing of it running."""

import asyncio
import contextlib
import json
import os
import secrets
import tempfile
from typing import IO, Any

import msgspec

from actp import __version__
from actp.agents.launch import Launch
from actp.system.processes import RUN_VARIABLE, end_tagged
from actp.wire.rpc import LOGIN_NEEDED

ANSWER_TIMEOUT_SECONDS = 10
EXIT_TIMEOUT_SECONDS = 3
LONGEST_LINE_BYTES = 2**24
STDERR_TAIL_BYTES = 4096
STDERR_SHOWN_LINES = 3

_REQUEST_ID = "actp-probe"
_INITIALIZE = {
    "jsonrpc": "2.0",
    "id": _REQUEST_ID,
    "method": "initialize",
    "params": {
        "protocolVersion": 1,
        "clientCapabilities": {},
        "clientInfo": {"name": "actp", "version": __version__},
    },
}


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
        if isinstance(answer, dict):
            return _read_answer(answer)
        problem = answer or f"exited with code {process.returncode} before it answered"
        return Probe("unavailable", error=": ".join(filter(None, [problem, _tail(stderr)])))


def _explain_start(launch: Launch, error: OSError) -> str:
    # The program itself was found, so what is missing is the one on its #! line.
    reason = (
        "its interpreter is missing" if isinstance(error, FileNotFoundError) else error.strerror
    )
    return f"cannot start {launch.argv[0]}: {reason}"


async def _ask(process: asyncio.subprocess.Process) -> dict[str, Any] | str:
    """The reply; or why there was none, which is "" if the agent closed its output."""
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError, RuntimeError):  # An agent that has gone is reported below.
        process.stdin.write(msgspec.json.encode(_INITIALIZE) + b"\n")
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT_SECONDS):
            async for line in process.stdout:
                with contextlib.suppress(ValueError, RecursionError):
                    message = _object(json.loads(line))
                    if message.get("id") == _REQUEST_ID and "method" not in message:
                        return message
    except TimeoutError:
        return f"did not answer ACP's initialize within {ANSWER_TIMEOUT_SECONDS} s"
    except ValueError:
        return "wrote a line of over 16 MiB in place of an answer"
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
        await asyncio.to_thread(end_tagged, run_id)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), EXIT_TIMEOUT_SECONDS)


def _read_answer(message: dict[str, Any]) -> Probe:
    result = message.get("result")
    if not isinstance(result, dict):
        error = _object(message.get("error"))
        status = "auth_required" if error.get("code") == LOGIN_NEEDED else "unavailable"
        return Probe(status, error=f"refused initialize: {error.get('message', 'no reason given')}")
    methods = result.get("authMethods")
    hints = [_object(m).get("description") for m in methods] if isinstance(methods, list) else []
    return Probe(
        "ready",
        auth_hint=next((hint for hint in hints if hint and isinstance(hint, str)), ""),
        agent_info=_object(result.get("agentInfo")) or None,
        agent_capabilities=_object(result.get("agentCapabilities")) or None,
    )


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _tail(stderr: IO[bytes]) -> str:
    stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - STDERR_TAIL_BYTES))
    lines = stderr.read().decode(errors="replace").splitlines()
    # A stack trace's frames are indented, and would crowd out the cause.
    telling = [line for line in lines if line[:1].strip()] or lines
    return " ".join(telling[-STDERR_SHOWN_LINES:]).strip()
