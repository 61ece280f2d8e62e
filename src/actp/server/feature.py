"""What a door or an add-on gives the server. `actp.features` lists them all."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from actp.core import events
from actp.server.auth import Routes
from actp.server.context import CONTEXT, Context
from actp.server.streams import Service


@dataclass(frozen=True)
class Feature:
    """Its `listener` gets every event from before the first link can open.

    `routes` are served on the server's URL, behind tokens, and `admin_routes` to this machine's
    commands. Their handlers find `state` in the application. `running` is entered once the server
    listens, and left as it ends. Each of `services` handles the side streams that name it.
    """

    routes: Sequence[Routes] = ()
    admin_routes: Sequence[web.AbstractRouteDef] = ()
    state: Mapping[web.AppKey[Any], object] = field(default_factory=dict)
    services: Mapping[str, Service] = field(default_factory=dict)
    listener: Callable[[events.Event], None] | None = None
    running: Callable[[], AbstractAsyncContextManager[None]] = nullcontext


MakeFeatures = Callable[[Context], list[Feature]]


def install(app: web.Application, server: Context, features: list[Feature]) -> None:
    """Let an application's handlers find the server, and the features' state."""
    app[CONTEXT] = server
    for feature in features:
        for key, state in feature.state.items():
            app[key] = state
