"""The API for the server as a whole: its events, its tokens, and its start and end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from actp.config.tokens import Token
from actp.core import events, idling, lifecycle
from actp.core.policy import Rules as Rules
from actp.core.records import Run
from actp.server import storage
from actp.server.hub import Hub
from actp.store.journal import Damaged, Unwritable
from actp.store.reports import Totals as Totals
from actp.store.reports import UsageReports


@contextmanager
def open_hub(rules: Rules) -> Iterator[Hub]:
    """Raises ActpError. A journal that proves damaged is set aside on the way out."""
    hub = Hub(storage.open_engine(rules))
    try:
        yield hub
    finally:
        with suppress(Damaged, Unwritable):
            hub.close()
        if hub.damage.done():
            storage.set_aside(rules.server.state_dir, hub.damage.result())


class Control:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.usage = UsageReports(hub.engine.journal)

    def listen(self, listener: Callable[[events.Event], None]) -> None:
        """Call `listener` with each event, after its commit."""
        self._hub.listeners.append(listener)

    def report(self, event: events.Event) -> None:
        with self._hub.step() as board:
            board.report(event)

    def set_tokens(self, tokens: dict[str, Token]) -> None:
        """Put these in force, and end the links of any others."""
        with self._hub.step() as board:
            lifecycle.apply_rules(board, replace(board.rules, tokens=tokens))

    def renew_agents(self, agent: str, user: str | None) -> set[Run]:
        """After a login in that user's sandbox, or with None, the owner's. Returns the runs that
        will be stopped once nothing is lost by it."""
        with self._hub.step() as board:
            settings = board.rules.server.agent(agent)
            shared = bool(settings and settings.share_login)
            outdated = set()
            for run in list(board.runs.values()):
                if run.sandbox is None:
                    has_that_login = user is None
                else:
                    has_that_login = shared if user is None else run.user == user
                if run.agent == agent and has_that_login and not run.credentials:
                    idling.renew(board, run)
                    outdated.add(run)
        return outdated

    def stop_agents(self, reason: str) -> None:
        with self._hub.step() as board:
            lifecycle.stop_all(board, reason)
