"""A user of Windows, under Wine. `make windows` installs actp there, with its Python and Git."""

import io
import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from .client import Client
from .programs import TOOLS, clean_environment, missing, need
from .server import reserve_port, write_yaml
from .waiting import PATIENCE_SECONDS

INSTALLED = (TOOLS / "windows").resolve()
SCRIPTS = INSTALLED / "venv/Scripts"
STAND_INS = Path(__file__).with_name("windows_stand_ins.py")
_WINE = {
    "WINEPREFIX": str(INSTALLED / "wine"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
}


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


@contextmanager
def wine_running():
    """Otherwise the first test's command would start Wine's services, which hold its pipes."""
    if not (SCRIPTS / "actp.exe").exists():
        missing("Windows' actp is not installed: run `make test-windows`")
    options = {"env": clean_environment(INSTALLED, **_WINE), "stdin": subprocess.DEVNULL}
    with FileLock(INSTALLED / "lock"):  # or one of pytest's workers would end another's Wine
        subprocess.run([need("wineserver"), "--persistent"], **options)
        try:
            subprocess.run([need("wine"), "wineboot"], stderr=subprocess.DEVNULL, **options)
            yield
        finally:
            subprocess.run([need("wineserver"), "--kill"], **options)
            _kill_all_of(INSTALLED)  # its services sometimes outlive it


class Windows:
    """The user's folder is `home`. `programs` is first on the PATH."""

    def __init__(self, home):
        self.home = home
        self.programs = home / "Programs"
        self.programs.mkdir(parents=True)
        self.env = clean_environment(home, **_WINE)
        self.env["ACTP_HOME"] = on_windows(home / "actp")
        folders = (self.programs, INSTALLED / "git/mingw64/bin")
        self.env["WINEPATH"] = ";".join(map(on_windows, folders))
        self._clients = []

    def command(self, *args, program="actp.exe"):
        return [need("wine"), on_windows(SCRIPTS / program), *map(str, args)]

    def run(self, argv, cwd=None, input="", check=True):
        """The output is UTF-8 that fits in a pipe, with its line endings as they are."""
        __tracebackhide__ = True
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(argv, env=self.env, cwd=cwd or self.home, **pipes)
        with process.stdin:
            process.stdin.write(input.encode())
        code = process.wait(4 * PATIENCE_SECONDS)
        done = subprocess.CompletedProcess(
            argv, code, *map(_unread, (process.stdout, process.stderr))
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert not (check and done.returncode), done.stderr
        return done

    def actp(self, *args, **options):
        __tracebackhide__ = True
        return self.run(self.command(*args), **options)

    def start(self, *args, program="actp.exe"):
        self._clients.append(Client(self.command(*args, program=program), self.env, self.home))
        return self._clients[-1]

    def connect(self, *args, cwd=None):
        """An initialized editor."""
        client = self.start(*args)
        client.cwd = on_windows(cwd or self.home)
        client.initialize()
        return client

    def stand_in(self, *args):
        """Starts one of windows_stand_ins.py, and waits until it is ready."""
        program = self.start(on_windows(STAND_INS), *args, program="python.exe")
        program.wait_for(lambda message: message.get("ready"), f"{args[0]} to be ready")
        return program

    def add_script(self, name):
        """Puts one of windows_stand_ins.py on the PATH as a batch file, as npm does."""
        line = f'@"{on_windows(SCRIPTS / "python.exe")}" "{on_windows(STAND_INS)}" {name} %*\r\n'
        (self.programs / f"{name}.cmd").write_bytes(line.encode())

    def set_up_server(self, agent):
        """Writes a server's settings, and returns its URL."""
        reservation, port = reserve_port()
        reservation.close()
        (self.home / "actp").mkdir()
        workspace = {"name": "home", "path": on_windows(self.home)}
        settings = {"listen": f"127.0.0.1:{port}", "workspaces": [workspace], "agents": [agent]}
        write_yaml(self.home / "actp/actp.yaml", {"server": settings})
        return f"http://127.0.0.1:{port}"

    @contextmanager
    def ssh_of(self, laptop):
        """Stands in for ssh.exe: it has the laptop's ssh run with its arguments."""
        results = self.home

        class Relay(socketserver.StreamRequestHandler):
            rbufsize = 0

            def handle(self):
                call = json.loads(self.rfile.readline())
                streams = {"stdin": self.request, "stdout": self.request, "stderr": subprocess.PIPE}
                done = subprocess.run(["ssh", *call["args"]], env=laptop.env, **streams)
                (results / call["result"]).write_bytes(bytes([done.returncode & 255]) + done.stderr)
                with suppress(OSError):
                    self.request.shutdown(socket.SHUT_WR)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
            relay.daemon_threads = True
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            self._add_program("ssh", relay.server_address[1], on_windows(results))
            try:
                yield
            finally:
                relay.shutdown()

    def _add_program(self, name, *args):
        """An .exe as pip makes them: a launcher, the line that names Python, and a zip file."""
        launcher = (SCRIPTS / "actp.exe").read_bytes()
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as files:
            files.write(STAND_INS, "stand_ins.py")
            files.writestr("__main__.py", f"import stand_ins; stand_ins.{name}(*{args!r})")
        start = launcher[: launcher.rindex(b"PK\x03\x04")]
        (self.programs / f"{name}.exe").write_bytes(start + archive.getvalue())

    def processes(self, word=""):
        """This user's, with `word` in their command line."""
        return _processes_of(self.home, word)

    def close(self):
        _kill_all_of(self.home)
        for client in self._clients:
            client.kill()
        log = self.home / "actp/logs/actp.log"
        output = log.read_text() if log.exists() else ""
        output += "".join(client.stderr for client in self._clients)
        print(output)
        shutil.rmtree(self.home, ignore_errors=True)
        assert "Traceback" not in output, output


def _unread(pipe):
    """Does not wait for the end, since Wine leaves our pipes open in every descendant."""
    with pipe:
        os.set_blocking(pipe.fileno(), False)
        return (pipe.read() or b"").decode()


def _processes_of(home, word=""):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == str(home) and word in " ".join(process.cmdline()):
                found.append(process)
    return found


def _kill_all_of(home):
    for process in _processes_of(home):
        with suppress(psutil.Error):
            process.kill()
