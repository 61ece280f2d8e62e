"""What a token may do, for every door.

Checks change a message's parameters in place, and the caller encodes them again, so that the agent
reads what was checked. What cannot be read is refused.
"""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from actp.config import catalog
from actp.config.settings import Agent, ServerSettings
from actp.config.tokens import Token
from actp.core.records import Sandbox, Session
from actp.wire import acp, rpc
from actp.wire.folders import MAX_PATH_CHARACTERS, WORKSPACE_SCHEME, swap_prefix
from actp.wire.jsontext import Json, Members, dig, members, objects, text, value
from actp.wire.rpc import Message, RpcError

FOLDER_FIELDS = ("cwd", "additionalDirectories", "mcpServers")
CHOICE_FIELDS = ("modeId", "configId", "value", "configOptions")
_HARMLESS_FIELDS = frozenset(("sessionId", "prompt"))  # most messages have no others
ACCOUNT_METHODS = frozenset(
    ("authenticate", "logout", "auth/login", "auth/logout", "providers/set", "providers/disable")
)
MODES_THAT_DO_NOT_ASK = frozenset(("acceptEdits", "auto", "autoEdit"))  # auto_deny refuses them
_PERMISSIVE_MODES = catalog.UNSAFE_MODES | MODES_THAT_DO_NOT_ASK


class Denied(RpcError):
    """A refusal that the audit log records as `event`."""

    def __init__(self, event: str, message: str, **details: object) -> None:
        super().__init__(rpc.INVALID_PARAMS, message)
        self.event = event
        self.details = details


def unknown_session(name: str) -> RpcError:
    return RpcError(rpc.NOT_FOUND, f"no session {name}; `actp sessions` lists yours")


@dataclass
class Rules:
    """The settings and tokens in force. A reload makes a new one."""

    server: ServerSettings
    tokens: dict[str, Token]
    host: str = "the agent's machine"
    real_path: Callable[[str], str] = os.path.realpath
    is_folder: Callable[[str], bool] = os.path.isdir
    _grants: "dict[tuple[str, str], Grant]" = field(default_factory=dict)

    def grant(self, token: str, agent: str) -> "Grant":
        """Raises RpcError if `token` may not use `agent`, or either is gone."""
        if (token, agent) not in self._grants:
            holder, settings = self.tokens.get(token), self.server.agent(agent)
            if holder is None or settings is None or not holder.may_use(agent):
                raise RpcError(rpc.INTERNAL_ERROR, f"this token can no longer use agent {agent}")
            self._grants[token, agent] = Grant(self, holder, settings)
        return self._grants[token, agent]

    def notify_urls(self, session: Session, now: float) -> list[str]:
        """Where to announce this session: the URLs of each token that may use it."""
        known = self.server.agent(session.agent)
        tokens = [t for t in self.tokens.values() if t.notify and known and t.may_use(known.id)]
        tokens = [t for t in tokens if not t.expired(now)]
        allowed = [t for t in tokens if self.grant(t.name, session.agent).may_use(session)]
        return list(dict.fromkeys(url for token in allowed for url in token.notify))


def _prefix(folder: str) -> str:
    """A path is inside a folder if its prefix starts with the folder's."""
    return os.path.normcase(folder).rstrip(os.sep) + os.sep


def _spelling(key: str) -> str:
    return key.casefold().replace("_", "").replace("-", "").removeprefix("field")


_FOLDER_SPELLINGS = frozenset(map(_spelling, FOLDER_FIELDS))


def _drop_spellings(params: Members, *names: str, exact_too: bool = False) -> bool:
    """Some agents read `session_id` or `CWD` as the field that we checked."""
    spellings = set(map(_spelling, names))
    others = [k for k in params if (exact_too or k not in names) and _spelling(k) in spellings]
    for key in others:
        del params[key]
    return bool(others)


