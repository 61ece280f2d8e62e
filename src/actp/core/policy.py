"""What a token may do, for every door: the rules in force, and whose sessions it may use."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from actp.config import catalog, copies
from actp.config.settings import Agent, ServerSettings
from actp.config.tokens import Token
from actp.core.records import Run, Sandbox, Session
from actp.wire import rpc
from actp.wire.rpc import RpcError


class Denied(RpcError):
    """A refusal that the audit log records as `event`."""

    def __init__(self, event: str, message: str, **details: object) -> None:
        super().__init__(rpc.INVALID_PARAMS, message)
        self.event = event
        self.details = details


def unknown_session(name: str) -> RpcError:
    return RpcError(rpc.NOT_FOUND, f"no session {name}; `actp sessions` lists yours")


def is_inside(path: str, folder: str) -> bool:
    return bool(path) and _prefix(path).startswith(_prefix(folder))


def _prefix(folder: str) -> str:
    return os.path.normcase(folder).rstrip(os.sep) + os.sep


@dataclass
class Rules:
    """The settings and tokens in force. A reload makes a new one."""

    server: ServerSettings
    tokens: dict[str, Token]
    real_paths: Mapping[str, str]  # of the workspaces, by name; empty for an unusable path
    host: str = "the agent's machine"
    copies: str = ""  # the real path of the folder that holds every copy
    # The command that stands in for a forwarded MCP server on a run, where this system has one.
    mcp_shim: Callable[[Run], list[str]] | None = None
    _grants: "dict[tuple[str, str], Grant]" = field(default_factory=dict, init=False)

    def grant(self, token: str, agent: str) -> "Grant":
        """Raises RpcError if `token` may not use `agent`, or either is gone."""
        grant = self.find_grant(token, agent)
        if grant is None:
            raise RpcError(rpc.INTERNAL_ERROR, f"this token can no longer use agent {agent}")
        return grant

    def find_grant(self, token: str, agent: str) -> "Grant | None":
        if (token, agent) not in self._grants:
            holder = self.tokens.get(token)
            settings = self.server.agent(agent)
            if holder is None or settings is None or not holder.may_use(agent):
                return None
            self._grants[token, agent] = Grant(self, holder, settings)
        return self._grants[token, agent]

    def originals_of(self, token: Token) -> dict[str, str]:
        """The real path of each workspace that the token has, by name."""
        names = {space.name for space in token.granted(self.server)}
        return {name: path for name, path in self.real_paths.items() if path and name in names}

    def workspaces_of(self, token: Token) -> dict[str, str]:
        """Where the token works in each. An own copy is made when it is first looked up."""
        originals = self.originals_of(token)
        if not token.own_copy:
            return originals
        area = copies.area(self.copies, token.user, sandboxed=token.sandboxed)
        return {name: copies.own_copy(area, path) for name, path in originals.items()}

    def may_use(self, token: str, session: Session) -> bool:
        grant = self.find_grant(token, session.agent)
        return grant is not None and grant.may_use(session)

    def notify_urls(self, session: Session, now: float) -> list[str]:
        """Where to announce this session: the URLs of each token that may use it."""
        urls: list[str] = []
        for token in self.tokens.values():
            if token.notify and not token.expired(now) and self.may_use(token.name, session):
                urls += token.notify
        return list(dict.fromkeys(urls))


@dataclass
class Grant:
    """One token's rights over one agent."""

    rules: Rules
    token: Token
    agent: Agent

    @cached_property
    def workspaces(self) -> dict[str, str]:
        return self.rules.workspaces_of(self.token)

    @cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple(map(_prefix, self.workspaces.values()))

    @cached_property
    def sandbox(self) -> Sandbox:
        return tuple(sorted(self.workspaces.values())) if self.token.sandboxed else None

    @cached_property
    def preset(self) -> catalog.Preset | None:
        return catalog.known_preset(self.agent)

    @cached_property
    def unsafe_modes(self) -> frozenset[str]:
        return catalog.unsafe_modes(self.agent)

    @property
    def permissions(self) -> str:
        return self.token.permissions or self.agent.permissions

    @cached_property
    def may_copy(self) -> bool:
        """A folder can hold hooks that an agent runs unasked, which would get around a refusal."""
        if self.token.copies is None:
            return self.permissions != "auto_deny"
        return self.token.copies

    @cached_property
    def _copy_areas(self) -> set[str]:
        kinds = {True, self.token.sandboxed}
        return {copies.area(self.rules.copies, self.token.user, sandboxed=kind) for kind in kinds}

    @cached_property
    def _workspace_digests(self) -> set[str]:
        """A token that loses a workspace loses its user's copies of it too."""
        return set(map(copies.digest, self.rules.originals_of(self.token).values()))

    def covers(self, path: str) -> bool:
        """Only its own user has a copy, even if a workspace holds them all."""
        if self.rules.copies and is_inside(path, self.rules.copies):
            copy = copies.holding(self.rules.copies, path)
            if os.path.dirname(copy) not in self._copy_areas:
                return False
            if not (source := copies.workspace_digest(copy)):
                return self.may_copy
            return source in self._workspace_digests and (self.may_copy or copies.is_own_copy(copy))
        return bool(path) and _prefix(path).startswith(self._prefixes)

    def sandbox_for(self, folders: Sequence[str]) -> Sandbox:
        """For a new session in these real paths. One in a copy sees only the folders it names."""
        held = [copies.holding(self.rules.copies, folder) for folder in folders]
        used = set(filter(None, held))
        if not any(map(copies.is_sandboxed, used)):
            return self.sandbox
        others = [folder for folder, copy in zip(folders, held, strict=True) if not copy]
        for workspace in self.workspaces.values():
            if any(is_inside(folder, workspace) for folder in others):
                used.add(workspace)
        return tuple(sorted(used))

    def may_use(self, session: Session) -> bool:
        """Whether the session is this user's, and this token could have started it."""
        if session.user != self.token.user or not self.allows_sandbox(session.sandbox):
            return False
        return self.covers(session.cwd) and all(map(self.covers, session.folders))

    def allows_sandbox(self, sandbox: Sandbox) -> bool:
        """Whether an agent that is confined to these folders reaches only what the token may."""
        return not self.token.sandboxed if sandbox is None else all(map(self.covers, sandbox))
