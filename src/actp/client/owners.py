"""Whether a user has left anything on this machine's server that a new token would inherit."""

import os

from actp.agents.homes import user_folder
from actp.client.admin import Admin, NoServer
from actp.client.sessions import fetch_sessions
from actp.config.schema import Settings
from actp.store.archive import salvage_sessions


def owns_sessions(settings: Settings, user: str) -> bool:
    """Raises ActpError."""
    if os.path.exists(user_folder(user)):  # where sandboxed agents keep their own history
        return True
    try:
        return _ask_server(settings, user)
    except NoServer:
        journal = os.path.join(settings.require_server().state_dir, "journal.db")
    if any(session.user == user for session in salvage_sessions(journal)):
        return True
    try:
        return _ask_server(settings, user)  # one that was starting had the journal locked
    except NoServer:
        return False


def _ask_server(settings: Settings, user: str) -> bool:
    listed = fetch_sessions(Admin(settings).target, user=user, limit=1)
    return any(session["user"] == user for session in listed)
