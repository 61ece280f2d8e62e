"""Times the work on sandboxes' Git directories: before a prompt, after a turn and at the end."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from actp.agents.git import watch
from actp.core.records import Run

log = logging.getLogger(__name__)


class SandboxGit:
    """Its methods do not raise."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by user

    async def before_prompt(self, run: Run) -> None:
        await self._do(watch.before_prompt, run.name, run.user)

    async def after_turn(self, run: Run) -> None:
        await self._do(watch.after_turn, run.name, run.user)

    async def end(self, run: Run) -> None:
        await self._do(watch.end, run.name, run.user)

    def forgotten(self, known: Collection[str]) -> set[str]:
        """The names of the runs that have a record, and are not `known`."""
        with suppress(FileNotFoundError):
            return set(os.listdir(watch.record_path(self._state_dir, ""))).difference(known)
        return set()

    async def end_forgotten(self, name: str) -> None:
        await self._do(watch.end, name, "")

    async def _do(self, work: Callable[[str], None], name: str, user: str) -> None:
        async with self._locks[user]:
            try:
                await asyncio.to_thread(work, watch.record_path(self._state_dir, name))
            except Exception:
                log.exception("could not look after the Git directories of a sandbox")
