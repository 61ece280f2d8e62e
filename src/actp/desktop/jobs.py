"""Slow work, on threads that never hold up the program's exit."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from actp.errors import ActpError
from actp.system.threads import in_thread

T = TypeVar("T")


class Poll(Generic[T]):
    """A call that may hang. Callers share the one under way, and none waits past its patience."""

    def __init__(self, work: Callable[[], T], patience_seconds: float) -> None:
        self._work = work
        self._patience_seconds = patience_seconds
        self._lock = threading.Lock()
        self._call: Future[T] | None = None
        self._deadline = 0.0

    def result(self) -> T:
        """Raises TimeoutError, or what the call raises."""
        with self._lock:
            if self._call is None or self._call.done():
                self._call = in_thread(self._work)
                self._deadline = time.monotonic() + self._patience_seconds
            call = self._call
            seconds_left = max(0.0, self._deadline - time.monotonic())
        return call.result(seconds_left)


@dataclass
class _Lookup:
    started_at: float
    shown: Future[Any]  # the last that finished, or else the first
    latest: Future[Any]


class Lookups:
    """A cache of slow calls. A stale result is returned while a new one is fetched."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, _Lookup] = {}

    def get(self, key: Hashable, work: Callable[[], T], fresh_seconds: float) -> Future[T]:
        with self._lock:
            now = time.monotonic()
            lookup = self._known.get(key)
            if lookup is None:
                first = in_thread(work)
                lookup = _Lookup(now, shown=first, latest=first)
                self._known[key] = lookup
            elif lookup.latest.done():
                lookup.shown = lookup.latest
                if now - lookup.started_at > fresh_seconds:
                    lookup.started_at = now
                    lookup.latest = in_thread(work)
            return lookup.shown

    def forget(self, key: Hashable) -> None:
        self._known.pop(key, None)


@dataclass
class Job:
    """An installation, here or on another machine, as the page shows it."""

    running: bool = True
    note: str = "starting"
    fraction: float | None = None
    error: str = ""
    warnings: Sequence[str] = ()
    given: Mapping[str, str] = field(default_factory=dict)  # its form's fields, for another try

    def report(self, note: str) -> None:
        self.note = note


class Jobs(dict[str, Job]):
    def start(self, name: str, work: Callable[[Job], object]) -> None:
        """Does nothing if a job of that name is running."""
        if name in self and self[name].running:
            return
        job = Job()
        self[name] = job

        def ended(outcome: Future[object]) -> None:
            job.error = str(outcome.exception() or "")
            job.running = False

        in_thread(lambda: work(job)).add_done_callback(ended)


def outcome(lookup: Future[T], timeout_seconds: float) -> tuple[T | None, str]:
    """The result and the error message. Both are empty if the timeout passes first."""
    if not wait([lookup], timeout_seconds).done:
        return None, ""
    try:
        return lookup.result(), ""
    except ActpError as error:
        return None, str(error)
