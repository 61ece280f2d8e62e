"""Jobs in Git folders: each has a copy, and nothing leaves it until `take`."""

from pathlib import Path

from support import need
from support.copies import LINES, commit, contents, git, write
from support.here import copy_of, make_project, open_editor, shell
from support.jobs import path_of, post, prompts, reaches, run, start, wait


def make_repository(server, files=None):
    git(server.workspace, "init", "-qb", "main")
    commit(server.workspace, {"notes.txt": LINES, ".gitignore": "build/\n", **(files or {})})


def test_attempts_start_from_the_clients_folder_and_one_is_taken_and_undone(server):
    project = make_project(server)
    open_editor(server, project)[0].close()
    (copy_of(server) / "waiting.txt").write_text("another session's\n")
    write(project, {"draft.txt": "uncommitted\n"})
    before = contents(project)
    prompt = f"shell cat {project}/draft.txt > made.txt; sed -i 1s/^/job/ ../notes.txt"
    check = "test -s made.txt && test ! -e ../waiting.txt && test $(git rev-list --count HEAD) = 2"
    ids = run(server, prompt, "--here", "-n", "2", "--check", check, cwd=project / "src")
    code, results = wait(server, *ids)
    assert code == 0 and len({each["cwd"] for each in results}) == 2
    assert results[0]["changes"] == {"files": 2, "added": 2, "removed": 1}
    assert contents(project) == before and str(project) not in "".join(prompts(server))

    def actp(command):
        return server.client_actp(command, f"{ids[1]}@{server.url}", cwd=project, check=True).stdout

    assert "+uncommitted" in actp("diff")
    (project / "notes.txt").write_text(LINES + "mine\n")
    mine = contents(project)
    assert actp("take").split() == ["notes.txt", "src/made.txt"]
    assert (project / "notes.txt").read_text() == f"job{LINES}mine\n"
    actp("undo")
    assert contents(project) == mine


def test_a_queued_job_has_the_workspace_as_it_stood_and_runs_its_set_up(make_server):
    server = make_server(max_jobs=1)
    make_repository(server, {".actpsetup": "mkdir build\necho $ACTP_JOB > build/id\n"})
    first = start(server, "gate go", answer="no", check="test ! -e build")
    write(server.workspace, {"draft.txt": "early\n"})
    second = start(server, f"shell cat build/id >> {server.workspace}/draft.txt")
    write(server.workspace, {"draft.txt": "late\n"})
    name = Path(reaches(server, second, "queued")["cwd"]).name
    assert server.client_actp("copies", server.url, "--remove", name).returncode == 1
    dropped = start(server, "echo never")
    server.http(path_of(dropped) + "/cancel", "POST")
    later = f"test@{server.url}", "--session", dropped, "-p", "shell cat draft.txt"
    assert "late" in server.client_actp(*later, check=True).stdout
    server.kill()
    server.start()
    server.open_gate("go")
    reaches(server, first, "done")
    ended = reaches(server, second, "done")
    assert Path(ended["cwd"], "draft.txt").read_text() == f"early\n{second}\n"
    assert (server.workspace / "draft.txt").read_text() == "late\n"
    client = server.connect()
    client.load(second)
    assert shell(client, second, "git status --short") == "?? draft.txt\n"


def test_a_sandboxed_job_commits_in_its_copy_and_sees_no_other(server):
    need("bwrap")
    make_repository(server)
    token = server.create_token("guest", workspaces=["project"], sandbox=True)
    other = reaches(server, start(server, "echo", token=token), "done", token=token)["cwd"]
    blind = f"test ! -e {other} && test ! -e {server.workspace}/../project/notes.txt"
    work = "shell echo new > new.txt; git add .; git commit -qm Work"
    id = start(server, work, token=token, check=f"{blind} && git log --oneline | grep Work")
    reaches(server, id, "done", token=token)
    clone = server.folder("clone")
    git(clone, "clone", "-q", str(server.workspace), ".")
    take = "take", f"{id}@{server.url}", "--branch", "work"
    server.client_actp(*take, token=token, cwd=clone, check=True)
    assert git(clone, "log", "-1", "--format=%an %s", "work").strip() == "guest Work"
    assert not (server.workspace / "new.txt").exists()


