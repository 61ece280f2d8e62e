"""The API for the server as a whole: its events, its tokens, and its start and end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from actp.config.tokens import Token
from actp.core import events, lifecycle
from actp.core.policy import Rules as Rules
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

    def stop_agents(self, reason: str) -> None:
        with self._hub.step() as board:
            lifecycle.stop_all(board, reason)
