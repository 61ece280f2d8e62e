"""Real NATS with the configuration of docs/guides/fleet.md, and hosts and gateways that join it."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ruamel.yaml import YAML

from .programs import ACTP, ROOT, Process, clean_environment, need, run_actp
from .server import Server, http, reserve_port
from .waiting import wait_until

HOSTS = ("ws1", "ws2", "ws3")


def documented(start):
    """The block of docs/guides/fleet.md that starts so."""
    blocks = re.findall(
        r"^```\w*\n(.*?)^```$", (ROOT / "docs/guides/fleet.md").read_text(), re.M | re.S
    )
    return next(block for block in blocks if block.startswith(start))


class Daemon(Process):
    """A program on a loopback port that never changes."""

    def __init__(self, fleet, name, ready):
        self._fleet, self._ready = fleet, ready
        self._log = fleet.root / f"{name}.log"
        self.port = fleet.reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.argv = None
        fleet.stack.callback(self._close)

    def start(self):
        with open(self._log, "ab") as log:
            before = self.log().count(self._ready)
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            where = {"env": self._fleet.env, "cwd": self._fleet.root, "start_new_session": True}
            self.process = subprocess.Popen(self.argv, **streams, **where)
        wait_until(lambda: self.log().count(self._ready) > before or not self.running())
        assert self.running(), self.log()
        return self

    def _close(self):
        if self.running():
            self.kill()
        print(self.log())  # pytest shows it when the test has failed
        assert "Traceback (most recent call last)" not in self.log()


class Fleet:
    """Running NATS, and the token `ada` (its text is `token`). `edit` changes nats.conf's text."""

    def __init__(self, edit=str, nodes=1):
        self.stack = ExitStack()
        self._edit, self._count = edit, nodes

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self.stack)
            self.root = Path(tempfile.mkdtemp(prefix="actp-fleet-"))
            self.stack.callback(shutil.rmtree, self.root)
            self.env = clean_environment(self.root)
            self._start_nats()
            self.token = self.create_token("ada")
            on_failure.pop_all()
        return self

    def __exit__(self, *failure):
        self.stack.close()

    def reserve_port(self):
        holder, port = reserve_port()
        self.stack.callback(holder.close)
        return port

    def _start_nats(self):
        need("openssl")
        script = documented("umask").replace("ws1", " ".join(HOSTS))
        script += documented("openssl").partition("nats-server")[0]
        script = script.replace("DNS:nats.example.com", "IP:127.0.0.1")
        subprocess.run(script, shell=True, cwd=self.root, env=self.env, capture_output=True)
        routes = [self.reserve_port() for _ in range(self._count)]
        self.nodes = [self._start_node(number, routes) for number in range(self._count)]
        self.nats = self.nodes[0]
        self.url = ",".join(f"tls://127.0.0.1:{node.port}" for node in self.nodes)
        if self._count > 1:
            wait_until(lambda: any("new metadata leader" in node.log() for node in self.nodes))

    def _start_node(self, number, routes):
        name = f"nats{number + 1}"
        node, websocket_port = Daemon(self, name, "Server is ready"), self.reserve_port()
        node.argv = [need("nats-server"), "-c", f"{name}.conf"]
        self.websocket_url = f"wss://127.0.0.1:{websocket_port}"
        conf = documented("include").replace('"store"', f'"store-{name}"')
        [account] = re.findall(r"^  ws1 {$.*?^  }\n", conf, re.M | re.S)
        conf = conf.replace(account, "".join(account.replace("ws1", host) for host in HOSTS))
        conf = conf.replace("0.0.0.0:4222", f"127.0.0.1:{node.port}")
        conf = conf.replace("0.0.0.0:8443", f"127.0.0.1:{websocket_port}")
        if len(routes) > 1:
            conf += documented("server_name").replace("nats1\n", f"{name}\n")
            conf = conf.replace("0.0.0.0:6222", f"127.0.0.1:{routes[number]}")
            for other, port in enumerate(routes, 1):
                conf = conf.replace(f"nats{other}.example.com:6222", f"127.0.0.1:{port}")
        assert "0.0.0.0" not in conf and "example.com" not in conf
        (self.root / f"{name}.conf").write_text(self._edit(conf))
        return node.start()

    def login(self, user):
        password, authority = self.root / f"{user}.password", self.root / "nats.pem"
        return {"user": user, "password_file": str(password), "tls_ca": str(authority)}

    def actp(self, *args, user="admin", url=None, **options):
        """Run `actp ARGS --fleet URL`."""
        login = {"NATS_USER": user, "NATS_PASSWORD_FILE": f"{user}.password", "NATS_CA": "nats.pem"}
        return run_actp(*args, "--fleet", url or self.url, env=self.env | login, **options)

    def create_token(self, name, *flags):
        return self.actp("token", "create", "--name", name, *flags, check=True).stdout.strip()

    def host(self, name, url=None, joins=True, command=ACTP, **settings):
        """A running Server that has joined."""
        member = YAML(typ="safe").load(documented("server:"))["server"]["fleet"]
        member |= self.login(name) | {"name": name, "url": url or self.url}
        server = Server(fleet=member, **settings)
        self.stack.callback(server.close)
        server.start(command=command)
        wait_until(lambda: not joins or f"joined as {name}" in server.log(), f"{name} to join")
        return server

    def gateway(self, *flags):
        gateway = Daemon(self, f"gateway-{os.urandom(4).hex()}", "listening on")
        gateway.argv = [
            *(*ACTP, "gateway", "--fleet", self.url, "--listen", f"127.0.0.1:{gateway.port}"),
            *("--nats-user", "gateway", "--nats-password-file", "gateway.password"),
            *("--nats-ca", "nats.pem", *flags),
        ]
        gateway.http = lambda path, token=self.token, method="GET", headers=None, body=None: http(
            method, gateway.url + path, token, headers, body
        )
        return gateway.start()
