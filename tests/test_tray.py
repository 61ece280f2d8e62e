"""The tray icon, on a virtual screen with a real tray, driven by mouse and keyboard."""

import os
import subprocess
import sys
import tarfile

import pytest
from support import ACTP, ROOT, gone, need, wait_until
from support.desktop import Desktop

from actp.desktop.machine import Machine

PASTE = "from PySide6.QtGui import *; app = QGuiApplication(); print(app.clipboard().text())"


class Screen:
    def __init__(self):
        read, write = os.pipe()
        argv = [need("Xvfb"), "-displayfd", str(write), "-screen", "0", "640x400x24", "-noreset"]
        self.programs = [subprocess.Popen(argv, pass_fds=[write], stderr=subprocess.DEVNULL)]
        os.close(write)
        with open(read) as file:
            self.env = {"DISPLAY": f":{file.readline().strip()}", "LANG": "C.UTF-8"}

    def add_tray(self):
        argv = [need("trayer"), "--edge", "top", "--align", "left", "--widthtype", "request"]
        self.programs.append(subprocess.Popen(argv, env=self.env, stderr=subprocess.DEVNULL))
        wait_until(lambda: self.windows("--class", "trayer"), "the tray")

    def do(self, *args):
        argv = [need("xdotool"), *args]
        return subprocess.run(argv, env=self.env, capture_output=True, text=True).stdout

    def windows(self, *which):
        return set(self.do("search", "--onlyvisible", *which).split())

    def choose(self, *keys):
        """Open the icon's menu, and press keys in it."""
        icon = wait_until(lambda: self.windows("--class", "actp"), "the icon")

        def opened():  # a click that follows another too soon counts as a double one
            if not (menu := self.windows("--class", "actp") - icon):
                self.do("mousemove", "--window", min(icon), "8", "8", "click", "3", "sleep", "0.5")
            return menu

        wait_until(opened, "the menu")
        self.do("key", *keys)
        wait_until(lambda: not self.windows("--class", "actp") - icon, "the menu to close")

    def clipboard(self):
        return subprocess.check_output([sys.executable, "-c", PASTE], env=self.env, text=True)

    def close(self):
        for program in reversed(self.programs):
            program.terminate()
            program.wait()


@pytest.fixture
def screen():
    pytest.importorskip("PySide6")
    screen = Screen()
    yield screen
    screen.close()


@pytest.fixture
def desktop(screen):
    desktop = Desktop(screen.env)
    desktop.env["TMPDIR"] = str(desktop.folder("tmp"))
    desktop.actp("init", desktop.workspace, "--listen", f"127.0.0.1:{desktop.port}", check=True)
    yield desktop
    desktop.close()


def use_the_menu(screen, desktop, program):
    screen.add_tray()
    first = desktop.open("tray", program=program)
    pid = wait_until(lambda: desktop.info().get("pid"), "the server")
    assert desktop.open("tray", program=program).partition("?")[0] == first.partition("?")[0]
    assert desktop.apps[1].wait(30) == 0  # a second tray only has the first open its dashboard
    screen.choose("o")
    assert len(set(wait_until(lambda: desktop.opened()[2:] and desktop.opened(), "a link"))) == 3
    entry = desktop.user_home / ".config/autostart/actp.desktop"
    screen.choose("l")
    wait_until(entry.exists, "the autostart entry")

    client = desktop.connect("demo", token=desktop.create_token("guest"))
    client.prompt(client.new_session(), "permission")
    client.question()

    def first_item_opens_activity():
        screen.choose("Down", "Return")
        return any(link.endswith("#activity") for link in desktop.opened())

    wait_until(first_item_opens_activity, "the question in the menu")
    screen.choose("Down", "Down", "Return")
    assert screen.clipboard().strip() == desktop.url
    screen.choose("q")
    assert desktop.apps[0].wait(30) == 0 and gone(pid)


def test_the_menu(screen, desktop):
    use_the_menu(screen, desktop, ACTP)


@pytest.mark.parametrize(
    "why",
    ["this desktop has no tray", pytest.param("Qt cannot use this screen", marks=pytest.mark.full)],
)
def test_with_no_tray_it_opens_the_page(screen, desktop, why):
    if "screen" in why:
        screen.close()
    assert "/?t=" in desktop.open("tray")
    assert why in desktop.log()
    wait_until(desktop.info, "the server")


def test_what_the_menu_says(server, monkeypatch):
    tray = pytest.importorskip("actp.desktop.tray")
    monkeypatch.setenv("ACTP_HOME", str(server.home))
    client = server.connect()
    client.prompt(client.new_session(), "permission")
    title = client.question()["params"]["toolCall"]["title"]
    assert tray.summarize(Machine(None)) == (
        "waiting",
        "Sharing 1 agent, 1 link",
        f"1 question waiting: {title}",
        server.url,
    )
    server.stop()
    assert tray.summarize(Machine(None)) == ("off", "Not sharing", "", "")


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_desktop_bundle(screen, desktop, tmp_path):
    pytest.importorskip("PyInstaller", reason="install packaging/requirements.txt")
    build = [sys.executable, ROOT / "packaging/build.py", "--tray", "--try", "--out", tmp_path]
    subprocess.run(build, check=True)
    with tarfile.open(next(tmp_path.glob("actp-desktop_*"))) as archive:
        archive.extractall(tmp_path, filter="tar")
    use_the_menu(screen, desktop, [tmp_path / "actp/actp-tray"])
