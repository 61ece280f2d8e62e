"""Whether each agent can start, and whether it has asked for a login."""

import asyncio
import logging

from actp.agents.launch import NotInstalled, prepare
from actp.agents.probe import Probe, probe
from actp.config import catalog
from actp.config.settings import Agent, ServerSettings
from actp.core import events
from actp.errors import ActpError
from actp.wire.jsontext import Json

log = logging.getLogger(__name__)


class Readiness:
    def __init__(self) -> None:
        self._probes: dict[str, Probe] = {}
        self._logged_out: set[str] = set()  # a probe cannot tell; only traffic does
        self._task: asyncio.Task[None] | None = None

    def probe_all(
        self, server: ServerSettings, environment: asyncio.Future[dict[str, str]]
    ) -> None:
        async def probe_one(agent: Agent) -> None:
            try:
                found = await probe(prepare(server, agent, None, await asyncio.shield(environment)))
            except NotInstalled as error:
                found = Probe("unknown", error=str(error))
            except ActpError as error:
                found = Probe("unavailable", error=str(error))
            self._probes[agent.id] = found
            if found.error and found.status != "unknown":
                log.warning("agent %s is %s: %s", agent.id, found.status, found.error)

        async def probe_each() -> None:
            await asyncio.gather(*map(probe_one, server.agents))

        if self._task:
            self._task.cancel()
        self._task = asyncio.create_task(probe_each())

    def observe(self, event: events.Event) -> None:
        if isinstance(event, events.AgentNeedsLogin) and not event.withheld:
            self._logged_out.add(event.agent)
        elif isinstance(event, events.AgentReady):
            self._logged_out.discard(event.agent)
            if found := self._probes.get(event.agent):
                found.status = "ready"
                found.error = ""

    def describe(self, agent: Agent) -> Json:
        """The agent as the API shows it."""
        found = self._probes.get(agent.id, Probe("unknown"))
        logged_out = agent.id in self._logged_out
        fields = {
            "id": agent.id,
            "name": agent.name,
            "description": agent.description,
            "status": "auth_required" if logged_out else found.status,
            "authHint": catalog.login_hint(agent) if logged_out else found.auth_hint,
            "error": found.error,
            "agentInfo": found.agent_info,
            "agentCapabilities": found.agent_capabilities,
        }
        return {key: item for key, item in fields.items() if item}
