"""When a connection counts as dead. Every kind of connection uses this rule, with its own limits.

No I/O and no clock: the owner reports each sign of life, and checks at intervals.
"""

from enum import Enum

from actp.wire.connection import LinkProtocol

NEVER = float("inf")

LINK_SILENCE_SECONDS = 25.0  # over twice the longest time between a link's heartbeats
LINK_PING_AFTER_SECONDS = 3.5  # applies only while a reply is awaited
LINK_PONG_SECONDS = 4.5


class Verdict(Enum):
    ALIVE = "alive"
    PING = "ping"  # alive, but the owner should send a ping now
    DEAD = "dead"


class Liveness:
    """Dead after `silence` seconds with no sign of life, or `pong` seconds after a ping.

    One ping is asked for after `ping_after` seconds of silence. Any sign of life answers it.
    """

    def __init__(
        self, now: float, *, silence: float, ping_after: float = NEVER, pong: float = NEVER
    ) -> None:
        self._silence = silence
        self._ping_after = ping_after
        self._pong = pong
        self._heard_at = now
        self._pinged_at: float | None = None

    def heard(self, at: float) -> None:
        """Records a sign of life. Call it too while the silence is ours, as when not reading."""
        self._heard_at = max(self._heard_at, at)
        if self._pinged_at is not None and at >= self._pinged_at:
            self._pinged_at = None

    def check(self, now: float, *, may_ping: bool = True, pong_may_lag: bool = False) -> Verdict:
        silent_seconds = now - self._heard_at
        if silent_seconds >= self._silence:
            return Verdict.DEAD
        if self._pinged_at is not None:
            overdue = now - self._pinged_at >= self._pong and not pong_may_lag
            return Verdict.DEAD if overdue else Verdict.ALIVE
        if may_ping and silent_seconds >= self._ping_after:
            self._pinged_at = now
            return Verdict.PING
        return Verdict.ALIVE


class LinkLiveness(Liveness):
    """For either end of a link's socket."""

    def __init__(self, protocol: LinkProtocol, now: float) -> None:
        super().__init__(
            now,
            silence=LINK_SILENCE_SECONDS,
            ping_after=LINK_PING_AFTER_SECONDS,
            pong=LINK_PONG_SECONDS,
        )
        self._protocol = protocol

    def tick(self, now: float, *, awaiting_reply: bool = False) -> bool:
        """Queues the heartbeat or ping that is due. Returns False if the socket is dead."""
        protocol = self._protocol
        protocol.queue_heartbeat(now)
        verdict = self.check(now, may_ping=awaiting_reply, pong_may_lag=protocol.pong_may_lag)
        if verdict is Verdict.PING:
            protocol.queue_control("ping")
        return verdict is not Verdict.DEAD
