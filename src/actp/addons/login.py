"""Runs an agent's own login command for a client, on pipes.

The client's bytes go to the command's stdin. It gets lines of JSON: `note` has words of ours,
`output` has the command's, and `exit` ends a login with the command's status.
"""

import asyncio
import codecs
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from actp.agents import logins
from actp.agents.launch import Launch
from actp.config import catalog
from actp.config.schema import Agent, Token
from actp.core import events
from actp.errors import ActpError, StreamReset
from actp.server.context import Context
from actp.server.feature import Feature
from actp.server.streams import Stream
from actp.system import processes
from actp.wire import forwarding
from actp.wire.jsontext import encode, text

LOGIN_SECONDS = 900.0  # as long as a device code lasts
READ_BYTES = 4096
RESTART_SECONDS = 6.0  # for idle processes to make way for ones that have the new login
POLL_SECONDS = 0.05

_Account = tuple[str, str]  # an agent, and a user whose sandbox home it is or ""


def feature(server: Context) -> Feature:
    return Feature(services={forwarding.LOGIN: Logins(server).serve})


class Logins:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._latest: dict[_Account, Stream] = {}

    async def serve(self, stream: Stream) -> None:
        server = self._server
        token = stream.token
        name = text(stream.params, "agent").rpartition(".")[2]  # a gateway's is HOST.AGENT
        agent = self._require_login(token, name)
        account = agent.id, token.user if token.sandboxed else ""
        if earlier := self._latest.get(account):
            earlier.reset("replaced", "a newer login of this agent has taken its place")
        self._latest[account] = stream
        try:
            launch = await server.launcher.login(token, agent.id)
            whose = "for your sandbox" if token.sandboxed else "for all who use it with no sandbox"
            await _send(stream, note=f"logging {agent.id} in on {server.rules.host}, {whose}")
            status = await _run(launch, stream)
        finally:
            if self._latest.get(account) is stream:
                del self._latest[account]
        if status == 0:
            await self._take_effect(stream, agent, launch)
        await _send(stream, exit=status)

    def _require_login(self, token: Token, name: str) -> Agent:
        """Raises ActpError."""
        self._server.links.require_agent(token, name)
        agent = self._server.settings.agent(name)
        assert agent
        if forwarding.LOGIN in token.forbidden:
            raise StreamReset("forbidden", forwarding.refusal(token.name, forwarding.LOGIN))
        if not catalog.preset_of(agent).piped_login_args:
            variable = next(iter(catalog.credential_names(agent)), "")
            other = f"connect with `--offer-env {variable}`" if variable else ""
            there = f"on {self._server.rules.host}, {catalog.login_hint(agent)}"
            ways = "; or ".join(filter(None, [other, there]))
            raise ActpError(f"actp cannot relay the login of agent {name}. Instead, {ways}.")
        return agent

    async def _take_effect(self, stream: Stream, agent: Agent, launch: Launch) -> None:
        """Most agents read their login only as they start."""
        server = self._server
        token = stream.token
        if token.sandboxed:
            await asyncio.to_thread(logins.keep_as_own, token.user, agent)
        else:
            server.control.report(events.AgentReady(agent.id))
        server.control.report(events.AgentLoggedIn(agent.id, token.name, token.sandboxed))
        for name in filter(launch.env.get, catalog.preset_of(agent).keys):
            await _send(stream, note=f"{name} is set on the server, and the agent may prefer it")
        outdated = server.control.renew_agents(agent.id, token.user if token.sandboxed else None)
        with suppress(TimeoutError):
            async with asyncio.timeout(RESTART_SECONDS):
                while any(run.state != "stopping" for run in outdated & {*server.links.runs()}):
                    await asyncio.sleep(POLL_SECONDS)
            return
        await _send(stream, note="sessions that are at work may keep the old login until they rest")


async def _send(stream: Stream, **message: object) -> None:
    await stream.write(encode(message) + b"\n")


async def _run(launch: Launch, stream: Stream) -> int:
    """The command's exit status. It is stopped if the client goes. Raises ActpError."""
    async with _started(launch) as process:
        output = asyncio.create_task(_relay_output(process, stream))
        typing = asyncio.create_task(_relay_input(stream, process))
        try:
            done, _ = await asyncio.wait(
                [output, typing], timeout=LOGIN_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            output.cancel()
            typing.cancel()
    await asyncio.gather(output, typing, return_exceptions=True)
    if not done:
        raise ActpError(f"the login was not finished in {LOGIN_SECONDS / 60:.0f} minutes")
    return (output if output in done else typing).result()


@asynccontextmanager
async def _started(launch: Launch) -> AsyncIterator[asyncio.subprocess.Process]:
    try:
        process = await asyncio.create_subprocess_exec(
            *launch.argv,
            env=launch.env,
            cwd=launch.cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **processes.detached(),
        )
    except OSError as error:
        raise ActpError(f"cannot start the agent's login: {error}") from None
    try:
        yield process
    finally:
        if process.returncode is None:
            processes.kill_with_descendants(process.pid)


async def _relay_output(process: asyncio.subprocess.Process, stream: Stream) -> int:
    assert process.stdout
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    while data := await process.stdout.read(READ_BYTES):
        await _send(stream, output=decoder.decode(data))
    return await process.wait()


async def _relay_input(stream: Stream, process: asyncio.subprocess.Process) -> int:
    """Ends only by raising StreamReset. A login by device code goes on with no input."""
    assert process.stdin
    with suppress(OSError, RuntimeError):  # the command has closed its stdin
        while data := await stream.read():
            process.stdin.write(data)
            await process.stdin.drain()
    raise await stream.wait_reset()
