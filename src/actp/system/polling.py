"""`poll()`, also where the system has only select().

select() fails on a descriptor over 1,023, which a bot with many links can reach, and `selectors`
costs a tenth of all that the bridge does with a short message.
"""

import select

READ = 1  # POLLIN
WRITE = 4  # POLLOUT


class Select:
    """As much of `select.poll` as the bridge uses."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, descriptor: int, events: int) -> None:
        self._events[descriptor] = events

    def poll(self) -> list[tuple[int, int]]:
        reading = [descriptor for descriptor, events in self._events.items() if events & READ]
        writing = [descriptor for descriptor, events in self._events.items() if events & WRITE]
        readable, writable, _ = select.select(reading, writing, [])
        return [(each, READ) for each in readable] + [(each, WRITE) for each in writable]


poll: type[Select] = getattr(select, "poll", Select)
