"""Which host a request means, and how to reach it.

A host is online if it answers. Nothing here is remembered between requests but copies of the store.
"""

import asyncio
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from actp.config.fleet import FleetToken
from actp.config.schema import EVERY, Nats
from actp.errors import Refused
from actp.fleet.bus import DATA, OPEN, REPORT, Bus, Msg, address, return_address
from actp.fleet.store import Store, key_for
from actp.fleet.stream import Stream, Streams

ASK_SECONDS = 0.5  # before a question to a host is repeated
ASK_TIMES = 6
ANY_AGENT = "*"  # for a door that names none


class Report(msgspec.Struct):
    version: str
    agents: list[str]
    workspaces: list[str]
    links: int
    turns: int

    def offers(self, agent: str) -> bool:
        return bool(self.agents) if agent == ANY_AGENT else agent in self.agents

    def restricted_to(self, token: FleetToken) -> "Report":
        """A copy with only the agents that `token` can use on that host."""
        has_folder = EVERY in token.workspaces or any(
            name in token.workspaces for name in self.workspaces
        )
        usable = [agent for agent in self.agents if has_folder and token.may_use(agent)]
        return msgspec.structs.replace(self, agents=usable)


Reports = dict[str, Report | None]  # None for a host that is offline
Users = defaultdict[str, set[str]]  # by host


class Directory:
    """Its calls raise Refused."""

    def __init__(self, settings: Nats) -> None:
        self._id = secrets.token_hex(8)
        self._numbers = itertools.count()
        self.bus = Bus(settings, return_address("*", self._id), self._receive)
        self.store = Store(self.bus)
        self.streams = Streams()
        self._pending: dict[str, asyncio.Future[bytes]] = {}
        self._placing = asyncio.Lock()

    def _receive(self, message: Msg) -> None:
        if stream := self.streams.get(message.subject):
            stream.receive(message.data)
        elif (answer := self._pending.get(message.subject)) and not answer.done():
            answer.set_result(message.data)

    # Reaching a host

    def _new_reply_subject(self, host: str) -> str:
        return return_address(host, self._id, next(self._numbers))

    async def _ask(self, host: str, verb: str, data: bytes, name: str) -> bytes:
        """The host's reply, or b"" if it is offline. NATS reports a disconnected host at once."""
        machine = self.store.hosts.entries.get(host)
        if not machine:
            return b""
        answer = asyncio.Future[bytes]()
        self._pending[name] = answer
        try:
            for _ in range(ASK_TIMES):
                self.bus.send(address(host, machine, verb), data, name)
                await asyncio.wait([answer], timeout=ASK_SECONDS)
                if answer.done():
                    return answer.result()
                self.bus.require()  # it is not the host's fault if NATS has gone
            return b""
        finally:
            del self._pending[name]

    async def reports(self, hosts: Iterable[str], token: FleetToken | None = None) -> Reports:
        async def fetch(host: str) -> tuple[str, Report | None]:
            answer = await self._ask(host, REPORT, b"", self._new_reply_subject(host))
            with suppress(msgspec.DecodeError):
                report = msgspec.json.decode(answer, type=Report)
                return host, report.restricted_to(token) if token else report
            return host, None

        return dict(await asyncio.gather(*map(fetch, hosts)))

    async def open(self, token: FleetToken, host: str) -> Stream | None:
        """A stream on which the host takes one request as from `token`. None if it is offline."""
        name = self._new_reply_subject(host)
        machine = self.store.hosts.entries.get(host, "")
        if not await self._ask(host, OPEN, token.name.encode(), name):
            return None
        return self.streams.add(name, Stream(self.bus, address(host, machine, DATA), name))

    # Choosing a host

    async def hosts_of(self, token: FleetToken) -> list[str]:
        return sorted(filter(token.may_reach, await self.store.hosts.refresh()))

    def users_by_host(self) -> Users:
        """The users who are assigned to each host and have a token for it, as last refreshed.

        A revoked user's assignment stays in the store, so that their next token finds their files.
        """
        users = Users(set)
        now = time.time()
        for token in self.store.tokens.entries.values():
            for host in self.store.users.entries.get(key_for(token.user), {}).values():
                if token.may_reach(host) and not token.expired(now):
                    users[host].add(token.user)
        return users

    async def locate(self, token: FleetToken, name: str, host: str = "") -> tuple[str, str]:
        """The host and the agent for `HOST.AGENT`, for `AGENT`, or for either with a given host."""
        hosts = await self.hosts_of(token)
        agent = name
        first, dot, rest = name.partition(".")
        if dot and (first in self.store.hosts.entries or first == host):
            host = host or first
            agent = rest
        if not host:
            if not (agent == ANY_AGENT or token.may_use(agent)):
                raise Refused(403, "forbidden", f"this token may not use agent {agent}")
            assigned = await self.assigned_hosts(token)
            host = assigned.get(agent) or await self._place(token, agent, hosts)
        if not token.may_reach(host):
            allowed = ", ".join(token.hosts)
            message = f"this token may not use host {host}; name one of {allowed}, as in HOST.AGENT"
            raise Refused(403, "forbidden_host", message)
        return host, agent

    async def assigned_hosts(self, token: FleetToken) -> dict[str, str]:
        """The host that the token's user is assigned to, for each agent."""
        return (await self.store.users.refresh()).get(key_for(token.user), {})

    async def _place(self, token: FleetToken, agent: str, hosts: list[str]) -> str:
        reports = await self.reports(hosts, token)
        drained = await self.store.drained.refresh()
        async with self._placing:  # so that each choice counts the ones before it
            while agent not in (assigned := await self.assigned_hosts(token)):
                choice = _choose(agent, reports, assigned.values(), drained, self.users_by_host())
                await self.store.users.put(key_for(token.user), assigned | {agent: choice})
        return assigned[agent]

    async def offline(self, token: FleetToken, host: str, agent: str) -> Refused:
        hosts = await self.hosts_of(token)
        if host not in hosts:  # not 404, which would end a link whose host is about to join again
            known = ", ".join(hosts) or "none"
            return Refused(503, "host_offline", f"no host {host} has joined (hosts: {known})")
        others = [other for other in hosts if other != host]
        return _offline(host, agent, await self.reports(others, token))


