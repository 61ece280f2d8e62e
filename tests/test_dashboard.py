"""The dashboard, in real Chromium and over plain HTTP."""

import json
import os
import re
import shlex
import socket
import subprocess
from contextlib import closing
from urllib.parse import urlencode

import pytest
from msgspec import convert
from playwright.sync_api import expect
from support import need, wait_until
from support.browser import chromium
from support.cloudflare import Cloudflare
from support.dashboard import CLIPBOARD, confirm, copy, go, press
from support.desktop import Desktop
from support.registry import Registry, node_folder
from support.server import http

from actp.client.offers import Offer
from actp.config.remote_store import add_remote
from actp.config.saved_remote import SavedRemote
from actp.config.settings import load_settings
from actp.desktop import views, web
from actp.desktop.machine import Machine
from actp.system.program import install_command

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture
def make_desktop():
    made = []

    def make(env=None):
        made.append(desktop := Desktop(env))
        desktop.folder("host/code/website")
        return desktop

    yield make
    for desktop in made:
        desktop.close()


@pytest.fixture
def desktop(make_desktop):
    return make_desktop()


class Api:
    """What the page's script does."""

    def __init__(self, link):
        self.url, _, code = link.partition("/?t=")
        self.key = http("POST", f"{self.url}/enter", code).json()["key"]

    def get(self, view, **headers):
        return http("GET", f"{self.url}/api/{view}", self.key, headers)

    def post(self, action, **fields):
        return http("POST", f"{self.url}/api/{action}", self.key, {}, urlencode(fields).encode())


def test_the_quick_start_from_two_empty_homes_to_an_answered_prompt(make_desktop, tmp_path):
    need("bwrap"), need("slirp4netns")
    with closing(Cloudflare(tmp_path)) as cloudflare, chromium() as browser:
        host, laptop = make_desktop(cloudflare.env), make_desktop(cloudflare.env)
        host.env["PATH"] = f"{tmp_path}/bin:{host.env['PATH']}"
        laptop.env["PATH"] = f"{laptop.user_home}/.local/bin:{laptop.env['PATH']}"
        page = browser.page(**CLIPBOARD)
        page.goto(host.open("tray"))  # with no screen, it opens the page
        expect(page.get_by_label("Demonstration agent")).to_be_checked()
        expect(page.get_by_role("button", name="Start sharing")).to_be_in_viewport(ratio=1)
        page.get_by_label("Folder", exact=True).fill("~/code/w")
        expect(page.locator("datalist option")).to_have_attribute("value", "~/code/website")
        page.get_by_label("Cloudflare tunnel").check()
        page.get_by_label("Port", exact=True).fill(str(host.port))
        press(page, "Start sharing")
        expect(page.get_by_role("alert")).to_contain_text("code/w is not a folder")
        page.get_by_label("Folder", exact=True).fill("~/code/website")
        page.keyboard.press("Enter")
        press(page, "Install cloudflared")
        expect(page.get_by_role("alert")).to_contain_text("nothing was installed")
        cloudflare.put_on_path()
        expect(page.get_by_text("Reachable", exact=True)).to_be_visible()
        url = copy(page, "Copy server URL")
        go(page, "Client tokens")
        press(page, "Create token…")
        page.get_by_label("Name", exact=True).fill("laptop")
        page.get_by_label("~/code/website").check()
        press(page, "Create token")
        token = copy(page, "Copy token")
        page.keyboard.press("Escape")
        expect(page.get_by_role("row", name="laptop")).to_contain_text("Sandboxed")
        expect(page.locator("dialog")).to_be_empty()
        assert token not in page.content()

        other = browser.page(dark=True, **CLIPBOARD)
        other.goto(laptop.open("dashboard"))
        go(other, "Use remote agents")
        press(other, "Install the actp command")
        press(other, "Add remote…")
        other.get_by_label("Name").fill("workstation")
        other.get_by_label("Server URL").fill("https://gone.trycloudflare.com")
        other.get_by_label("Token").fill(token)
        press(other, "Add remote")
        expect(other.get_by_text("copy the current one")).to_be_visible()
        press(other, "Edit workstation")
        other.get_by_label("Server URL").fill(url)
        press(other, "Save")
        command = copy(other, "Copy command for demo")
        assert command == "actp demo@workstation --cwd actp://website"
        argv = [*shlex.split(command), "-p", "echo hello"]
        assert subprocess.check_output(argv, env=laptop.env, text=True).strip() == "hello"
        entry = json.loads(copy(other, "Copy as JSON"))
        editor = laptop.client([entry["command"], *entry["args"]], laptop.env)
        editor.initialize()
        assert editor.ask(editor.new_session(), "echo again") == "again"

        confirm(page, "Revoke laptop")
        expect(page.get_by_text("No tokens yet")).to_be_visible()
        editor.wait()
        other.goto(laptop.open("dashboard"))  # a mere client starts at its remotes
        confirm(other, "Remove workstation")
        expect(other.get_by_text("No remotes yet")).to_be_visible()
        assert not list(laptop.home.glob("remotes/*.token"))


