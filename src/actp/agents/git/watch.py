"""What is done about Git when a sandbox starts, before a prompt, and after a turn.

All of it blocks. Each run has a record on disk, so the next server can finish after a crash.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from actp.agents.git import private
from actp.agents.git.disarm import SET_ASIDE, Area, set_aside
from actp.agents.guarded import Found
from actp.config.writing import make_private_folder
from actp.errors import ActpError
from actp.system.bubblewrap import View
from actp.system.links import inside

log = logging.getLogger(__name__)

RECORDS = "sandboxes"  # under the state folder


@dataclass
class Record:
    user: str
    area: Area
    accepted: set[str]  # the hazards that were there before any running sandbox
    absent: list[str]  # where the owner's settings would have Git look for hooks or settings


def record_path(state_dir: str, run: str) -> str:
    return os.path.join(state_dir, RECORDS, run)


def begin(path: str, view: View, user: str, found: Found, untrusted: list[str]) -> None:
    """Covers the repositories in `view`, and writes the record. Raises OSError or ActpError."""
    covered = [(git, os.lstat(git).st_ino) for git in sorted(set(found.repositories))]
    for git, inode in covered:
        view.covers += private.PrivateDirectory(user, git, inode).covers()
        view.owners_git = private.mount_points(user)
    area = Area(view.write, covered, untrusted)
    make_private_folder(os.path.dirname(path))
    others = list(filter(None, map(_load, Path(path).parent.iterdir())))
    accepted = {
        str(hazard)
        for hazard in area.hazards()
        if all(
            str(hazard) in other.accepted
            for other in others
            if any(inside(hazard.path, folder) for folder in other.area.folders)
        )
    }
    absent = {*found.absent, *(each for other in others for each in other.absent)}
    ours = [each for each in absent if any(inside(each, folder) for folder in view.write)]
    Path(path).write_text(json.dumps(asdict(Record(user, area, accepted, ours)), default=list))


def before_prompt(path: str) -> None:
    """Gives the agent the owner's commits and staging."""
    if record := _load(path):
        _synchronize(record)


def after_turn(path: str) -> None:
    """Disarms what the agent left, and gives the owner its commits and staging."""
    if not (record := _load(path)):
        return
    hazards = record.area.hazards()
    for file in {hazard.path for hazard in hazards if str(hazard) not in record.accepted}:
        with _setting_aside(file):
            record.area.disarm(file, record.accepted)
    for file in filter(os.path.lexists, record.absent):
        with _setting_aside(file):
            set_aside(file)
    _synchronize(record)


def end(path: str) -> None:
    after_turn(path)
    with suppress(FileNotFoundError):
        os.unlink(path)


@contextmanager
def _setting_aside(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.error("Git could run %r, which a sandbox may have written: %s", file, error)
    else:
        log.warning("a sandbox may have written %r, so it now ends in %s*", file, SET_ASIDE)


def _synchronize(record: Record) -> None:
    for git, inode in record.area.covered:
        try:
            private.PrivateDirectory(record.user, git, inode).synchronize()
        except (OSError, ActpError) as error:
            log.warning("commits of a sandbox in %r wait for its next turn: %s", git, error)


def _load(path: str | Path) -> Record | None:
    """None for a run that an earlier version started, or that a crash kept from starting."""
    try:
        return msgspec.convert(json.loads(Path(path).read_bytes()), Record)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None
