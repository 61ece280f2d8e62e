"""Decides where jobs work: each in a copy of its own, or else in the folder itself."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from actp.acp.shapes import objects, string
from actp.checkout.workspace import Workspace
from actp.config import copies as layout
from actp.config.tokens import Token
from actp.core.records import JobOrder
from actp.errors import ActpError, Refused
from actp.server.copies import Copies
from actp.server.jobs.book import Book, Placed
from actp.server.jobs.orders import JobRequest
from actp.system.background import off_loop
from actp.wire.folders import swap_in_text
from actp.wire.jsontext import encode, value

ID_CHARACTERS = 8  # in a copy's name, as in `actp sessions`


class Places:
    def __init__(self, book: Book, copies: Copies) -> None:
        self._book = book
        self._copies = copies

    async def place(
        self, token: Token, agent: str, request: JobRequest, order: JobOrder
    ) -> list[Placed]:
        """Takes the copies' snapshots; their files are written later. Raises Refused."""
        cwd = await self._book.resolve(token, agent, request.cwd)
        try:
            source = await off_loop(partial(self._copies.checkout_at, token.name, cwd))
            if source is None:
                return _in_place(request, order, cwd)
            if self._only_reads(token, agent, order):
                return [Placed(id, cwd, order) for id in request.ids]
            return await off_loop(partial(self._fork, token, request, order, source, cwd))
        except (ActpError, OSError) as error:
            raise Refused(409, "no_copy", str(error)) from None

    def _only_reads(self, token: Token, agent: str, order: JobOrder) -> bool:
        """Whether a token that may keep no copies asks for a job that could change nothing."""
        runs_commands = order.check or order.setup
        refuses = self._book.refuses(token, agent, order)
        return refuses and not runs_commands and not self._book.may_copy(token, agent)

    def _fork(
        self, token: Token, request: JobRequest, order: JobOrder, source: Workspace, cwd: str
    ) -> list[Placed]:
        origin = str(source.folder)
        area = self._copies.area(token)
        if self._copies.holding(origin) and layout.is_sandboxed(origin):
            area = os.path.dirname(origin)  # what a sandboxed agent wrote stays in a sandbox
        self._copies.check_space(token, area)
        workspace = self._copies.workspace_behind(token, origin)
        digest = workspace and layout.digest(workspace)
        folders = [layout.job_copy(area, id[:ID_CHARACTERS], digest) for id in request.ids]
        if len(set(folders)) < len(folders) or any(map(os.path.lexists, folders)):
            raise ActpError("another job's id begins as this one's does; choose a random id")
        below = Path(cwd).relative_to(source.folder)
        in_own_copy = workspace and self._copies.holding(origin) and layout.is_own_copy(origin)
        originals = [origin, workspace] if in_own_copy else [origin]
        placed = [
            Placed(id, str(folder / below), _moved(order, dict.fromkeys(originals, folder)))
            for id, folder in zip(request.ids, folders, strict=True)
        ]
        try:
            for folder in folders:
                self._copies.fork(token, source, folder, as_sent=request.here)
        except BaseException:
            self.discard(placed)
            raise
        return placed

    def discard(self, placed: Sequence[Placed]) -> None:
        """For jobs that were never queued. Blocks."""
        for folder in filter(None, (self._copies.holding(each.cwd) for each in placed)):
            with suppress(ActpError, OSError):
                self._copies.open(folder).remove(force=True)


def _in_place(request: JobRequest, order: JobOrder, cwd: str) -> list[Placed]:
    if request.own_copy or len(request.ids) > 1:
        raise ActpError(
            f"{cwd} is in no Git checkout, so several jobs would share its files. "
            "Start one job, use --here, or run `git init` there"
        )
    return [Placed(request.ids[0], cwd, order)]


def _moved(order: JobOrder, maps: dict[str, str]) -> JobOrder:
    """The order with the copy's path in place of the source's, or the agent would work there."""
    blocks = objects(value(order.prompt))
    for block in blocks:
        if block["type"] == "text":
            block["text"] = swap_in_text(string(block.get("text")), maps)
    return replace(
        order,
        prompt=encode(blocks),
        check=swap_in_text(order.check, maps),
        setup=order.setup and swap_in_text(order.setup, maps),
    )
