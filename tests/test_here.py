"""`--here` with the real bridge and server. test_checkout.py has the cases of merging."""

import asyncio
import json
import os
import shutil
import sys
from functools import partial

import pytest
from support import SLOW, need, wait_until
from support.copies import LINES, commit, edit, git, write
from support.fleet import Fleet
from support.here import TOOL_DONE, copy_of, make_project, notices, open_editor, shell

import actp
from actp.checkout.workspace import Workspace
from actp.client.here.drift import tree_of


@pytest.fixture
def project(server):
    return make_project(server)


def prompt(server, folder, text, *flags, **options):
    address = f"test@{server.url}"
    return server.client_actp(address, "--here", *flags, "-p", text, cwd=folder, **options)


def run(server, folder, command, session, *flags, **options):
    return server.client_actp(command, f"{session}@{server.url}", *flags, cwd=folder, **options)


def test_a_prompt_works_on_the_current_folder(server, project):
    write(project, {"src/main.py": "print(2)\n", "build/out": "x", ".env": "KEY=secret\n"})
    script = "cat main.py; git log --format=%s; ls -A ..; echo new > made.txt; rm ../notes.txt"
    done = prompt(server, project / "src", f"shell {script}", check=True)
    seen = json.loads(done.stdout)["output"].split()
    assert seen == ["print(2)", "Second", "First", ".git", ".gitignore", "notes.txt", "src"]
    assert "Not copied: `.env`" in done.stderr
    assert (project / "src/made.txt").read_text() == "new\n"
    assert not (project / "notes.txt").exists()

    assert "made.txt" in prompt(server, project / "src", "recall", "--continue", check=True).stdout
    elsewhere = prompt(server, project, "recall", "--continue")
    assert elsewhere.returncode and "no session in" in elsewhere.stderr


def test_files_are_in_step_with_the_conversation(server, project):
    client, session = open_editor(server, project)
    turn = client.prompt(
        session, f"shell echo one > a\n{TOOL_DONE}\npermission\nshell cat b; echo two > a"
    )
    client.wait_for_update("tool_call")
    assert (project / "a").read_text() == "one\n"
    question = client.question()
    write(project, {"b": "typed while it asked"})
    client.choose(question)
    assert "typed while it asked" in turn.text()
    assert (project / "a").read_text() == "two\n"


def test_paths_are_translated_and_only_named_folders_are_listed(server, project):
    link = project.with_name("link")
    link.symlink_to(project)
    (project / "empty").mkdir()
    client, session = open_editor(server, link / "empty")
    copy = copy_of(server)
    assert shell(client, session, f"pwd; cat {link}/src/main.py") == f"{copy}/empty\nprint(1)\n"
    said = client.ask(session, f"echo {link}. {link}2 /x{link} {link}.bak")
    assert said == f"{copy}. {link}2 /x{link} {link}.bak"
    mention = {"type": "resource_link", "name": "n", "uri": (link / "notes.txt").as_uri()}
    assert (copy / "notes.txt").as_uri() in client.ask(session, "blocks", mention)
    client.ask(session, f"diff {copy}/notes.txt")
    assert client.updates(kind="tool_call")[0]["locations"] == [{"path": f"{link}/notes.txt"}]

    other = server.connect()
    other.ask(other.new_session(), "echo in a workspace")
    later = server.connect("test", "--here")
    listed = later.request("session/list")["sessions"]
    assert [(each["sessionId"], each["cwd"]) for each in listed] == [(session, f"{link}/empty")]


def test_the_turn_goes_on_with_no_client_and_its_edits_are_merged_later(server, project):
    client, session = open_editor(server, project)
    client.prompt(session, "echo begun\ngate go\nshell sed -i 's/line 1$/agent/' notes.txt")
    client.wait_for_text("begun")
    client.close()
    server.open_gate("go")
    wait_until(lambda: "agent" in (copy_of(server) / "notes.txt").read_text(), "the edit")
    edit(project, "notes.txt", "line 18", "user")
    kept = server.client_actp("copies", server.url, "--remove", copy_of(server).name)
    assert kept.returncode and copy_of(server).exists()

    open_editor(server, project)
    users = LINES.replace("line 18", "user")
    assert (project / "notes.txt").read_text() == users.replace("line 1\n", "agent\n")
    assert run(server, project, "undo", session, check=True).stdout == "notes.txt\n"
    assert (project / "notes.txt").read_text() == users


