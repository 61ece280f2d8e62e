"""The session routes of the HTTP API, and finding a session by its id or title."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from actp.client import api
from actp.client.target import Target
from actp.client.text import one_line, warn
from actp.errors import ActpError, Refused
from actp.wire.folders import WORKSPACE_SCHEME

Session = dict[str, Any]

UNKNOWN_AGENT = "unknown_agent"  # the code of that refusal
NAMED_MATCHES = 5  # sessions that an "ambiguous id" message lists
_URGENCY = {"waiting": 0, "running": 1}

offline_hosts: set[str] = set()  # those that this process has warned of


def fetch_sessions(target: Target, **filters: str | int | None) -> list[Session]:
    """Newest first. A 0.2.0 server ignores the filters, so the caller must apply them too."""
    query = urlencode({name: item for name, item in filters.items() if item}, errors="replace")
    answer = api.get_json(target, "/api/v1/sessions" + (query and f"?{query}"), "sessions")
    name_offline_hosts(answer)
    return list(answer["sessions"])


def list_sessions(
    target: Target, agent: str | None = None, **filters: str | int | None
) -> list[Session]:
    """Newest first."""
    listed = fetch_sessions(target, agent=agent, **filters)
    return [session for session in listed if agent in (None, session["agent"])]


def find(target: Target, agent: str | None, prefix: str) -> Session | None:
    """The one session that `named` gives. Raises ActpError, also if there are several."""
    found = named(target, prefix, agent)
    is_title = bool(found) and has_title(found[0], prefix)
    if is_title:
        found = of_last_run(found)
    if len(found) <= 1:
        return found[0] if found else None
    names = ", ".join(one_line(f"{s['id']} ({s['agent']})") for s in found[:NAMED_MATCHES])
    if is_title:
        raise ActpError(f"{len(found)} sessions have the title {prefix!r}: {names}. Give an id.")
    raise ActpError(f"{len(found)} sessions start with {prefix!r}: {names}. Give more of the id.")


def named(target: Target, name: str, agent: str | None = None) -> list[Session]:
    """The sessions that `name` means on this server; see `best_matches`."""
    if not name:
        return []
    listed = list_sessions(target, agent, prefix=name)
    if not any(session["id"] == name for session in listed):
        known = {session["id"] for session in listed}
        titled = list_sessions(target, agent, title=name)
        listed += [session for session in titled if session["id"] not in known]
    return best_matches(listed, name)


def has_title(session: Session, title: str) -> bool:
    """Only a title that the user gave counts, since an agent's could hide another session's id."""
    return bool(session.get("titleGiven")) and session["title"] == title


def best_matches(sessions: list[Session], name: str) -> list[Session]:
    """Those with this id, else those with this title, else those whose id starts so."""
    return (
        [session for session in sessions if session["id"] == name]
        or [session for session in sessions if has_title(session, name)]
        or [session for session in sessions if name and session["id"].startswith(name)]
    )


def of_last_run(sessions: list[Session]) -> list[Session]:
    """Leaves out the jobs of all but the last `actp run`, and says so."""
    jobs = [session for session in sessions if session.get("batch")]
    last = max(jobs, key=lambda job: job["createdAt"])["batch"] if jobs else ""
    kept = [session for session in sessions if session.get("batch", "") in ("", last)]
    if earlier := len(sessions) - len(kept):
        warn(f"that title means its last run. Earlier jobs that are left out: {earlier}.")
    return kept


def newest(target: Target, agent: str) -> Session | None:
    return next(iter(list_sessions(target, agent, limit=1)), None)


def most_urgent(target: Target, agent: str) -> Session | None:
    """A session that needs an answer. If there is none, a running one; otherwise the newest."""
    live = list_sessions(target, agent, live="true")
    urgent = [session for session in live if session["state"] in _URGENCY]
    if not urgent:
        return newest(target, agent)
    return min(urgent, key=urgency)


def urgency(session: Session) -> int:
    """A sort key: first the sessions that need an answer, then running ones, then the rest."""
    return _URGENCY.get(session["state"], len(_URGENCY))


def name_offline_hosts(answer: dict[str, Any]) -> None:
    """A gateway's lists say which hosts they lack. One command may ask for several lists."""
    for host in answer.get("offline", ()):
        if host not in offline_hosts:
            offline_hosts.add(host)
            warn(f"host {host} is offline, and is left out")


def session_path(session: Session) -> str:
    agent = quote(session["agent"], safe="")
    session_id = quote(session["id"], safe="")
    return f"/api/v1/agents/{agent}/sessions/{session_id}"


def fetch_agent(target: Target, agent: str) -> dict[str, Any]:
    """Its entry in the server's list. Raises ActpError; for an unknown agent, Refused."""
    # With the query, a gateway answers for the host that a link to `agent` would reach.
    path = f"/api/v1/agents?agent={quote(agent, safe='')}"
    agents = {entry["id"]: entry for entry in api.get_json(target, path, "agents")["agents"]}
    if agent not in agents:
        offered = one_line(", ".join(agents)) or "none"
        problem = f"{target.name} has no agent named {agent} for this token. It has: {offered}."
        raise Refused(HTTPStatus.NOT_FOUND, UNKNOWN_AGENT, problem)
    return dict(agents[agent])


def default_folder(target: Target, agent: str) -> str:
    """The token's default workspace, else its first, as a `cwd` that the server resolves."""
    workspaces = fetch_agent(target, agent).get("workspaces")
    if not workspaces:
        raise ActpError(
            f"this token may not use any folder on {target.name}. "
            "Make one there that may, with `actp token create --workspaces NAME`."
        )
    chosen = next((space for space in workspaces if space.get("default")), workspaces[0])
    return f"{WORKSPACE_SCHEME}{chosen['name']}"
