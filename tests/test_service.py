"""The service manager is a stand-in program that records its calls; no real one is ever asked."""

import json
import os
import plistlib
import subprocess
import sys
from pathlib import Path

import pytest
from support import need, wait_until

from actp.config.home import home
from actp.errors import ActpError
from actp.system.service import Launchd, Systemd, WindowsLogon

AWKWARD = """/my files/100%h/$HOME/it's "é"\\;/actp.yaml"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the command uses systemd")


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """`stand_in(NAME, SCRIPT)` puts a program on an otherwise empty PATH, and gives its calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    def make(name, script=""):
        (folder / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$*" >> "$0.calls"\n{script}\n')
        (folder / name).chmod(0o700)
        return lambda: (folder / f"{name}.calls").read_text().splitlines()

    return make


def test_systemd_unit_spares_the_keepers(stand_in, tmp_path):
    calls, service = stand_in("systemctl"), Systemd("/a.yaml", str(tmp_path))
    service.install()
    assert "\nKillMode=process\n" in (tmp_path / ".config/systemd/user/actp.service").read_text()
    service.uninstall()
    assert not service.installed
    assert [call.removeprefix("--user ") for call in calls()] == [
        "daemon-reload",
        "enable actp.service",
        "restart actp.service",
        "disable --now actp.service",
        "daemon-reload",
    ]


@linux_only
def test_systemd_reads_awkward_paths_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("ACTP_HOME", "/my files/100%h\nKillMode=mixed")
    unit = tmp_path / "actp.service"
    unit.write_text(Systemd(AWKWARD, str(tmp_path)).definition())
    env = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": "debug"}
    verify = [need("systemd-analyze"), "--user", "verify", str(unit)]
    done = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and f"{unit}:" not in done.stderr, done.stderr
    # systemd shows the word in double quotes. It turns $$ into $ when it starts the program.
    assert '''"/my files/100%h/\\$\\$HOME/it's \\"é\\"\\\\;/actp.yaml"''' in done.stdout
    assert "Environment: ACTP_HOME=/my files/100%h\nKillMode=mixed\n" in done.stdout
    assert "KillMode: process" in done.stdout


def test_a_failed_install_leaves_nothing(stand_in, tmp_path):
    service = Systemd("/a.yaml", str(tmp_path))
    with pytest.raises(ActpError, match="has no systemctl"):
        service.install()
    stand_in("systemctl", "echo Failed to connect to bus >&2; exit 1")
    with pytest.raises(ActpError, match=r"Failed to connect to bus.*actp serve"):
        service.install()
    assert not service.installed


@pytest.mark.parametrize(("kind", "session"), [("gui", None), ("user", "Background")])
def test_launchd_agent_spares_the_keepers(stand_in, tmp_path, kind, session):
    """A Mac with no desktop login has only the domain `user`."""
    domain = f"{kind}/{os.getuid()}"
    script = f"""case "$1 $2" in "print {domain}") ;; "print {domain}/"*) test -s "$0.job";;
        "bootstrap {domain}") echo on > "$0.job";; bootout*) : > "$0.job";; *) exit 125;; esac"""
    calls, service = stand_in("launchctl", script), Launchd(AWKWARD, str(tmp_path))
    service.install()
    service.install()
    job = plistlib.loads(Path(service.path).read_bytes())
    assert job["AbandonProcessGroup"] is True and job["ProgramArguments"][-1] == AWKWARD
    assert job["EnvironmentVariables"]["ACTP_HOME"] == home()
    assert job.get("LimitLoadToSessionType") == session
    service.uninstall()
    pair = [f"bootstrap {domain} {service.path}", f"bootout {domain}/dev.actp.server"]
    assert [call for call in calls() if not call.startswith("print")] == pair * 2
    assert not service.installed


def test_windows_entry_starts_the_server_with_its_home_and_log(stand_in, tmp_path):
    calls, service = stand_in("reg"), WindowsLogon(AWKWARD, str(tmp_path))
    show = "import json, os, sys; print(json.dumps([os.environ['ACTP_HOME'], sys.argv[-1]]))"
    service.argv[1:4] = ["-c", show]
    service.install()
    wait_until(lambda: Path(service.log).read_text().endswith("\n"), "the program's output")
    assert json.loads(Path(service.log).read_text()) == [home(), AWKWARD]
    service.uninstall()
    assert calls()[0].startswith(f"add {service.RUN_KEY} /v actp") and service.path in calls()[0]
    assert calls()[1] == f"delete {service.RUN_KEY} /v actp /f"


@linux_only
def test_the_command_runs_a_real_server_and_stops_it(stand_in, make_server, tmp_path):
    start = """[ "$2" = restart ] || exit 0
        line=$(/bin/sed -n 's/^ExecStart=.* "actp" \\(".*"-P".*\\)/\\1/p' \\
            ~/.config/systemd/user/actp.service)
        exec > ~/server.log 2>&1
        eval "exec $line" &"""
    stand_in("systemctl", start)
    server = make_server(start=False, env={"PATH": str(tmp_path / "bin")})
    assert server.url in server.actp("service", "install", check=True).stdout
    assert server.http("/health").json() == {"ok": True}
    server.configure(tls_cert="typo.pem", tls_key="typo.key")
    assert "typo.pem" in server.actp("service", "install").stderr
    server.configure(tls_cert="", tls_key="")
    # This stand-in does not stop the old server, which must not pass for the new one.
    assert "a server is already running" in server.actp("service", "install").stderr
    server.configure(typo=True)
    server.actp("service", "uninstall", check=True)
    assert server.info() == {}
    del server.settings["typo"]
    server.configure()
    assert "No service" in server.actp("service", "uninstall", check=True).stdout
    server.start()
    assert "Run `actp stop`" in server.actp("service", "install").stderr
