"""Checks a client's message against its token's rights.

A check changes the parameters in place, and the caller encodes them again, so that the agent reads
what was checked. What cannot be read is refused.
"""

from collections.abc import Collection, Iterator
from typing import Any

from actp.config import catalog
from actp.core import choices, folders
from actp.core.folders import Lookups
from actp.core.modes import ModePolicy
from actp.core.policy import Denied, Grant
from actp.wire import acp, forwarding, mcp
from actp.wire.jsontext import Json, Members, dig, members, text, value
from actp.wire.rpc import Message

FOLDER_FIELDS = ("cwd", "additionalDirectories", "mcpServers")
CHOICE_FIELDS = ("modeId", "configId", "value", "configOptions")
_HARMLESS_FIELDS = frozenset(("sessionId", "prompt"))  # most messages have no others
LOGIN_METHODS = frozenset(("authenticate", "auth/login"))
LOGOUT_METHODS = frozenset(("logout", "auth/logout", "authentication/logout"))
ACCOUNT_METHODS = LOGIN_METHODS | LOGOUT_METHODS | {"providers/set", "providers/disable"}
# What passes in the `_meta` of a set-up, True standing for a whole member. These give no right
# that a prompt does not: instructions, fewer tools, where to fork, a list's length, and tracing.
_SAFE_META: Json = {
    "systemPrompt": True,
    "disableBuiltInTools": True,
    "mcpStartupAwaitTimeoutMs": True,
    "jetbrains": {"air": {"version": True, "fork": True, "customInstructions": True, "list": True}},
    "traceparent": True,
    "tracestate": True,
    "baggage": True,
}
SHOWN_KEYS = 8
SHOWN_KEY_CHARACTERS = 60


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
            if kept:
                meta["sessionId"] = kept
            params["_meta"] = meta
            changed = True
    return changed


def _safe_part(given: Members, safe: Json, prefix: str, dropped: list[str]) -> Members:
    """The members that `safe` names. Adds the others' paths to `dropped`."""
    kept: Members = {}
    for key, item in given.items():
        if safe.get(key) is True:
            kept[key] = item
        elif key in safe and (inner := members(item)) is not None:
            if part := _safe_part(inner, safe[key], f"{prefix}{key}.", dropped):
                kept[key] = part
        else:
            dropped.append(prefix + key)
    return kept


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