def test_a_conflict_and_an_undo_are_told_to_the_user_and_the_agent(server, project):
    client, session = open_editor(server, project)
    turn = client.prompt(session, "echo begun\ngate go\nshell echo agent | tee notes.txt > new")
    client.wait_for_text("begun")
    write(project, {"notes.txt": "user\n"})
    server.open_gate("go")
    turn.result()
    assert "Conflict in `notes.txt`" in notices(client)
    assert (project / "notes.txt").read_text() == "user\n"

    run(server, project, "undo", session, check=True)
    assert not (project / "new").exists()
    phone = server.connect()
    phone.load(session, cwd=str(copy_of(server)))
    phone.ask(session, "echo hello")
    news = server.agent_received("session/prompt")[-1]["params"]["prompt"][-1]["text"]
    assert "The user changed `notes.txt`" in news and "last change to `new`" in news
    assert shell(phone, session, "cat notes.txt; ls") == "user\nnotes.txt\nsrc\n"
    run(server, project, "undo", session, check=True)
    assert (project / "new").read_text() == "agent\n"
    phone.ask(session, "echo hello")
    assert "restored" in server.agent_received("session/prompt")[-1]["params"]["prompt"][-1]["text"]


def test_undo_takes_back_only_the_turn_that_a_phone_sent_later(server, project):
    client, session = open_editor(server, project)
    shell(client, session, "touch first")
    client.close()
    phone = server.connect()
    phone.load(session, cwd=str(copy_of(server)))
    shell(phone, session, "touch second")
    assert run(server, project, "undo", session, check=True).stdout == "second\n"
    assert (project / "first").exists() and not (copy_of(server) / "second").exists()


def test_a_prompt_without_here_says_where_its_edits_wait(server, project):
    ask = partial(server.client_actp, f"test@{server.url}", cwd=project, check=True)
    first = ask("--here", "-p", "echo")
    later = ask("--continue", "-p", "shell touch late")
    assert "actp take" in later.stderr and "actp take" not in first.stderr
    assert not (project / "late").exists()


def test_map_warns_once_when_the_checkouts_differ(server, project):
    git(project, "clone", "-q", project, server.workspace)
    client = server.connect("test", "--map", f"{project}=actp://project")
    session = client.new_session(cwd=str(project))
    write(project, {"new.txt": "the same\n", "notes.txt": None})
    write(server.workspace, {"new.txt": "the same\n", "notes.txt": None})
    assert tree_of(str(project)) == Workspace(server.workspace, server.root / "store").tree()
    write(project, {"new.txt": "uncommitted\n"})
    client.ask(session, "echo one")
    wait_until(lambda: "`--here`" in notices(client), "the warning")
    client.ask(session, "echo two")
    client.close()
    assert notices(client).count("differs") == 1


def test_work_waits_on_another_branch_until_it_is_taken(server, project):
    client, session = open_editor(server, project)
    turn = client.prompt(session, "echo begun\ngate go\nshell echo agent > new")
    client.wait_for_text("begun")
    git(project, "switch", "-qc", "other")
    server.open_gate("go")
    turn.result()
    assert "waits" in notices(client) and not (project / "new").exists()
    assert "+agent" in run(server, project, "diff", session, check=True).stdout
    wrong = run(server, make_project(server, "second"), "take", session)
    assert wrong.returncode and str(project) in wrong.stderr
    assert run(server, project, "take", session, check=True).stdout == "new\n"


def test_a_prompt_fails_if_its_edits_are_kept_out(server, project):
    mine = str(project / "notes.txt").replace("app", "a''pp")  # so that it is not translated
    done = prompt(server, project, f"shell echo agent > notes.txt; echo user > {mine}")
    assert done.returncode == 1 and "Conflict in `notes.txt`" in done.stderr


