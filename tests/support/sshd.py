"""A host to ssh to, and a laptop that knows it.

The host is a real sshd in namespaces of its own, run by the user `dev`, who is not root. It has its
own processes and home, no network, and no pip. Its sshd takes connections from a loopback port
that is opened outside and handed in.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from actp.hosts import bundle

from .client import Client, counted
from .programs import ACTP, ROOT, TOOLS, clean_environment, need, run_actp
from .waiting import PATIENCE_SECONDS, wait_until

HOME = "/home/dev"
PASSWORD = "made-up password"
ENDLESS = "stream 1000000 5"  # a prompt for the demo agent
UP_SECONDS = 400  # with downloads
# What package managers need to find their registries and caches.
_DOWNLOADS = {
    name: value
    for name, value in os.environ.items()
    if name.upper().startswith(("UV_", "SSL_CERT_", "RATTLER_", "NODE_EXTRA_", "NPM_CONFIG_"))
    or name.lower().endswith("_proxy")
}
_CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
_INETD = """
import socket, subprocess, sys
listener = socket.socket(fileno=int(sys.argv[1]))
while True:
    with listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        subprocess.Popen(sys.argv[2:], stdin=connection, stdout=connection)
"""
_NOISE = "echo Welcome to the machine; echo 'a warning' >&2; printf 'no newline'\n"


class Host:
    """`without` names programs that it lacks. `sshd` is more lines for sshd's settings.
    With `network`, it shares this machine's. `mounts` are more arguments for bubblewrap."""

    def __init__(self, shell="bash", without=(), sshd="", network=False, mounts=()):
        self._programs = {name: need(name) for name in ("bwrap", "sshd", "ssh-keygen", shell)}
        self.root = Path(tempfile.mkdtemp(prefix="actp-host-")).resolve()
        self.home = self.root / "home"
        self.programs = self.home / ".actp/programs"
        self.bin = self.root / "bin"  # first on its PATH
        self._options = [*([] if network else ["--unshare-net"]), *_hiding(without), *mounts]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._process = None
        self._write_files(self._programs[shell], sshd, network)
        self.boot()

    def _write_files(self, shell, sshd, network):
        for folder in (self.home / ".config/fish", self.home / ".ssh", self.bin):
            folder.mkdir(parents=True)
        for name in (".bashrc", ".zshenv", ".config/fish/config.fish"):
            (self.home / name).write_text(_NOISE)
        (self.home / ".tcshrc").write_text("echo Welcome to the machine\n")
        keygen(self.root / "key")
        hashed = subprocess.check_output([need("openssl"), "passwd", "-6", PASSWORD], text=True)
        (self.root / "passwd").write_text(f"dev:{hashed.strip()}:1000:1000::{HOME}:{shell}\n")
        (self.root / "group").write_text("dev:x:1000:\n")  # sshd could not give a terminal to `tty`
        variables = {"PATH": "/opt/host/bin:/usr/bin:/bin", **(_DOWNLOADS if network else {})}
        settings = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (self.root / "sshd_config").write_text(
            f"{sshd}\nHostKey /opt/host/key\nUsePAM no\nStrictModes no\nDisableForwarding yes\n"
            f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nSetEnv {settings}\n"
        )

    def boot(self):
        argv = [self._programs["bwrap"], "--unshare-user", "--uid", "1000", "--gid", "1000"]
        argv += ["--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        argv += ["--tmpfs", "/tmp", "--bind", self.home, HOME]
        ours = {sys.prefix, sys.base_prefix, ROOT / "src", TOOLS.resolve()}
        for folder in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"):
            if os.path.islink(folder):  # a second mount of /usr/bin would show what is hidden there
                argv += ["--symlink", os.readlink(folder), folder]
            else:
                ours.add(folder)
        for folder in sorted(map(str, ours)):
            argv += ["--ro-bind-try", folder, folder]
        argv += ["--ro-bind", self.root, "/opt/host"]
        for name in ("passwd", "group"):
            argv += ["--ro-bind", self.root / name, f"/etc/{name}"]
        argv += [*self._options, sys.executable, "-S", "-c", _INETD, self._listener.fileno()]
        argv += [self._programs["sshd"], "-i", "-E", "/home/dev/sshd.log"]
        argv += ["-f", "/opt/host/sshd_config"]
        self._process = psutil.Popen(
            list(map(str, argv)),
            env={},
            stdin=subprocess.DEVNULL,
            pass_fds=[self._listener.fileno()],
        )

    def power_off(self):
        if self._process.poll() is not None:
            return
        processes = self.processes()
        self._process.kill()
        self._process.wait()
        wait_until(lambda: not any(map(_is_alive, processes)), "the host's processes to end")

    def close(self):
        self.power_off()
        self._listener.close()
        with suppress(OSError):
            print((self.home / ".actp/logs/actp.log").read_text())
        shutil.rmtree(self.root, ignore_errors=True)

    def processes(self, word=""):
        """Those with `word` in their command line."""
        found = []
        for process in self._process.children(recursive=True):
            with suppress(psutil.Error):
                if word in " ".join(process.cmdline()) and _is_alive(process):
                    found.append(process)
        return found

    def servers(self):
        return self.processes("-m actp serve")

    def cut_connections(self):
        for process in self.processes("sshd: dev"):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def logged(self, words):
        """How often sshd's log has them."""
        log = self.home / "sshd.log"
        return log.read_text().count(words) if log.exists() else 0

    def add_program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def preinstall(self):
        """Makes it look as if `up` had uploaded this actp, Node and Git. Nothing is downloaded."""
        build = self.programs / "actp-0"
        packages = build / f"lib/python{sysconfig.get_python_version()}/site-packages"
        packages.mkdir(parents=True)
        (packages / "ours.pth").write_text(f"{ROOT / 'src'}\n{sysconfig.get_path('purelib')}\n")
        (build / "bin").mkdir()
        python = os.path.realpath(sys.executable)
        bundle.write_environment(build, python, f"{HOME}/.actp/programs/actp-0")
        (self.programs / "current").symlink_to("actp-0")
        self.pretend_to_have_node()
        return self

    def pretend_to_have_node(self):
        for name in ("node", "npm", "npx"):
            self.add_program(name, "echo v22.0.0")
        return self


class Laptop:
    """A user with an ssh key, whose `ssh` reads only the configuration that `knows` writes."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="actp-laptop-")).resolve()
        self._clients = []
        keygen(self.home / "key")
        (self.home / "bin").mkdir()
        ssh = shlex.join([need("ssh"), "-F", str(self.home / "ssh_config")])
        self.add_program("ssh", f'exec {ssh} "$@"')
        self.env = clean_environment(self.home, XDG_CACHE_HOME=_CACHE, **_DOWNLOADS)
        self.env["PATH"] = f"{self.home / 'bin'}:{self.env['PATH']}"

    def add_program(self, name, script):
        path = self.home / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def knows(self, host, name="devbox", *lines, port=None):
        with open(host.home / ".ssh/authorized_keys", "a") as keys:
            keys.write((self.home / "key.pub").read_text())
        with open(self.home / "known_hosts", "a") as known:
            known.write(f"{name} {(host.root / 'key.pub').read_text()}")
        with open(self.home / "ssh_config", "a") as config:
            config.write("\n".join([f"Host {name}", *lines, ""]))
            config.write(
                f"HostName 127.0.0.1\nPort {port or host.port}\nUser dev\nHostKeyAlias {name}\n"
                f"IdentityFile {self.home}/key\nIdentitiesOnly yes\nIdentityAgent none\n"
                f"UserKnownHostsFile {self.home}/known_hosts\nKexAlgorithms curve25519-sha256\n"
            )
        return self

    def actp(self, *args, **options):
        return run_actp(*args, env=self.env, **options)

    def up(self, *args, command=ACTP, check=True):
        argv = [*command, "up", *(args or ["devbox"])]
        done = subprocess.run(
            argv, env=self.env, input="", capture_output=True, text=True, timeout=UP_SECONDS
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert not (check and done.returncode), done.stderr
        return done

    def client(self, *args, cwd="/"):
        self._clients.append(Client([*ACTP, *args], self.env, cwd))
        return self._clients[-1]

    def bridge(self, address="demo@devbox", *flags):
        return self.client(address, "--cwd", "actp://home", *flags)

    def connect(self, *args):
        client = self.bridge(*args)
        client.initialize()
        return client

    def ssh_processes(self):
        """Its masters too, which have left their parents and taken their sockets' names."""
        found = []
        for process in psutil.process_iter(["name", "cmdline"]):
            if process.info["name"] == "ssh" and str(self.home) in str(process.info["cmdline"]):
                found.append(process)
        return found

    def kill_ssh(self):
        for process in self.ssh_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def close(self):
        for client in self._clients:
            client.process.kill()
            client.process.wait(PATIENCE_SECONDS)
            print(client.stderr)
        self.kill_ssh()
        shutil.rmtree(self.home, ignore_errors=True)


def assert_streams_whole(client, session, turn):
    """The ENDLESS turn goes on, and no chunk of it was lost or repeated."""
    client.wait_for_text(f" {len(client.text().split()) + 20} ")
    client.cancel(session)
    assert turn.result()["stopReason"] == "cancelled"
    assert turn.text() == counted(len(turn.text().split()))


def keygen(path):
    subprocess.run([need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


def _hiding(names):
    """Arguments for bubblewrap that leave the host no program whose name starts so."""
    argv = []
    for name in ("pip", *names):
        for path in {each.resolve() for each in Path("/usr/bin").glob(f"{name}*")}:
            argv += ["--ro-bind", "/dev/null", path] if path.is_file() else []
    if not Path(sys.base_prefix).is_relative_to("/usr/local"):
        argv += ["--tmpfs", "/usr/local"]
    return argv


def _is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
