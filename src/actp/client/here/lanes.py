"""Holds a session's messages back, in order, while its files travel. Other sessions' pass."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

MAX_HELD_BYTES = 256 << 20  # in each direction


@dataclass(eq=False)
class Held:
    batch: list[bytes]
    prepare: Callable[[], object] | None = None  # blocks, may change `batch`, and does not raise
    request: bytes = b""  # the key of its id
    is_prompt: bool = False
    withdrawn: bool = False
    size: int = 0


class Lanes:
    """`emit` gets whole lines, one call at a time. A lane has a thread while it holds any."""

    def __init__(self, emit: Callable[[list[bytes]], None]) -> None:
        self._emit = emit
        self._lanes: dict[str, deque[Held]] = {}
        self._held_bytes = 0
        self.lock = threading.Condition(threading.RLock())

    @property
    def is_full(self) -> bool:
        return self._held_bytes > MAX_HELD_BYTES

    def add(self, lane: str, held: Held) -> None:
        with self.lock:
            if lane not in self._lanes and held.prepare is None:
                self._emit(held.batch)
                return
            if lane not in self._lanes:
                self._lanes[lane] = deque()
                threading.Thread(target=self._run, args=(lane,), daemon=True).start()
            self._lanes[lane].append(held)
            held.size = sum(map(len, held.batch))
            self._held_bytes += held.size

    def withdraw(self, matches: Callable[[str, Held], bool]) -> list[Held]:
        """Those that match are never passed on."""
        with self.lock:
            found = [
                held
                for lane, waiting in self._lanes.items()
                for held in waiting
                if not held.withdrawn and matches(lane, held)
            ]
            for held in found:
                held.withdrawn = True
            self.lock.notify_all()
            return found

    def pass_all(self) -> None:
        """Emits all held lines in order, without waiting for their files."""
        with self.lock:
            for waiting in self._lanes.values():
                for held in waiting:
                    if not held.withdrawn:
                        self._emit(held.batch)
                    self._held_bytes -= held.size
                busy = waiting[0]
                busy.withdrawn = True
                busy.size = 0
                waiting.clear()
                waiting.append(busy)

    def _all_passed(self) -> bool:
        return all(held.withdrawn for waiting in self._lanes.values() for held in waiting)

    def wait_until_empty(self, timeout: float) -> None:
        if self.lock.acquire(timeout=timeout):
            try:
                self.lock.wait_for(self._all_passed, timeout)
            finally:
                self.lock.release()

    def _run(self, lane: str) -> None:
        with self.lock:
            waiting = self._lanes[lane]
        while True:
            with self.lock:
                held = waiting[0]
            if held.prepare and not held.withdrawn:
                held.prepare()
            with self.lock:
                if not held.withdrawn:
                    self._emit(held.batch)
                waiting.popleft()
                self._held_bytes -= held.size
                self.lock.notify_all()
                if not waiting:
                    del self._lanes[lane]
                    return
