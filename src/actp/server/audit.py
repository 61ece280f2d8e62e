"""The audit log: one JSON object a line, for who did what."""

import logging
import os
import time
from contextlib import suppress

from actp.core.records import Happened
from actp.wire.jsontext import encode

log = logging.getLogger(__name__)

ROTATE_BYTES = 10 << 20
KEPT_FILES = 5
LONGEST_VALUE = 2000  # characters; a client chooses some of them
NOT_AUDITED = frozenset(("agent_ready", "turn_ended"))
LOGGED = frozenset(("link_opened", "link_resumed", "link_ended", "agent_exited"))


class Audit:
    def __init__(self, log_dir: str) -> None:
        self._folder = log_dir
        self._path = os.path.join(log_dir, "audit.jsonl")

    def __call__(self, happened: Happened) -> None:
        if happened.event in NOT_AUDITED:
            return
        fields = {"link": happened.link.label} if happened.link else {}
        fields |= {key: str(item)[:LONGEST_VALUE] for key, item in happened.details.items()}
        if happened.event in LOGGED:
            log.info("%s %s", happened.event, " ".join(f"{k}={v!r}" for k, v in fields.items()))
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        try:
            self._append(encode({"time": now, "event": happened.event} | fields) + b"\n")
        except OSError as error:
            log.error("cannot write %s to %s: %s", happened.event, self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)
            full = file.tell() >= ROTATE_BYTES
        for age in range(KEPT_FILES, 0, -1) if full else ():
            with suppress(FileNotFoundError):
                os.replace(self._path + (f".{age - 1}" if age > 1 else ""), f"{self._path}.{age}")