def _offering(agent: str, reports: Reports) -> dict[str, Report]:
    return {host: report for host, report in reports.items() if report and report.offers(agent)}


def _offline(host: str, agent: str, reports: Reports) -> Refused:
    suffix = "" if agent == ANY_AGENT else f".{agent}"
    names = [other + suffix for other in _offering(agent, reports)]
    others = f"Online, with other files and sessions: {', '.join(names)}"
    message = f"host {host} is offline. {others if names else 'No other host can stand in'}"
    return Refused(503, "host_offline", message)


def _choose(
    agent: str, reports: Reports, own: Iterable[str], drained: Iterable[str], users: Users
) -> str:
    """Prefers a host that the user has for another agent. Otherwise picks the least loaded."""
    offering = _offering(agent, reports)
    for host in own:
        if host in offering:
            return host
        if host in reports and reports[host] is None:
            raise _offline(host, agent, reports)
    loads = {
        host: report.links + len(users[host])
        for host, report in offering.items()
        if host not in drained
    }
    if loads:
        return min(loads, key=loads.__getitem__)
    wanted = "any agent" if agent == ANY_AGENT else f"an agent named {agent}"
    reasons = [f"{host} is drained" for host in offering]
    reasons += [f"{host} is offline" for host, report in reports.items() if report is None]
    if reasons:
        raise Refused(503, "no_host", f"no host with {wanted} is free: {', '.join(reasons)}")
    known = ", ".join(reports) or "none"
    raise Refused(404, "unknown_agent", f"no host has {wanted} for this token (hosts: {known})")
