"""What a sandbox holds to while it runs. What an agent plants only touches a file of the test's."""

import fcntl  # noqa: F401 - an ordinary user may be unable to import it later
import os
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import need, wait_until
from support.world import OWN_ADDRESS, PYTHON, as_each_user, run_in_a_world, sandboxed
from test_sandbox_git import owner, record, repository

from actp.agents.git import layout, watch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")


@pytest.fixture(autouse=True)
def programs_installed():
    need("bwrap"), need("slirp4netns"), need("git")


@contextmanager
def running(folder, **fields):
    """Yields a function that runs a command in one lasting sandbox, and says if that worked."""
    script = 'while read -r line; do (set -e; eval "$line") >&2 </dev/null; echo $?; done'
    launch = sandboxed(folder, script, **fields)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(launch.argv, env=launch.env, **pipes) as shell:

        def can(command):
            print(command, file=shell.stdin, flush=True)
            return int(shell.stdout.readline()) == 0

        assert can("true")
        yield can
        shell.stdin.close()
        shell.stdout.read()
    wait_until(lambda: not is_locked(folder / "project"), "the watchdog to end")
    watch.end(record())


def is_locked(folder):
    with open("/proc/locks") as locks:
        return f":{folder.stat().st_ino} " in locks.read()


def python(code):
    return shlex.join([PYTHON, "-c", code])


def arming(folder):
    """Shell functions with which an agent has Git make the file `ran`."""
    run = f"touch {folder}/ran; false"
    return (
        f"arm() {{ git config -f $1 core.fsmonitor '{run}'; }}; "
        f"hook() {{ printf '#!/bin/sh\\n{run}\\ncat\\n' > $1; chmod +x $1; }}; "
        "new() { git init -q $1; git -C $1 commit -q --allow-empty -m x; arm $1/.git/config; }; "
    )


def assert_nothing_runs(folder):
    script = "git status; touch a; git diff; git commit --allow-empty -m y; git stash"
    for command in script.split("; "):
        owner(folder / "project", command, check=False)
        assert not (folder / "ran").exists(), command


def named_by_settings(folder):
    project = repository(folder / "project")
    (folder / "home/.gitconfig").write_text("[core] hooksPath = .githooks # mine\n")
    owner(project, "git config core.hooksPath tools/hooks; git config include.path ../first")
    owner(project, "git config -f first includeIf.onbranch:main.path second")
    owner(project, "printf '#!/bin/sh\\ncat' > clean; chmod +x clean; ln -s clean filter")
    owner(project, "git config filter.x.clean ./filter; echo 'a filter=x' > .gitattributes")
    add = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD)"
    owner(project, f"mkdir -p libs/full; touch libs/full/x; {add},libs/full; {add},libs/gone")
    owner(project, "git update-index --index-version 4; git commit -qm submodules")
    before = sorted(project.rglob("[!.]*"))
    with running(folder) as can:
        for plant in (
            "mkdir -p tools/hooks; hook tools/hooks/post-commit",
            "mkdir -p .githooks; hook .githooks/post-commit",
            *("echo x >> first", "echo x >> second", "hook clean", "rm filter", "mv tools moved"),
            *("new libs/full", "new libs/gone"),
        ):
            assert not can(arming(folder) + plant), plant
        assert can(arming(folder) + "new nested; git add nested")
        watch.before_prompt(record())
        assert_nothing_runs(folder)
        assert can("rm -rf nested")
    left = [path for path in project.rglob("[!.]*") if ".git" not in path.parts]
    assert sorted(left) == [path for path in before if ".git" not in path.parts]


@as_each_user
def test_nothing_that_the_owners_settings_or_index_name_can_be_planted_in_mid_turn(user):
    run_in_a_world(named_by_settings, user)


def no_repository(folder):
    project = folder / "project"
    with running(folder) as can:
        bare = "new /tmp/b; git -C /tmp/b config core.worktree $PWD; cp -r /tmp/b/.git/* ."
        assert can(arming(folder) + bare)
        assert_nothing_runs(folder)
        assert can("rm -r HEAD config objects refs hooks logs info index description COMMIT*")
    owner(project, "rm -rf a branches")
    assert os.listdir(project) == []

    with running(folder) as can:
        start = "new .; git branch -m work; git remote add origin https://example.com/x"
        assert can(f"{arming(folder)}{start}; echo 1 > a; git add a; git commit -qm first")
        assert_nothing_runs(folder)
        watch.after_turn(record())
        seen = owner(project, "git status -s; git log -1 --format=%s%d")
        assert seen == "first (HEAD -> work)", seen
        assert owner(project, "git remote") == "origin"
        assert_nothing_runs(folder)
        watch.before_prompt(record())
        assert can("test $(git log -1 --format=%s) = y; git commit -q --allow-empty -m last")
    assert sorted(os.listdir(project)) == [".git", "a"]
    assert owner(project, "git fsck --strict; git log -1 --format=%s") == "last"

    owner(project, "rm -rf .git")
    with running(folder) as can:
        assert not can("git log")
        repository(project)
        watch.before_prompt(record())
        assert can("git commit -q --allow-empty -m second")
        assert not can("git config alias.x y")
    assert owner(project, "git log --format=%s") == "second\nfirst"


@as_each_user
def test_the_top_of_a_workspace_never_becomes_a_repository_of_the_agents(user):
    run_in_a_world(no_repository, user)


