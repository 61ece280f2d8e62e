"""How long to wait before trying again. No I/O and no clock."""

import os


def random_fraction() -> float:
    """From 0 up to 1. The `random` module is too slow to import for the bridge's start."""
    return os.urandom(1)[0] / 256


class Backoff:
    """Pauses for a `share` of the time that the failure has lasted, within bounds.

    A blip is therefore retried at once, and an outage ever more slowly. A share of 1 doubles the
    pause with each attempt.
    """

    def __init__(self, *, shortest: float, longest: float, share: float) -> None:
        self.shortest = shortest
        self._longest = longest
        self._share = share

    def pause(self, failing_seconds: float, jitter: float | None = None) -> float:
        """Seconds to wait. `jitter`, from 0 to 1 and random by default, takes off up to half, so
        that a server's clients do not all come back at the same moment."""
        if jitter is None:
            jitter = random_fraction()
        extra = min(failing_seconds * self._share, self._longest - self.shortest)
        return self.shortest + extra * (1 - jitter / 2)


REDIAL = Backoff(shortest=0.05, longest=5.0, share=1 / 15)  # for a connection that someone awaits
RESTART = Backoff(shortest=1.0, longest=60.0, share=1.0)  # for a program or service that failed
