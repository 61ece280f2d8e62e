"""The sandbox, tried only against files, processes and listeners that each test makes."""

import os
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import tracemalloc

import psutil
import pytest
from support import agent_entry, gone, need, wait_until

from actp.agents import guarded, programs, sandbox
from actp.agents.launch import locate
from actp.config.settings import load_settings
from actp.errors import ActpError
from actp.system import bubblewrap, placeholders

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
HOME = bubblewrap.HOME


@pytest.fixture(autouse=True)
def programs_installed():
    need("bwrap"), need("slirp4netns")


class Guest:
    """A session of a token that is limited to the workspace `project`."""

    def __init__(self, server, name="guest", agent="test", **fields):
        self.token = server.create_token(name, workspaces=["project"], sandbox=None, **fields)
        self.client = server.connect(agent, token=self.token)
        self.session = self.client.new_session()

    def run(self, command):
        return self.client.ask_json(self.session, f"shell {command}")

    def can(self, command):
        return self.run(command)["code"] == 0

    def reaches(self, family, address):
        code = f"import socket as s; c = s.socket({family:d}); c.connect({address!r})"
        return self.can(shlex.join([sys.executable, "-c", code]))


def write(path, text="private"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_only_its_own_files_processes_and_variables_exist(make_server):
    server = make_server(start=False, env={"SHELL_SECRET": "s", "NAMED": "n", "LC_TIME": "C"})
    shared, real_home = server.folder("shared"), server.home.parent
    other = server.folder("shared/other")  # inside what the agent may read, and still hidden
    gitconfig = write(real_home / ".gitconfig", "[user]")
    entry = agent_entry(env={"MINE": "m"}, credentials=["NAMED"], sandbox_read=[shared, gitconfig])
    entry["share_login"] = True
    spaces = [*server.settings["workspaces"], {"name": "other", "path": other}]
    server.configure(agents=[entry], workspaces=spaces)
    guest = Guest(server.start())

    assert guest.can("echo a > a.txt && echo b > /tmp/b && echo c > ~/c")
    assert (server.workspace / "a.txt").read_text() == "a\n"
    assert guest.run(f"cat {write(shared / 'manual', 'read me')}")["output"] == "read me"
    assert guest.run("cat ~/.gitconfig")["output"] == "[user]"
    for path in (write(real_home / "key"), write(other / "key"), server.home / "tokens.yaml"):
        assert not guest.can(f"cat {path}")
    assert not guest.can(f"ls {server.home}/state")
    for path in (shared / "new", other / "new", gitconfig):
        assert not guest.can(f"echo x >> {path}")

    env = guest.client.ask_json(guest.session, "env")
    assert (env["HOME"], env["MINE"], env["NAMED"], env["LC_TIME"]) == (HOME, "m", "n", "C")
    assert not {"SHELL_SECRET", "ACTP_HOME"} & set(env)
    everyone = guest.run("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ")["output"]
    assert "agent.py" in everyone
    assert "actp\0serve" not in everyone and "SHELL_SECRET" not in everyone
    # A folder that was opened outside would lead outside. The locked workspace was opened inside.
    leads_inside = f"test ! -d $open || test $open/.. -ef {server.root}"
    assert guest.can(f"for open in /proc/[0-9]*/fd/*; do {leads_inside} || exit 1; done")
    assert "CapEff:\t0000000000000000" in guest.run("cat /proc/self/status")["output"]


def test_what_runs_outside_later_is_read_only(make_server):
    server = make_server(agents=[agent_entry(preset="claude-code", spare=False)])
    project, secret = server.workspace, write(server.folder("outside") / "key")
    for repository in (project, project / "libs/inner"):
        subprocess.run([need("git"), "init", "-q", repository], check=True)
    subprocess.run(["git", "-C", project, "config", "core.hooksPath", ".husky/_"], check=True)
    write(project / ".husky/pre-commit", "")
    write(project / "libs/.codex/config.toml", "")
    (project / ".gemini").symlink_to(secret.parent)  # as an earlier run could have left it
    guest = Guest(server)

    for path in (
        *(".git/config", ".git/hooks/pre-commit", ".husky/pre-commit", "libs/inner/.git/config"),
        *(".claude/settings.json", ".mcp.json", "libs/.codex/config.toml"),
    ):
        assert not guest.can(f"echo x >> {path}"), path
    for path in (
        ".git",
        ".claude",
        ".mcp.json",
        "libs",
        "libs/inner",
        "libs/inner/.git",
    ):
        assert not guest.can(f"mv {path} moved"), path
    assert guest.run("ls -A /actp/pins") == {"code": 0, "output": ""}
    assert not guest.can(f"cat .gemini/key || cat {secret}")
    commit = "echo a > a && git add a && git -c user.name=a -c user.email=a@b commit -qm a"
    assert guest.run(f"{commit} && git mv a libs/a") == {"code": 0, "output": ""}

    guest.client.close()
    wait_until(lambda: not {".claude", ".mcp.json"} & set(os.listdir(project)), "the clearing up")


def test_placeholders_stay_while_another_servers_sandbox_needs_them(make_server):
    agents = [agent_entry(preset="claude-code", spare=False)]
    first = make_server(agents=agents)
    second = make_server(agents=agents, workspaces=first.settings["workspaces"])
    second.workspace = first.workspace
    _, staying = Guest(first), Guest(second)
    first.stop()
    assert not staying.can("mkdir -p .claude && echo x > .claude/settings.json")
    second.stop()
    assert os.listdir(first.workspace) == []


def test_a_program_in_the_workspace_is_read_only_and_leads_nowhere_else(make_server):
    server = make_server(start=False)
    project, secret = server.workspace, write(server.folder("outside") / "key")
    script = write(project / "tool/bin/script", "")
    (project / "on-path").mkdir()
    server.env["PATH"] += f":{project}/on-path"
    # What an earlier run could have left, to have more mounted.
    write(project / "tool/pyvenv.cfg", "")
    write(project / "tool/lib/python3/site-packages/more.pth", str(secret.parent))
    (project / "tool/lib64").symlink_to(secret.parent)
    (project / "manual").symlink_to(secret)
    entry = agent_entry("test", f"--hold={script}", sandbox_read=[project / "manual"])
    server.configure(agents=[entry])
    guest = Guest(server.start())
    for command in (f"cat {secret}", f"echo x >> {script}", "mv tool moved", "touch on-path/node"):
        assert not guest.can(command), command


def test_local_listeners_are_out_of_reach_unless_the_network_is_the_hosts(make_server):
    server = make_server(agents=[agent_entry(), agent_entry("local", sandbox_network="host")])
    abstract, path = f"\0{server.root.name}", str(server.root / "socket")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(abstract, family=socket.AF_UNIX),
        socket.create_server(path, family=socket.AF_UNIX),
    ):
        targets = (socket.AF_INET, tcp.getsockname()), (socket.AF_UNIX, abstract)
        targets += ((socket.AF_UNIX, path),)
        apart, local = Guest(server), Guest(server, "second", "local")
        assert [apart.reaches(*target) for target in targets] == [False, False, False]
        assert [local.reaches(*target) for target in targets] == [True, True, False]


