"""Keeps one cloudflared running for the settings in force.

It runs under a keeper whose name is a digest of how it was started. So the next server adopts it,
URL and all, exactly if it would have started the same tunnel.
"""

import asyncio
import hashlib
import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from actp.addons.tunnel import cloudflared, reach
from actp.agents import keeper
from actp.agents.launch import Launch, base_environment
from actp.config.schema import ServerSettings
from actp.config.writing import make_private_folder, write_private
from actp.errors import ActpError
from actp.net import backoff
from actp.server import keepers
from actp.server.context import Context
from actp.system import processes, sockets
from actp.wire import keeper_frames as frames
from actp.wire.channel import Channel
from actp.wire.jsontext import Json, encode

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25  # between checks of the settings, of the log, and for the program
STEADY_SECONDS = 300.0  # after a run this long, retries start from the shortest wait
SLOW_START_SECONDS = 20.0  # with no connection by then, the user is told what may be wrong
HUNG_SECONDS = 180.0  # and by then it is replaced; falling back from QUIC can take over a minute
NEW_NAME_SECONDS = 20.0  # an earlier look-up of a new name gets "not found", which resolvers keep
RECHECK_BAD_SECONDS = 5.0
RECHECK_GOOD_SECONDS = 30.0
READ_BYTES = 64 << 10