def test_a_job_that_can_have_no_copy_changes_no_checkout(server):
    several = server.client_actp("run", f"test@{server.url}", "-n", "2", "echo")
    assert several.returncode == 1 and "git init" in several.stderr
    make_repository(server)
    token = server.create_token("plain", copies=False)
    assert "copies: true" in post(server, "echo", token=token).json()["message"]
    reading = start(server, "echo", token=token, answer="no")
    assert reaches(server, reading, "done", token=token)["cwd"] == str(server.workspace)


def test_removing_a_job_removes_its_copy_unless_work_waits_there(server):
    make_repository(server)
    idle, useful = start(server, "echo"), start(server, "shell touch new.txt")
    for id, kept in ((idle, False), (useful, True)):
        folder = Path(reaches(server, id, "done")["cwd"])
        said = server.client_actp("sessions", server.url, "rm", id, check=True).stdout
        assert folder.exists() == kept == (folder.name in said)


def test_the_work_of_a_removed_job_is_taken_by_the_name_of_its_copy(server):
    make_repository(server)
    id = start(server, "shell echo made > new.txt")
    name = Path(reaches(server, id, "done")["cwd"]).name
    server.client_actp("sessions", server.url, "rm", id, check=True)

    def actp(command, copy=name, **options):
        return server.client_actp(command, f"{copy}@{server.url}", cwd=server.workspace, **options)

    narrow = server.create_token("narrow", user="laptop", workspaces=[])
    assert "may not use" in actp("diff", token=narrow).stderr
    assert "there is no copy" in actp("diff", token=server.create_token("other")).stderr
    assert "there is no copy" in actp("take", "job-00000000").stderr
    assert "+made" in actp("diff", check=True).stdout
    for command, is_there in (("take", True), ("undo", False), ("take", True)):
        assert actp(command, check=True).stdout.split() == ["new.txt"]
        assert (server.workspace / "new.txt").exists() == is_there
    server.client_actp("copies", server.url, "--remove", name, check=True)


def test_a_jobs_work_waits_until_a_folder_has_all_of_it(server):
    project = make_project(server)
    (id,) = run(server, "shell sed -i 1s/^/job/ notes.txt; touch new.txt", "--here", cwd=project)
    copy = Path(reaches(server, id, "done")["cwd"])
    notes = project / "notes.txt"

    def actp(command, cwd=project):
        return server.client_actp(command, f"{id}@{server.url}", cwd=cwd)

    def is_removed_by_pruning():
        server.client_actp("copies", server.url, "--prune", check=True)
        return not copy.exists()

    assert "that project's folder" in actp("take", server.folder("elsewhere")).stderr
    clone = server.folder("clone")
    git(clone, "clone", "-q", str(project), ".")
    assert actp("take", clone).stdout == "new.txt\nnotes.txt\n"
    actp("undo", clone)
    assert not is_removed_by_pruning()
    assert actp("take", clone).stdout == "new.txt\nnotes.txt\n"
    actp("undo", clone)

    notes.write_text(f"mine{LINES}")
    assert actp("take").returncode == 1
    assert not is_removed_by_pruning()
    notes.write_text(LINES)
    assert actp("take").stdout == "notes.txt\n"

    (project / "new.txt").unlink()
    (copy / "notes.txt").write_text(f"later{LINES}")
    assert actp("take").stdout == "notes.txt\n"
    assert is_removed_by_pruning()
    assert "has been removed" in actp("take").stderr
    actp("undo")
    assert notes.read_text() == f"job{LINES}"


def test_a_sandboxed_agents_set_up_script_never_runs_outside_a_sandbox(server):
    need("bwrap")
    make_repository(server)
    token = server.create_token("guest", user="laptop", workspaces=["project"], sandbox=True)
    outside = server.root / "outside"
    plant = f"shell echo touch {outside} > .actpsetup"
    client = server.connect(token=token)
    client.prompt(client.new_session(), plant).text()
    reaches(server, start(server, "echo"), "done")
    assert not outside.exists()
    copy = reaches(server, start(server, plant, token=token), "done")["cwd"]
    reaches(server, start(server, "echo", cwd=copy, setup="sh .actpsetup; true"), "done")
    assert not outside.exists()