def test_a_running_server_is_watched_and_changed(server):
    server.stop()
    settings = server.home / "actp.yaml"
    settings.write_text(f"# mine\n{settings.read_text()}  # also mine\n")
    server.start("--dashboard")
    link = next(word for word in server.log().split() if "/?t=" in word)
    with chromium() as browser:
        page = browser.page()
        page.goto(link)
        go(page, "Activity")
        expect(page.get_by_text("Nobody is connected")).to_be_visible()
        client = server.connect("test", "--name", MARKUP)
        turn = client.prompt(client.new_session(), f"echo {MARKUP}\npermission")
        expect(page.get_by_text("1 question waiting")).to_be_visible()
        expect(page.locator("#links .name")).to_have_text(MARKUP)
        expect(page.locator("#sessions .name")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0

        end = page.get_by_role("button", name="End turn")
        end.focus()
        server.connect()
        expect(page.locator("#links tbody tr")).to_have_count(2)
        expect(end).to_be_focused()  # an update does not take the keyboard's place away
        for key in ("Enter", "Tab", "Enter"):
            page.keyboard.press(key)
        assert turn.result()["stopReason"] == "cancelled"
        confirm(page, f"End link of {MARKUP}")
        client.wait()

        go(page, "Share agents")
        press(page, "Add folder…")
        page.get_by_label("Folder", exact=True).fill(str(server.folder("api")))
        press(page, "Add")
        confirm(page, "Remove project")
        expect(page.get_by_role("main")).to_be_focused()  # in place of the button that has gone
        press(page, "Add agent…")
        page.get_by_label("Demonstration agent").check()
        press(page, "Add")
        expect(page.get_by_role("row", name="Demonstration agent")).to_contain_text("Ready")
        assert server.http("/api/v1/agents").json()["agents"][1]["workspaces"] == [{"name": "api"}]
        assert "# mine" in settings.read_text() and "# also mine" in settings.read_text()

        go(page, "Client tokens")
        press(page, "Pair a phone with laptop")
        expect(page.locator("dialog .qr")).to_be_visible()
        expect(page.locator("dialog .copyable")).to_contain_text(f"{server.url}/chat#pair=")
        press(page, "Done")
        go(page, "Settings")
        page.get_by_role("switch").click()
        expect(page.get_by_role("switch")).to_be_checked()
        entry = server.home.parent / ".config/autostart/actp.desktop"
        assert f'"tray" "--no-open" "--config" "{settings}"' in entry.read_text()
        page.get_by_role("switch").click()
        expect(page.get_by_role("switch")).not_to_be_checked()
        assert not entry.exists()

        stranger = browser.page()
        stranger.goto(link)
        expect(stranger.get_by_role("alert")).to_contain_text("This link is used or has expired")
        go(page, "Share agents")
        confirm(page, "Stop sharing")
        assert server.process.wait(30) == 0
        expect(page.get_by_text("The dashboard has stopped").first).to_be_visible()


def test_only_the_page_itself_can_use_it(desktop):
    api = Api(desktop.open("dashboard"))
    assert api.get("share").status == 200
    assert api.get("share", Origin="https://example.com").status == 403
    assert api.get("share", Origin="http://127.0.0.1:1").status == 403
    assert api.get("share", Host="quiet-river.trycloudflare.com").status == 403
    for key in (None, "0" * 64):
        assert http("GET", f"{api.url}/api/share", key).status == 401
        assert http("POST", f"{api.url}/api/start_at_login", key, {}, b"on=yes").status == 401
        assert http("POST", f"{api.url}/enter", key).status == 401
    assert api.post("add_remote", name="x" * 70_000).status == 413
    policy = http("GET", api.url, None).headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert not desktop.home.exists()


def test_a_link_expires(monkeypatch):
    monkeypatch.setattr(web, "LINK_SECONDS", -1)
    url, _, code = web.Dashboard(Machine(None)).new_link().partition("/?t=")
    assert "expired" in http("POST", f"{url}/enter", code).json()["message"]


def test_failures_are_explained_and_can_be_mended(desktop):
    # Python loads this at its start, so that actp finds no bwrap.
    hide = (
        "import shutil; w = shutil.which; shutil.which = lambda n, **k: n != 'bwrap' and w(n, **k)"
    )
    (desktop.folder("site") / "sitecustomize.py").write_text(hide)
    desktop.env["PYTHONPATH"] = str(desktop.root / "site")
    api = Api(desktop.open("dashboard"))
    form = {"agent": "demo", "folder": "~/code/website", "reach": "local", "port": desktop.port}
    for wrong, said in (
        ({"agent": ""}, "at least one agent"),
        ({"folder": "code"}, "the whole path"),
        ({"port": "70000"}, "1 to 65535"),
        ({"reach": "named", "variable": "eyJhIjoi"}, "not the token"),
    ):
        assert said in api.post("set_up", **form | wrong).json()["message"]
    assert not (desktop.home / "actp.yaml").exists()

    with socket.create_server(("127.0.0.1", 0)) as taken:
        api.post("set_up", **form | {"port": taken.getsockname()[1]})
        assert b"cannot listen on" in api.get("share").body
    api.post("change_address", **form)
    assert b"cannot listen on" not in api.get("share").body
    api.post("start")
    assert desktop.url.encode() in api.get("share").body

    token = {"name": "bot", "agent": "demo", "folder": "website"}
    assert b"bwrap is not installed" in api.get("create_token").body
    assert "No sandbox works" in api.post("create_token", **token).json()["message"]
    assert b"has no sandbox" in api.post("create_token", **token, unboxed="on").body
    assert "sandbox: false" in (desktop.home / "tokens.yaml").read_text()

    api.post("remove_folder", name="website")
    api.post("add_folder", folder=desktop.folder("private/website"))
    assert b"actp://website-2" in api.get("share").body  # not the name that the token has
    assert b"(removed)" in api.get("tokens").body

    api.post("stop")
    assert b"Start sharing" in api.get("share").body
    (desktop.home / "actp.yaml").write_text("server:\n  agnets: []\n")
    assert "actp.yaml:2" in api.get("share").body.decode()


def test_a_remotes_names_cannot_become_keys_or_options_in_a_command(monkeypatch):
    names = ["a\x03b", "--config=x", "a&b", "fine"]
    offers = [{"id": name, "workspaces": [{"name": "x\x15y"}]} for name in names]
    monkeypatch.setattr(views, "fetch_offers", lambda *_, **__: convert(offers, list[Offer]))
    monkeypatch.setattr(Machine, "search_path", lambda _: "")
    add_remote(load_settings(), SavedRemote(name="there", url="http://127.0.0.1:1"))
    html = wait_until(lambda: "data-copy" in (h := views.remotes(Machine(None), {})) and h, "it")
    [command] = re.findall(r'data-copy="([^"{]*)"', html)
    assert command.endswith(" fine@there")


def test_a_link_that_cannot_be_followed_hides_no_suggested_folder(tmp_path):
    (tmp_path / "website").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    assert "website" in views.folders(Machine(None), {"path": f"{tmp_path}/"})


def test_a_command_that_pip_put_in_place_is_left_alone(monkeypatch, tmp_path):
    (script := tmp_path / ".local/bin/actp").parent.mkdir(parents=True)
    script.write_text("pip's")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", [str(script)])
    assert install_command("/nowhere") == str(script) and script.read_text() == "pip's"


@pytest.mark.full
def test_a_runtime_is_installed_with_its_progress_shown(desktop):
    with Registry("codex-acp") as registry:
        desktop.env["PATH"] = str(node_folder(desktop.root / "bin"))
        (desktop.user_home / ".npmrc").write_text(f"registry={registry.url}\nfetch-retries=0\n")
        api = Api(desktop.open("dashboard"))
        api.post("set_up", agent="codex", folder="~/code/website", reach="local", port=desktop.port)
        assert b"Not installed" in api.get("share").body
        api.post("install_runtime", preset="codex")
        assert b"<progress" in api.get("share").body
        wait_until(lambda: b"Ready" in api.get("share").body, "the agent to be ready")
        assert os.listdir(desktop.home / "runtimes")
