"""What is done about Git when a sandbox starts, before a prompt, and after a turn.

All of it blocks. Each run has a record on disk, so the next server can finish after a crash.
"""

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from actp.agents import guarded
from actp.agents.git import private
from actp.agents.git.disarm import SET_ASIDE, Area
from actp.config.writing import make_private_folder
from actp.errors import ActpError
from actp.system import placeholders
from actp.system.bubblewrap import View
from actp.system.links import inside
from actp.system.placeholders import Placeholders

log = logging.getLogger(__name__)

RECORDS = "sandboxes"  # under the state folder


@dataclass
class Record:
    user: str
    area: Area
    accepted: set[str]  # the hazards that were there before any running sandbox
    placeholders: Placeholders = field(default_factory=dict)

    def can_write(self, file: str) -> bool:
        return any(inside(file, top) for top in self.area.folders)


def record_path(state_dir: str, run: str) -> str:
    return os.path.join(state_dir, RECORDS, run)


def begin(
    path: str,
    view: View,
    user: str,
    repositories: Collection[str],
    untrusted: list[str],
    settings: Collection[str],
) -> None:
    """Covers the repositories in `view`, and writes the record. Raises OSError or ActpError."""
    covered = [(git, private.identity(git)) for git in sorted(repositories)]
    if covered:
        view.owners_git = private.mount_points(user)
        view.covers += private.cover_all(user, covered)
    read_only = [cover.path for cover in view.covers if cover.source == cover.path]
    area = Area(view.write, covered, untrusted, sorted(settings), read_only)
    make_private_folder(os.path.dirname(path))
    others = list(filter(None, map(load, Path(path).parent.iterdir())))

    def writers_of(file: str) -> list[Record]:
        return [each for each in others if each.can_write(file)]

    area.owners_own = [
        file for file in read_only if all(file in each.area.owners_own for each in writers_of(file))
    ]
    accepted = {
        str(hazard)
        for hazard in area.hazards(area.places())
        if all(str(hazard) in each.accepted for each in writers_of(hazard.path))
    }
    record = Record(user, area, accepted, view.placeholders)
    Path(path).write_text(json.dumps(asdict(record), default=list))


def before_prompt(path: str) -> None:
    """Gives the agent the owner's commits and staging."""
    if record := load(path):
        _synchronize(record)


def after_turn(path: str) -> None:
    """Disarms what the agent left, and gives the owner its commits and staging."""
    if not (record := load(path)):
        return
    hazards = record.area.hazards(record.area.places())
    for file in {hazard.path for hazard in hazards if str(hazard) not in record.accepted}:
        disarm(record.area, file, record.accepted)
    _synchronize(record)


def end(path: str) -> None:
    after_turn(path)
    if record := load(path):
        for folder in record.area.folders:
            ours = {
                each: text for each, text in record.placeholders.items() if inside(each, folder)
            }
            placeholders.remove(folder, guarded.usual_placeholders(folder) | ours)
    with suppress(FileNotFoundError):
        os.unlink(path)


def disarm(area: Area, file: str, accepted: Collection[str]) -> None:
    try:
        area.disarm(file, accepted)
    except FileNotFoundError:
        pass
    except OSError as error:
        log.error("cannot set aside %r, which a sandbox may have written: %s", file, error)
    else:
        log.warning("a sandbox may have written %r, so it now ends in %s*", file, SET_ASIDE)


def _synchronize(record: Record) -> None:
    root = private.mount_points(record.user)
    for git, inode in record.area.covered:
        try:
            private.PrivateDirectory(root, git, inode).synchronize()
        except (OSError, ActpError) as error:
            log.warning("commits of a sandbox in %r wait for its next turn: %s", git, error)


def load(path: str | Path) -> Record | None:
    """None for a run that an earlier version started, or that a crash kept from starting."""
    try:
        return msgspec.convert(json.loads(Path(path).read_bytes()), Record)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None
