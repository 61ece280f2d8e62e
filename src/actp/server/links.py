"""The link API: admits clients, and finds and ends their links.

A door moves a link's lines through the hub's ports, or through an `Attachment`.
"""

from dataclasses import replace

from actp.config.catalog import credential_names
from actp.config.tokens import Token
from actp.core import lifecycle
from actp.core.lifecycle import Caller as Caller
from actp.core.records import Link, Run, Session
from actp.errors import ActpError, Refused
from actp.server.hub import Hub
from actp.server.launcher import Launcher
from actp.wire import mcp


class Links:
    def __init__(self, hub: Hub, launcher: Launcher) -> None:
        self._hub = hub
        self._board = hub.board
        self._launcher = launcher

    # Admission

    def require_agent(self, token: Token, agent: str) -> None:
        """Raises Refused unless the agent exists and the token may use it."""
        if self._hub.rules.server.agent(agent) is None:
            raise Refused(404, "unknown_agent", f"no agent named {agent}")
        if not token.may_use(agent):
            raise Refused(403, "forbidden", f"this token may not use agent {agent}")

    async def open(self, caller: Caller) -> Link:
        """A new link, for any door. Give it a port before the next `await`. Raises Refused.

        Its `offers` name the variables that the port's `credentials` will give (see `starting`).
        """
        self.require_agent(caller.token, caller.agent)
        try:
            settings = await self._launcher.check(caller.token, caller.agent)
        except ActpError as error:
            raise Refused(503, "agent_unavailable", str(error)) from None
        taken = tuple(name for name in credential_names(settings) if name in caller.offers)
        return self._hub.open_link(replace(caller, offers=taken))

    def assign(self, link: Link, door: str, *, door_is_client: bool) -> None:
        """Name the door that takes the link up after a lost socket or a restart.

        A door that is the ACP client itself gets turn marks and notices.
        """
        with self._hub.step():
            link.door = door
            if door_is_client:
                link.marks = True
                link.notices = True

    def take_up(self, token: Token, link: Link) -> Link:
        """Attach a door's link again, closing any older socket. Raises Refused."""
        acked = self._hub.channel(link).acked
        return self._hub.resume_link(token, link.agent, link.secret, acked)

    def mark_attached(self, link: Link) -> None:
        """For a link whose connection outlives the server, and has been given a port again."""
        with self._hub.step() as board:
            lifecycle.attach(board, link)

    def want_spare(self, link: Link) -> None:
        """Start a spare agent process for the link's token at the next tick."""
        with self._hub.step() as board:
            board.spares_wanted.add(link.id)

    def end(self, label: str) -> None:
        """End a link and cancel its turns, for an operator. Raises Refused."""
        link = next((link for link in self.all() if link.label == label), None)
        if link is None:
            raise Refused(404, "unknown_link", f"no link {label}; `actp status` lists them")
        with self._hub.step() as board:
            lifecycle.end(board, link, "ended_by_admin", "ended by an operator")

    # Finding

    def all(self) -> list[Link]:
        return list(self._board.links.values())

    def by_secret(self, secret: str) -> Link | None:
        return next((link for link in self._board.links.values() if link.secret == secret), None)

    def detached(self, door: str) -> list[Link]:
        return [link for link in self.all() if link.door == door and link.state == "detached"]

    def idle(self, links: list[Link]) -> list[Link]:
        """Those with no request running or waiting, and no open question."""
        board = self._board
        busy = {id for question in board.questions.values() for id in question.asked.values()}
        busy.update(request.link for request in board.requests.values())
        busy.update(held.link for held in board.held.values())
        return [link for link in links if link.id not in busy]

    def runs(self) -> list[Run]:
        return list(self._board.runs.values())

    def run_of(self, session: Session) -> Run | None:
        return self._board.runs.get(session.run)

    def sandboxes_of(self, token: Token) -> list[Run]:
        """Its user's prompted runs in sandboxes that it could have started, newest first."""
        found = []
        for run in self._board.runs.values():
            grant = self._hub.rules.find_grant(token.name, run.agent)
            in_use = run.sandbox is not None and run.prompted_at and run.user == token.user
            if in_use and grant and grant.allows_sandbox(run.sandbox):
                found.append(run)
        return sorted(found, key=lambda run: run.prompted_at, reverse=True)

    def notify(self, link: Link, run: Run, words: str) -> None:
        """Tell a client something about a run, in the session there that it used last."""
        watched = [session for session in self._board.live_on(run) if link.id in session.watchers]
        if watched:
            latest = max(watched, key=lambda session: session.updated_at)
            with self._hub.step() as board:
                board.notify(link, latest, words, "info")

    def using(self, run: Run) -> list[Link]:
        """The link that the run was started for, then those that watch its sessions, then those
        that wait to open one."""
        board = self._board
        ids = [run.link]
        for session in filter(None, map(board.sessions.get, run.sessions.values())):
            ids += session.watchers
        opening = (held for held in board.held.values() if held.method in mcp.OPENS_SESSION)
        ids += [held.link for held in opening if held.waits_for in run.sessions.values()]
        links = filter(None, map(board.links.get, dict.fromkeys(ids)))
        return [link for link in links if link.state != "left"]

    def process_owners(self) -> set[int]:
        """The ids of the links whose agent processes have not yet exited."""
        return {run.link for run in self._board.runs.values()}
