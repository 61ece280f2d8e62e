"""What a run may wait for before its process starts: an install, and its client's credentials.

A link's port takes part if it is a `StartupPort`.
"""

import asyncio
import logging
import threading
import time

from actp.agents import install
from actp.config.catalog import credential_names
from actp.config.schema import Agent
from actp.core.records import Link, Run
from actp.errors import ActpError
from actp.server.hub import Hub
from actp.server.startup_port import StartupPort

log = logging.getLogger(__name__)

ANSWER_SECONDS = 10.0  # for one client to answer
RETURN_SECONDS = 30.0  # for a client that has the credentials to reconnect
ASK_AGAIN_SECONDS = 0.2
MAX_CREDENTIAL_CHARACTERS = 16 << 10


class Installs:
    """One install for each runtime, however many runs wait for it."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._running: dict[str, asyncio.Task[str]] = {}
        self._waiting: dict[int, tuple[str, Run]] = {}
        self._latest: dict[str, str] = {}

    async def wait_for(self, run: Run, name: str, env: dict[str, str]) -> None:
        """Raises ActpError. The install goes on if the run is stopped meanwhile."""
        task = self._start(name, env)
        self._waiting[run.id] = name, run
        self._tell(run, self._latest.get(name, ""))
        try:
            while run.state == "starting" and not task.done():
                await asyncio.wait([task], timeout=ASK_AGAIN_SECONDS)
        finally:
            del self._waiting[run.id]
        if not task.done():
            raise ActpError("it was still being installed")
        if failure := task.result():
            raise ActpError(failure)

    async def finish(self, name: str, env: dict[str, str]) -> None:
        """The same, for a caller that has no run."""
        if failure := await asyncio.shield(self._start(name, env)):
            raise ActpError(failure)

    def _start(self, name: str, env: dict[str, str]) -> asyncio.Task[str]:
        if name not in self._running:
            self._running[name] = asyncio.create_task(self._install(name, env))
        return self._running[name]

    async def _install(self, name: str, env: dict[str, str]) -> str:
        """Returns why it failed, or "". A failure is logged, since no run may be waiting."""
        loop = asyncio.get_running_loop()
        cancelled = threading.Event()

        def progress(words: str) -> None:
            loop.call_soon_threadsafe(self._report, name, words)

        try:
            await asyncio.to_thread(install.install, name, env, progress, cancelled.is_set)
        except ActpError as error:
            log.error("%s", error)
            return str(error)
        finally:
            cancelled.set()
            del self._running[name]
            self._latest.pop(name, None)
        return ""

    def _report(self, name: str, words: str) -> None:
        log.info("%s", words)
        self._latest[name] = words
        for wanted, run in self._waiting.values():
            if wanted == name:
                self._tell(run, words)

    def _tell(self, run: Run, words: str) -> None:
        port = self._hub.ports.get(run.link)
        if words and isinstance(port, StartupPort):
            port.say(f"{self._hub.board.rules.host}: {words}")


async def gather_credentials(hub: Hub, run: Run, agent: Agent) -> dict[str, str]:
    """The variables that clients give this run. Raises ActpError if one that it needs is lacking.

    It never starts on the server's own account in place of the client's.
    """
    names = list(credential_names(agent))
    needed = set(run.credentials).intersection(names)
    deadline = time.monotonic() + RETURN_SECONDS
    while run.link and names:
        links = _who_may_answer(hub, run, needed)
        for link in links:
            values = await _ask(hub, link, names)
            if needed <= values.keys():
                return values
        may_return = any(needed <= set(link.offers) for link in links)
        if not may_return or run.state != "starting" or time.monotonic() > deadline:
            break
        await asyncio.sleep(ASK_AGAIN_SECONDS)
    if needed:
        flags = " ".join(f"--offer-env {name}" for name in sorted(needed))
        raise ActpError(
            f"this session runs on its client's {' and '.join(sorted(needed))}, which actp does "
            f"not keep, and no client that watches it can answer. Connect with `{flags}`."
        )
    return {}


def _who_may_answer(hub: Hub, run: Run, needed: set[str]) -> list[Link]:
    """The run's own link, then the watchers of the sessions that wait for the run."""
    board = hub.board
    ids = [run.link]
    if needed:
        for held in board.held_for(run.id):
            if session := board.sessions.get(held.session):
                ids += session.watchers
    links = (board.links.get(id) for id in dict.fromkeys(ids))
    return [link for link in links if link and link.user == run.user and link.state != "left"]


async def _ask(hub: Hub, link: Link, names: list[str]) -> dict[str, str]:
    port = hub.ports.get(link.id)
    if not isinstance(port, StartupPort):
        return {}
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            values = await port.credentials(names)
    except TimeoutError:
        return {}
    given = {name: values[name] for name in names if name in values}
    for name, value in given.items():
        if not fits_an_environment(value):
            limit = f"{MAX_CREDENTIAL_CHARACTERS:,} characters"
            raise ActpError(f"the client's {name} must be text of at most {limit}, with no NUL")
    return given


def fits_an_environment(value: object) -> bool:
    """Whether `value` can be a variable: short, valid text with no NUL."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_CREDENTIAL_CHARACTERS:
        return False
    return "\0" not in value and value.encode(errors="replace").decode() == value
