"""The running server, as routes and doors see it."""

import asyncio

from aiohttp import web

from actp.config.settings import ServerSettings
from actp.config.tokens import Token
from actp.core.records import Run
from actp.server.changes import Changes
from actp.server.control import Control, Rules
from actp.server.copies import Copies
from actp.server.hub import Hub
from actp.server.jobs.service import Jobs
from actp.server.launcher import Launcher
from actp.server.links import Links
from actp.server.own_copies import OwnCopies
from actp.server.reloading import Reloader
from actp.server.sessions import Sessions
from actp.server.status import Status
from actp.server.streams import StreamLink, Streams


class Context:
    def __init__(self, hub: Hub, settings_path: str) -> None:
        self.hub = hub
        self.url = ""
        self.public_url = ""  # a tunnel's
        self.launcher = Launcher(hub, settings_path)
        self.run_sockets = self.launcher.run_sockets
        self.readiness = self.launcher.readiness
        self.sessions = Sessions(hub)
        self.copies = Copies(hub, self.sessions)
        self.own_copies = OwnCopies(hub, self.copies)
        self.changes = Changes(self.copies, self.sessions)
        self.links = Links(hub, self.launcher)
        self.jobs = Jobs(hub, self.launcher, self.links, self.sessions, self.copies, self.changes)
        self.streams = Streams(hub)
        self.control = Control(hub)
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.reloader = Reloader(hub, settings_path, self.launcher.read_environment)
        self.status = Status(hub, self.sessions, self.readiness, self.reloader)

    @property
    def rules(self) -> Rules:
        return self.hub.rules

    @property
    def settings(self) -> ServerSettings:
        return self.rules.server

    def forwarders(self, run: Run, kind: str) -> list[StreamLink]:
        """The clients that forward `kind` to this run and may do so, whether or not they are
        attached. The one that the run was started for comes first."""
        clients = filter(None, map(self.streams.of, self.links.using(run)))
        return [c for c in clients if kind in c.services and kind not in c.token.forbidden]

    def end(self, how: str) -> None:
        """`stop` stops the agents too; `leave` and `restart` keep them running."""
        if not self.ending.done():
            self.ending.set_result(how)


CONTEXT = web.AppKey("context", Context)
TOKEN = web.RequestKey("token", Token)


def context(request: web.Request) -> Context:
    return request.config_dict[CONTEXT]


def token_of(request: web.Request) -> Token:
    return request[TOKEN]
