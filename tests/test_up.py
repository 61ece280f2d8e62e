"""`actp up` and `actp down`, against a real sshd. Most of these download packages."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support import ROOT, real_agents, wait_until
from support.released import released_actp
from support.scripted_model import ScriptedModel
from support.sshd import ENDLESS, HOME, UP_SECONDS, Laptop, assert_streams_whole

from actp import __version__
from actp.hosts import bundle
from actp.hosts.probe import Host

pytestmark = pytest.mark.timeout(2 * UP_SECONDS)


def another_release(folder, version, *additions):
    """The command for a copy of this actp with that version, and (FILE, TEXT) appended."""
    source = folder / version / "src"
    shutil.copytree(ROOT / "src", source)
    shutil.copy(ROOT / "pyproject.toml", source.parent)
    for name, text in [("__init__.py", f"__version__ = {version!r}"), *additions]:
        with open(source / "actp" / name, "a") as file:
            file.write(f"\n{text}\n")
    code = f"import sys; sys.path.insert(0, {str(source)!r}); import actp.__main__"
    return [sys.executable, "-c", code]


def status(laptop):
    return json.loads(laptop.actp("on", "devbox", "status", "--json", check=True).stdout)


def answers(laptop, name="devbox"):
    return laptop.actp(f"demo@{name}", "-p", "echo hi").stdout == "hi"


def uploads(host):
    return sorted(
        path.name.partition("-")[0] for path in host.programs.glob("*-*") if path.is_dir()
    )


def test_up_down_and_purge(make_host, laptop):
    host = make_host().preinstall()
    done = laptop.knows(host).up()
    assert "Its agents: claude, codex, demo." in done.stdout
    assert "actp claude@devbox -p Hello" in done.stdout
    assert "Welcome" not in done.stdout + done.stderr and "Warning" not in done.stderr
    assert "ssh://devbox" in laptop.actp("remote", "list").stdout
    assert answers(laptop)
    [server] = host.servers()
    with open(f"/proc/{server.pid}/net/tcp") as ports:
        assert len(ports.readlines()) == 1  # only the heading

    settings = host.home / ".actp/actp.yaml"
    written = settings.read_text()
    settings.write_text(written + "  lisen: off\n")  # a typo does not keep it running
    assert "Stopped the server" in laptop.actp("down", "devbox").stdout
    assert not host.servers()
    settings.write_text(written)
    assert "Start it with `actp up`" in laptop.actp("on", "devbox", "status").stderr
    assert "stopped with `actp down`" in laptop.actp("agents", "devbox").stderr
    assert "add --yes" in laptop.actp("down", "devbox", "--purge").stderr
    laptop.actp("down", "devbox", "--purge", "--yes", check=True)
    assert not host.programs.exists() and not (host.home / ".actp/actp.yaml").exists()
    assert (host.home / ".actp/state/journal.db").exists()
    assert "devbox" not in laptop.actp("remote", "list").stdout


@pytest.mark.full
@pytest.mark.parametrize("shell", ["fish", "bash"])
def test_a_host_with_no_network_and_no_pip(make_host, laptop, shell):
    host = make_host(shell=shell).pretend_to_have_node()
    laptop.knows(host).up()
    assert answers(laptop)
    server = host.servers()
    assert "Copying" not in laptop.up().stderr
    assert host.servers() == server
    assert uploads(host) == ["actp"]


@pytest.mark.full
def test_from_an_installed_wheel(make_host, laptop, tmp_path):
    uv = [sys.executable, "-m", "uv"]
    for argv in (
        ["venv", "venv", "--python", sys.executable],
        ["pip", "install", "-p", "venv", ROOT],
    ):
        subprocess.run([*uv, *argv], cwd=tmp_path, env=laptop.env, check=True)
    host = make_host().pretend_to_have_node()
    laptop.knows(host).up(command=[tmp_path / "venv/bin/actp"])
    assert answers(laptop)
    packages = {path.name for path in host.programs.glob("current/lib/*/site-packages/*")}
    assert "apprise" in packages and not packages & {"uv", "rattler", "PySide6"}
    assert "Copying" not in laptop.up().stderr  # the same build, though installed in another way


@pytest.mark.full
def test_a_host_with_no_python_node_or_git_runs_claude_code(make_host, laptop):
    host = make_host(without=["python", "node", "npm", "npx", "git"], network=True)
    done = laptop.knows(host).up()
    assert "Warning" not in done.stderr
    assert uploads(host) == ["actp", "git", "node", "python"]
    assert "Copying" not in laptop.up().stderr

    with ScriptedModel() as model:
        env = real_agents.isolated_claude(host.home, model.url, installed=False)["env"]
        with open(host.home / ".bashrc", "a") as profile:
            profile.writelines(f"export {name}={value}\n" for name, value in env.items())
        host.power_off()
        host.boot()  # the server that a connection starts must find the private tools too
        client = laptop.bridge("claude@devbox")
        client.start("initialize", protocolVersion=1).result(UP_SECONDS)  # which installs it
        session = client.new_session()
        script = "git init -q made && git -C made status --short --branch > seen && node -v >> seen"
        turn = client.prompt(session, f"do:shell {script}")
        wait_until(lambda: turn.done() or client.received("session/request_permission"))
        if not turn.done():
            client.choose(client.question())
        turn.result()

        project = laptop.home / "project"
        project.mkdir()
        (project / "mine").write_text("from the laptop")
        flags = ["--here", "--yes", "-p", "do:shell cp mine theirs"]
        laptop.actp("claude@devbox", *flags, cwd=project, check=True)
    assert (project / "theirs").read_text() == "from the laptop"
    seen = (host.home / "seen").read_text()
    assert "No commits yet" in seen and "v22." in seen


@pytest.mark.full
def test_an_upgrade_in_mid_turn_and_no_downgrade(make_host, laptop, tmp_path):
    host = make_host().pretend_to_have_node()
    laptop.knows(host).up()
    client = laptop.connect()
    session = client.new_session()
    turn = client.prompt(session, ENDLESS)
    client.wait_for_text("10 ")
    [run] = [run for run in status(laptop)["runs"] if not run["spare"]]

    assert "Upgraded the server" in laptop.up(command=another_release(tmp_path, "98.0")).stderr
    assert "newer than" in laptop.up().stderr
    after = status(laptop)
    assert after["version"] == "98.0" and len(host.servers()) == 1
    assert [each["id"] for each in after["runs"] if not each["spare"]] == [run["id"]]
    assert_streams_whole(client, session, turn)
    assert uploads(host) == ["actp", "actp"]  # the agent still runs from the old one

    laptop.actp("down", "devbox", check=True)
    laptop.up()
    assert ENDLESS in client.ask(session, "recall")
    assert uploads(host) == ["actp"]


@pytest.mark.full
@pytest.mark.parametrize("failure", ["cut", "import", "start"])
def test_a_failed_upgrade_leaves_the_old_one_working(make_host, laptop, tmp_path, failure):
    host = make_host().preinstall()
    laptop.knows(host).up()
    client = laptop.connect()
    turn = client.prompt(client.new_session(), "permission")
    question = client.question()
    faults = {
        "cut": ("errors.py", ""),
        "import": ("server/app.py", "raise ImportError('broken')"),
        "start": ("server/app.py", "def serve(*args): raise ActpError('broken')"),
    }
    if failure == "cut":
        host.add_program("gzip", 'head -c 2000000 | /usr/bin/gzip "$@"')
    done = laptop.up(command=another_release(tmp_path, "98.0", faults[failure]), check=False)
    assert done.returncode == 1
    assert ("Nothing was changed" if failure == "cut" else "broken") in done.stderr
    client.choose(question)
    assert "permission: " in turn.text()
    assert status(laptop)["version"] == __version__
    assert os.readlink(host.programs / "current") == "actp-0"


@pytest.mark.full
def test_a_second_laptop_just_gets_a_token(make_host, laptop):
    host = make_host().preinstall()
    laptop.knows(host).up()
    laptop.actp("demo@devbox", "-p", "echo from the first", check=True)
    server = host.servers()
    with ExitStack() as stack:
        second = Laptop().knows(host)
        stack.callback(second.close)
        second.up("dev@devbox", "--name", "work", "--port", str(host.port))
        assert "from the first" in second.actp("demo@work", "--continue", "-p", "recall").stdout
        assert "already saved" in second.up("devbox", "--name", "work", check=False).stderr
        (second.home / ".actp/remotes/work.token").unlink()
        second.up("work")
        assert answers(second, "work")
    assert host.servers() == server and answers(laptop)


@pytest.mark.full
@pytest.mark.parametrize("released", [False, True])
def test_settings_and_a_server_that_were_there_are_kept(make_host, laptop, released):
    command = released_actp() if released else [sys.executable, "-m", "actp"]
    source = command[2].split("'")[1] if released else ROOT / "src"
    host = make_host(mounts=["--ro-bind", source, source]).preinstall()
    (host.home / "site").mkdir()
    host.add_program("own-actp", f'exec {subprocess.list2cmdline(command)} "$@"')
    script = "own-actp init site --name mine; setsid own-actp serve > log 2>&1 < /dev/null &"
    subprocess.run([laptop.knows(host).home / "bin/ssh", "devbox", script], check=True)
    wait_until((host.home / ".actp/state/server.json").exists, "its own server")
    settings = (host.home / ".actp/actp.yaml").read_text()
    done = laptop.up()
    assert ("Upgraded the server" if released else "Kept the server") in done.stderr
    assert "/home/dev/site" in laptop.actp("demo@devbox", "-p", "Hello").stdout
    laptop.actp("down", "devbox", "--purge", "--yes", check=True)
    assert (host.home / ".actp/actp.yaml").read_text() == settings
    assert "laptop" in (host.home / ".actp/tokens.yaml").read_text()


@pytest.mark.full
@pytest.mark.parametrize(
    ("program", "script", "words"),
    [
        ("uname", '[ "$1" = -s ] && echo FreeBSD || echo amd64', "is FreeBSD on amd64"),
        ("uname", '[ "$1" = -s ] && echo Linux || echo riscv64', "is Linux on riscv64"),
        ("getconf", "echo glibc 2.12", "has glibc 2.12, and actp needs glibc 2.17"),
        ("stat", "echo nfs", "is on a network disk"),
        ("chmod", "true", "No program may run from /home/dev/.actp"),
    ],
)
def test_a_host_that_will_not_do_is_refused_before_any_upload(
    make_host, laptop, program, script, words
):
    host = make_host(without=["python"])
    host.add_program(program, script)
    done = laptop.knows(host).up(check=False)
    assert done.returncode == 1 and words in done.stderr
    assert uploads(host) == []


@pytest.mark.full
def test_a_full_disk_is_named_and_another_folder_will_do(make_host, laptop):
    host = make_host(mounts=["--size", "2000000", "--tmpfs", f"{HOME}/.actp"])
    done = laptop.knows(host.pretend_to_have_node()).up(check=False)
    assert "No space left on device" in done.stderr and "--folder" in done.stderr
    laptop.up("devbox", "--folder", "/tmp/dev's actp")
    assert answers(laptop)
    assert "Copying" not in laptop.up().stderr


@pytest.mark.full
@pytest.mark.parametrize("lingers", ["yes", "no"])
def test_where_logging_out_ends_processes(make_host, laptop, lingers):
    """systemd cannot run in these namespaces, so scripts answer as its commands do."""
    host = make_host().preinstall()
    answer = f'[ "$1" = show-user ] && echo Linger={lingers} || echo KillUserProcesses=yes'
    host.add_program("loginctl", answer)
    host.add_program("systemd-run", 'echo "$*" >> ~/scopes; shift 5; exec "$@"')
    warned = "enable-linger" in laptop.knows(host).up().stderr
    scopes = host.home / "scopes"
    assert warned == (lingers == "no")
    assert (scopes.exists() and "actp serve" in scopes.read_text()) == (lingers == "yes")


@pytest.mark.full
@pytest.mark.parametrize(
    ("system", "release", "processor", "tag"),
    [
        ("linux", (2, 17), "x86_64", "x86_64-linux-gnu"),
        ("linux", (2, 39), "aarch64", "aarch64-linux-gnu"),
        ("musl", (), "x86_64", "x86_64-linux-musl"),
        ("macos", (14, 5), "aarch64", "darwin"),
        ("macos", (13, 0), "x86_64", "darwin"),
    ],
)
def test_the_libraries_are_for_the_hosts_system(tmp_path, system, release, processor, tag):
    host = Host(system, release, processor, "/programs", "/bin/python3", "3.12", "", "")
    bundle.make(tmp_path, host, "/programs/actp-0")
    assert list(tmp_path.glob(f"lib/python3.12/site-packages/uvloop/loop.cpython-312-{tag}.so"))
