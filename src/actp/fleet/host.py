"""Joins the server to the fleet that `server.fleet` names. Without one, NATS is not imported."""

from contextlib import AbstractAsyncContextManager, nullcontext

from actp.server.context import Context


def running(server: Context) -> AbstractAsyncContextManager[None]:
    if server.settings.fleet is None:
        return nullcontext()
    from actp.fleet.member import Member

    return Member(server, server.settings.fleet).running()
