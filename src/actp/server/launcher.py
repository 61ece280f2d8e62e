"""Decides how each run starts: its program, environment, credentials and sandbox."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from actp.agents import logins, offered, sandbox
from actp.agents.launch import Launch, NotInstalled, locate, prepare
from actp.agents.overlay import Overlay
from actp.config.harnesses import Harness
from actp.config.settings import Agent
from actp.config.tokens import Token
from actp.core import events, runs
from actp.core.policy import Grant
from actp.core.records import Run
from actp.errors import ActpError
from actp.server.environment import Environment
from actp.server.hub import Hub
from actp.server.readiness import Readiness
from actp.server.run_sockets import RunSockets
from actp.server.sandbox_git import SandboxGit
from actp.server.starting import Installs, gather_credentials
from actp.system.background import off_loop
from actp.system.threads import in_thread
from actp.wire.rpc import RpcError

PROFILE_POLL_SECONDS = 2.0


class Launcher:
    def __init__(self, hub: Hub, settings_path: str) -> None:
        self.readiness = Readiness()
        self.run_sockets = RunSockets(hub.rules.server.state_dir)
        self._hub = hub
        self._settings_path = settings_path
        self._installs = Installs(hub)
        self._environment = Environment(lambda: hub.rules.server, self._environment_changed)
        self._looked_at: set[tuple[str, str]] = set()  # sandboxed tokens' users and workspaces
        self.read_environment()
        self._watching = asyncio.create_task(self._watch_profile())
        hub.listeners += [self.readiness.observe, self._observe]

    def read_environment(self) -> None:
        """Reads the agents' environment again in the background, then probes every agent."""
        self._environment.read_again()
        self._probe()

    def _look_ahead(self) -> None:
        """Prepares a workspace once a sandboxed token has it, so that no start waits for that."""
        rules = self._hub.rules
        tokens = [
            token for token in rules.tokens.values() if token.sandboxed and not token.own_copy
        ]
        places = {
            (token.user, folder)
            for token in tokens
            for each in token.granted(rules.server)
            if (folder := rules.real_paths.get(each.name))
        }
        if sys.platform == "linux" and (new := places - self._looked_at):
            self._looked_at |= new
            in_thread(partial(sandbox.look_ahead, rules.server, self._settings_path, new))

    async def environment(self) -> dict[str, str]:
        """What every agent's environment starts from."""
        return await self._environment.current()

    def _probe(self) -> None:
        self.readiness.probe_all(self._hub.rules.server, asyncio.ensure_future(self.environment()))

    def _environment_changed(self) -> None:
        self._drop_all_spares()
        self._probe()

    async def _watch_profile(self) -> None:
        """A session that comes back takes a spare without asking for the environment."""
        while True:
            self._look_ahead()
            await asyncio.sleep(PROFILE_POLL_SECONDS)
            if runs.spares(self._hub.board) and await self._environment.profile_changed():
                self._drop_all_spares()

    def _drop_all_spares(self) -> None:
        with self._hub.step() as board:
            for run in runs.spares(board):
                runs.stop(board, run, "the environment has changed")

    async def launch(self, run: Run) -> Launch:
        """Works out how to start a run. Raises ActpError.

        It uses the sandbox that the run records, even if the token has changed since.
        """
        await self.run_sockets.open(run)
        launch = await self._prepare(run)
        grant = self._grant(run.token, run.agent)
        if not isinstance(grant.agent, Harness):  # whose catalog names each variable that it gets
            self.run_sockets.announce(run, launch.env, grant.token)
        return launch

    async def _prepare(self, run: Run) -> Launch:
        environment = await self.environment()
        settings = self._hub.rules.server
        grant = self._grant(run.token, run.agent)
        agent = grant.agent
        find = prepare if run.sandbox is None else locate
        try:
            launch = find(settings, agent, grant.token, environment)
        except NotInstalled:
            await self._installs.wait_for(run, agent.preset, environment)
            launch = find(settings, agent, grant.token, environment)
        credentials = await gather_credentials(self._hub, run, agent)
        if run.sandbox is None:
            if credentials:
                overlay = Overlay(agent, launch.env)
                await asyncio.to_thread(offered.apply, launch, agent, credentials, overlay)
            return launch
        if grant.token.own_copy:  # a sandbox shows only the folders that exist as it starts
            await off_loop(partial(self._hub.look_up, run.token, run.sandbox))
        return await asyncio.to_thread(
            sandbox.confine,
            launch,
            settings,
            self._settings_path,
            agent,
            run.user,
            run.sandbox,
            grant.token,
            credentials,
            run=run.name,
            run_sockets=self.run_sockets.folder(run),
        )

    async def login(self, token: Token, name: str) -> Launch:
        """How to run an agent's own login: in the token's sandbox home, or else as the owner.

        Raises ActpError.
        """
        environment = await self.environment()
        settings = self._hub.rules.server
        agent = logins.command_of(self._grant(token.name, name).agent)
        try:
            launch = locate(settings, agent, None, environment)
        except NotInstalled:
            await self._installs.finish(agent.preset, environment)
            launch = locate(settings, agent, None, environment)
        if not token.sandboxed:
            return launch
        return await asyncio.to_thread(
            sandbox.confine, launch, settings, self._settings_path, agent, token.user, (), token
        )

    @asynccontextmanager
    async def command(self, run: Run, argv: list[str]) -> AsyncIterator[Launch]:
        """How to run another program as `run`'s agent is run. In a sandbox it gets nothing of the
        owner's account. Raises ActpError."""
        environment = await self.environment()
        settings = self._hub.rules.server
        grant = self._grant(run.token, run.agent)
        inherited = {k: v for k, v in environment.items() if k not in grant.agent.env_remove}
        launch = Launch(argv, inherited | grant.agent.env, os.sep)
        if run.sandbox is None:
            yield launch
            return
        agent = logins.command_of(grant.agent)
        arguments = settings, self._settings_path, agent, run.user, run.sandbox, grant.token
        try:
            yield await asyncio.to_thread(sandbox.confine, launch, *arguments, run=run.name)
        finally:
            await SandboxGit(settings.state_dir).end(run)

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.AgentNeedsLogin):
            self._environment.mark_stale()
            asyncio.get_running_loop().call_soon(self._drop_spares, event.agent)

    def _drop_spares(self, agent: str) -> None:
        """Stops an agent's spare processes, which would not see a new login."""
        with self._hub.step() as board:
            board.spares_wanted -= {k.id for k in board.links.values() if k.agent == agent}
            for run in runs.spares(board):
                if run.agent == agent:
                    runs.stop(board, run, "its agent needs a login")

    def _grant(self, token: str, agent: str) -> Grant:
        try:
            return self._hub.rules.grant(token, agent)
        except RpcError as error:
            raise ActpError(str(error)) from None

    async def check(self, token: Token, agent: str) -> Agent:
        """The agent's settings. Raises ActpError if it could not start for this token."""
        environment = await self.environment()
        settings = self._hub.rules.server
        grant = self._grant(token.name, agent)
        if grant.sandbox is not None:
            await asyncio.to_thread(
                sandbox.check,
                settings,
                self._settings_path,
                grant.agent,
                grant.sandbox,
                grant.token,
            )
            grant = self._grant(token.name, agent)  # The settings may have changed meanwhile.
        with suppress(NotInstalled):
            locate(settings, grant.agent, token, environment)
        return grant.agent
