"""Counts things that may happen only so often, such as lines in a log. It reads no clock."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Allowance(Generic[K]):
    """Allows `most` for each key in a period of `seconds`. All keys share the periods."""

    def __init__(self, most: int, seconds: float) -> None:
        self.most = most
        self._seconds = seconds
        self._began = 0.0
        self._counts: Counter[K] = Counter()

    def count(self, key: K, now: float) -> int:
        """Counts one more, and returns the period's total for this key."""
        if not 0 <= now - self._began < self._seconds:
            self._began = now
            self._counts.clear()
        self._counts[key] += 1
        return self._counts[key]

    def allows(self, key: K, now: float) -> bool:
        return self.count(key, now) <= self.most

    def take_back(self, key: K) -> None:
        """Undoes the latest count for this key."""
        self._counts[key] -= 1
