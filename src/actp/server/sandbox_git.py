"""Times the work on sandboxes' Git directories: around each turn, meanwhile, and at the end."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import closing, suppress

from actp.agents.git import watch
from actp.agents.git.patrol import Patrol
from actp.core.records import Run
from actp.system.threads import in_thread

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


class Patrolling:
    """Runs the patrol on a thread, from the first sandbox on."""

    def __init__(self, state_dir: str, armed_again: Callable[[str, list[str]], None]) -> None:
        """`armed_again` gets a file, and the names of the runs that can write it."""
        self._armed_again = armed_again
        self._records = watch.record_path(state_dir, "")
        self._loop = asyncio.get_running_loop()
        self._started = False
        self._stopped = threading.Event()

    def start(self) -> None:
        if sys.platform == "linux" and not self._started:
            self._started = True
            in_thread(self._patrol)

    def stop(self) -> None:
        self._stopped.set()

    def _patrol(self) -> None:
        with closing(Patrol(self._records)) as patrol:
            while not self._stopped.is_set():
                try:
                    for file, names in patrol.poll().items():
                        self._loop.call_soon_threadsafe(self._armed_again, file, names)
                except Exception:
                    log.exception("could not look through the workspaces of sandboxes")
                    time.sleep(RETRY_SECONDS)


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
