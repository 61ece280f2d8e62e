"""A token with `own_copy`: its user works in a lasting copy of each workspace."""

import json
from pathlib import Path

import pytest
from support import need
from support.ahp import Bare
from support.copies import commit, contents, git, write
from support.here import shell
from support.jobs import path_of, post, reaches, start
from support.web import socket_client


@pytest.fixture
def server(server):
    git(server.workspace, "init", "-qb", "main")
    commit(server.workspace, {"src/notes.txt": "shared\n"})
    return server


def folders_of(server, token):
    return [row["cwd"] for row in server.http("/api/v1/sessions", token=token).json()["sessions"]]


@pytest.mark.parametrize("flags", [[], ["--workspaces", "project"]], ids=["plain", "sandboxed"])
def test_colleagues_keep_apart_and_take_their_work_back(server, flags):
    if flags:
        need("bwrap")
    create = "token", "create", "--own-copy", *flags, "--name"
    alice, bob = (server.actp(*create, name, check=True).stdout.strip() for name in "ab")
    server.reload()
    before = contents(server.workspace)

    def say(token, command):
        asked = f"test@{server.url}", "-p", f"shell {command}"
        return json.loads(server.client_actp(*asked, token=token, check=True).stdout)["output"]

    say(alice, "echo mine > mine.txt; git add mine.txt")
    assert say(bob, "git status --short; cat src/notes.txt") == "shared\n"
    assert say(alice, "git status --short") == "A  mine.txt\n"
    assert contents(server.workspace) == before

    clone = server.folder("clone")
    git(clone, "clone", "-q", str(server.workspace), ".")
    session = server.http("/api/v1/sessions", token=alice).json()["sessions"][0]
    name = Path(session["cwd"]).name
    remove = "copies", server.url, "--remove", name
    assert "never brought back" in server.client_actp(*remove, token=alice).stderr
    server.client_actp("take", f"{session['id']}@{server.url}", token=alice, cwd=clone, check=True)
    assert (clone / "mine.txt").read_text() == "mine\n"
    write(server.workspace, {"later.txt": ""})
    server.client_actp(*remove, token=alice, check=True)
    assert say(alice, "ls") == "later.txt\nsrc\n"


def test_every_door_and_every_name_of_the_workspace_leads_to_the_copy(server):
    token = server.create_token("alice", own_copy=True)
    assert server.http("/chat/folders?workspace=project", token=token).json()["folders"] == ["src"]
    body = json.dumps({"agent": "test", "workspace": "project"}).encode()
    by_chat = server.http("/chat/sessions", "POST", token, body=body).json()["session"]
    with Bare(server, token) as editor:
        editor.initialize()
        editor.ask(editor.create()[1], "shell echo ahp >> count")
    for client in (server.connect(token=token), socket_client(server, token=token)):
        client.cwd = str(server.workspace)
        shell(client, client.new_session(), "echo one >> count")
    (copy,) = set(folders_of(server, token))
    assert server.http(f"{path_of(by_chat)}/outcome", token=token).json()["cwd"] == copy
    check = f"cat {server.workspace}/count"
    job = reaches(server, start(server, "echo", token=token, check=check), "done", token=token)
    assert job["cwd"] != copy and job["check"]["output"] == "ahp\none\none\n"
    assert not (server.workspace / "count").exists()


def test_the_copy_goes_with_the_right_to_its_workspace(server):
    token = server.create_token("alice", own_copy=True, permissions="auto_deny")
    server.client_actp(f"test@{server.url}", "-p", "echo", token=token, check=True)
    (copy,) = folders_of(server, token)
    others = [
        server.create_token("bob", own_copy=True),
        server.create_token("narrow", user="alice", workspaces=[], sandbox=False),
    ]
    for other in others:
        assert folders_of(server, other) == []
        assert post(server, "echo", token=other, cwd=copy).status == 403


def test_a_workspace_that_cannot_be_copied_is_not_shared_instead(server):
    (server.workspace / ".git").rename(server.workspace / "src/.git")
    token = server.create_token("alice", own_copy=True)
    refused = server.client_actp(f"test@{server.url}", "-p", "echo", token=token)
    assert refused.returncode == 1 and "make each of them a workspace" in refused.stderr
