"""How much may be on its way on one socket.

What has been written cannot be overtaken, whether it waits in the kernel, a proxy or a modem. So a
sender writes only what the path carries in a round trip and a little more, and keeps the rest where
an urgent message can still pass it. Receipts from the other end measure the path. No I/O, no clock.
"""

from collections import deque

QUEUE_SECONDS = 0.25  # how long a new frame should wait behind earlier ones
RECEIPT_AFTER_BYTES = 8 << 10
MIN_WINDOW_BYTES = 2 * RECEIPT_AFTER_BYTES
FIRST_WINDOW_BYTES = 128 << 10  # a second at 1 Mbit/s
MAX_WINDOW_BYTES = 8 << 20
MAX_GROWTH = 4  # in one round trip, since a short burst can pass faster than a long one
PIECES_PER_WINDOW = 8
MIN_PIECE_BYTES = RECEIPT_AFTER_BYTES
MAX_PIECE_BYTES = 256 << 10
SHORTEST_SECONDS = 1e-6  # for a clock that did not move


class Pacer:
    def __init__(self) -> None:
        self.window = FIRST_WINDOW_BYTES
        self.room = self.window  # sending pauses while this is not above 0
        self.is_slow = False  # whether the path has ever been what held the sender back
        self._sent = 0
        self._received = 0
        self._round_trip = float("inf")  # the shortest seen
        # For each frame on its way: the total up to its end, when it left, and what was in flight.
        self._flight: deque[tuple[int, float, int]] = deque()

    @property
    def piece_bytes(self) -> int:
        return min(max(self.window // PIECES_PER_WINDOW, MIN_PIECE_BYTES), MAX_PIECE_BYTES)

    def sent(self, size: int, now: float) -> None:
        self._sent += size
        self.room -= size
        self._flight.append((self._sent, now, self._sent - self._received))

    def receipt(self, total: int, now: float) -> None:
        """The other end has read `total` bytes."""
        newest = None
        while self._flight and self._flight[0][0] <= total:
            newest = self._flight.popleft()
        if newest is None:
            return
        end, sent_at, in_flight = newest
        if end - self._received >= RECEIPT_AFTER_BYTES:  # a receipt for less waited for a timer
            self._measure(in_flight, max(now - sent_at, SHORTEST_SECONDS))
        self._received = end
        self.room = self.window - (self._sent - end)

    def _measure(self, size: int, seconds: float) -> None:
        """The path carried `size` bytes in `seconds`, so it is at least that fast."""
        self._round_trip = min(self._round_trip, seconds)
        wanted_seconds = self._round_trip + QUEUE_SECONDS
        fitting = int(size * min(wanted_seconds / seconds, MAX_GROWTH))
        if seconds > wanted_seconds:
            self.is_slow = True
            self.window = max(fitting, MIN_WINDOW_BYTES)
        else:
            self.window = min(max(fitting, self.window), MAX_WINDOW_BYTES)
