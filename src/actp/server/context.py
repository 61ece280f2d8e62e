"""The running server, as routes and doors see it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from actp.config.catalog import credential_names
from actp.config.settings import ServerSettings
from actp.config.tokens import Token
from actp.core import lifecycle
from actp.core.policy import Rules
from actp.core.records import Link
from actp.errors import ActpError, Refused
from actp.server.hub import Hub
from actp.server.launcher import Launcher
from actp.server.reloading import Reloader


class Context:
    def __init__(self, hub: Hub, settings_path: str) -> None:
        self.hub = hub
        self.url = ""
        self.public_url = ""  # a tunnel's
        self.dashboard = False  # whether it was asked for at the start
        self.status_parts: dict[str, Callable[[], object]] = {}  # features' keys in the status
        self.started_at = time.time()
        self.launcher = Launcher(hub, settings_path)
        self.readiness = self.launcher.readiness
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.reloader = Reloader(hub, settings_path, self.launcher.read_environment)

    @property
    def rules(self) -> Rules:
        return self.hub.rules

    @property
    def settings(self) -> ServerSettings:
        return self.rules.server

    def end(self, how: str) -> None:
        """`stop` stops the agents too; `leave` and `restart` keep them running."""
        if not self.ending.done():
            self.ending.set_result(how)

    def require_agent(self, token: Token, agent: str) -> None:
        if self.settings.agent(agent) is None:
            raise Refused(404, "unknown_agent", f"no agent named {agent}")
        if not token.may_use(agent):
            raise Refused(403, "forbidden", f"this token may not use agent {agent}")

    async def open_link(self, caller: lifecycle.Caller) -> Link:
        """A new link, for any door. Give it a port before the next `await`. Raises Refused.

        Its `offers` name the variables that the port's `credentials` will give (see `starting`).
        """
        token, agent = caller.token, caller.agent
        self.require_agent(token, agent)
        try:
            settings = await self.launcher.check(token, agent)
        except ActpError as error:
            raise Refused(503, "agent_unavailable", str(error)) from None
        taken = tuple(name for name in credential_names(settings) if name in caller.offers)
        return self.hub.open_link(replace(caller, offers=taken))


CONTEXT = web.AppKey("context", Context)
TOKEN = web.RequestKey("token", Token)


def context(request: web.Request) -> Context:
    return request.config_dict[CONTEXT]


def token_of(request: web.Request) -> Token:
    return request[TOKEN]
