"""The job routes of the HTTP API: start jobs, and wait for what comes of any session."""

import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from actp.client import api
from actp.client.sessions import Session, session_path
from actp.client.target import Target
from actp.errors import ActpError, Refused
from actp.wire.forwarding import has_login_hint
from actp.wire.jsontext import encode, objects

SUBMIT_TIMEOUT_SECONDS = 600.0  # the server takes a snapshot of the folder first
RESUBMIT_SECONDS = 20.0  # for a server that went away with the request
POLL_SECONDS = 10  # that the server may hold each request
REDIAL_SECONDS = 0.5
START_POLL_SECONDS = 0.2
FIRST_TURN_SECONDS = 1.0  # some agents miss their login only once they are prompted
ENDINGS = ("done", None, "check_failed", "failed", "cancelled")  # the best first


def submit(target: Target, agent: str, job: dict[str, Any]) -> list[Session]:
    """Returns once the server has the jobs on its disk. Raises ActpError.

    `job` has its own `ids`, so sending it twice starts nothing twice.
    """
    path = f"/api/v1/agents/{quote(agent, safe='')}/jobs"
    give_up_at = None
    while True:
        try:
            answer = api.request(target, "POST", path, encode(job), SUBMIT_TIMEOUT_SECONDS)
            return objects(answer, "sessions")
        except Refused:
            raise
        except ActpError as error:
            _explain_if_too_old(target, error)
            give_up_at = give_up_at or time.monotonic() + RESUBMIT_SECONDS
            if time.monotonic() >= give_up_at:
                raise ActpError(
                    f"{error} If it got the request, `actp sessions` will list {job['ids'][0]}."
                ) from None
            time.sleep(REDIAL_SECONDS)


def _explain_if_too_old(target: Target, error: ActpError) -> None:
    if getattr(error.__context__, "status", None) == HTTPStatus.NOT_FOUND:
        raise Refused(404, "too_old", f"{target.name} has no jobs yet. Upgrade actp there.")


def outcome(target: Target, session: Session, wait: int = 0) -> Session:
    """With `wait`, it returns early once the outcome changes. Raises ActpError."""
    try:
        return api.get_json(target, f"{session_path(session)}/outcome?wait={wait}")
    except ActpError as error:
        _explain_if_too_old(target, error)
        raise


def early_failure(target: Target, session: Session, seconds: float) -> str:
    """Why a new job failed, if it does so within `seconds` and before its turn is under way."""
    deadline = time.monotonic() + seconds
    with suppress(ActpError):
        while time.monotonic() < deadline:
            time.sleep(START_POLL_SECONDS)
            latest = outcome(target, session)
            if has_ended(latest):
                return str(latest["error"] or "")
            if latest["outcome"] == "queued":
                break
            if latest["turns"]:
                deadline = min(deadline, time.monotonic() + FIRST_TURN_SECONDS)
    return ""


def with_login_advice(error: str, address: str) -> str:
    """The server names only commands for its own machine."""
    if not has_login_hint(error.encode(errors="replace")):
        return error
    return f"{error} To log in from here, run `actp login {address}`."


def has_ended(session: Session) -> bool:
    return session.get("outcome") in ENDINGS


def follow(
    reach: Callable[[], Target],
    session: Session,
    on_change: Callable[[Session], None],
    on_lost: Callable[[ActpError], None],
) -> Session:
    """Waits for its end, through any absence of the server. Raises Refused.

    `reach` is called for each request, since this machine's own server moves when it restarts.
    """
    wait = 0
    is_lost = False
    while True:
        try:
            # Through a gateway, the host answers with its own name for the agent.
            session = outcome(reach(), session, wait) | {"agent": session["agent"]}
        except ActpError as error:
            if isinstance(error, Refused) and error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            if not is_lost:
                on_lost(error)
            is_lost = True
            time.sleep(REDIAL_SECONDS)
            continue
        is_lost = False
        wait = POLL_SECONDS
        on_change(session)
        if has_ended(session):
            return session