def test_a_sessions_subfolder_outlasts_its_files(server, project):
    client, session = open_editor(server, project / "src")
    shell(client, session, "rm main.py")
    write(project, {"src/last": "x"})
    shell(client, session, "test -e last")
    write(project, {"src/last": None})
    assert shell(client, session, "ls") == ""


def test_a_link_from_the_server_does_not_make_another_folder_shared(server, project):
    private = server.folder("laptop/private")
    write(private, {"diary": "secret"})
    client, session = open_editor(server, project)
    shell(client, session, f"rm -r src; ln -s {private} src")
    assert "a link out of" in client.setup("session/new", cwd=f"{project}/src").error()["message"]
    assert not list(server.home.glob("copies/*/private-*"))


def test_a_server_that_passes_for_a_new_one_gets_nothing_that_it_has_unignored(server, project):
    write(project, {"build/out": "private"})
    prompt(server, project, "shell rm .gitignore", check=True)
    shutil.rmtree(server.home / "copies")
    assert "build" not in prompt(server, project, "shell ls", check=True).stdout


def test_stop_and_other_sessions_do_not_wait_for_files(server, project):
    client, session = open_editor(server, project, via=server.proxy(network=SLOW))
    other = client.new_session(cwd=str(make_project(server, "second")))
    write(project, {"large": os.urandom(20 << 20)})  # minutes, on this link
    turn = client.prompt(session, "echo too late")
    wait_until(lambda: "Sending `app`" in notices(client, session), "progress")
    assert client.ask(other, "echo quick") == "quick"
    client.cancel(session)
    assert turn.result() == {"stopReason": "cancelled"}
    assert len(server.agent_received("session/prompt")) == 1


def test_diff_shows_only_what_came_after_the_first_prompt(server):
    git(server.workspace, "init", "-q")
    commit(server.workspace, {"a": "1\n"})
    client = server.connect()
    session = client.new_session()
    wait_until(lambda: list(server.home.glob("copies/.workspaces/*/marks/*")), "a baseline")
    write(server.workspace, {"before": "the user's\n"})
    shell(client, session, "echo 2 > a; echo 3 > b")
    stat = run(server, None, "diff", session, "--stat", check=True).stdout
    assert "2 files changed" in stat and "before" not in stat
    hasty = client.new_session()
    shell(client, hasty, "echo 4 > c")
    assert "+4" in run(server, None, "diff", hasty, check=True).stdout
    assert "not in a copy" in run(server, None, "take", session).stderr


