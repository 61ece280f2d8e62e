"""Start the server at login: a systemd user unit, a launchd agent or a Windows logon entry.

Each is set up so that stopping or restarting the server leaves its keepers running.
"""

import contextlib
import os
import plistlib
import subprocess
import sys
import time
from abc import ABC, abstractmethod

from actp.config.home import home, in_home
from actp.config.reading import read_text
from actp.config.writing import make_private_folder, write_private
from actp.errors import ActpError
from actp.system.program import windowless_python

MANAGER_TIMEOUT_SECONDS = 60
LAUNCHD_UNLOAD_SECONDS = 20  # launchd kills a job this long after asking it to stop.
POLL_SECONDS = 0.1


class Service(ABC):
    """The server for the settings file `config`, as this system starts it."""

    path: str  # The file that defines it.

    def __init__(self, config: str, log_dir: str) -> None:
        # With -P, files in the folder where the service starts cannot stand in for our modules.
        self.argv = [sys.executable, "-P", "-m", "actp", "serve", "--config", config]
        # A service's own PATH is bare, and often lacks the agents or their interpreter.
        self.env = {name: os.environ[name] for name in ("PATH", "SHELL") if name in os.environ}
        self.env["ACTP_HOME"] = home()
        self.log = os.path.join(log_dir, "service.log")

    @property
    def installed(self) -> bool:
        return os.path.exists(self.path)

    @property
    def advice(self) -> str:
        return f"Its log is {self.log}."

    def install(self) -> None:
        """Define and start it. On ActpError the earlier definition, or none, is back."""
        before = read_text(self.path)
        make_private_folder(os.path.dirname(self.log))
        write_private(self.path, self.definition())
        try:
            self._start()
        except ActpError:
            if before:
                write_private(self.path, before)
            else:
                with contextlib.suppress(ActpError):
                    self._stop()
                os.unlink(self.path)
            raise

    def uninstall(self) -> None:
        self._stop()
        os.unlink(self.path)

    @abstractmethod
    def definition(self) -> str: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...


