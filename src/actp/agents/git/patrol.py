"""Disarms what running sandboxes arm, as it appears.

A workspace is walked again only once inotify tells of a new name that matters. The few folders in
which a file's content matters are read on a timer, since a write through a memory map sends no
event. Where folders cannot be watched, the timer walks them all.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from actp.agents.git import watch
from actp.agents.git.disarm import Hazard, Place
from actp.agents.listing import NOTABLE
from actp.allowance import Allowance
from actp.system.inotify import Arrival, Inotify
from actp.system.links import inside

TICK_SECONDS = 0.25  # between two readings, at least
GATHER_SECONDS = 0.02  # between two polls, so that a burst of events is read at once
BUSY_PAUSE = 5  # after a look, as a multiple of its processor time, while names appear
RESTING_PAUSE = 100  # and while none does
SETTLE_SECONDS = 1.0  # for an installer to finish with a file of an agent's settings
REPEAT_SECONDS = 60  # in which armings of one thing are counted
# Honest tools put some things back: a checkout its `.claude`, and Git LFS or husky their hooks.
TOLERATED_ARMINGS = 10


@dataclass
class _Scan:
    """What is known of the folders of the sandboxes that have the same record."""

    record: watch.Record
    places: list[Place] = field(default_factory=list)  # where a file's content matters
    in_git: set[str] = field(default_factory=set)  # the folders in Git directories
    is_stale: bool = True
    is_watched: bool = False
    looked_at: float = 0.0
    cost: float = 0.0  # of the last look, in seconds of processor time
    resting_cost: float = 0.0  # of the last one that the timer asked for
    first_seen: dict[str, float] = field(default_factory=dict)  # files of agents' settings

    def due(self) -> float:
        if self.is_stale:
            return self.looked_at + self.cost * BUSY_PAUSE
        return self.looked_at + max(TICK_SECONDS, self.resting_cost * RESTING_PAUSE)

    def is_changed_by(self, arrival: Arrival) -> bool:
        if not arrival.folder:
            return True
        matters = arrival.is_folder or arrival.name.lower() in NOTABLE
        if not matters and arrival.folder not in self.in_git:
            return False
        return any(inside(arrival.folder, top) for top in self.record.area.folders)


class Patrol:
    """For the sandboxes that have a record in `records`. Use it from one thread at a time."""

    def __init__(self, records: str) -> None:
        self._folder = records
        self._records: dict[str, watch.Record] = {}  # by the name of the run
        self._scans: list[_Scan] = []
        self._inotify = Inotify()
        self._armings: Allowance[tuple[str, str]] = Allowance(TOLERATED_ARMINGS, REPEAT_SECONDS)

    def close(self) -> None:
        self._inotify.close()

    def poll(self) -> dict[str, list[str]]:
        """Blocks for a moment. Returns each file that was armed too often, with the names of the
        runs that can write it."""
        time.sleep(GATHER_SECONDS)
        self._read_records()
        wait = min([TICK_SECONDS, *(scan.due() - time.monotonic() for scan in self._scans)])
        for arrival in self._inotify.read(max(wait, 0)):
            for scan in self._scans:
                scan.is_stale = scan.is_stale or scan.is_changed_by(arrival)
        due = [scan for scan in self._scans if scan.due() <= time.monotonic()]
        return {file: self._writers_of(file) for scan in due for file in self._look(scan)}

    def _writers_of(self, file: str) -> list[str]:
        return [name for name, record in self._records.items() if record.can_write(file)]

    def _read_records(self) -> None:
        names: list[str] = []
        with suppress(FileNotFoundError):
            names = os.listdir(self._folder)
        if self._records.keys() == set(names):
            return
        found = {name: watch.load(os.path.join(self._folder, name)) for name in names}
        self._records = {name: record for name, record in found.items() if record}
        records = list(self._records.values())
        self._scans = [scan for scan in self._scans if scan.record in records]
        if not self._scans:  # gives its watches back
            self._inotify.close()
            self._inotify = Inotify()
        for record in records:
            if all(scan.record != record for scan in self._scans):
                self._scans.append(_Scan(record))

    def _look(self, scan: _Scan) -> list[str]:
        started = time.thread_time()
        area = scan.record.area
        walks = scan.is_stale or not scan.is_watched
        hazards = area.hazards(self._walk(scan) if walks else scan.places)
        new = [hazard for hazard in hazards if str(hazard) not in scan.record.accepted]
        to_disarm = list(self._due_for_disarming(scan, new))
        for file in {hazard.path for hazard in to_disarm}:
            waiting = {str(each) for each in new if each.path == file and each.may_wait}
            watch.disarm(area, file, scan.record.accepted | waiting)
        scan.looked_at = time.monotonic()
        scan.cost = time.thread_time() - started
        if not walks or not scan.is_watched:
            scan.resting_cost = scan.cost
        distinct = {(hazard.path, hazard.setting): hazard for hazard in to_disarm}
        return [hazard.path for hazard in distinct.values() if self._is_repeated(hazard)]

    def _walk(self, scan: _Scan) -> list[Place]:
        def add_watch(folder: str) -> None:
            if not self._inotify.watch(folder) and os.path.lexists(folder):
                scan.is_watched = False

        scan.is_stale = False
        scan.is_watched = True
        places = list(scan.record.area.places(add_watch))
        scan.places = [place for place in places if place.content_matters()]
        scan.in_git = {place.folder for place in places if place.git}
        return places

    def _due_for_disarming(self, scan: _Scan, hazards: list[Hazard]) -> Iterator[Hazard]:
        now = time.monotonic()
        earlier = scan.first_seen
        scan.first_seen = {}
        for hazard in hazards:
            since = earlier.get(hazard.path, now)
            if hazard.is_for_agents and now - since < SETTLE_SECONDS:
                scan.first_seen[hazard.path] = since
            elif not hazard.may_wait:
                yield hazard

    def _is_repeated(self, hazard: Hazard) -> bool:
        count = self._armings.count((hazard.path, hazard.setting), time.monotonic())
        return count > (1 if hazard.runs_unasked else TOLERATED_ARMINGS)