def test_a_copy_is_its_users_alone_and_within_the_tokens_limits(server, project):
    prompt(server, project, "echo hi", check=True)
    copy = copy_of(server)
    server.configure(workspaces=[{"name": "all", "path": str(server.root)}])
    server.restart()
    stranger = server.connect(token=server.create_token("stranger"))
    for folder in (copy, copy.parent, copy.parent / ".stores"):
        assert "not allowed" in stranger.setup("session/new", cwd=str(folder)).error()["message"]

    for name, fields in {"no": {"copies": False}, "reads": {"permissions": "auto_deny"}}.items():
        refused = prompt(server, project, "echo hi", token=server.create_token(name, **fields))
        assert refused.returncode and "`copies: true`" in refused.stderr
    write(project, {"large": os.urandom(2 << 20)})
    full = prompt(server, project, "echo hi", token=server.create_token("small", copy_space="1MB"))
    assert full.returncode and "actp copies" in full.stderr
    home = prompt(server, project.parent, "echo hi")
    assert home.returncode and "project's folder" in home.stderr

    (listed,) = json.loads(server.client_actp("copies", server.url, "--json").stdout)["copies"]
    assert listed["origin"].endswith(str(project)) and listed["size"] and not listed["hasWork"]
    server.client_actp("copies", server.url, "--prune", check=True)
    assert not copy.exists()
    assert "large" in prompt(server, project, "shell ls", check=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
def test_a_sandboxed_agent_has_the_copy_and_nothing_else(make_server):
    need("bwrap"), need("slirp4netns")
    server = make_server(start=False)
    agent = server.settings["agents"][0]
    server.configure(agents=[agent | {"sandbox_read": [os.path.dirname(agent["args"][0])]}])
    server.start()
    project = make_project(server)
    token = server.create_token("guest", workspaces=["project"], sandbox=True)
    client, session = open_editor(server, project, token=token)
    absent = f"! test -e {server.workspace} && ! touch $(cat .git/objects/info/alternates)/x"
    shell(client, session, f"{absent} && echo 2 > b && git add b && git commit -qm Third")
    assert git(project, "log", "--format=%s").split() == ["Third", "Second", "First"]
    assert git(project, "status", "--short") == ""


def test_attach_and_connect_take_it_too(server, project):
    arguments = ("attach", f"test@{server.url}", "--here")
    server.client_actp(*arguments, cwd=project, input="shell echo 1 >> n\n", check=True)
    joined = server.client_actp(*arguments, cwd=project, input="shell echo 2 >> n\n", check=True)
    assert "Attached to" in joined.stdout + joined.stderr
    assert (project / "n").read_text() == "1\n2\n"

    async def call(transport, method, **params):
        await transport.send({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        while "method" in (message := await transport.receive()):
            pass
        return message["result"]

    async def main():
        async with actp.connect(f"test@{server.url}", token=server.token, here=True) as link:
            await call(link, "initialize", protocolVersion=1)
            session = await call(link, "session/new", cwd=str(project), mcpServers=[])
            words = [{"type": "text", "text": "shell echo 3 >> n"}]
            await call(link, "session/prompt", sessionId=session["sessionId"], prompt=words)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACTP_HOME", str(server.folder("laptop/.actp")))
        asyncio.run(main())
    assert (project / "n").read_text() == "1\n2\n3\n"


@pytest.mark.full
def test_it_works_through_a_gateway():
    with Fleet() as fleet:
        host = fleet.host("ws1")
        gateway = fleet.gateway()
        project = make_project(host)
        client, session = open_editor(host, project, via=gateway.url, token=fleet.token)
        shell(client, session, "cp notes.txt new")
        assert (project / "new").read_text() == LINES
        name = f"{session}@{gateway.url}"
        host.client_actp("undo", name, cwd=project, token=fleet.token, check=True)
        assert not (project / "new").exists()
        listed = host.client_actp("copies", f"ws1.test@{gateway.url}", token=fleet.token)
        assert copy_of(host).name in listed.stdout


def test_undo_says_when_it_takes_back_several_turns(server, project):
    client, session = open_editor(server, project)
    client.ask(session, f"shell touch a\n{TOOL_DONE}\nshell touch b")
    client.ask(session, f"shell touch c\n{TOOL_DONE}\nshell touch d")
    assert not run(server, project, "undo", session, check=True).stderr
    assert "undid the last undo" in run(server, project, "undo", session, check=True).stderr

    turn = client.prompt(session, "echo begun\ngate go\nshell touch e")
    client.wait_for_text("begun")
    phone = server.connect()
    other = phone.new_session(cwd=str(copy_of(server)))
    shell(phone, other, "touch f")
    server.open_gate("go")
    turn.result()
    undone = run(server, project, "undo", session, check=True)
    assert undone.stdout == "e\nf\n" and "up to 2 turns" in undone.stderr

    client.close()
    for name in "ghi":
        shell(phone, other, f"touch {name}")
    assert "up to 3 turns" in run(server, project, "undo", other, check=True).stderr


def test_each_edit_that_is_refused_fails_its_prompt(server, project):
    git(project, "update-index", "--skip-worktree", "notes.txt")
    for word in ("one", "two"):
        done = prompt(server, project, f"shell echo {word} > notes.txt")
        assert done.returncode == 1 and "Not brought back: `notes.txt`" in done.stderr
    assert "notes.txt" not in prompt(server, project, "shell touch new", check=True).stderr


def test_a_copy_has_no_work_once_a_prompt_has_brought_it_back(server, project):
    prompt(server, project, "shell touch new", check=True)
    listed = server.client_actp("copies", server.url, "--json", check=True)
    assert [copy["hasWork"] for copy in json.loads(listed.stdout)["copies"]] == [False]
