"""Git across a sandbox's edge. What an agent plants only ever touches a file of the test's."""

import fcntl  # noqa: F401 - an ordinary user may be unable to import it later
import os
import subprocess
import sys

import psutil
import pytest
from support import need, real_agents, wait_until
from support.scripted_model import ScriptedModel
from support.world import as_each_user, run_in_a_world, run_sandboxed
from test_sandbox import Guest

from actp.agents import listing
from actp.agents.git import state, watch
from actp.config.home import in_home
from actp.config.schema import Token

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")


@pytest.fixture(autouse=True)
def programs_installed():
    need("bwrap"), need("slirp4netns"), need("git")


def owner(project, script, check=True):
    names = [f"GIT_{who}_{what}" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")]
    env = {"PATH": os.environ["PATH"], **dict.fromkeys(names, "owner")}
    done = subprocess.run(["sh", "-ec", script], cwd=project, env=env, capture_output=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout.decode().strip()


def repository(project):
    project.mkdir(exist_ok=True)
    owner(project, "git init -qb main; echo 1 > a; git add a; git commit -qm first")
    return project


def record():
    return watch.record_path(in_home("state"), "run")


def turn(folder, script, ends=True, **fields):
    if os.path.exists(record()):
        watch.before_prompt(record())
    done = run_sandboxed(folder, f"set -e; {script}", **fields)
    assert done.returncode == 0, done.stderr
    if ends:
        watch.after_turn(record())
    return done.stdout.strip()


def planting(folder):
    listing.SETTLED_SECONDS = 0.02  # so that remembered listings take part
    project = repository(folder / "project")
    owner(project, "git init -q a1/b/deep; git -C a1/b/deep config alias.mine status")
    run = f"touch {folder}/ran"
    new = "new() { git init -q $1; git -C $1 commit -q --allow-empty -m x; }"
    arm = f"arm() {{ git config -f $1 core.fsmonitor '{run}'; }}"
    hook = f"hook() {{ printf '#!/bin/sh\\n{run}\\n' > $1; chmod +x $1; }}"
    plants = {
        "nested": "new nested; arm nested/.git/config; git add nested",
        "hooked": "new hooked; hook hooked/.git/hooks/post-commit",
        "posing": "new posing; hook posing/.git/hooks/post-commit;"
        "cp -r posing/.git/HEAD posing/.git/refs posing/.git/objects posing/.git/hooks",
        "a1/b/deep": "arm a1/b/deep/.git/config",
        "common": "new common; cp -r common/.git common/c; rm common/c/HEAD; arm common/c/config;"
        "echo ../c > common/.git/commondir",
        "bare": "new b; mv b/.git bare; arm bare/config;"
        "git config -f bare/config core.worktree $PWD/bare",
        "linked": "new linked; mv linked/.git/config linked/c; arm linked/c;"
        "ln -s ../c linked/.git/config",
        "pointer": "new ~/p; arm ~/p/.git/config; mkdir pointer;"
        f"echo gitdir: {in_home('homes')}/USER/test/p/.git > pointer/.git",
        "packed": f"new packed; echo '[core] fsmonitor = {run}' >> packed/.git/config",
        "dark/in": "new dark/in; arm dark/in/.git/config; chmod 111 dark",
    }
    early = "new early; arm early/.git/config; git add early; echo ../early/.git > .git/commondir"
    turn(folder, "; ".join([new, arm, early]), ends=False)
    owner(project, "git status")
    assert not (folder / "ran").exists()  # not even in mid-turn
    watch.after_turn(record())

    [user] = os.listdir(in_home("homes"))
    script = "; ".join(["rm .git/commondir", new, arm, hook, *plants.values()])
    turn(folder, script.replace("USER", user), ends=False)
    owner(project / "nested", "git status")
    (folder / "ran").unlink()  # so the plants work
    watch.after_turn(record())

    for place in plants:
        owner(project / place, "git status; git commit --allow-empty -m y", check=False)
        assert not (folder / "ran").exists(), place
    assert owner(project, "git ls-files") == "a"
    assert owner(project / "nested", "git log --format=%s") == "y\nx"
    assert owner(project / "a1/b/deep", "git config alias.mine") == "status"
    assert "fsmonitor" in owner(project, "cat nested/.git/config.set-aside-*")


@as_each_user
def test_the_owners_git_runs_nothing_that_the_agent_wrote(user):
    run_in_a_world(planting, user)


def working(folder):
    project = repository(folder / "project")
    owner(project, "git branch old; echo o > mine; git add mine")
    work = "git switch -qc work; echo 2 > a; git commit -qm second a; git tag v1; git branch -D old"
    turn(folder, f"{work}; echo 3 > a; git stash -q -- a; echo s > 'é b'; git add é*; git gc -q")
    assert owner(project, "git log -1 --format='%s %an %D'") == "second guest HEAD -> work, tag: v1"
    assert owner(project, "git -c core.quotePath=off status -s") == 'A  mine\nA  "é b"'
    assert owner(project, "git show stash:a") == "3"
    assert "kept/heads-old-" in owner(project, "git for-each-ref refs/actp")

    owner(project, "git commit -qm third; git stash drop")
    token = Token(name="t", hash="", workspaces=["*"], git_author="Ada King <ada@example.com>")
    assert turn(folder, "git status -s; git stash list; git log -1 --format=%s") == "third"
    turn(folder, "echo 4 > a; git commit -qam agents", ends=False, token=token)
    owner(project, "echo 5 > mine; git commit -qm owners mine")
    watch.after_turn(record())
    assert owner(project, "git log -1 --format=%s; git status -s") == "owners\nM  a"
    kept = owner(project, "git log --format='%s %an %ce' --glob=refs/actp/kept/heads-work* -1")
    assert kept == "agents Ada King ada@example.com"
    assert turn(folder, "git log -1 --format=%s") == "owners"

    owner(project, "git commit -qm 4; git switch -q main; echo 6 > a; git commit -qam 6")
    owner(project, "git merge work", check=False)
    turn(folder, "git status -s | grep UU; echo 7 > a; git commit -qa --no-edit", ends=False)
    turn(folder, "git branch x/y", ends=False)
    owner(project, "git status; git fsck --strict")
    assert owner(project, "git status -s; git log -1 --format=%s") == "Merge branch 'work'"
    assert not (project / ".git/MERGE_HEAD").exists()
    owner(project, "git branch x")
    watch.after_turn(record())
    assert "kept/heads-x-y-" in owner(project, "git for-each-ref refs/actp")


@as_each_user
def test_commits_branches_and_staging_pass_both_ways_and_none_is_lost(user):
    run_in_a_world(working, user)


def nesting(folder):
    project = repository(folder / "project")
    library = repository(folder / "library")
    owner(project, f"git -c protocol.file.allow=always submodule -q add {library} libs/one")
    owner(project, "git commit -qm library; git worktree add -q side")
    owner(project, "git clone -q ../library x/y/z; git add x; git commit -m z")
    for place in ("libs/one", "x/y/z", "side/libs/one"):  # which the owner's `git status` enters
        arming = f"echo x >> {place}/.git/config || echo x > {place}/.git"
        assert run_sandboxed(folder, arming).returncode, place
    turn(folder, "for d in libs/one side; do echo 2 > $d/a; git -C $d commit -qam $d; done")
    turn(folder, "git commit -qm newer libs/one")
    for place in ("libs/one", "side"):
        assert owner(project / place, "git status -s; git log -1 --format=%s") == place
    assert owner(project, "git status -s") == "?? side/"


def test_submodules_and_linked_worktrees_work():
    run_in_a_world(nesting, 0)


def interrupted(folder):
    project = repository(folder / "project")
    whole = state.GitDirectory._stream
    for cut in range(1, 100):
        turn(folder, f"echo {cut} >> a; git commit -qam {cut}", ends=False)
        calls = iter(range(cut - 1))

        def until_the_cut(*arguments, calls=calls):
            next(calls)
            whole(*arguments)

        state.GitDirectory._stream = until_the_cut
        try:
            watch.after_turn(record())
            break
        except StopIteration:
            state.GitDirectory._stream = whole
            watch.after_turn(record())
        finally:
            assert owner(project, "git status -s; git log -1 --format=%s") == str(cut)
    assert cut > 5 and not owner(project, "git for-each-ref refs/actp")


@pytest.mark.full
def test_a_merge_that_is_cut_short_at_any_step_is_finished_by_the_next():
    run_in_a_world(interrupted, 0)


def test_a_turn_ends_after_its_commits_arrive_and_a_killed_server_loses_none(server):
    project = repository(server.workspace)
    guest = Guest(server, git_author="Ada King <ada@example.com>")
    owner(project, "git commit -q --allow-empty -m second")
    assert guest.run("git log -1 --format=%s")["output"] == "second\n"
    assert guest.can("echo 2 > a && git commit -qam third")
    assert owner(project, "git status -s; git log -1 --format='%s %an'") == "third Ada King"

    script = "git commit --allow-empty -m fourth; git init -q in; git -C in config alias.x y"
    guest.client.prompt(guest.session, f"shell {script}; touch done; sleep 300")
    wait_until((project / "done").exists, "the commit")
    [keeper] = [run["keeperPid"] for run in server.status()["runs"] if not run["spare"]]
    server.kill()
    psutil.Process(keeper).kill()
    server.start()
    wait_until(lambda: owner(project, "git log -1 --format=%s") == "fourth", "the recovery")
    assert "alias" not in (project / "in/.git/config").read_text()


@pytest.mark.full
@pytest.mark.parametrize("agent", [real_agents.claude, real_agents.codex])
def test_a_real_agents_commit_arrives_with_the_end_of_its_turn(make_server, agent):
    server = make_server(start=False)
    project = repository(server.workspace)
    with ScriptedModel() as model:
        entry = agent(server.home.parent, model.url)
        settings = ["~/.claude/settings.json", "~/.codex/config.toml"]
        entry |= {"sandbox_network": "host", "sandbox_read": settings, "permissions": "auto_allow"}
        server.configure(agents=[entry])
        guest = Guest(server.start(), agent=entry["id"])
        guest.client.ask(guest.session, "do:shell echo 2 > a; git commit -qam second")
    assert owner(project, "git status -s; git log -1 --format='%s %an'") == "second guest"
