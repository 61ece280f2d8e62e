"""Sums up turns, tokens and cost."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from actp.config.tokens import Token
from actp.core.records import Session, Usage
from actp.store.journal import Unwritable
from actp.store.steps import StepJournal


@dataclass
class Totals:
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    # By currency. It is empty if no agent has stated a cost.
    cost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def cached_tokens(self) -> int:
        return max(0, self.total_tokens - self.input_tokens - self.output_tokens)

    def add(self, usage: Usage) -> None:
        self.turns += usage.turns
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.total_tokens += usage.total_tokens
        if usage.currency:
            self.cost[usage.currency] += usage.cost

    def merge(self, other: "Totals") -> None:
        self.turns += other.turns
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.total_tokens += other.total_tokens
        for currency, amount in other.cost.items():
            self.cost[currency] += amount


class UsageReports:
    def __init__(self, journal: StepJournal) -> None:
        self._journal = journal

    def of_session(self, session: Session) -> Totals:
        totals = Totals()
        for page in self._pages(0.0, session.user, session.client_session_id):
            for part in page:
                if part.agent == session.agent:
                    totals.add(part)
        return totals

    async def visible_to(self, token: Token | None, since: float) -> AsyncIterator[Usage]:
        """Partial sums for the token's user and agents. None stands for this machine's owner."""
        for page in self._pages(since, token.user if token else "", ""):
            for part in page:
                if token is None or token.may_use(part.agent):
                    yield part
            await asyncio.sleep(0)

    def _pages(self, since: float, user: str, session: str) -> Iterator[list[Usage]]:
        if self._journal.unfolded.step.usage:
            with suppress(Unwritable):  # on a full disk, the last moments are left out
                self._journal.fold()
        return self._journal.usage_pages(since, user, session)