def _drop_overrides(params: Members, checked: tuple[str, ...]) -> bool:
    """Remove all that an agent might read in place of a checked field. True if there was any."""
    changed = _drop_spellings(params, "_meta", *checked)
    # Agents on older Python SDKs let `_meta` overwrite the arguments of their handlers.
    if meta := members(params.get("_meta")):
        kept = meta.pop("sessionId", None)
        if _drop_spellings(meta, *checked, exact_too=True):
            params["_meta"], changed = meta | ({"sessionId": kept} if kept else {}), True
    return changed


def _is_local(url: str) -> bool:
    """Whether `url` leads to the agent's own machine. One that we cannot read might."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".")
    except ValueError:
        return True
    unclear = not host or not host.isascii() or "\\" in parts.netloc or "%" in host
    if unclear or host == "localhost" or host.endswith(".localhost"):
        return True
    try:  # inet_aton reads 127.1 and 0x7f000001 as the agent's HTTP library would
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def named_sessions(params: Any) -> Iterator[str]:
    """Whatever could be a session's id in the parameters of a method that we do not know."""
    todo = [(False, params)]
    while todo:
        likely, item = todo.pop()
        if isinstance(item, dict):
            todo += [("session" in k.lower() or "thread" in k.lower(), v) for k, v in item.items()]
        elif isinstance(item, list):
            todo += [(likely, entry) for entry in item]
        elif likely and isinstance(item, str):
            yield item


