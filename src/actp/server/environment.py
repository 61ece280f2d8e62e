"""The environment that agents start from, read again when the user's profile changes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from actp.agents.launch import base_environment
from actp.config.settings import ServerSettings
from actp.system import profiles

Variables = dict[str, str]


@dataclass
class _Reading:
    variables: Variables
    watched: list[str]
    stamps: profiles.Stamps
    stale: bool = False


class Environment:
    """`on_change` is called when a reading differs from the last, before anyone gets it."""

    def __init__(
        self, settings: Callable[[], ServerSettings], on_change: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._on_change = on_change
        self._latest: _Reading | None = None
        self._task: asyncio.Task[_Reading] | None = None

    def read_again(self) -> None:
        """Starts a reading in the background."""
        self._task = asyncio.create_task(self._read())

    def mark_stale(self) -> None:
        """Read again at the next use: a key may come from a place that is not watched."""
        if self._latest and self._latest.watched:
            self._latest.stale = True

    async def profile_changed(self) -> bool:
        """Looks at the files, and runs none of them."""
        latest = self._latest
        if latest is None or not latest.watched:
            return False
        return await asyncio.to_thread(profiles.stamps, latest.watched) != latest.stamps

    async def current(self) -> Variables:
        task = self._task
        if task is None:
            self.read_again()
        elif task.done():
            is_stale = task.result().stale or await self.profile_changed()
            if is_stale and self._task is task:  # callers that come together share one reading
                self.read_again()
        assert self._task
        return (await asyncio.shield(self._task)).variables

    async def _read(self) -> _Reading:
        reading = await asyncio.to_thread(_take_reading, self._settings())
        if self._task is asyncio.current_task():
            earlier = self._latest
            self._latest = reading
            if earlier and earlier.variables != reading.variables:
                self._on_change()
        return reading


def _take_reading(settings: ServerSettings) -> _Reading:
    variables = base_environment(settings)
    # Stamped afterwards, since some profiles rewrite a file that they read.
    watched = profiles.patterns(variables) if settings.shell_env else []
    return _Reading(variables, watched, profiles.stamps(watched))
