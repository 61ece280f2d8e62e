"""Decides how each run starts: its program, environment, credentials and sandbox."""

import asyncio
from contextlib import suppress

from actp.agents import guarded, offered, sandbox
from actp.agents.launch import Launch, NotInstalled, base_environment, locate, prepare
from actp.agents.overlay import Overlay
from actp.config.settings import Agent
from actp.config.tokens import Token
from actp.core import events, runs
from actp.core.policy import Grant
from actp.core.records import Run
from actp.errors import ActpError
from actp.server.hub import Hub
from actp.server.readiness import Readiness
from actp.server.starting import Installs, gather_credentials
from actp.wire.rpc import RpcError


class Launcher:
    def __init__(self, hub: Hub, settings_path: str) -> None:
        self.readiness = Readiness()
        self._hub = hub
        self._settings_path = settings_path
        self._installs = Installs(hub)
        self.read_environment()
        hub.listeners += [self.readiness.observe, self._observe]

    def read_environment(self) -> None:
        """Reads the agents' environment again in the background, then probes every agent."""
        self._environment = asyncio.ensure_future(
            asyncio.to_thread(base_environment, self._hub.rules.server)
        )
        self.readiness.probe_all(self._hub.rules.server, self._environment)

    async def environment(self) -> dict[str, str]:
        """What every agent's environment starts from."""
        return await asyncio.shield(self._environment)

    async def launch(self, run: Run) -> Launch:
        """Works out how to start a run. Raises ActpError.

        It uses the sandbox that the run records, even if the token has changed since.
        """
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
        )

    def clear_up(self, ended: Run) -> None:
        """Removes our placeholders from the ended run's workspaces, unless a sandbox uses them."""
        in_use = {folder for run in self._hub.board.runs.values() for folder in run.sandbox or ()}
        for folder in set(ended.sandbox or ()) - in_use:
            guarded.remove_placeholders(folder)

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.AgentNeedsLogin):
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
