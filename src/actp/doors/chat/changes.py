"""A session's changes: the list of files, and one file's diff when the page asks for it."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from actp.core.records import Session
from actp.doors.chat.markup import show
from actp.doors.viewers import VIEWERS
from actp.errors import ActpError, Refused
from actp.net.http import json_response
from actp.server.auth import Routes
from actp.server.context import context, token_of

routes = Routes()

LISTED_FILES = 500
SHOWN_LINES = 3000  # of one file's diff
SHOWN_BYTES = 500_000
_FIRST_HUNK = re.compile(rb"^@@ ", re.MULTILINE)
_NEW_MODE = re.compile(rb"^new mode (\d+)$", re.MULTILINE)


@contextmanager
def _reading(request: web.Request) -> Iterator[Session]:
    """Counts as an open page meanwhile, which bounds a token's threads. Raises Refused."""
    token = token_of(request)
    agent = request.query.get("agent", "")
    session = context(request).sessions.require(token, agent, request.query.get("session", ""))
    with request.app[VIEWERS].counted(token):
        try:
            yield session
        except (ActpError, OSError) as error:
            raise Refused(409, "no_changes", f"The changes cannot be shown: {error}") from None


@routes.get("/chat/changes")
async def list_files(request: web.Request) -> web.Response:
    with _reading(request) as session:
        files = await context(request).changes.files(session, token_of(request))
    rows = [(file.path, show("changed_file", file)) for file in files[:LISTED_FILES]]
    return json_response({"summary": show("changes_summary", files, len(rows)), "files": rows})


@routes.get("/chat/changes/file")
async def show_file(request: web.Request) -> web.Response:
    path = request.query.get("path", "")
    if not path or "\0" in path:
        raise Refused(400, "bad_request", "That is not a file's path.")
    with _reading(request) as session:
        patch = await context(request).changes.patch(session, path, viewer=token_of(request))
    return json_response({"html": await asyncio.to_thread(_render, patch)})


def _render(patch: bytes) -> str:
    first_hunk = _FIRST_HUNK.search(patch)
    header = patch[: first_hunk.start()] if first_hunk else patch
    hunks = patch[len(header) :]
    lines = hunks[:SHOWN_BYTES].decode(errors="replace").removesuffix("\n").split("\n")
    shown = lines[:SHOWN_LINES] if hunks else []
    is_cut = len(hunks) > SHOWN_BYTES or len(lines) > SHOWN_LINES
    return show("file_diff", _notes(header), shown, hunks.count(b"\n") if is_cut else 0)


def _notes(header: bytes) -> list[str]:
    """What a patch says besides its lines."""
    if not header:
        return ["This file no longer differs."]
    notes = []
    if b"\nnew file mode " in header:
        notes.append("This file is new.")
    if b"\ndeleted file mode " in header:
        notes.append("This file was deleted.")
    if mode := _NEW_MODE.search(header):
        notes.append(f"Its mode is now {mode[1].decode()}.")
    if b"\nGIT binary patch\n" in header:
        notes.append("It is binary, so its content is not shown.")
    return notes