class Systemd(Service):
    UNIT = "actp.service"
    advice = (
        "Its log: `journalctl --user -u actp`.\n"
        "To keep it running while you are logged out, run `loginctl enable-linger`."
    )

    def __init__(self, config: str, log_dir: str) -> None:
        super().__init__(config, log_dir)
        base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        self.path = os.path.join(base, "systemd", "user", self.UNIT)

    def definition(self) -> str:
        # Through sh, because systemd refuses a program whose own path has a quote or a backslash.
        argv = ["/bin/sh", "-c", 'exec "$@"', "actp", *self.argv]
        variables = [f"{name}={value}" for name, value in self.env.items()]
        lines = [
            "[Unit]",
            "Description=actp server",
            "",
            "[Service]",
            "ExecStart=" + " ".join(_systemd_word(word).replace("$", "$$") for word in argv),
            "ExecReload=/bin/sh -c 'kill -HUP $$MAINPID'",
            *("Environment=" + _systemd_word(variable) for variable in variables),
            "SyslogIdentifier=actp",
            "# Agents outlive the server, and one that runs out of memory does not stop it.",
            "KillMode=process",
            "OOMPolicy=continue",
            "Restart=on-failure",
            "RestartSec=1",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def _start(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", self.UNIT)
        _run("systemctl", "--user", "restart", self.UNIT)

    def _stop(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self.UNIT)

    def uninstall(self) -> None:
        super().uninstall()
        _run("systemctl", "--user", "daemon-reload")


class Launchd(Service):
    """It runs in the desktop's domain, which has the keychain. A user who is logged in only by ssh
    has no such domain, and gets the background one."""

    LABEL = "dev.actp.server"

    def __init__(self, config: str, log_dir: str) -> None:
        super().__init__(config, log_dir)
        self.path = os.path.expanduser(f"~/Library/LaunchAgents/{self.LABEL}.plist")

    @property
    def advice(self) -> str:
        if _in_launchd(_domain("gui")):
            return super().advice
        return (
            f"{super().advice}\nYou are not logged in at this Mac's screen, so agents cannot use "
            "the keychain, and the server may not come back after a reboot until you log in."
        )

    def definition(self) -> str:
        job = launchd_job(self.LABEL, self.argv, self.env)
        job |= {"KeepAlive": {"SuccessfulExit": False}, "StandardErrorPath": self.log}
        if not _in_launchd(_domain("gui")):
            job["LimitLoadToSessionType"] = "Background"
        return plistlib.dumps(job).decode()

    def _start(self) -> None:
        self._stop()
        kind = "gui" if _in_launchd(_domain("gui")) else "user"
        _run("launchctl", "bootstrap", _domain(kind), self.path)

    def _stop(self) -> None:
        for kind in ("gui", "user"):
            job = f"{_domain(kind)}/{self.LABEL}"
            if _in_launchd(job):
                _run("launchctl", "bootout", job)
            # bootout can return before the job has gone, and a bootstrap would then fail.
            deadline = time.monotonic() + LAUNCHD_UNLOAD_SECONDS
            while _in_launchd(job) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


def _domain(kind: str) -> str:
    if sys.platform == "win32":
        raise ActpError("Windows has no launchd")
    return f"{kind}/{os.getuid()}"


def _in_launchd(domain_or_job: str) -> bool:
    with contextlib.suppress(ActpError):
        _run("launchctl", "print", domain_or_job)
        return True
    return False


class WindowsLogon(Service):
    """A Run entry can set no variables and has no stderr, so it names a script that does both."""

    RUN_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run"

    def __init__(self, config: str, log_dir: str) -> None:
        super().__init__(config, log_dir)
        self.path = in_home("service.pyw")

    def definition(self) -> str:
        return logon_script(self.argv, self.env, self.log)

    def _start(self) -> None:
        set_run_entry("actp", self.path)
        _run(sys.executable, self.path)

    def _stop(self) -> None:
        set_run_entry("actp", None)


def launchd_job(label: str, argv: list[str], env: dict[str, str]) -> dict[str, object]:
    return {
        "Label": label,
        "ProgramArguments": argv,
        "EnvironmentVariables": env,
        "RunAtLoad": True,
        "AbandonProcessGroup": True,
        "ProcessType": "Interactive",  # Otherwise launchd throttles the agents' CPU and disk.
    }


def logon_script(argv: list[str], env: dict[str, str], log: str) -> str:
    return (
        "# Starts actp at logon.\n"
        "import os, subprocess\n"
        f"subprocess.Popen(\n    {argv!a},\n    env=os.environ | {env!a},\n"
        f"    stdin=subprocess.DEVNULL,\n    stdout=open({log!a}, 'ab'),\n"
        "    stderr=subprocess.STDOUT,\n"
        "    creationflags=getattr(subprocess, 'CREATE_NO_WINDOW', 0),\n)\n"
    )


def set_run_entry(name: str, script: str | None) -> None:
    """Have Windows run a Python script at logon; with None, no longer."""
    if script is None:
        return _run("reg", "delete", WindowsLogon.RUN_KEY, "/v", name, "/f")
    entry = subprocess.list2cmdline([windowless_python(), script])
    return _run("reg", "add", WindowsLogon.RUN_KEY, "/v", name, "/t", "REG_SZ", "/d", entry, "/f")


def for_this_system(config: str, log_dir: str) -> Service:
    kinds: dict[str, type[Service]] = {"darwin": Launchd, "win32": WindowsLogon}
    return kinds.get(sys.platform, Systemd)(config, log_dir)


def _systemd_word(text: str) -> str:
    escaped = "".join(map(_systemd_character, text.replace("%", "%%")))
    return f'"{escaped}"'


def _systemd_character(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def _run(*argv: str) -> None:
    advice = "Without a service, run `actp serve --detach`, which lasts until a reboot."
    try:
        subprocess.run(argv, capture_output=True, timeout=MANAGER_TIMEOUT_SECONDS, check=True)
    except FileNotFoundError:
        raise ActpError(f"this system has no {argv[0]}. {advice}") from None
    except subprocess.TimeoutExpired:
        raise ActpError(f"`{' '.join(argv)}` did not finish. {advice}") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().rstrip(".")
        raise ActpError(f"`{' '.join(argv)}` failed: {reason}. {advice}") from None