def test_the_home_lasts_is_the_users_own_and_gets_the_login(make_server):
    server = make_server(agents=[agent_entry(preset="claude-code", spare=False, share_login=True)])
    login = write(server.home.parent / ".claude/.credentials.json", "first")
    write(server.home.parent / ".claude/settings.json")
    guest, elsewhere = Guest(server), server.folder("elsewhere")
    assert guest.run("ls -A ~/.claude; cat ~/.claude/.c*")["output"] == ".credentials.json\nfirst"
    assert guest.can("echo kept > ~/note && echo kept > /tmp/note")
    assert guest.can(f"rm -r ~/.claude && ln -s {elsewhere} ~/.claude")

    login.write_text("second")
    again = Guest(server, "phone", user="guest")
    assert again.run("cat ~/note ~/.claude/.credentials.json")["output"] == "kept\nsecond"
    assert not again.can("cat /tmp/note") and not any(elsewhere.iterdir())
    assert again.can("echo forged > ~/.claude/.credentials.json") and login.read_text() == "second"
    assert not Guest(server, "stranger").can("cat ~/note")


def test_a_session_keeps_its_sandbox_and_a_spare_is_not_shared(server):
    secret = write(server.folder("outside") / "key")
    owner = server.connect(token=server.create_token("owner", user="guest"))
    wait_until(lambda: any(run["spare"] for run in server.status()["runs"]), "a spare")
    guest = Guest(server)
    assert not guest.can(f"cat {secret}")
    crash = guest.client.prompt(guest.session, "exit 3").error()["data"]
    assert crash["exitCode"] == 3 and "slirp" not in crash["stderr"]
    guest.client.close()

    owner.load(guest.session)
    assert owner.ask_json(guest.session, f"shell cat {secret}")["code"] != 0
    assert owner.ask_json(owner.new_session(), f"shell cat {secret}")["output"] == "private"