class Check:
    """Each method raises Denied to refuse."""

    def __init__(self, grant: Grant, lookups: Lookups) -> None:
        self.changed = False  # the parameters
        self.notes: list[str] = []  # what the client should be told was dropped
        self._grant = grant
        self._lookups = lookups

    @property
    def _modes(self) -> ModePolicy:
        return ModePolicy(self._grant, refusing=self._grant.permissions == "auto_deny")

    def message(self, message: Message, params: Members, mode_options: Collection[str]) -> None:
        """`params` is a copy of the message's own, to change."""
        method = message.method
        if method.startswith("session/"):
            self._session_message(message, params, mode_options)
        elif method == "initialize":
            _drop_spellings(params, "clientCapabilities", "capabilities")
            self.changed = bool(params)
            self.notes += acp.remove_client_powers(params)
        elif method in ACCOUNT_METHODS and self._grant.token.sandboxed:
            raise Denied(
                "message_refused",
                f"{method} is not allowed with a sandboxed token. {_login_advice(self._grant)}.",
                method=method,
            )
        elif method == "proxy/successor" and text(params.get("method")).startswith("session/"):
            raise Denied("message_refused", "send session methods directly, not through a proxy")

    def _session_message(
        self, message: Message, params: Members, mode_options: Collection[str]
    ) -> None:
        method = message.method
        if not params and value(message.fields.get("params")) not in (None, {}):
            raise Denied("message_refused", f"the parameters of {method} must be an object")
        if not isinstance(value(params.get("sessionId")), str | None):
            raise Denied("message_refused", "sessionId must be a string")
        checked: tuple[str, ...] = ("sessionId",)
        if method == choices.SET_MODE:
            checked += CHOICE_FIELDS
            self._modes.check(value(params.get("modeId")))
        elif method == choices.SET_OPTION:
            checked += CHOICE_FIELDS
            option = value(params.get("configId"))
            self._modes.check_option(option, dig(params, "value"), mode_options)
        elif method not in acp.SETUP_METHODS and _HARMLESS_FIELDS.issuperset(params):
            return
        if method in acp.SETUP_METHODS or any(_spelling(k) in _FOLDER_SPELLINGS for k in params):
            self.setup(method, params)
        else:
            self.changed = _drop_overrides(params, checked)

    def setup(self, method: str, params: Members) -> None:
        """For parameters that name folders, and may hold options and MCP servers."""
        self.changed = True
        _drop_spellings(params, "sessionId", "_meta", *FOLDER_FIELDS, *CHOICE_FIELDS)
        self._meta(params)
        cwd = value(params.get("cwd"))
        if cwd is not None or (method in acp.SETUP_METHODS and method != "session/list"):
            params["cwd"] = folders.resolve(self._grant, self._lookups, cwd)
        if extras := _list(params, "additionalDirectories"):
            params["additionalDirectories"] = [
                folders.resolve(self._grant, self._lookups, path, extra=True) for path in extras
            ]
        self._initial_options(params)
        self._mcp_servers(params)

    def _meta(self, params: Members) -> None:
        keep = set(self._grant.agent.keep_session_meta) - {"claudeCode"}
        given = members(params.pop("_meta", None)) or {}
        dropped: list[str] = []
        unchecked = {key: item for key, item in given.items() if key not in keep}
        kept = _safe_part(unchecked, _SAFE_META, "", dropped)
        if kept := kept | {key: item for key, item in given.items() if key in keep}:
            params["_meta"] = kept
        if dropped:
            names = ", ".join(name[:SHOWN_KEY_CHARACTERS] for name in dropped[:SHOWN_KEYS])
            self.notes.append(
                f"Not passed to the agent, as it could get around this token's limits: `_meta` "
                f"{names}. See `keep_session_meta` in the settings on {self._grant.rules.host}."
            )

    def _initial_options(self, params: Members) -> None:
        if isinstance(options := value(params.get("configOptions")), dict):
            params["configOptions"] = options
            for option, chosen in options.items():
                self._modes.check_option(option, dig(chosen, "value") or chosen, ())
            return
        for entry in _list(params, "configOptions", of=dict):
            _drop_spellings(entry, *CHOICE_FIELDS)
            self._modes.check_option(entry.get("configId", entry.get("id")), entry.get("value"), ())

    def _mcp_servers(self, params: Members) -> None:
        token = self._grant.token
        servers = _list(params, "mcpServers", of=dict)
        dropped = [server for server in servers if not self._allows_mcp(server)]
        if not dropped:
            return
        params["mcpServers"] = list(filter(self._allows_mcp, servers))
        host = self._grant.rules.host
        if all(map(mcp.is_forwarded, dropped)):
            reason = f"Token {token.name} cannot forward them to {host}; see its settings there."
        else:
            reason = f"To run on {host}, they need `--offer-mcp`."
            if token.mcp_servers != "all":
                reason += " Commands and loopback URLs also need a token with `mcp_servers: all`."
            if self._may_forward:
                reason += " To run them on your own machine, add `--forward mcp` to actp's command."
        names = ", ".join(text(server, "name") or "unnamed" for server in dropped)
        self.notes.append(f"MCP servers not started: {names}. {reason}")

    @property
    def _may_forward(self) -> bool:
        token = self._grant.token
        allowed = token.mcp_servers != "none" and forwarding.MCP not in token.forbidden
        return allowed and self._grant.rules.mcp_shim is not None

    def _allows_mcp(self, server: Json) -> bool:
        if mcp.is_forwarded(server):
            return self._may_forward
        if server.get("type") == mcp.WITHHELD:
            return False
        if self._grant.token.mcp_servers == "all":
            return True
        _drop_spellings(server, "type", "url", "command")
        if self._grant.token.mcp_servers == "none" or "command" in server:
            return False
        if server.get("type") == "acp":  # the client serves it, on its own machine
            return "url" not in server
        return server.get("type") in ("http", "sse") and not mcp.is_local_url(text(server, "url"))


def chosen_option(result: Members) -> object:
    """The option in the answer to a permission request. Leaves in `result` only what was read."""
    _drop_spellings(result, "outcome")
    result["outcome"] = outcome = members(result.get("outcome")) or {}
    _drop_spellings(outcome, "outcome", "optionId")
    return value(outcome.get("optionId"))


def _list(params: Members, key: str, of: type = object) -> list[Any]:
    """A list among the parameters, put back as it was read."""
    if key not in params:
        return []
    params[key] = found = value(params[key])
    readable = isinstance(found, list) and all(isinstance(entry, of) for entry in found)
    if found is not None and not readable:
        raise Denied("message_refused", f"cannot read {key}: it must be a list, as ACP defines it")
    return found or []


def _login_advice(grant: Grant) -> str:
    if grant.agent.share_login:
        return f"On {grant.rules.host}, {catalog.login_hint(grant.agent)}"
    return catalog.sandbox_login_hint(grant.agent)