@dataclass
class Grant:
    """One token's rights over one agent."""

    rules: Rules
    token: Token
    agent: Agent

    @cached_property
    def workspaces(self) -> dict[str, str]:
        granted = self.token.granted(self.rules.server)
        return {space.name: real for space in granted if (real := self._real(space.path))}

    @cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple(map(_prefix, self.workspaces.values()))

    @cached_property
    def sandbox(self) -> Sandbox:
        return tuple(sorted(self.workspaces.values())) if self.token.sandboxed else None

    @property
    def permissions(self) -> str:
        return self.token.permissions or self.agent.permissions

    # Sessions

    def covers(self, path: str) -> bool:
        return bool(path) and _prefix(path).startswith(self._prefixes)

    def may_use(self, session: Session) -> bool:
        """Whether the session is this user's, and this token could have started it."""
        if session.user != self.token.user or (self.token.sandboxed and session.sandbox is None):
            return False
        return all(map(self.covers, [session.cwd, *session.folders, *(session.sandbox or ())]))

    def may_see_outside(self, cwd: str) -> bool:
        """For a session that was not started through actp."""
        return not self.token.sandboxed and os.path.isabs(cwd) and self.covers(self._real(cwd))

    # Folders

    def _real(self, path: str) -> str:
        try:
            real = self.rules.real_path(path)
            real.encode()  # JSON cannot carry a name that is not UTF-8
        except ValueError:  # that, or a NUL
            return ""
        return real

    def folder(self, given: object, *, extra: bool = False) -> str:
        """The real path for a client's `cwd`, or with `extra` for an additional directory."""
        what, key = ("additional directory", "additionalDirectories") if extra else ("cwd", "cwd")

        def refuse(reason: str) -> Denied:
            names = ", ".join(WORKSPACE_SCHEME + name for name in self.workspaces) or "none"
            message = (
                f"{what} not allowed: {given} ({reason}). This token's folders: {names}. "
                "Choose one with --cwd actp://NAME, or map yours with --map FOLDER=actp://NAME."
            )
            return Denied("cwd_rejected", message, **{key: given})

        if not isinstance(given, str) or text(given) != given:
            raise refuse("it is not a path")
        if len(given) > MAX_PATH_CHARACTERS:
            given = given[:80] + "..."
            raise refuse(f"a path may have {MAX_PATH_CHARACTERS:,} characters")
        path = given
        if not given.startswith(WORKSPACE_SCHEME):
            path = self._place(given, fallback=self.token.cwd_fallback and not extra)
        if path.startswith(WORKSPACE_SCHEME):
            name, _, rest = path.removeprefix(WORKSPACE_SCHEME).partition("/")
            if name not in self.workspaces:
                raise refuse(f"this token has no workspace named {name}")
            path = self._real(os.path.join(self.workspaces[name], rest.lstrip("/")))
            if not (path and _prefix(path).startswith(_prefix(self.workspaces[name]))):
                raise refuse("it leads out of the workspace")
        if not path:
            raise refuse(f"it is not in a workspace on {self.rules.host}")
        if not self.rules.is_folder(path):
            raise refuse(f"{self.rules.host} has no such folder")
        return path

    def _place(self, given: str, *, fallback: bool) -> str:
        if os.path.isabs(given) and self.covers(real := self._real(given)):
            return real
        maps = {
            prefix: WORKSPACE_SCHEME + name.removeprefix(WORKSPACE_SCHEME)
            for prefix, name in self.token.map.items()
        }
        default = self.token.default_workspace if fallback else ""
        return swap_prefix(given, maps) or (WORKSPACE_SCHEME + default if default else "")

    # Modes

    def allows_mode(self, mode: str) -> bool:
        if self.permissions == "auto_deny" and mode in _PERMISSIVE_MODES:
            return False
        if self.agent.allowed_modes:
            return mode in self.agent.allowed_modes
        return mode not in catalog.UNSAFE_MODES

    def check_mode(self, mode: object) -> None:
        if not isinstance(mode, str) or not self.allows_mode(mode):
            raise self._mode_refused(mode)

    def check_option(self, option: object, chosen: object, mode_options: set[str]) -> None:
        if not isinstance(option, str) or option in mode_options | {"mode"}:
            return self.check_mode(chosen if isinstance(option, str) else None)
        word = "on" if chosen is True else chosen
        unsafe = isinstance(word, str) and (
            (option, word) in catalog.UNSAFE_OPTIONS or word in catalog.UNSAFE_MODES
        )
        listed = option in self.agent.allowed_modes or word in self.agent.allowed_modes
        if unsafe and (self.permissions == "auto_deny" or not listed):
            raise self._mode_refused(word if word in catalog.UNSAFE_MODES else option)
        return None

    def _mode_refused(self, mode: object) -> Denied:
        fix = f"list it in `allowed_modes` of agent {self.agent.id} on {self.rules.host}"
        if self.permissions == "auto_deny":
            fix = "use a token whose `permissions` is not auto_deny"
        return Denied("mode_refused", f"mode not allowed: {mode}. To use it, {fix}.", mode=mode)

    # Messages

    def check(self, message: Message, mode_options: set[str]) -> tuple[bool, list[str]]:
        """Whether the parameters changed, and what the client should be told was dropped.

        Raises RpcError to refuse the message.
        """
        method, params = message.method, message.params
        if method in ACCOUNT_METHODS and self.token.sandboxed:
            raise Denied(
                "message_refused",
                f"{method} is not allowed with a sandboxed token. On {self.rules.host}, "
                f"{catalog.login_hint(self.agent)}.",
                method=method,
            )
        if method == "initialize":
            _drop_spellings(params, "clientCapabilities", "capabilities")
            return bool(params), acp.remove_client_powers(params)
        if method == "proxy/successor" and text(params.get("method")).startswith("session/"):
            raise Denied("message_refused", "send session methods directly, not through a proxy")
        if not method.startswith("session/"):
            return False, []
        if not params and value(message.fields.get("params")) not in (None, {}):
            raise Denied("message_refused", f"the parameters of {method} must be an object")
        if not isinstance(value(params.get("sessionId")), str | None):
            raise Denied("message_refused", "sessionId must be a string")
        checked: tuple[str, ...] = ("sessionId",)
        if method == "session/set_mode":
            checked += CHOICE_FIELDS
            self.check_mode(value(params.get("modeId")))
        elif method == "session/set_config_option":
            checked += CHOICE_FIELDS
            self.check_option(value(params.get("configId")), dig(params, "value"), mode_options)
        elif method not in acp.SETUP_METHODS and _HARMLESS_FIELDS.issuperset(params):
            return False, []
        if method in acp.SETUP_METHODS or any(_spelling(k) in _FOLDER_SPELLINGS for k in params):
            return True, self.check_setup(method, params)
        return _drop_overrides(params, checked), []

    def check_setup(self, method: str, params: Members) -> list[str]:
        _drop_spellings(params, "sessionId", "_meta", *FOLDER_FIELDS, *CHOICE_FIELDS)
        keep = set(self.agent.keep_session_meta) - {"claudeCode"}
        meta = {k: v for k, v in (members(params.pop("_meta", None)) or {}).items() if k in keep}
        if meta:
            params["_meta"] = meta
        cwd = value(params.get("cwd"))
        if cwd is not None or (method in acp.SETUP_METHODS and method != "session/list"):
            params["cwd"] = self.folder(cwd)
        if extras := _list(params, "additionalDirectories"):
            params["additionalDirectories"] = [self.folder(path, extra=True) for path in extras]
        if isinstance(options := value(params.get("configOptions")), dict):
            params["configOptions"] = options
            for option, chosen in options.items():
                self.check_option(option, dig(chosen, "value") or chosen, set())
        else:
            for entry in _list(params, "configOptions", of=dict):
                _drop_spellings(entry, *CHOICE_FIELDS)
                self.check_option(entry.get("configId", entry.get("id")), entry.get("value"), set())
        if self.token.mcp_servers == "all" or not (servers := _list(params, "mcpServers", of=dict)):
            return []
        params["mcpServers"] = list(filter(self._allows_mcp, servers))
        dropped = [text(s, "name") or "unnamed" for s in servers if not self._allows_mcp(s)]
        if not (names := ", ".join(dropped)):
            return []
        return [
            f"MCP servers not started: {names}. They would run on {self.rules.host}, "
            "which needs a token with `mcp_servers: all`."
        ]

    def _allows_mcp(self, server: Json) -> bool:
        _drop_spellings(server, "type", "url", "command")
        if self.token.mcp_servers == "none" or "command" in server:
            return False
        if server.get("type") == "acp":  # the client serves it, on its own machine
            return "url" not in server
        return server.get("type") in ("http", "sse") and not _is_local(text(server, "url"))

    def automatic_answer(self, params: Members) -> Json | None:
        """The outcome of a permission request, if policy gives one without asking."""
        kind = {"auto_allow": "allow_once", "auto_deny": "reject_once"}.get(self.permissions)
        for option in objects(params.get("options")) if kind else ():
            if option.get("kind") == kind and self.allows_answer(text(option, "optionId")):
                return {"outcome": "selected", "optionId": option.get("optionId")}
        return {"outcome": "cancelled"} if self.permissions == "auto_deny" else None

    def check_answer(self, result: Members) -> bool:
        """Whether the answer to a permission request may pass. Leaves in it only what was read."""
        _drop_spellings(result, "outcome")
        result["outcome"] = outcome = members(result.get("outcome")) or {}
        _drop_spellings(outcome, "outcome", "optionId")
        option = value(outcome.get("optionId"))
        return option is None or (isinstance(option, str) and self.allows_answer(option))

    def allows_answer(self, option: str) -> bool:
        """Some permission options are named for the mode that they switch to."""
        return option not in _PERMISSIVE_MODES or self.allows_mode(option)


def _list(params: Members, key: str, of: type = object) -> list[Any]:
    """A list among the parameters, put back as it was read."""
    if key not in params:
        return []
    params[key] = found = value(params[key])
    readable = isinstance(found, list) and all(isinstance(entry, of) for entry in found)
    if found is not None and not readable:
        raise Denied("message_refused", f"cannot read {key}: it must be a list, as ACP defines it")
    return found or []