def test_nothing_outlives_a_killed_keeper(make_server):
    server = make_server(agents=[agent_entry(spare=False)])
    guest = Guest(server)
    assert guest.can("env -i setsid sleep 300 >/dev/null 2>&1 &")
    [run] = server.status()["runs"]
    keeper = psutil.Process(run["keeperPid"])
    family = keeper.children(recursive=True)
    assert "slirp4netns" in [process.name() for process in family]
    keeper.kill()
    wait_until(lambda: all(gone(process.pid) for process in family), "its processes to end")


def test_where_no_sandbox_works_the_token_is_refused(make_server):
    server = make_server(start=False)
    # Python loads this at its start, so that actp finds no bwrap.
    hide = "import shutil; w = shutil.which\n"
    hide += "shutil.which = lambda name, **how: None if name == 'bwrap' else w(name, **how)"
    server.env["PYTHONPATH"] = str(write(server.folder("site") / "sitecustomize.py", hide).parent)
    made = server.actp("token", "create", "--name", "bot", "--workspaces", "project", check=True)
    server.start()
    used = server.client_actp(f"test@{server.url}", "-p", "echo hi", token=made.stdout.strip())
    doctor = server.actp("doctor")
    for said in (made.stderr, used.stderr, doctor.stdout):
        assert "bwrap is not installed" in said and "--no-sandbox" in said
    assert (used.returncode, doctor.returncode, server.status()["runs"]) == (1, 1, [])


def test_doctor_tries_each_agent_and_a_workspace_that_holds_actp_is_refused(server):
    made = server.actp("token", "create", "--name", "bot", "--workspaces", "project", check=True)
    assert "run in a sandbox" in made.stderr and "Warning" not in made.stderr
    found = server.actp("doctor", check=True).stdout
    assert "sandbox: ok (test started in it). Here memory is checked every" in found

    server.configure(workspaces=[{"name": "project", "path": server.root}])
    wait_until(lambda: "settings reloaded" in server.log(), "the reload")
    used = server.client_actp(f"test@{server.url}", "-p", "echo hi", token=made.stdout.strip())
    assert f"since that holds {server.home.parent}" in used.stderr and used.returncode == 1


def test_a_program_brings_its_package_and_interpreter_but_not_its_neighbours(tmp_path):
    script = write(tmp_path / "lib/node_modules/agent/cli.js", "#!/usr/bin/env -S runner --flag")
    runner, settings = write(tmp_path / "tools/runner"), write(tmp_path / "agent.toml")
    runner.chmod(0o755)
    (link := tmp_path / "agent").symlink_to(script)
    argv = [str(link), f"--config={settings}", str(tmp_path), "relative"]
    expected = {link, tmp_path / "lib/node_modules", runner, settings}
    assert programs.needed_by(argv, str(runner.parent)) == set(map(str, expected))


def confined(server, *names):
    """The launch of the first agent, for a token that has these workspaces."""
    settings = load_settings(str(server.home / "actp.yaml"))
    known, agent = settings.server, settings.server.agents[0]
    folders = [os.path.realpath(each.path) for each in known.workspaces if each.name in names]
    found = locate(known, agent, None, server.env)
    return sandbox.confine(found, known, settings.path, agent, "guest", folders)


