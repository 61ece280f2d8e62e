"""The server's copies. The list comes at once, and their sizes follow one by one."""

import os
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import quote

from actp.client import api
from actp.desktop.jobs import outcome
from actp.desktop.machine import Machine, shortened
from actp.wire.jsontext import value

LIST_PATH = "/copies"
SHOWN_COPIES = 100
# Measuring reads every file of a copy. So however many there are, one is read again this often.
SECONDS_PER_COPY = 30.0
RETRY_SECONDS = 10.0
MEASURING_SECONDS = 600.0

Copy = dict[str, Any]

_measuring = threading.Lock()


def path_of(area: str, name: str) -> str:
    return f"{LIST_PATH}/{quote(area, safe='')}/{quote(name, safe='')}"


def measured(machine: Machine, copies: list[Copy]) -> list[Copy]:
    """Those last used. Each has `measure` or `error`, or neither while it waits its turn."""
    shown = sorted(copies, key=lambda copy: -copy["usedAt"])[:SHOWN_COPIES]
    rows = []
    for copy in shown:
        measure, error = outcome(_look_up(machine, copy, SECONDS_PER_COPY * len(shown)), 0)
        if error:
            _look_up(machine, copy, RETRY_SECONDS)
        rows.append(copy | {"measure": measure, "error": error})
    return rows


def _look_up(machine: Machine, copy: Copy, fresh_seconds: float) -> Future[Copy]:
    path = path_of(copy["area"], copy["name"])
    return machine.lookups.get(path, partial(_measure, machine, path), fresh_seconds)


def _measure(machine: Machine, path: str) -> Copy:
    with _measuring:
        body = api.request(machine.admin().target, "GET", path, timeout=MEASURING_SECONDS)
    measure: Copy = value(body)
    return measure


def place(copies: list[Copy], cwd: str) -> str:
    """A session's folder, in words."""
    for copy in copies:
        if copy["origin"] and (cwd + os.sep).startswith(copy["path"] + os.sep):
            return f"a copy of {shortened(copy['origin'])}{cwd.removeprefix(copy['path'])}"
    return shortened(cwd)
