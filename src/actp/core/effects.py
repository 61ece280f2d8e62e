"""What a step asks for: additions to the journal, and commands that follow its commit."""

from dataclasses import dataclass
from typing import ClassVar

from msgspec import Struct

from actp.core.records import Link, Run

# What a step adds to the journal


class Output(Struct, tag=0, array_like=True, gc=False):
    channels: tuple[int, ...]
    lines: list[bytes]
    transcript: int = 0  # the session whose transcript also gets them
    mark: bool = False

    def goes_with(self, other: "Output") -> bool:
        same_place = self.transcript == other.transcript and self.channels == other.channels
        return same_place and self.mark == other.mark


class Replay(Struct, tag=1, array_like=True):
    session: int
    link: int
    marks: bool
    count: int = 0  # its lines and bytes, once the journal has queued it
    size: int = 0

    @property
    def channels(self) -> tuple[int, ...]:
        return (self.link,)


class Erase(Struct, tag=2, array_like=True):
    session: int
    channels: ClassVar[tuple[int, ...]] = ()


# Commands, carried out after their step's commit


@dataclass(slots=True)
class StartRun:
    run: Run


@dataclass(slots=True)
class StopRun:
    run: Run


@dataclass(slots=True)
class CloseLink:
    link: Link
    code: str
    message: str


@dataclass(slots=True)
class LookUpFolders:
    """Answered with `lifecycle.folders_found`."""

    waiter: int  # the held message or the request that needs them
    paths: list[str]


@dataclass(slots=True)
class InspectRun:
    """Asks what commands it has left running. Answered with `idling.inspected`."""

    run: Run


Command = StartRun | StopRun | CloseLink | LookUpFolders | InspectRun
