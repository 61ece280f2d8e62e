"""How much may be on its way on one socket.

What has been written cannot be overtaken, whether it waits in the kernel, a proxy or a modem. So a
sender writes only what the path carries in a round trip and a little more, and keeps the rest where
an urgent message can still pass it. Receipts from the other end measure the path. No I/O, no clock.
"""

import math
from collections import deque

QUEUE_SECONDS = 0.2  # how long a new frame should wait behind earlier ones
RECEIPT_AFTER_BYTES = 8 << 10
MIN_WINDOW_BYTES = 2 * RECEIPT_AFTER_BYTES
FIRST_WINDOW_BYTES = 64 << 10  # half a second at 1 Mbit/s
MAX_WINDOW_BYTES = 8 << 20
MAX_GROWTH = 4  # in one round trip, since a short burst can pass faster than a long one
PIECES_PER_WINDOW = 8
MIN_PIECE_BYTES = RECEIPT_AFTER_BYTES
MAX_PIECE_BYTES = 256 << 10
NEAR_SECONDS = 0.02  # a round trip on a local network is shorter
LOCAL_SECONDS = 0.003  # only a cable is this short, and its bytes cost nothing
FAST_WINDOW_BYTES = 2 << 20  # a path that holds this much is about as fast as compression
SHORTEST_SECONDS = 1e-6  # for a clock that did not move


class Pacer:
    def __init__(self) -> None:
        self.window = FIRST_WINDOW_BYTES
        self.room = self.window  # sending pauses while this is not above 0
        self.piece_bytes = _piece_size(self.window)
        self._sent = 0
        self._received = 0
        self._round_trip = math.inf  # the shortest seen
        # For each frame on its way: the total up to its end, when it left, and what was in flight.
        self._flight: deque[tuple[int, float, int]] = deque()

    @property
    def is_slow(self) -> bool:
        """Whether it is known that even an image is worth compressing."""
        return NEAR_SECONDS < self._round_trip < math.inf and self.window < FAST_WINDOW_BYTES

    @property
    def has_room_to_spare(self) -> bool:
        """Whether the path is local, and waits for us. Compressing would then only add time."""
        return self._round_trip < LOCAL_SECONDS and self.room > self.window // 2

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
        # The first receipt is sent at once, which times the path while it is still empty. Later
        # ones for so little have waited for a timer.
        if end - self._received >= RECEIPT_AFTER_BYTES or not self._received:
            self._measure(in_flight, max(now - sent_at, SHORTEST_SECONDS))
        self._received = end
        self.room = self.window - (self._sent - end)

    def _measure(self, size: int, seconds: float) -> None:
        """The path carried `size` bytes in `seconds`, so it is at least that fast."""
        self._round_trip = min(self._round_trip, seconds)
        wanted_seconds = self._round_trip + QUEUE_SECONDS
        fitting = int(size * min(wanted_seconds / seconds, MAX_GROWTH))
        if seconds > wanted_seconds:
            self.window = max(fitting, MIN_WINDOW_BYTES)
        else:
            self.window = min(max(fitting, self.window), MAX_WINDOW_BYTES)
        self.piece_bytes = _piece_size(self.window)


def _piece_size(window: int) -> int:
    return min(max(window // PIECES_PER_WINDOW, MIN_PIECE_BYTES), MAX_PIECE_BYTES)