def run_confined(launch):
    done = subprocess.run(launch.argv, env=launch.env, capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


@pytest.fixture
def unstarted(make_server, monkeypatch):
    server = make_server(start=False, agents=[shell_agent("echo started")])
    monkeypatch.setenv("HOME", str(server.home.parent))
    monkeypatch.setenv("ACTP_HOME", str(server.home))
    return server


def shell_agent(script, **fields):
    return {"id": "test", "command": "/bin/sh", "args": ["-c", script], **fields}


def add_workspace(server, name, path):
    server.configure(workspaces=[*server.settings["workspaces"], {"name": name, "path": path}])


def test_a_workspace_that_an_agent_could_have_redirected_is_refused(unstarted):
    inner = unstarted.workspace / "inner"
    inner.mkdir()
    add_workspace(unstarted, "inner", inner)
    assert run_confined(confined(unstarted, "inner")) == "started\n"
    shutil.rmtree(inner)
    inner.symlink_to(unstarted.folder("outside"))
    with pytest.raises(ActpError, match="link inside another workspace"):
        confined(unstarted, "inner")


def test_a_workspace_among_the_lasting_homes_is_refused(unstarted):
    add_workspace(unstarted, "theirs", write(unstarted.home / "homes/someone/note").parent)
    with pytest.raises(ActpError, match="lies in"):
        confined(unstarted, "theirs")


def test_a_workspace_that_is_the_home_leaves_agents_installed_there_usable(unstarted):
    real_home = unstarted.home.parent
    script = write(real_home / "tools/node_modules/agent/cli", "#!/bin/sh\necho started")
    script.chmod(0o755)
    (link := real_home / "tools/agent").symlink_to(script)
    unstarted.configure(agents=[{"id": "test", "command": link}])
    add_workspace(unstarted, "home", real_home)
    assert run_confined(confined(unstarted, "project")) == "started\n"


def test_a_login_is_not_copied_through_a_link_in_a_workspace(unstarted):
    login = write(unstarted.workspace / "codex/auth.json", "login")
    env = {"CODEX_HOME": str(login.parent)}
    entry = shell_agent("cat ~/.codex/auth.json", preset="codex", env=env, share_login=True)
    unstarted.configure(agents=[entry])
    assert run_confined(confined(unstarted, "project")) == "login"
    login.unlink()
    login.symlink_to(write(unstarted.folder("outside") / "key"))
    assert "No such file" in run_confined(confined(unstarted, "project"))


def test_nothing_that_an_agent_leaves_in_its_home_stops_the_next_start(unstarted):
    script = "cd ~/.codex; cat auth.json; rm -f auth.json; mkdir -p auth.json/x; chmod 0 . ~"
    unstarted.configure(agents=[shell_agent(script, preset="codex", share_login=True)])
    run_confined(confined(unstarted, "project"))
    write(unstarted.home.parent / ".codex/auth.json", "login")
    assert run_confined(confined(unstarted, "project")) == "login"


def test_only_the_start_of_a_file_that_an_agent_left_is_read(unstarted):
    write(unstarted.workspace / "sub/.git/HEAD")
    (unstarted.workspace / "sub/.git/objects").mkdir()
    for name in ("sub/.git/config", "a/b/c/.git/config"):
        os.truncate(write(unstarted.workspace / name, ""), 200 << 20)
    tracemalloc.start()
    try:
        confined(unstarted, "project")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_a_missing_folder_of_the_path_is_not_left_for_the_agent_to_make(unstarted):
    unstarted.env["PATH"] = f"{unstarted.workspace}/bin:{unstarted.env['PATH']}"
    with pytest.raises(ActpError, match="take it off the PATH"):
        confined(unstarted, "project")


def test_clearing_up_takes_nothing_of_the_users(tmp_path):
    workspace = str(tmp_path.resolve())
    found = guarded.find(workspace, [], [".opencode", ".claude", ".github/hooks"])
    placeholders.create(found.placeholders)
    edited = write(tmp_path / ".opencode/.gitignore", "mine")
    placeholders.remove(workspace, guarded.usual_placeholders(workspace))
    assert os.listdir(workspace) == [".opencode"] and edited.read_text() == "mine"
    assert not (edited.stat().st_mode | edited.parent.stat().st_mode) & stat.S_ISVTX


def test_many_repositories_start_under_a_low_file_limit_and_too_many_are_refused(unstarted):
    def make(count):
        for number in range(count):
            git = write(unstarted.workspace / f"{number}/.git/HEAD", "").parent
            (git / "objects").mkdir(exist_ok=True)

    make(30)
    launch = confined(unstarted, "project")
    launch.argv[:0] = ["/bin/sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh"]
    assert run_confined(launch) == "started\n"
    make(guarded.MAX_PINS + 1)
    with pytest.raises(ActpError, match="too many repositories"):
        confined(unstarted, "project")
