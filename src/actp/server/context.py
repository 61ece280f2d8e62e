"""The running server, as routes and doors see it."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from actp.agents import guarded, sandbox
from actp.agents.launch import Launch, NotInstalled, base_environment, locate, prepare
from actp.config.catalog import credential_names
from actp.config.fleet import fleet_tokens
from actp.config.home import stamp
from actp.config.settings import ServerSettings, load_settings
from actp.config.tokens import Token, load_tokens
from actp.core import lifecycle, runs
from actp.core.policy import Grant, Rules
from actp.core.records import Happened, Link, Run
from actp.errors import ActpError, Refused
from actp.server.hub import Hub
from actp.server.readiness import Readiness
from actp.server.starting import Installs, gather_credentials
from actp.wire.rpc import RpcError

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5  # between looks at the files that hold tokens


def make_rules(server: ServerSettings) -> Rules:
    tokens = load_tokens(server) | fleet_tokens(server)
    return Rules(server, tokens, server.name or socket.gethostname())


class Context:
    def __init__(self, hub: Hub, settings_path: str) -> None:
        self.hub = hub
        self.url = ""
        self.public_url = ""  # a tunnel's
        self.dashboard = False  # whether it was asked for at the start
        self.status_parts: dict[str, Callable[[], object]] = {}  # features' keys in the status
        self.started_at = time.time()
        self.readiness = Readiness()
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._installs = Installs(hub)
        self._settings_path = settings_path
        self._stamps = {settings_path: stamp(settings_path)}
        self._read_environment()
        hub.listeners += [self.readiness.observe, self._observe]

    @property
    def rules(self) -> Rules:
        return self.hub.board.rules

    @property
    def settings(self) -> ServerSettings:
        return self.rules.server

    def end(self, how: str) -> None:
        """`stop` stops the agents too; `leave` and `restart` keep them running."""
        if not self.ending.done():
            self.ending.set_result(how)

    # Settings and tokens

    def _read_environment(self) -> None:
        self._environment = asyncio.ensure_future(
            asyncio.to_thread(base_environment, self.settings)
        )
        self.readiness.probe_all(self.settings, self._environment)

    async def environment(self) -> dict[str, str]:
        """What every agent's environment starts from."""
        return await asyncio.shield(self._environment)

    def reload(self) -> None:
        """Take up the settings file. A bad one changes nothing."""
        try:
            rules = make_rules(load_settings(self._settings_path).require_server())
        except ActpError as error:
            return log.error("keeping the settings in force: %s", error)
        self._apply(rules)
        self._read_environment()
        return log.info("settings reloaded")

    def refresh(self) -> None:
        """Take up what has changed on the disk."""
        if self._changed(self._settings_path):
            self.reload()
        if self._changed(self.settings.tokens_file):
            try:
                self._apply(make_rules(self.settings))
            except ActpError as error:
                log.error("keeping the tokens in force: %s", error)

    def _changed(self, path: str) -> bool:
        before, self._stamps[path] = self._stamps.get(path), stamp(path)
        return before != self._stamps[path]

    def _apply(self, rules: Rules) -> None:
        with self.hub.step() as board:
            lifecycle.apply_rules(board, rules)

    async def watch_files(self) -> None:
        while True:
            self.refresh()
            await asyncio.sleep(WATCH_SECONDS)

    # Agents

    def require_agent(self, token: Token, agent: str) -> None:
        if self.settings.agent(agent) is None:
            raise Refused(404, "unknown_agent", f"no agent named {agent}")
        if not token.may_use(agent):
            raise Refused(403, "forbidden", f"this token may not use agent {agent}")

    async def launch(self, run: Run) -> Launch:
        """How to start a run, in the run's own sandbox whatever its token's. Raises ActpError."""
        environment = await self.environment()
        settings, grant = self.settings, self._grant(run.token, run.agent)
        agent, find = grant.agent, prepare if run.sandbox is None else locate
        try:
            launch = find(settings, agent, grant.token, environment)
        except NotInstalled:
            await self._installs.wait_for(run, agent.preset, environment)
            launch = find(settings, agent, grant.token, environment)
        launch.env |= await gather_credentials(self.hub, run, agent)
        if run.sandbox is None:
            return launch
        whose = agent, run.user, run.sandbox, grant.token
        return await asyncio.to_thread(
            sandbox.confine, launch, settings, self._settings_path, *whose
        )

    def clear_up(self, ended: Run) -> None:
        """After a run: take our placeholders out of the workspaces that no sandbox has now."""
        in_use = {folder for run in self.hub.board.runs.values() for folder in run.sandbox or ()}
        for folder in set(ended.sandbox or ()) - in_use:
            guarded.free_places(folder)

    def _observe(self, happened: Happened) -> None:
        if happened.event == "agent_needs_login":
            asyncio.get_running_loop().call_soon(self._drop_spares, happened.details.get("agent"))

    def _drop_spares(self, agent: object) -> None:
        """They started before the login that is about to be made."""
        with self.hub.step() as board:
            board.spares_wanted -= {k.id for k in board.links.values() if k.agent == agent}
            for run in runs.spares(board):
                if run.agent == agent:
                    runs.stop(board, run, "its agent needs a login")

    def _grant(self, token: str, agent: str) -> Grant:
        try:
            return self.rules.grant(token, agent)
        except RpcError as error:
            raise ActpError(str(error)) from None

    async def open_link(self, caller: lifecycle.Caller) -> Link:
        """A new link, for any door. Give it a port before the next `await`. Raises Refused.

        Its `offers` name the variables that the port's `credentials` will give (see `starting`).
        """
        token, agent = caller.token, caller.agent
        environment = await self.environment()
        self.require_agent(token, agent)
        try:
            grant = self._grant(token.name, agent)
            if grant.sandbox is not None:
                where = self.settings, self._settings_path
                await asyncio.to_thread(
                    sandbox.check, *where, grant.agent, grant.sandbox, grant.token
                )
                grant = self._grant(token.name, agent)
            with suppress(NotInstalled):
                locate(self.settings, grant.agent, token, environment)
        except ActpError as error:
            raise Refused(503, "agent_unavailable", str(error)) from None
        taken = tuple(name for name in credential_names(grant.agent) if name in caller.offers)
        return self.hub.open_link(replace(caller, offers=taken))


CONTEXT = web.AppKey("context", Context)
TOKEN = web.RequestKey("token", Token)


def context(request: web.Request) -> Context:
    return request.config_dict[CONTEXT]


def token_of(request: web.Request) -> Token:
    return request[TOKEN]
