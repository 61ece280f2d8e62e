"""Replies to the page's actions. The page repeats one that got no reply, and it is done once."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from actp.acp.shapes import Json, string
from actp.errors import ActpError

REMEMBERED_ACTIONS = 1000
ID_CHARACTERS = 32
ERROR_CHARACTERS = 1000

Handler = Callable[[Json], Awaitable[None]]


class Receipts:
    def __init__(self) -> None:
        self._errors: dict[tuple[str, str], str] = {}  # by token and action; empty for success

    async def run(self, token: str, action: Json, handler: Handler) -> Json:
        """The reply. `handler` raises ActpError to refuse."""
        id = string(action.get("id"))[:ID_CHARACTERS]
        error = self._errors.get((token, id)) if id else None
        if error is None:
            error = await _attempt(handler, action)
            self._errors[token, id] = error
            if len(self._errors) > REMEMBERED_ACTIONS:
                del self._errors[next(iter(self._errors))]
        return {"id": id, "error": error}


async def _attempt(handler: Handler, action: Json) -> str:
    try:
        await handler(action)
    except ActpError as error:
        return str(error)[:ERROR_CHARACTERS]
    return ""


RECEIPTS = web.AppKey("chat_receipts", Receipts)
