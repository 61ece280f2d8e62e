"""Keeps MCP servers on this machine. The server learns their names, and can start only those."""

import atexit
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from actp.client.forwarding.mcp.definition import Definition, from_acp
from actp.client.streams import BlockingStream
from actp.errors import ActpError, StreamReset
from actp.wire import lines, mcp, rpc
from actp.wire.jsontext import Json, text, value
from actp.wire.mcp_tunnel import UNKNOWN_SERVER
from actp.wire.rpc import Message

if TYPE_CHECKING:
    from actp.client.forwarding.mcp.instance import Instance

MAX_INSTANCES = 100  # an agent starts one for each server and session


class Forwarder:
    """Every session gets the servers of the `configs` files, and with `clients_too` those that
    the client names for it. Raises ActpError for a file that cannot be used."""

    def __init__(
        self, configs: Sequence[str], say: Callable[[str], None], *, clients_too: bool
    ) -> None:
        self._clients_too = clients_too
        self._configured: list[Definition] = []
        if configs:
            from actp.client.forwarding.mcp.config import read_configs

            self._configured = read_configs(configs)
        self._say = say
        self._declared: dict[str, dict[str, Definition]] = {}  # by name, then by id; latest last
        self._instances: dict[str, Instance] = {}
        self._lock = threading.Lock()

    def rewrite(self, data: bytes) -> bytes:
        """The client's lines, with placeholders for its servers."""
        return lines.join(list(map(self._rewrite_line, lines.split(rpc.clean(data)))))

    def _rewrite_line(self, line: bytes) -> bytes:
        message = rpc.parse(line)
        if message and self._replace_servers(message):
            return message.changed(params=message.params)
        return line

    def _replace_servers(self, message: Message) -> bool:
        params = message.params
        entries = value(params.get("mcpServers"))
        opens_session = message.method in mcp.OPENS_SESSION
        if not (opens_session and self._configured) and not entries:
            return False
        if not isinstance(entries, list):  # no agent could read it, and it may hold secrets
            entries = []
        cwd = text(params.get("cwd"))
        folder = cwd if os.path.isdir(cwd) else os.getcwd()
        listed = []
        for entry in entries:
            if not (isinstance(entry, dict) and mcp.is_private(entry)):
                listed.append(entry)
            elif self._clients_too:
                listed.append(self._declare(from_acp(entry, folder)))
            elif all(each.name != text(entry, "name") for each in self._configured):
                listed.append(entry)  # for the guard to withhold
        if opens_session:
            named = {text(entry, "name") for entry in listed}
            listed += [self._declare(each) for each in self._configured if each.name not in named]
        params["mcpServers"] = listed
        return True

    def _declare(self, definition: Definition) -> Json:
        """The id is the same in a reopened editor, so the session need not be opened again."""
        place = f"{zlib.crc32(os.fsencode(definition.folder)):08x}"
        with self._lock:
            known = self._declared.setdefault(definition.name, {})
            same = (id for id, other in known.items() if other == definition)
            id = next(same, f"{place}-{len(known)}" if place in known else place)
            known.pop(id, None)
            known[id] = definition
        return {"type": mcp.FORWARDED, "name": definition.name, "id": id}

    def serve(self, stream: BlockingStream) -> None:
        """The bridge's service. Returns once the stream has ended, and its process if unclaimed."""
        instance = self._resume(stream) or self._start(stream)
        if instance.carry(stream):
            instance.stop()
            atexit.unregister(instance.stop)
            self._instances.pop(instance.name, None)

    def _resume(self, stream: BlockingStream) -> "Instance | None":
        instance = self._instances.get(text(stream.params, "process"))
        return instance if instance and instance.attach(stream) else None

    def _start(self, stream: BlockingStream) -> "Instance":
        from actp.client.forwarding.mcp.instance import Instance

        with self._lock:
            known = self._declared.get(text(stream.params, "name"))
            if not known:
                raise StreamReset(UNKNOWN_SERVER, "the client has no MCP server of that name")
            if len(self._instances) >= MAX_INSTANCES:
                raise ActpError(f"is not started, as {MAX_INSTANCES} others are running")
            latest = next(reversed(known.values()))
            instance = Instance(known.get(text(stream.params, "id"), latest), self._say)
            self._instances[instance.name] = instance
        atexit.register(instance.stop)
        instance.start(stream)
        return instance
