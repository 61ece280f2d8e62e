"""The dashboard's listener, and who may use it.

A one-time link is exchanged for a key, which the page keeps in its origin's storage and sends in a
header. A cookie would not do: browsers send it to every port of 127.0.0.1, so to any local server.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from aiohttp import web
from multidict import MultiDict

from actp import pages
from actp.config.remote_store import load_remotes
from actp.desktop import actions, views
from actp.desktop.machine import Machine
from actp.errors import ActpError, Refused
from actp.net.http import Handler, bearer, json_response, refusals
from actp.net.listening import listen
from actp.system.background import off_loop
from actp.system.threads import in_thread

LINK_SECONDS = 900
LARGEST_BODY_BYTES = 64 << 10
_NEW_LINK = "Choose Open dashboard in the tray's menu, or run actp dashboard, for a new one."

T = TypeVar("T")


class Dashboard:
    """Serves from a thread of its own, from its creation until the program ends."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._key = secrets.token_hex(32)
        self._links: dict[str, float] = {}  # when each unused code expires
        listening: Future[str] = Future()
        in_thread(lambda: asyncio.run(self._serve(listening)))
        self.url = listening.result()

    def new_link(self, tab: str = "") -> str:
        with suppress(ActpError):  # the page will say what is wrong with the files
            settings = self.machine.settings()
            if not (tab or settings.server) and load_remotes(settings):
                tab = "remotes"
        code = secrets.token_hex(24)
        self._links[code] = time.time() + LINK_SECONDS
        link = f"{self.url}/?t={code}"
        return f"{link}#{tab}" if tab else link

    async def _serve(self, listening: Future[str]) -> None:
        app = web.Application(
            middlewares=[refusals, self._check], client_max_size=LARGEST_BODY_BYTES
        )
        app.on_response_prepare.append(_add_security_headers)
        app.router.add_get("/", _frame)
        app.router.add_get("/static/{name}", _asset)
        app.router.add_post("/enter", self._enter)
        app.router.add_get("/api/{name}", self._view)
        app.router.add_post("/api/{name}", self._act)
        try:
            async with listen(app, "127.0.0.1", 0) as url:
                listening.set_result(url)
                await asyncio.Future()
        except ActpError as error:
            listening.set_exception(error)

    @web.middleware
    async def _check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if f"http://{request.headers.get('Host')}" != self.url:
            raise Refused(403, "forbidden", f"the dashboard answers only at {self.url}")
        if request.headers.get("Origin", self.url) != self.url:
            raise Refused(403, "forbidden", "other sites cannot use the dashboard")
        key = bearer(request).encode(errors="replace")
        if request.path.startswith("/api/") and not hmac.compare_digest(key, self._key.encode()):
            raise Refused(401, "unauthorized", f"The dashboard opens only by a link. {_NEW_LINK}")
        return await handler(request)

    async def _enter(self, request: web.Request) -> web.Response:
        if self._links.pop(bearer(request), 0) < time.time():
            raise Refused(401, "unauthorized", f"This link is used or has expired. {_NEW_LINK}")
        return json_response({"key": self._key})

    async def _view(self, request: web.Request) -> web.Response:
        view = _named(views.VIEWS, request)
        return await _answer(lambda: view(self.machine, request.query))

    async def _act(self, request: web.Request) -> web.Response:
        action = _named(actions.ACTIONS, request)
        posted = await request.post()
        form = MultiDict((name, str(item).strip()) for name, item in posted.items())
        return await _answer(lambda: action(self.machine, form))


def _named(table: dict[str, T], request: web.Request) -> T:
    if request.match_info["name"] not in table:
        raise web.HTTPNotFound
    return table[request.match_info["name"]]


async def _answer(work: Callable[[], str | None]) -> web.Response:
    try:
        html = await off_loop(work)
    except (ActpError, OSError, ValueError) as error:
        raise Refused(400, "failed", views.capitalized(str(error))) from None
    return pages.html_response(html or "")


async def _frame(request: web.Request) -> web.Response:
    return pages.html_response(views.render("frame.html", static="/static/"))


async def _asset(request: web.Request) -> web.Response:
    return pages.asset_response(views.PACKAGE, request.match_info["name"])


async def _add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(pages.HEADERS)