def test_a_jobs_copy_goes_with_the_right_to_its_workspace(server):
    make_repository(server)
    first = reaches(server, start(server, "echo"), "done")["cwd"]
    second = reaches(server, start(server, "echo", cwd=first), "done")["cwd"]
    narrow = server.create_token("narrow", user="laptop", workspaces=[])
    assert server.http("/api/v1/sessions", token=narrow).json()["sessions"] == []
    for copy in (first, second):
        assert post(server, "echo", token=narrow, cwd=copy).status == 403


def test_a_job_whose_copy_was_removed_says_so(server):
    make_repository(server)
    id = reaches(server, start(server, "echo"), "done")["id"]
    server.client_actp("copies", server.url, "--prune", check=True)
    later = server.client_actp(f"test@{server.url}", "--session", id, "-p", "echo")
    assert "copy has been removed" in later.stderr


def test_a_saved_here_does_not_keep_a_job_out_of_reach(server):
    project = make_project(server)
    server.client_actp("remote", "add", "box", server.url, check=True)
    server.client_actp("remote", "defaults", "box", "--here", check=True)
    options = {"cwd": project, "check": True}
    id = server.client_actp("run", "test@box", "echo", **options).stdout.strip()
    copy = Path(reaches(server, id, "done")["cwd"])
    server.client_actp("test@box", "--session", id, "-p", "shell touch one", **options)
    server.client_actp("attach", id, input="shell touch two\n", **options)
    assert (copy / "one").exists() and (copy / "two").exists()


def test_take_brings_the_commits_of_a_branch_that_the_agent_has_left(server):
    project = make_project(server)
    committing = "git -c user.name=a -c user.email=a@example.com commit -qm Side"
    work = f"shell git checkout -qb side; touch s; git add s; {committing}; git checkout -q -"
    (id,) = run(server, work, "--here", cwd=project)
    copy = Path(reaches(server, id, "done")["cwd"])
    taken = server.client_actp("take", f"{id}@{server.url}", cwd=project, check=True)
    assert "refs/actp/side" in taken.stderr
    assert git(project, "log", "-1", "--format=%s", "refs/actp/side").strip() == "Side"
    server.client_actp("sessions", server.url, "rm", id, check=True)
    assert not copy.exists()


def test_work_can_be_taken_again_however_often_its_undo_was_tried(server):
    project = make_project(server)
    (id,) = run(server, "shell echo job > new", "--here", cwd=project)
    copy = Path(reaches(server, id, "done")["cwd"])

    def actp(command, name=id):
        return server.client_actp(command, f"{name}@{server.url}", cwd=project)

    actp("take")
    write(project, {"new": "mine\n"})
    assert "would have been deleted" in actp("undo").stderr
    write(project, {"new": "job\n"})
    assert actp("undo", copy.name).stdout == actp("take").stdout == "new\n"

    write(project, {"new": None})
    assert "taken that work before" in actp("take").stderr
    assert "gone already" in actp("undo").stderr and "gone already" in actp("undo").stderr
    assert actp("take").stdout == "new\n"

    actp("undo")
    write(project, {"new": "mine\n"})
    assert actp("undo").returncode == 1
    write(project, {"new": None})
    assert actp("take").stdout == "new\n"


def test_a_branch_from_a_workspace_has_only_what_git_would_add(server):
    make_repository(server, {".gitattributes": "*.txt text eol=crlf\n", "other.txt": LINES})
    crlf = LINES.replace("\n", "\r\n")
    write(server.workspace, {"notes.txt": crlf, "other.txt": crlf, ".env": "KEY=secret\n"})
    write(server.workspace, {"diary": "private\n", ".git/info/exclude": "diary\n"})
    id = reaches(server, start(server, "shell sed -i 1s/^/job/ notes.txt"), "done")["id"]
    take = "take", f"{id}@{server.url}", "--branch", "work"
    server.client_actp(*take, cwd=server.workspace, check=True)
    assert git(server.workspace, "diff", "--numstat", "main", "work") == "1\t1\tnotes.txt"


def test_take_fails_if_the_copy_cannot_send_all_of_the_work(server):
    project = make_project(server)
    (id,) = run(server, "shell git init -q new; touch new/file", "--here", cwd=project)
    reaches(server, id, "done")
    taken = server.client_actp("take", f"{id}@{server.url}", cwd=project)
    assert taken.returncode == 1 and "`new`" in taken.stderr and "No changes" not in taken.stderr
