"""A real `actp serve` in a temporary home, and the machine that its clients run on."""

import base64
import hashlib
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from ruamel.yaml import YAML

from .client import Client
from .programs import ACTP, Process, clean_environment, run_actp
from .proxy import Proxy
from .waiting import PATIENCE_SECONDS, wait_until

AGENT = Path(__file__).with_name("agent.py")
LEFTOVER_SECONDS = 10  # stopping a stubborn agent takes actp several seconds


def agent_entry(id="test", *options, **settings):
    """An entry for `agents:` that runs the test agent: `agent_entry("old", "--no-load")`."""
    return {"id": id, "command": sys.executable, "args": [str(AGENT), *options], **settings}


class Response(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server(Process):
    """Keywords are keys of the `server:` section; `env` adds to the server's environment.

    By default there is one agent, `test`, one workspace, `project` (the folder `workspace`), and
    one token for everything, named `laptop` (its text is `token`). The port never changes.
    """

    STOP_SIGNAL = signal.SIGINT  # as Ctrl-C does, it stops the agents too; SIGTERM leaves them

    def __init__(self, env=None, **settings):
        # Not pytest's tmp_path, which is too long to hold a Unix socket.
        self.root = Path(tempfile.mkdtemp(prefix="actp-")).resolve()
        self.workspace = self.folder("project")
        self.home = self.folder("host/.actp")
        self.env = clean_environment(self.home.parent, **env or {})
        self.client_env = clean_environment(self.folder("laptop"))
        self._reservation, self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = self.root / "server.log"
        self._clients, self._proxies = [], []
        self.settings = {
            "name": "workstation",
            "listen": f"127.0.0.1:{self.port}",
            "shell_env": False,
            "workspaces": [{"name": "project", "path": str(self.workspace)}],
            "agents": [agent_entry()],
        }
        self.configure(**settings)
        self.token = self.create_token("laptop")

    # Set-up

    def folder(self, name):
        """Make a folder that goes away with the server."""
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def configure(self, **settings):
        """Change the settings file. A running server needs `reload` or `restart` to see it."""
        self.settings |= settings
        write_yaml(self.home / "actp.yaml", {"server": self.settings})

    def create_token(self, name, **fields):
        """Add a token, by default for everything and with no sandbox, and return its text."""
        text = "actp_" + base64.b32encode(os.urandom(32)).decode().lower().rstrip("=")
        digest = "sha256:" + hashlib.sha256(text.encode()).hexdigest()
        entry = {"name": name, "hash": digest, "agents": ["*"], "workspaces": ["*"]}
        path = self.home / "tokens.yaml"
        tokens = YAML(typ="safe").load(path)["tokens"] if path.exists() else []
        write_yaml(path, {"tokens": [*tokens, entry | {"sandbox": False} | fields]})
        if self.running() and "expires" not in fields:
            wait_until(lambda: self.http("/api/v1/info", token=text).status == 200, "the token")
        return text

    # The process

    def start(self, *args, command=ACTP):
        """Start `actp serve ARGS`, and wait until it is ready."""
        with open(self._log, "ab") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *args],
                env=self.env,
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._wait_until_ready(lambda info: info.get("pid") == self.process.pid)
        return self

    def _wait_until_ready(self, is_new):
        wait_until(lambda: is_new(self.info()) or not self.running(), "the server to start")
        assert self.running(), f"the server exited:\n{self.log()}"
        self.url = self.info()["url"]

    def restart(self):
        """What `actp restart` does. For a crash, call `kill` and `start`."""
        before = self.info()["startedAt"]
        self.admin("POST", "/restart")
        self._wait_until_ready(lambda info: info.get("startedAt", before) != before)

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    # Using it

    def bridge(self, agent="test", *flags, via=None, token=None, env=None):
        """Start `actp AGENT@URL FLAGS` under a Client. `via` is a Proxy, a URL or a remote."""
        target = f"{agent}@{getattr(via, 'url', via) or self.url}"
        env = {"ACTP_TOKEN": token or self.token, **(env or {})}
        return self.client([*ACTP, target, *map(str, flags)], env)

    def connect(self, *args, capabilities=None, **options):
        """The same as `bridge`, and initialized."""
        client = self.bridge(*args, **options)
        client.initialize(capabilities)
        return client

    def client(self, argv, env=None, **options):
        """Start any stdio ACP command on the clients' machine."""
        env = self.client_env | (env or {})
        self._clients.append(Client(argv, env, self.workspace, **options))
        return self._clients[-1]

    def proxy(self, **options):
        self._proxies.append(Proxy(self.port, **options))
        return self._proxies[-1]

    def actp(self, *args, **options):
        """Run an actp command on the server's machine."""
        return run_actp(*args, env=self.env, **options)

    def client_actp(self, *args, token=None, **options):
        """Run an actp command on the clients' machine, with ACTP_TOKEN set."""
        return run_actp(*args, env=self.client_env | {"ACTP_TOKEN": token or self.token}, **options)

    def http(self, path, method="GET", token=..., headers=None, body=None):
        """Call the token API. `token=None` sends none."""
        token = self.token if token is ... else token
        return http(method, self.url.partition("#")[0] + path, token, headers, body)

    def admin(self, method, path):
        info = self.info()
        return http(method, info["adminUrl"].rstrip("/") + path, info["secret"])

    def open_gate(self, name):
        """Let the test agent go past `gate NAME`."""
        (self.folder("host/.actp/gates") / name).touch()

    # Looking at it

    def info(self):
        """The content of server.json, or {}."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.home / "state/server.json").read_bytes())
        return {}

    def status(self):
        return self.admin("GET", "/status").json()

    def audit(self, event=None):
        if self.running():
            self.status()  # a step logs after it sends, and has ended once the server answers
        entries = map(json.loads, whole_lines(self.home / "logs/audit.jsonl"))
        return [entry for entry in entries if event in (None, entry["event"])]

    def agent_lines(self):
        """Every line that test agents have read, the probe's too, oldest process first."""
        return [line for f in sorted(self.home.glob("agent-log/*")) for line in whole_lines(f)]

    def agent_received(self, method=...):
        """The same as messages: all, those with that method, or with None, the replies."""
        messages = map(json.loads, self.agent_lines())
        return [message for message in messages if method in (..., message.get("method"))]

    def processes(self):
        """The live processes that came from this object, known by its folder, but the server."""
        mark = f"{self.root}{os.sep}"
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = [process.environ().get(name, "") for name in ("HOME", "ACTP_HOME")]
                if any(word.startswith(mark) for word in words + process.cmdline()[1:]):
                    found.append(process)
        return [p for p in found if not (self.running() and p.pid == self.process.pid)]

    # Teardown

    def close(self):
        """Stop everything. Fails if a process is left behind or a traceback was printed."""
        try:
            self._stop_everything()
            with suppress(AssertionError):
                wait_until(lambda: not self.processes(), timeout=LEFTOVER_SECONDS)
        finally:
            leftovers = self._kill_leftovers()
            output = self.log() + "".join(client.stderr for client in self._clients)
            print(output)  # pytest shows it when the test has failed
            self._reservation.close()
            shutil.rmtree(self.root, ignore_errors=True)
        assert not leftovers, f"processes were left behind: {leftovers}"
        assert "Traceback (most recent call last)" not in output, output

    def _stop_everything(self):
        for client in self._clients:
            client.process.kill()
        if self.process and not self.running() and any(self.home.glob("state/keepers/*")):
            self.start()  # only a server can stop the agents that outlived the last one
        if self.running():
            self.stop()

    def _kill_leftovers(self):
        if self.running():
            self.kill()
        leftovers = []
        for process in self.processes():
            with suppress(psutil.Error):
                leftovers.append(" ".join(process.cmdline()))
                process.kill()
        for client in self._clients:
            client.kill()
        for proxy in self._proxies:
            proxy.close()
        return leftovers


def reserve_port():
    """A free port, and a socket that keeps others off it while the server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":  # only Linux lets the server bind beside it
        holder.close()
    return holder, port


def http(method, url, token, headers=None, body=None):
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
    # Checking the certificate is the bridge's job, and has its own tests.
    tls = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    try:
        request = urllib.request.Request(url, body, headers, method=method)
        response = opener.open(request, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Response(response.status, response.headers, response.read())


def write_yaml(path, content):
    draft = path.with_suffix(".draft")
    draft.touch(0o600)
    YAML().dump(json.loads(json.dumps(content, default=str)), draft)
    draft.replace(path)


def whole_lines(path):
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []
