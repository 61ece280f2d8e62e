"""The chat page in Chromium: a session's changes, and sessions in copies."""

import socket
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support import wait_until
from support.copies import LINES, commit, git
from support.here import make_project, open_editor, shell
from support.phone import Phone

from actp.doors.chat.changes import LISTED_FILES, SHOWN_LINES

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def repository(server):
    git(server.workspace, "init", "-qb", "main")
    commit(server.workspace, {"notes.txt": LINES, "old.txt": "old\n", "src/main.py": "print(1)\n"})
    return server.workspace


def start_session(server, editor):
    session = editor.new_session()
    path = "/chat/changes?" + urlencode({"agent": "test", "session": session})
    if (server.workspace / ".git").exists():
        wait_until(lambda: server.http(path).status == 200, "the first snapshot")
    return session


def open_changes(browser, server, command):
    editor = server.connect()
    session = start_session(server, editor)
    shell(editor, session, command)
    phone = Phone(browser, server)
    phone.open(session)
    phone.tap("Changes")
    return phone


def open_file(phone, path):
    row = phone.page.locator(".changed").filter(has=phone.page.get_by_text(path, exact=True))
    row.locator("summary").tap()
    return row


def test_changed_files_are_listed_and_each_is_loaded_when_opened(browser, server, repository):
    command = f"sed -i 's/line 3/{MARKUP}/' notes.txt; rm old.txt; printf '\\0' > '{MARKUP}'"
    phone = open_changes(browser, server, command)
    rows = phone.page.locator(".changed")
    expect(rows).to_have_text([f"{MARKUP} Binary", "notes.txt +1 −1", "old.txt +0 −1"])  # noqa: RUF001
    expect(open_file(phone, MARKUP)).to_contain_text("This file is new. It is binary")
    expect(open_file(phone, "notes.txt").locator("pre .added")).to_have_text(f"+{MARKUP}")
    expect(open_file(phone, "old.txt")).to_contain_text("This file was deleted.")
    assert phone.page.locator("#changes-dialog img").count() == 0
    (repository / "old.txt").write_text("old\n")
    phone.tap("Refresh")
    expect(rows).to_have_count(2)


@pytest.mark.full
def test_a_copy_is_named_after_the_clients_folder(browser, server):
    editor, _ = open_editor(server, make_project(server))
    editor.ask(editor.new_session(cwd=f"{editor.cwd}/src"), "echo hi")
    listed = Phone(browser, server).page.locator(".session").first
    expect(listed).to_contain_text(f"app/src on {socket.gethostname()} ·")


@pytest.mark.full
def test_what_is_cut_is_said(browser, server, repository):
    command = f"seq {SHOWN_LINES * 2} > big; for n in $(seq {LISTED_FILES}); do echo > f$n; done"
    phone = open_changes(browser, server, command)
    expect(phone.page.locator("#changes-summary")).to_contain_text(f"Only the first {LISTED_FILES}")
    expect(open_file(phone, "big")).to_contain_text("the first 3,000 of 6,001 lines")


@pytest.mark.full
def test_outside_git_it_says_why_there_are_no_changes(browser, server):
    phone = open_changes(browser, server, "touch new")
    expect(phone.alert).to_contain_text("no Git checkout")


@pytest.mark.full
def test_changes_are_kept_from_other_users_and_narrower_tokens(server, repository):
    part = {"name": "part", "path": str(repository / "src")}
    server.configure(workspaces=[*server.settings["workspaces"], part])
    narrow = server.create_token("narrow", user="laptop", workspaces=["part"])
    stranger = server.create_token("stranger")
    editor = server.connect()
    editor.cwd = part["path"]
    session = start_session(server, editor)
    shell(editor, session, "echo secret > ../notes.txt")
    query = urlencode({"agent": "test", "session": session, "path": "notes.txt"})
    for path in ("/chat/changes", "/chat/changes/file"):
        assert server.http(f"{path}?{query}").status == 200
        assert server.http(f"{path}?{query}", token=stranger).status == 404
        assert "only a part" in server.http(f"{path}?{query}", token=narrow).json()["message"]