class Supervisor:
    """docs/guides/tunnels.md lists the states that it reports, such as starting and stalled."""

    def __init__(self, server: Context) -> None:
        self._server = server
        self._folder = Path(server.settings.state_dir, "tunnel")
        self._origin = cloudflared.origin(server.settings, server.url)
        self._state = "starting"
        self._error = ""
        self._spawning: asyncio.Future[int] | None = None

    def describe(self) -> Json | None:
        mode = self._server.settings.tunnel.mode
        url = self._server.public_url
        shown = {"mode": mode, "state": self._state, "url": url, "error": self._error}
        return None if mode == "off" else shown

    async def follow_settings(self) -> None:
        while True:
            settings = self._server.settings
            self._report("starting", url="")
            task = asyncio.create_task(self._supervise(settings))
            try:
                while self._server.settings.tunnel == settings.tunnel:
                    await asyncio.sleep(POLL_SECONDS)
            finally:
                task.cancel()

    async def end_keepers(self, keep: str = "") -> None:
        if self._spawning:  # its thread goes on when the task that waited for it is cancelled
            await asyncio.wait([self._spawning])
        for name in {path.stem for path in self._folder.glob("*")} - {keep}:
            await asyncio.to_thread(processes.end_run_processes, name)
            for path in self._folder.glob(f"{name}*"):
                path.unlink(missing_ok=True)

    def _report(self, state: str, error: str = "", *, url: str) -> None:
        if url and url != self._server.public_url:
            log.info("the tunnel's URL is %s", url)
        if state == "reachable" and self._state != "reachable":
            log.info("the tunnel is reachable at %s", url)
        if error and (state, error) != (self._state, self._error):
            log.warning("tunnel: %s", error)
        self._state = state
        self._error = error
        self._server.public_url = url

    async def _supervise(self, settings: ServerSettings) -> None:
        if settings.tunnel.mode == "off":
            await self.end_keepers()
            return
        waited = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._run(settings)
            except (ActpError, OSError) as error:
                self._report("failed", str(error), url="")
            await self.end_keepers()
            if time.monotonic() - began > STEADY_SECONDS:
                waited = 0.0
            pause = backoff.RESTART.pause(waited)
            await asyncio.sleep(pause)
            waited += pause

    async def _run(self, settings: ServerSettings) -> None:
        """One cloudflared, from its start or adoption. Raises ActpError with why it ended."""
        arguments = cloudflared.arguments(settings, self._origin)
        secrets = await asyncio.to_thread(cloudflared.secrets, settings)
        name = hashlib.sha256(encode([arguments, secrets])).hexdigest()[:16]
        path = str(self._folder / name)
        await self.end_keepers(keep=name)
        try:
            descriptor = sockets.connect(path)
            pid = 0
        except OSError:
            await self.end_keepers()
            pid = await self._start(settings, path, arguments, secrets)
            descriptor = sockets.connect(path)
        tunnel = cloudflared.Log(cloudflared.log_path(settings), self._origin)
        ended = asyncio.create_task(_wait_for_exit(descriptor))
        checks = asyncio.create_task(self._watch_reachability(tunnel))
        advice = f"Its log is {cloudflared.log_path(settings)}."
        deadline = time.monotonic() + HUNG_SECONDS
        try:
            while not ended.done() and not tunnel.expired:
                tunnel.catch_up()
                if not tunnel.connected and time.monotonic() > deadline:
                    raise ActpError(
                        f"cloudflared did not connect in {HUNG_SECONDS:.0f} s. {advice}"
                    )
                await asyncio.wait([ended], timeout=POLL_SECONDS)
        finally:
            checks.cancel()
            ended.cancel()
        if tunnel.expired:
            raise ActpError("Cloudflare has ended this quick tunnel; the next has a new URL")
        await asyncio.to_thread(processes.reap_keeper, name, pid)
        raise ActpError(f"cloudflared stopped: {ended.result()}. {advice}")

    async def _start(
        self, settings: ServerSettings, path: str, arguments: list[str], secrets: dict[str, str]
    ) -> int:
        env = await asyncio.to_thread(base_environment, settings)
        while not (program := cloudflared.find(env["PATH"])):
            self._report("missing", "cloudflared is missing; run `actp tunnel install`", url="")
            await asyncio.sleep(POLL_SECONDS)
        self._report("starting", url="")
        for folder in (self._folder, settings.log_dir):
            make_private_folder(str(folder))
        write_private(str(cloudflared.config_path(settings)), "{}\n")
        cloudflared.begin_log(settings)
        env = cloudflared.environment(env) | secrets
        launch = Launch([program, *arguments], env, settings.state_dir)
        self._spawning = asyncio.ensure_future(asyncio.to_thread(keepers.spawn, path, launch))
        pid = await asyncio.shield(self._spawning)
        if os.path.exists(path + keeper.REMAINS_SUFFIX):
            await asyncio.to_thread(processes.reap_keeper, os.path.basename(path), pid)
            raise ActpError(f"cannot run {program}. Remove it, and run `actp tunnel install`.")
        return pid

    async def _watch_reachability(self, tunnel: cloudflared.Log) -> None:
        checked = ""
        due = 0.0
        has_answered = False
        slow_at = time.monotonic() + SLOW_START_SECONDS
        while True:
            if not tunnel.connected and time.monotonic() > slow_at:
                self._report("stalled", _why_stalled(tunnel), url=tunnel.url)
            elif not tunnel.url and tunnel.connected:
                advice = f"give the tunnel a public hostname for {self._origin} at Cloudflare"
                self._report("unrouted", advice, url="")
            elif not tunnel.connected or 0 <= time.time() - tunnel.created_at < NEW_NAME_SECONDS:
                self._report("starting", tunnel.error, url=tunnel.url)
            elif tunnel.url != checked or time.monotonic() >= due:
                if tunnel.url != checked:
                    self._report("starting", url=tunnel.url)
                checked = tunnel.url
                is_new = bool(tunnel.created_at) and not has_answered
                problem = await reach.problem(checked, new_name=is_new)
                has_answered |= not problem
                error = problem and f"the URL does not answer yet: {problem}"
                if problem and tunnel.route_advice:
                    error = f"{error.rstrip('.')}. {tunnel.route_advice}"
                self._report("unreachable" if problem else "reachable", error, url=checked)
                due = time.monotonic() + (RECHECK_BAD_SECONDS if problem else RECHECK_GOOD_SECONDS)
            await asyncio.sleep(POLL_SECONDS)


def _why_stalled(tunnel: cloudflared.Log) -> str:
    said = f" It says: {tunnel.error}" if tunnel.error else ""
    return f"cloudflared has not connected yet. A firewall must let it out to port 7844.{said}"


async def _wait_for_exit(descriptor: int) -> str:
    """Be the keeper's server until cloudflared exits. Returns why it exited."""
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    channel = Channel()  # its lines are stdout's, which nobody needs: none is acknowledged
    parser = frames.Reader(channel)
    try:
        writer.write(frames.hello(channel))
        with suppress(OSError):
            while data := await reader.read(READ_BYTES):
                _, controls = parser.feed(data)
                for kind, _, payload in controls:
                    if kind == frames.EXITED:
                        writer.write(frames.frame(frames.RELEASE))
                        return _exit_reason(payload)
        return "its keeper was ended"
    finally:
        writer.close()


def _exit_reason(exited: bytes) -> str:
    code, *stderr = exited.decode(errors="replace").strip().splitlines()
    # Two lines, since a pointer to --help may follow a refusal.
    reasons = [line for line in stderr[-2:] if " INF " not in line]
    return " ".join([*reasons, f"(exit code {code})"])
