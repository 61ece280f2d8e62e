"""What is disarmed while a sandbox runs. What an agent plants only touches a file of the test's."""

import os
import sys
import threading
from contextlib import closing, contextmanager

import pytest
from support import need, wait_until
from support.world import as_each_user, run_in_a_world
from test_sandbox import Guest
from test_sandbox_git import owner, record, repository, turn
from test_sandbox_running import arming, python, running

from actp.agents.git import patrol, watch
from actp.system import inotify

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")


@pytest.fixture(autouse=True)
def programs_installed():
    need("bwrap"), need("slirp4netns"), need("git")


@contextmanager
def patrolled():
    """Yields the files that were armed too often."""
    repeated = {}
    done = threading.Event()

    def work():
        with closing(patrol.Patrol(os.path.dirname(record()))) as walker:
            while not done.is_set():
                repeated.update(walker.poll())

    (thread := threading.Thread(target=work)).start()
    try:
        yield repeated
    finally:
        done.set()
        thread.join()


def wait_until_aside(file, count=1):
    def is_done():
        copies = list(file.parent.glob(f"{file.name}.set-aside-*"))
        return len(copies) >= count and not (file.exists() and any(map(file.samefile, copies)))

    wait_until(is_done, f"{file} to be set aside")


def arming_in_mid_turn(folder):
    project = repository(folder / "project")
    with running(folder, preset="claude-code") as can, patrolled() as repeated:
        assert can(arming(folder) + "new a1/b/c/in; new dark/in; chmod 111 dark")
        assert can(arming(folder) + "hook a1/b/c/in/.git/hooks/post-index-change")
        assert can("mkdir -p sub/.claude; echo x > sub/.claude/settings.json")
        for file in ("config", "hooks/post-index-change"):
            wait_until_aside(project / "a1/b/c/in/.git" / file)
        wait_until_aside(project / "dark/in/.git/config")
        wait_until_aside(project / "sub/.claude/settings.json")
        owner(project, "git add -A; touch a1/b/c/in/x; git status")
        assert not (folder / "ran").exists() and not repeated

        edit = "import mmap; f = open('dark/in/.git/config', 'r+b'); m = mmap.mmap(f.fileno(), 0)"
        assert can(python(f"{edit}; m[:] = b'[core]\\nfsmonitor = x\\n'.ljust(len(m))"))
        wait_until(lambda: repeated, "the second arming to be noticed")
        assert repeated == {f"{project}/dark/in/.git/config": ["run"]}
        assert "fsmonitor" not in (project / "dark/in/.git/config").read_text()


@as_each_user
def test_what_is_armed_in_mid_turn_is_disarmed_and_a_repeat_is_reported(user):
    run_in_a_world(arming_in_mid_turn, user)


def without_watches(folder):
    inotify.SHARE = 0
    arming_in_mid_turn(folder)


@pytest.mark.full
def test_folders_that_cannot_be_watched_are_polled():
    run_in_a_world(without_watches, 0)


def honest_work(folder):
    project = repository(folder / "project")
    patrol.GATHER_SECONDS = patrol.BUSY_PAUSE = 0  # so that it meets Git at every step
    source = "git init -q /tmp/s; cd /tmp/s; echo 1 > a; git add a; git commit -qm a"
    with running(folder, preset="claude-code") as can, patrolled() as repeated:
        assert can(source)
        for n in range(4):
            assert can(f"git clone -q file:///tmp/s c{n}; git -C c{n} pull -q; git init -q i{n}")
            assert can(f"git -C c{n} worktree add -q ../w{n}; git -C w{n} status -s")
            assert can(f"git -C c{n} -c protocol.file.allow=always submodule -q add /tmp/s s")
        assert can("mkdir -p node_modules/p/.claude; echo x > node_modules/p/.claude/settings.json")
        assert not list(project.rglob("*.set-aside-*"))
        assert not can("grep symlinks */.git/config")
        for count in (1, 2):  # as husky does at each install
            assert can("git -C c0 config core.hooksPath .husky/_")
            wait_until_aside(project / "c0/.git/config", count)
        assert can("git -C c0 pull -q")
    assert not repeated
    assert "/tmp/s" not in (project / "c1/.git/config").read_text()


@as_each_user
def test_honest_clones_and_installs_are_not_disturbed(user):
    run_in_a_world(honest_work, user)


def adding_submodules(folder):
    project = repository(folder / "project")
    nest = "git init -q in; git -C in commit -q --allow-empty -m x; git add in"
    hidden = "git config -f .gitmodules submodule.in.path in; git config -f .gitmodules "
    hidden += "submodule.in.ignore all; echo 2 > a; git add a .gitmodules"
    names = "git tag -am v v1; git branch other; git switch -qc work"
    turn(folder, f"{nest}; {hidden}; git commit -qm adds; {names}; echo 3 > a; git stash -q")
    turn(folder, "git rm -q --cached in; git commit -qm removes; git branch clean main~")
    assert owner(project, "git log --format=%s%d --branches --tags; git stash list") == (
        "first (HEAD -> main, clean)"
    )
    assert owner(project, "git log -1 --format=%s --glob=refs/actp/kept/heads-main*") == "adds"

    # Git writes no such mode, and takes it for a submodule's.
    odd = (
        "d = open('.git/index', 'rb').read()[:-20].replace(b'\\0\\0\\xe0\\0', b'\\0\\0\\x41\\xed')"
    )
    odd = f"import hashlib; {odd}; open('.git/index', 'wb').write(d + hashlib.sha1(d).digest())"
    add = "git update-index --add --cacheinfo 160000,$(git rev-parse clean),in"
    turn(folder, f"{add}; {python(odd)}; git ls-files -s | grep ^040755")
    assert "160000" not in owner(project, "git ls-files -s")

    turn(folder, "git reset -q clean; git commit -qam again")
    assert owner(project, "git log --format=%s%d -1; git reset -q") == "again (HEAD -> work)"
    assert "160000" not in owner(project, "git ls-files -s")
    watch.end(record())


@as_each_user
def test_no_commit_or_index_entry_that_comes_back_adds_a_submodule(user):
    run_in_a_world(adding_submodules, user)


def test_a_sandbox_that_arms_again_is_stopped_and_a_colleagues_goes_on(server):
    project = repository(server.workspace)
    colleague = Guest(server, "colleague")
    assert colleague.can("touch /tmp/mine")
    guest = Guest(server)
    loop = "git init -q in; while :; do git -C in config core.fsmonitor true; sleep 0.1; done"
    guest.client.prompt(guest.session, f"shell {loop}")
    wait_until(lambda: server.audit("agent_exited"), "the sandbox to end")
    [entry] = server.audit("sandbox_stopped")
    assert (entry["token"], entry["file"]) == ("guest", f"{project}/in/.git/config")
    assert "fsmonitor" not in (project / "in/.git/config").read_text()
    assert "was set aside and came back" in server.actp("sessions", "show", guest.session).stdout
    assert colleague.can("test -f /tmp/mine")
