"""Slow work, on threads that never hold up the program's exit."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from actp.errors import ActpError
from actp.system.threads import in_thread

T = TypeVar("T")


class Lookups:
    """Answers that are slow to get. An old one is given while a new one is fetched."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, tuple[float, Future[Any], Future[Any]]] = {}

    def get(self, key: Hashable, work: Callable[[], T], fresh_seconds: float) -> Future[T]:
        with self._lock:
            if key in self._known:
                asked_at, shown, latest = self._known[key]
                shown = latest if latest.done() else shown
                if latest.done() and time.monotonic() - asked_at > fresh_seconds:
                    asked_at, latest = time.monotonic(), in_thread(work)
            else:
                asked_at, shown = time.monotonic(), in_thread(work)
                latest = shown
            self._known[key] = asked_at, shown, latest
        return shown

    def forget(self, key: Hashable) -> None:
        self._known.pop(key, None)


@dataclass
class Job:
    """An installation, as the page shows it."""

    running: bool = True
    note: str = "starting"
    fraction: float | None = None
    error: str = ""


class Jobs(dict[str, Job]):
    def start(self, name: str, work: Callable[[Job], object]) -> None:
        """Does nothing if a job of that name is running."""
        if name in self and self[name].running:
            return
        self[name] = job = Job()

        def ended(outcome: Future[object]) -> None:
            job.error, job.running = str(outcome.exception() or ""), False

        in_thread(lambda: work(job)).add_done_callback(ended)


def outcome(lookup: Future[T], patience_seconds: float) -> tuple[T | None, str]:
    """The answer or the error; neither if it takes longer."""
    if not wait([lookup], patience_seconds).done:
        return None, ""
    try:
        return lookup.result(), ""
    except ActpError as error:
        return None, str(error)