def elsewhere(folder):
    project = folder / "project"
    project.mkdir()
    owner(folder, "git init -q; git config core.hooksPath project/.husky/_")
    with running(folder) as can:
        assert not can("mkdir -p .husky; touch .husky/pre-commit")
        owner(folder, "touch project/x; git add project")
    assert owner(folder, "git ls-files") == "project/x"

    for make in ("git init -q --separate-git-dir .bare", "rm .git; ln -s .bare .git"):
        owner(project, make)
        with running(folder) as can:
            for plant in ("echo x >> .bare/config", "rm .git", "mv .bare moved"):
                assert not can(plant), (make, plant)
            assert can("git commit -q --allow-empty -m more")
    assert owner(project, "git log --format=%s") == "more\nmore"


def test_a_repository_around_the_workspace_or_under_another_name_is_guarded_too():
    run_in_a_world(elsewhere, 0)


@pytest.mark.parametrize("form", ["--index-version 2", "--index-version 4", "--split-index"])
@pytest.mark.parametrize("hash", ["sha1", "sha256"])
def test_submodules_are_found_in_every_form_of_index(tmp_path, hash, form):
    long = "x" * 200
    owner(tmp_path, f"git init -q --object-format={hash}; git commit -q --allow-empty -m x")
    owner(tmp_path, f"touch a {long}; git add {long}; git add -N a")
    for name in ("b/one", "y"):
        owner(tmp_path, f"git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),{name}")
    owner(tmp_path, f"git update-index {form}")
    found = set(layout.Repository.at(str(tmp_path)).submodules()) - {str(tmp_path)}
    assert found == {f"{tmp_path}/b/one", f"{tmp_path}/y"}


def agents_settings(folder):
    (project := folder / "project").mkdir()
    owner(project, "mkdir -p shared a/b/c/.claude; echo mine | tee mcp.json shared/settings.json")
    owner(project, "ln -s shared .claude; ln -s mcp.json .mcp.json; cp mcp.json a/b/c/.claude/old")
    with running(folder, preset="claude-code") as can:
        for plant in ("rm .claude", "rm .mcp.json", "echo x > .mcp.json", "touch .claude/new"):
            assert not can(plant), plant
        assert can("grep mine .mcp.json; mkdir -p sub/.claude twin; cp -rL .claude twin")
        assert can("echo x | tee sub/.mcp.json sub/.claude/settings.json sub/.claude/CLAUDE.md")
        assert can("echo x > a/b/c/.claude/settings.json; ln -s ../sub/.claude a/.claude")
        owner(project, "echo newer > new; mv new mcp.json")
        wait_until(lambda: not can("test -w mcp.json"), "the new file to be covered")
    found = owner(project, "find a sub twin mcp.json ! -type d ! -name '*.set-aside-*'").split()
    kept = ["a/b/c/.claude/old", "mcp.json", "sub/.claude/CLAUDE.md", "twin/.claude/settings.json"]
    assert sorted(found) == kept, found


@as_each_user
def test_agents_settings_hold_through_links_and_new_ones_are_set_aside(user):
    run_in_a_world(agents_settings, user)


def test_a_sandbox_makes_its_own_placeholders_if_the_last_ones_were_just_removed():
    run_in_a_world(overtaken, 0)


def overtaken(folder):
    with running(folder, preset="claude-code"):
        late = sandboxed(folder, "test -d .claude && ! touch .claude/x", preset="claude-code")
    assert os.listdir(folder / "project") == []
    assert subprocess.run(late.argv, env=late.env).returncode == 0


def listener(path):
    path.parent.mkdir(exist_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX)


def sockets(folder):
    def connect(path):
        return python(f"import socket as s; exit(s.socket(s.AF_UNIX).connect_ex('{path}'))")

    places = [folder / name for name in ("project/dev", "tools/daemon", "tools/granted")]
    listening = list(map(listener, places))
    with running(folder, sandbox_read=[str(folder / "tools"), str(places[2])]) as can:
        assert [can(connect(place)) for place in places] == [False, False, True]
        listening.append(listener(later := folder / "project/later"))
        wait_until(lambda: not can(f"test -S {later}"), "the new socket to be covered")
        assert not can(connect(later))
        own = "import socket as s; l = s.create_server('own', family=1); s.socket(1).connect('own')"
        assert can(python(own))


@as_each_user
def test_sockets_of_programs_outside_are_covered_unless_they_are_named(user):
    run_in_a_world(sockets, user)


def later_address(folder):
    def connect(host):
        return python(f"import socket as s; exit(s.socket().connect_ex(('{host}', 8100)))")

    with socket.create_server(("", 8100)), running(folder, sandbox_reach=["203.0.113.10"]) as can:
        assert can(connect("203.0.113.9")) and not can(connect(OWN_ADDRESS))
        subprocess.run([need("ip"), "address", "add", "203.0.113.9/29", "dev", "lo"], check=True)
        wait_until(lambda: not can(connect("203.0.113.9")), "the new address to be rejected")
        reached = [host for host in (1, 10, 11) if can(connect(f"203.0.113.{host}"))]
        assert reached == [1, 10]


def test_an_address_that_the_machine_gains_is_rejected_too():
    run_in_a_world(later_address, 0)


def system_calls(folder):
    def fails(call, name):
        load = "import ctypes, errno; libc = ctypes.CDLL(None, use_errno=True)"
        return python(f"{load}; assert libc.{call} == -1 and ctypes.get_errno() == errno.{name}")

    with running(folder) as can:
        assert can(fails("syscall(425, 0, 0)", "ENOSYS"))  # io_uring_setup
        assert can(fails("klogctl(10, 0, 0)", "ENOSYS"))
        assert can(fails("socket(40, 1, 0)", "EAFNOSUPPORT"))  # vsock
        assert can(fails("ioctl(0, 0x5412, b'x')", "EPERM"))  # TIOCSTI, on /dev/null
        assert can("bwrap --unshare-all --ro-bind / / true")


@as_each_user
def test_system_calls_are_filtered_and_an_inner_sandbox_still_starts(user):
    run_in_a_world(system_calls, user)
