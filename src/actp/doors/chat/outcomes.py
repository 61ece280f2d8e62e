"""How a session's work is going or has ended, and what it has cost."""

from actp.core.records import Session
from actp.doors.chat.markup import show
from actp.server.context import Context
from actp.server.control import Totals

# A badge's words and tone, by a session's progress.
_BADGES = {
    "waiting": ("Needs you", "warn"),
    "running": ("Working", "info"),
    "idle": ("Ready", "ok"),
    "queued": ("Queued", ""),
    "preparing": ("Preparing", "info"),
    "checking": ("Checking", "info"),
    "done": ("Done", "ok"),
    "failed": ("Failed", "bad"),
    "check_failed": ("Check failed", "bad"),
    "cancelled": ("Stopped", ""),
}


def badge(progress: str) -> tuple[str, str]:
    return _BADGES.get(progress, ("", ""))


def render(server: Context, session: Session) -> str:
    """What stands under the last turn. It may be blank."""
    report = server.sessions.job_report(session)
    if server.sessions.is_busy(session):
        return show("unsent", report)
    usage = Totals()
    with server.hub.reading():
        usage = server.control.usage.of_session(session)
    if report is None:
        return show("spent", usage)
    copy = server.copies.holding(session.cwd)
    has_copy = bool(copy and server.copies.about(copy))
    return show("job_ended", report, usage, session.client_session_id if has_copy else "")
