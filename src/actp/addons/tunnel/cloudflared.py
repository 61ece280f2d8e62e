"""How cloudflared is started, and what its log says."""

import os
import re
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from actp.config.home import in_home
from actp.config.schema import ServerSettings
from actp.errors import ActpError
from actp.system.commands import which
from actp.system.shell import login_environment
from actp.wire.addresses import join_host
from actp.wire.jsontext import dig, objects, text

READ_BYTES = 256 << 10  # of the log at one read
ROTATE_BYTES = 1 << 20  # little, since the next server reads the log from its start
LONGEST_ERROR_CHARS = 300
# The URL stands alone in a box. Errors name api.trycloudflare.com, which is no tunnel.
_QUICK_URL = re.compile(r"\| +(https://[a-z0-9-]+\.trycloudflare\.com) +\|")
_EXPIRED = "Unauthorized: Tunnel not found"


def find(search_path: str) -> str | None:
    return which("cloudflared", path=search_path + os.pathsep + in_home("bin"))


def log_path(server: ServerSettings) -> Path:
    return Path(server.log_dir, "cloudflared.log")


def begin_log(server: ServerSettings) -> None:
    """The log must hold one process's lines only.

    It must exist, too: only then does cloudflared append, which lets `Log` cut it short.
    """
    path = log_path(server)
    with suppress(FileNotFoundError):
        path.replace(f"{path}.1")
    path.touch(0o600)


def config_path(server: ServerSettings) -> Path:
    """An empty configuration. The user's own could hold rules that answer every request 404."""
    return Path(server.state_dir, "cloudflared.yml")


def origin(server: ServerSettings, url: str) -> str:
    """Where cloudflared finds the server that listens at `url`."""
    parts = urlsplit(url)
    host = server.address[0]
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{parts.scheme}://{join_host(host, parts.port or 0)}"


def arguments(server: ServerSettings, origin: str) -> list[str]:
    common = ["tunnel", "--config", str(config_path(server)), "--no-autoupdate"]
    common += ["--loglevel", "info", "--logfile", str(log_path(server)), "--grace-period", "1s"]
    if server.tunnel.mode == "named":
        return [*common, "run"]
    # Off loopback the server has a self-made certificate, and this hop stays on the machine.
    tls = ["--no-tls-verify"] if origin.startswith("https:") else []
    return [*common, "--url", origin, *tls]


def environment(base: dict[str, str]) -> dict[str, str]:
    """With no protocol given, a quick tunnel uses only QUIC, and hangs where UDP is blocked."""
    return {"TUNNEL_TRANSPORT_PROTOCOL": "auto"} | base


def secrets(server: ServerSettings) -> dict[str, str]:
    """The variables that carry a named tunnel's token. Blocks, and raises ActpError."""
    if server.tunnel.mode != "named":
        return {}
    name = server.tunnel.token_env
    env = dict(os.environ)
    if name not in env and server.shell_env:
        env = login_environment(env)
    if not env.get(name, "").strip():
        raise ActpError(
            f"the variable {name} is empty. Put the tunnel's token from Cloudflare in it, and "
            "start the server again."
        )
    return {"TUNNEL_TOKEN": env[name].strip()}


class Log:
    """The state of one cloudflared process, read from its log. Each line of that is JSON."""

    def __init__(self, path: Path, origin: str) -> None:
        self.url = ""
        self.created_at = 0.0  # of a quick tunnel's name
        self.connected = False
        self.expired = False  # Cloudflare has dropped the quick tunnel, and cloudflared goes on
        self.error = ""
        self.route_advice = ""  # why a named tunnel's route may not reach the server
        self._path = path
        self._origin = origin
        self._port = origin.rpartition(":")[2]
        self._position = 0
        self._unrotated = 0  # bytes of the lines read since it was last cut short
        self._kept: dict[str, bytes] = {}  # the lines that the next server will need

    def catch_up(self) -> None:
        with suppress(OSError), self._path.open("r+b") as file:
            file.seek(self._position)
            self._read(file)
            if self._unrotated >= ROTATE_BYTES and not file.read(1):
                self._rotate(file)

    def _read(self, file: BinaryIO) -> None:
        for line in file.readlines(READ_BYTES):
            if line.endswith(b"\n"):
                self._position += len(line)
                line = line.lstrip(b"\0")  # a writer that does not append leaves a hole
                self._unrotated += len(line)
                self._parse(line)

    def _rotate(self, file: BinaryIO) -> None:
        """In place, since cloudflared keeps the file open."""
        with suppress(OSError):  # on a full disk, cutting it short matters more
            shutil.copy(self._path, f"{self._path}.1")
        file.seek(self._position)
        self._read(file)  # what came during the copy
        file.seek(0)
        file.writelines(self._kept.values())
        self._position = file.truncate()
        self._unrotated = 0

    def _parse(self, line: bytes) -> None:
        message = text(line, "message")
        error = text(line, "error")
        if quick := _QUICK_URL.fullmatch(message):
            self.url = quick[1]
            self._kept["url"] = line
            with suppress(ValueError):
                self.created_at = datetime.fromisoformat(text(line, "time")).timestamp()
        elif message == "Updated to new configuration":
            self._read_routes(text(line, "config").encode(errors="replace"))
            self._kept["url"] = line
        elif message == "Registered tunnel connection":
            self.connected = True
            self.error = ""
            self._kept["connected"] = line
        elif text(line, "level") in ("error", "fatal"):
            self.error = ": ".join(filter(None, [message, error]))[:LONGEST_ERROR_CHARS]
            self.expired |= bool(self.created_at) and self.connected and _EXPIRED in error

    def _read_routes(self, config: bytes) -> None:
        """Find the host name that the user's Cloudflare account sends to our port."""
        self.url = ""
        for rule in objects(config, "ingress"):
            host = text(rule, "hostname")
            service = text(rule, "service").rstrip("/")
            if re.fullmatch(r"[A-Za-z0-9.-]+", host) and service.endswith(f":{self._port}"):
                self.url = f"https://{host}"
                self.route_advice = self._advice(host, service, [rule, config])
                return

    def _advice(self, host: str, service: str, scopes: list[object]) -> str:
        """A named tunnel takes these options from Cloudflare only, not from its command line."""
        uses_tls = self._origin.startswith("https:")
        changes = []
        if service.startswith("https:") != uses_tls:
            changes.append(f"set its service to {self._origin}")
        if uses_tls and not any(dig(scope, "originRequest", "noTLSVerify") for scope in scopes):
            changes.append("turn on No TLS Verify, since the server's certificate is self-made")
        if not changes:
            return ""
        return f"At Cloudflare, edit the route of {host}: {', and '.join(changes)}."
