"""An agent's credential names as protected resources, and the values that one client has given.

Values stay in memory, and go only to `starting.gather_credentials`.
"""

import math
import time
from collections.abc import Iterable

from actp.agents.homes import has_login
from actp.config.catalog import credential_names
from actp.core.records import Session
from actp.doors.ahp import protocol
from actp.server.context import Context
from actp.server.starting import MAX_CREDENTIAL_CHARACTERS, fits_an_environment
from actp.wire import rpc
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError

SCHEME = "actp://credentials/"


def resources(names: Iterable[str]) -> list[Json]:
    # None is `required`: the host may have a login, and VS Code would look for an OAuth server.
    return [{"resource": SCHEME + name, "resource_name": name, "required": False} for name in names]


class Credentials:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._values: dict[str, tuple[str, float]] = {}  # each with the time at which it expires

    def names(self, agent: str) -> tuple[str, ...]:
        settings = self._server.settings.agent(agent)
        return credential_names(settings) if settings else ()

    def supply(self, name: str, value: str, seconds: float) -> bool:
        """An empty value revokes. True if anything changed. Raises RpcError."""
        if value and not fits_an_environment(value):
            limit = f"{MAX_CREDENTIAL_CHARACTERS:,} characters"
            raise protocol.invalid(f"a credential must be text of at most {limit}, with no NUL")
        before = self.supplied([name]).get(name, "")
        self._values[name] = value, time.monotonic() + (seconds or math.inf)
        return value != before

    def supplied(self, names: Iterable[str]) -> dict[str, str]:
        found = {}
        for name in names:
            value, expires_at = self._values.get(name, ("", 0.0))
            if value and time.monotonic() < expires_at:
                found[name] = value
        return found

    def given(self, agent: str) -> dict[str, str]:
        return self.supplied(self.names(agent))

    async def require(self, agent: str, session: Session | None = None) -> None:
        """Raise AUTH_REQUIRED if a process for this agent, or this session, would lack some.

        A preset's agent may have a login of its own, so only it can tell; see `explain`.
        """
        offers = self.given(agent)
        needed = session.credentials if session else ()
        missing = [name for name in needed if name not in offers]
        if not offers and not missing and await self._host_lacks_login(agent):
            missing = list(self.names(agent))
        if missing:
            message = f"agent {agent} needs {', '.join(missing)}; supply it with `authenticate`"
            raise RpcError(protocol.AUTH_REQUIRED, message, {"resources": resources(missing)})

    async def _host_lacks_login(self, agent: str) -> bool:
        settings = self._server.settings.agent(agent)
        if settings is None or not settings.credentials:
            return False
        inherited = await self._server.launcher.environment()
        env = {name: value for name, value in inherited.items() if name not in settings.env_remove}
        env |= settings.env
        return env.keys().isdisjoint(self.names(agent)) and not has_login(settings, env)

    def explain(self, agent: str, problem: RpcError) -> RpcError:
        """An agent's "log in first" as AUTH_REQUIRED, if a credential could stand in for that."""
        if problem.code == rpc.LOGIN_NEEDED and (names := self.names(agent)):
            return RpcError(protocol.AUTH_REQUIRED, str(problem), {"resources": resources(names)})
        return problem
