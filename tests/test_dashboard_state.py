"""The dashboard in Chromium tells the truth when the files, the server or a folder go wrong."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import ACTP, ROOT, agent_entry, gone, jobs, run_actp, wait_until
from support.cloudflare import Cloudflare
from support.dashboard import CLIPBOARD, confirm, copy, go, press
from support.here import copy_of, make_project, open_editor
from support.released import released_actp

from actp.config.copies import store_of
from actp.server.status import RECENT_SESSIONS

pytestmark = pytest.mark.full

TABS = ("Client tokens", "Activity", "Usage", "Use remote agents", "Settings", "Share agents")


@pytest.fixture
def dashboard(browser, make_server):  # so that it ends before any server is closed
    """`dashboard(env)` runs `actp dashboard` in that environment, and gives its page."""
    processes = []

    def start(env, **options):
        argv = [*ACTP, "dashboard", "--no-open"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(process := subprocess.Popen(argv, env=env, **output))
        link = next(word for line in process.stdout for word in line.split() if "/?t=" in word)
        page = browser.page(**CLIPBOARD, **options)
        page.pid = process.pid
        page.goto(link)
        return page

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def save_address(page, choice, port=None):
    press(page, "Change… address")
    page.get_by_role("dialog").get_by_label(choice).check()
    if port:
        page.get_by_label("Port", exact=True).fill(str(port))
    press(page, "Save")


def test_saving_an_address_changes_the_server_even_if_the_file_has_it(dashboard, make_server):
    server = make_server(start=False)
    local = server.settings["listen"]
    server.configure(listen=f"0.0.0.0:{server.port}")
    page = dashboard(server.start().env)
    server.configure(listen=local)
    expect(page.locator("#difference")).to_contain_text(f"listens on 0.0.0.0:{server.port}")
    save_address(page, "This machine only")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert server.status()["url"] == f"http://{local}"
    expect(page.locator("#difference")).to_be_hidden()

    server.configure(listen="off")
    press(page, "Restart to apply it")
    expect(page.locator("#address .badge")).to_have_text("Only by ssh")
    save_address(page, "This machine only", server.port)
    expect(page.locator("#address .copyable")).to_contain_text(f"http://{local}")


def test_a_busy_port_changes_nothing(dashboard, server):
    page = dashboard(server.env)
    before = (server.home / "actp.yaml").read_text(), server.status()["startedAt"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        save_address(page, "This machine only", taken.getsockname()[1])
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Cannot listen on")
    assert ((server.home / "actp.yaml").read_text(), server.status()["startedAt"]) == before


def test_a_cloudflared_that_hangs_is_reported_and_replaced(dashboard, make_server, tmp_path):
    sooner = "import actp.addons.tunnel.supervisor as s; s.SLOW_START_SECONDS=0; s.HUNG_SECONDS=8"
    (tmp_path / "sitecustomize.py").write_text(sooner)
    with closing(Cloudflare(tmp_path / "cloudflare")) as cloudflare:
        cloudflare.put_on_path()
        (cloudflare.folder / "hang").touch()
        env = cloudflare.env | {"PYTHONPATH": str(tmp_path)}
        page = dashboard(make_server(env=env, tunnel={"mode": "quick"}).env)
        expect(page.locator("#address")).to_contain_text("let it out to port 7844")
        wait_until(lambda: gone(cloudflare.starts()[0]["pid"]), "it to be ended")
        (cloudflare.folder / "hang").unlink()
        expect(page.get_by_text("Reachable", exact=True)).to_be_visible()


def test_folders_keep_their_own_names_and_a_token_gets_none_unasked(dashboard, server):
    page = dashboard(server.env)
    for name in ("Проект", "Личное", "café"):
        press(page, "Add folder…")
        page.get_by_label("Folder", exact=True).fill(str(server.folder(f"host/{name}")))
        press(page, "Add")
        expect(page.get_by_text(f"actp://{name.lower()}")).to_be_visible()
    client = server.connect("test", "--cwd", "actp://проект")
    assert client.ask_json(client.new_session(), "cwd") == str(server.root / "host/Проект")
    go(page, "Client tokens")
    press(page, "Create token…")
    expect(page.get_by_label("~/Личное")).not_to_be_checked()
    expect(page.locator("[name=folder]:checked")).to_have_count(0)
    page.get_by_label("Name", exact=True).fill("guest")
    press(page, "Create token")
    expect(page.get_by_role("alert")).to_have_text("Choose at least one folder")


def test_a_renamed_folder_keeps_its_tokens_and_their_turns(dashboard, server):
    token = server.create_token("guest", workspaces=["project"], default_workspace="project")
    server.create_token("stale", workspaces=["removed"])
    client = server.connect(token=token)
    turn = client.prompt(client.new_session(), "echo a\ngate go\necho b")
    client.wait_for_text("a")
    page = dashboard(server.env)
    press(page, "Rename project")
    for name, said in (("removed", "has the name removed already"), ("a b", "no space")):
        page.get_by_role("textbox").fill(name)
        press(page, "Rename")
        expect(page.get_by_role("alert")).to_contain_text(said)
    page.get_by_role("textbox").fill("сайт")
    press(page, "Rename")
    expect(page.get_by_text("actp://сайт", exact=True)).to_be_visible()
    server.open_gate("go")
    assert turn.result()["stopReason"] == "end_turn"
    [agent] = server.http("/api/v1/agents", token=token).json()["agents"]
    assert agent["workspaces"] == [{"name": "сайт", "default": True}]
    assert "project" not in (server.home / "tokens.yaml").read_text()


def test_a_deleted_folder_is_marked_and_its_comment_does_not_move_on(dashboard, server):
    settings = server.home / "actp.yaml"
    secret = server.folder("secret")
    settings.write_text(
        f"server:\n  listen: {server.settings['listen']}\n  workspaces:\n  # Never share this.\n"
        f"  - {{name: secret, path: {secret}}}\n  - {{name: project, path: {server.workspace}}}\n"
    )
    page = dashboard(server.env)
    secret.rmdir()
    expect(page.locator("#folder-secret")).to_contain_text("Missing")
    expect(page.locator("#folder-project")).not_to_contain_text("Missing")
    confirm(page, "Remove secret")
    expect(page.locator("#folder-secret")).to_be_hidden()
    assert "# Never share this.\n  # (The entry secret was here" in settings.read_text()


def test_a_running_turn_is_shown_behind_many_newer_sessions(dashboard, server):
    client = server.connect()
    client.prompt(client.new_session(), "echo old work\ngate never")
    client.wait_for_text("old work")
    for _ in range(RECENT_SESSIONS + 1):
        client.ask(client.new_session(), "echo newer")
    page = dashboard(server.env)
    go(page, "Activity")
    expect(page.locator("#sessions tbody tr").first).to_contain_text("Working")
    command = page.locator("#sessions > p code").inner_text()
    assert "old work" in server.actp(*command.split()[1:]).stdout


def test_jobs_show_their_outcomes_and_a_queued_one_can_be_ended(dashboard, make_server):
    server = make_server(max_jobs=1)
    jobs.reaches(server, jobs.start(server, "echo first", check="false"), "check_failed")
    jobs.reaches(server, jobs.start(server, "gate never"), "running")
    queued = jobs.start(server, "echo third")
    page = dashboard(server.env)
    go(page, "Activity")
    states = page.locator("#sessions .state")
    expect(states).to_have_text(["Working", "Job queued", "Check failed"])
    confirm(page, "End job echo third")
    expect(states).to_have_text(["Working", "Job stopped", "Check failed"])
    jobs.reaches(server, queued, "cancelled")


def test_a_named_tunnel_says_what_its_route_needs(dashboard, make_server, tmp_path):
    with closing(Cloudflare(tmp_path / "cloudflare")) as cloudflare:
        cloudflare.put_on_path()
        cloudflare.origin_uses_tls = True
        tunnel = {"mode": "named", "token_env": "MY_TUNNEL"}
        env = cloudflare.env | {"MY_TUNNEL": "made-up"}
        server = make_server(start=False, env=env, tunnel=tunnel)
        server.configure(listen=f"0.0.0.0:{server.port}")
        (cloudflare.folder / "service").write_text(server.url)
        page = dashboard(server.start().env)
        expect(page.locator("#address")).to_contain_text("turn on No TLS Verify")


def test_a_copy_that_cannot_be_read_hides_no_other(dashboard, server):
    for name in ("app", "shop"):
        client, session = open_editor(server, make_project(server, name))
        client.ask(session, "echo hi")
    Path(store_of(str(copy_of(server))), "store/state.json").write_text("{")
    page = dashboard(server.env)
    go(page, "Activity")
    expect(page.locator("#copies [data-label=Size]")).to_have_text([re.compile("KiB"), "Unknown"])


def test_every_tab_shows_a_server_that_was_not_restarted_after_an_upgrade(dashboard, make_server):
    server = make_server(start=False).start(command=released_actp())
    client = server.connect()
    client.ask(client.new_session(), "echo before")
    page = dashboard(server.env)
    for tab in TABS:
        go(page, tab)
    go(page, "Activity")
    expect(page.locator("#sessions")).to_contain_text("echo before")


def test_a_copied_command_works_where_actp_home_is_not_set(dashboard, server):
    moved = server.client_env | {"ACTP_HOME": str(server.folder("my home"))}
    run_actp("remote", "add", "work", server.url, "--token-stdin", env=moved, input=server.token)
    page = dashboard(moved)
    argv = [*shlex.split(copy(page, "Copy command for test")), "-p", "echo hi"]
    assert subprocess.check_output(argv, env=server.client_env, text=True).strip() == "hi"
    assert json.loads(copy(page, "Copy as JSON"))["env"] == {"ACTP_HOME": moved["ACTP_HOME"]}


def test_a_typo_in_the_settings_leaves_every_tab_and_revoking(dashboard, server):
    server.configure(agnets=[])
    page = dashboard(server.env)
    for tab in TABS:
        go(page, tab)
        expect(page.locator("#mistake")).to_contain_text("agnets")
    expect(page.get_by_role("button", name="Stop sharing")).to_be_visible()
    go(page, "Client tokens")
    confirm(page, "Revoke laptop")
    wait_until(lambda: server.http("/api/v1/info").status == 401, "the token to be refused")
    (server.home / "tokens.yaml").write_text("tokns: []\n")
    expect(page.get_by_role("alert").last).to_contain_text("tokns")
    go(page, "Share agents")


@pytest.mark.parametrize("frozen", ["server", "dashboard"])
def test_a_frozen_process_does_not_freeze_the_page(dashboard, server, frozen):
    page = dashboard(server.env)
    expect(page.locator("#state")).to_have_text("Sharing as workstation")
    pid = server.process.pid if frozen == "server" else page.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        if frozen == "server":
            expect(page.get_by_role("button", name="Start sharing")).to_be_hidden()
            for tab in TABS:
                go(page, tab)
            go(page, "Client tokens")
            confirm(page, "Revoke laptop")
            expect(page.get_by_text("No tokens yet")).to_be_visible()
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(page.locator("#state")).to_have_text("Sharing as workstation")


def test_the_set_up_form_survives_a_change_of_tab(dashboard, make_server):
    desktop = make_server(start=False)
    (desktop.home / "actp.yaml").unlink()
    page = dashboard(desktop.env)
    page.get_by_label("Folder", exact=True).fill("~/one")
    press(page, "Another folder")
    page.keyboard.type("~/two")
    page.get_by_label("Local network").check()
    go(page, "Settings")
    go(page, "Share agents")
    typed = [field.input_value() for field in page.get_by_label("Folder", exact=True).all()]
    assert typed == ["~/one", "~/two"]
    expect(page.get_by_label("Local network")).to_be_checked()


def test_every_button_and_tab_is_on_a_narrow_screen(dashboard, server):
    client = server.connect()
    client.ask(client.new_session(), f"echo {'long' * 30}")
    page = dashboard(server.env, viewport={"width": 320, "height": 640})
    for tab in TABS:
        go(page, tab)
        edges = page.locator("main button, nav a").evaluate_all(
            "all => all.map((each) => each.getBoundingClientRect().right)"
        )
        assert max(edges) <= 320, tab
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, tab


def test_usage_is_shown_by_user_agent_and_session(dashboard, make_server):
    server = make_server(agents=[agent_entry(args=[ROOT / "tests/support/spending_agent.py"])])
    page = dashboard(server.env)
    go(page, "Usage")
    expect(page.get_by_text("No turns in this period")).to_be_visible()
    client = server.connect()
    stated = json.dumps({"inputTokens": 1200, "outputTokens": 34, "totalTokens": 1234})
    for session in (client.new_session(), client.new_session()):
        client.ask(session, f"usage {stated}")
    cells = page.locator("#report tbody tr").first.locator("td")
    expect(cells).to_have_text(["laptop", "2", "2,400", "68", "0", "Not reported"])
    page.get_by_role("link", name="Sessions").click()
    page.locator("#report .total").wait_for()
    page.get_by_role("link", name="All", exact=True).click()
    expect(page.locator("#report [aria-current]")).to_have_text(["Sessions", "All"])
    expect(page.get_by_role("row", name=session[:8])).to_contain_text(
        re.compile("usage {.*1,200", re.S)
    )


def test_a_remote_is_added_by_ssh_with_its_progress_shown(dashboard, make_host, laptop):
    host = make_host().preinstall()
    laptop.knows(host)
    page = dashboard(laptop.env)
    go(page, "Use remote agents")
    press(page, "Add by ssh…")
    page.get_by_placeholder("me@devbox").fill("stranger@devbox")
    page.get_by_label("Name", exact=True).fill("work")
    press(page, "Set up")
    expect(page.get_by_role("alert")).to_contain_text("Permission denied")
    press(page, "Try again…")
    expect(page.get_by_label("Name", exact=True)).to_have_value("work")
    page.get_by_placeholder("me@devbox").fill("devbox")
    press(page, "Set up")
    expect(page.locator("#setup-devbox progress")).to_be_visible()
    argv = [*shlex.split(copy(page, "Copy command for demo")), "-p", "echo hi"]
    assert subprocess.check_output(argv, env=laptop.env, text=True).strip() == "hi"


def test_a_copy_is_listed_and_removed_only_once_it_is_not_in_use(dashboard, server):
    client, session = open_editor(server, make_project(server))
    client.ask(session, "echo hi")
    folder = copy_of(server)
    (folder / "untaken.txt").write_text("work")
    page = dashboard(server.env)
    go(page, "Activity")
    row = page.locator("#copies tbody tr")
    expect(row).to_contain_text(re.compile(rf"{folder.name}.*Has work.*laptop", re.DOTALL))
    expect(page.locator("#sessions")).to_contain_text(re.compile(r"in a copy of \S+/laptop/app"))
    press(page, f"Remove {folder.name}")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("lost for good")
    press(page, "Remove")
    expect(dialog.get_by_role("alert")).to_contain_text("Close it first")
    assert server.admin("DELETE", f"/copies/..%2Fstate/{folder.name}").status == 404
    client.close()
    wait_until(lambda: not server.status()["links"], "the link to end")
    press(page, "Remove")
    expect(page.locator("#copies")).to_contain_text("There are none")
    assert not folder.exists()
