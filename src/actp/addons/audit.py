"""The audit log: one JSON object a line, for who did what."""

import errno
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from actp.addons.tool_calls import ToolCalls
from actp.allowance import Allowance
from actp.config.values import format_time
from actp.core import events
from actp.core.records import Link
from actp.server.context import Context
from actp.server.feature import Feature
from actp.wire.jsontext import encode

log = logging.getLogger(__name__)

ROTATE_BYTES = 10 << 20
KEPT_FILES = 5
LONGEST_VALUE = 2000  # characters; a client chooses some of them
REPEATS_A_MINUTE = 100  # of one kind of refusal for a token, or of opening one session
LOGGED = frozenset(("link_opened", "link_resumed", "link_ended", "agent_exited"))

Entry = tuple[str, Link | None, Mapping[str, object]]  # the event's name in the log, and its fields


def _entry(event: events.Event) -> Entry | None:
    """docs/reference/security.md lists these names and fields, so they are stable."""
    return _link_entry(event) or _session_entry(event) or _job_entry(event) or _agent_entry(event)


def _link_entry(event: events.Event) -> Entry | None:
    match event:
        case events.LinkOpened(link):
            fields = {"agent": link.agent, "token": link.token, "client": link.client}
            return "link_opened", link, fields
        case events.LinkResumed(link):
            return "link_resumed", link, {}
        case events.LinkEnded(link, code, reason):
            return "link_ended", link, {"code": code, "reason": reason}
        case events.RequestRefused(link, kind, details):
            return kind, link, details
        case events.DevicePaired(token, parent):
            return "device_paired", None, {"token": token, "parent": parent}
    return None


def _session_entry(event: events.Event) -> Entry | None:
    match event:
        case events.SessionOpened(link, session, method):
            return "session_opened", link, {"session": session.client_session_id, "method": method}
        case events.PromptSent(link, session, text):
            fields = {"session": session.client_session_id, "token": link.token, "text": text}
            return "prompt", link, fields
        case events.TurnUnattended(session):
            fields = {"session": session.client_session_id, "reason": "no client watches its turn"}
            return "link_unattended", None, fields
        case events.PermissionAnswered(link, who, session_id, tool, outcome, option):
            fields = {"session": session_id, "tool": tool, "outcome": outcome, "option": option}
            return "permission_answered", link, who | fields
        case events.ModeReset(session, refused, mode):
            fields = {"session": session.client_session_id, "to": mode, "from": refused}
            return "mode_reset", None, fields
        case events.ModeResetFailed(session, mode):
            return "mode_reset_failed", None, {"session": session.client_session_id, "to": mode}
    return None


def _job_entry(event: events.Event) -> Entry | None:
    match event:
        case events.JobSubmitted(link, session, order):
            fields = {"session": session.client_session_id, "token": link.token}
            fields |= {"agent": link.agent, "answer": order.answer, "check": order.check}
            return "job_submitted", link, fields
        case events.JobCommandEnded(link, session, result):
            fields = {"session": session.client_session_id, "token": link.token}
            fields |= {"command": result.command, "exit_code": str(result.exit_code)}
            return "job_command", link, fields
        case events.JobEnded(link, session, outcome):
            return "job_ended", link, {"session": session.client_session_id, "outcome": outcome}
    return None


def _agent_entry(event: events.Event) -> Entry | None:
    match event:
        case events.AgentExited(owner, agent, reason):
            return "agent_exited", owner, {"agent": agent, "reason": reason}
        case events.SandboxStopped(agent, token, file):
            return "sandbox_stopped", None, {"agent": agent, "token": token, "file": file}
        case events.AgentNeedsLogin(agent):
            return "agent_needs_login", None, {"agent": agent}
        case events.AgentLoggedIn(agent, token, sandboxed):
            return "agent_logged_in", None, {"agent": agent, "token": token, "sandbox": sandboxed}
    return None


def _repeat_key(event: events.Event) -> tuple[str, str, int] | None:
    """For events that cost a client nothing: a flood would rotate all else out of the log."""
    match event:
        case events.RequestRefused(link, kind, _):
            return link.token, kind, 0
        case events.SessionOpened(link, session, _):
            return link.token, "", session.id
    return None


def _line(name: str, link: Link | None, details: Mapping[str, object]) -> bytes:
    fields = {"link": link.label} if link else {}
    fields |= {key: str(item)[:LONGEST_VALUE] for key, item in details.items()}
    if name in LOGGED:
        log.info("%s %s", name, " ".join(f"{k}={v!r}" for k, v in fields.items()))
    now = format_time(time.time())
    return encode({"time": now, "event": name} | fields) + b"\n"


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Audit:
    def __init__(self, log_dir: str) -> None:
        self._folder = log_dir
        self._path = os.path.join(log_dir, "audit.jsonl")
        self._tool_calls = ToolCalls()
        self._repeats: Allowance[tuple[str, str, int]] = Allowance(REPEATS_A_MINUTE, 60)

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.ToolsUpdated):
            self._write(list(self._tool_entries(event)))
        elif entry := _entry(event):
            self._write_unless_repeated(event, entry)

    def _tool_entries(self, event: events.ToolsUpdated) -> Iterator[Entry]:
        session = event.session
        who = {"session": session.client_session_id, "token": session.token}
        for call in self._tool_calls.news(session.id, event.updates):
            yield "tool_call", None, who | call._asdict()

    def _write_unless_repeated(self, event: events.Event, entry: Entry) -> None:
        name, link, details = entry
        key = _repeat_key(event)
        count = self._repeats.count(key, time.monotonic()) if key else 0
        if key and count > REPEATS_A_MINUTE:
            # At each doubling, so that the log still shows the size of a flood.
            if (count - REPEATS_A_MINUTE).bit_count() != 1:
                return
            details = {"of": name, "token": key[0], "count": count - REPEATS_A_MINUTE}
            name = "entries_omitted"
        self._write([(name, link, details)])

    def _write(self, entries: list[Entry]) -> None:
        if not entries:
            return
        try:
            self._append(b"".join(_line(*entry) for entry in entries))
        except OSError as error:
            log.error("cannot write %s to %s: %s", entries[0][0], self._path, error.strerror)

    def _append(self, lines: bytes) -> None:
        """Whole, or not at all."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        with open(self._path, "ab", buffering=0, opener=_open_private) as file:
            size = file.tell()
            if file.write(lines) != len(lines):
                file.truncate(size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if size + len(lines) >= ROTATE_BYTES:
            self._rotate()

    def _rotate(self) -> None:
        paths = [self._path, *(f"{self._path}.{age}" for age in range(1, KEPT_FILES + 1))]
        for age in range(KEPT_FILES, 0, -1):
            with suppress(FileNotFoundError):
                os.replace(paths[age - 1], paths[age])


def feature(server: Context) -> Feature:
    return Feature(listener=Audit(server.settings.log_dir))
