"""Windows' actp in a virtual environment, under Wine. `make test-windows` runs these.

Starting a process is slow there, so each test covers much.
"""

import json
import re
import shutil
import signal
import socket

import pytest
from support import counted, wait_until
from support.copies import LINES, git, write
from support.here import copy_of, make_project, shell
from support.server import AGENT
from support.sshd import ENDLESS, assert_streams_whole, keygen
from support.tmux import Tmux
from support.waiting import PATIENCE_SECONDS
from support.windows import SCRIPTS, Windows, on_windows, wine_running

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

NOT_IN_CODE_PAGE = "héllo 世界 🙂"


@pytest.fixture(scope="module")
def wine():
    with wine_running():
        yield


@pytest.fixture
def windows(wine, tmp_path):
    user = Windows(tmp_path / "Zoë Smith")
    yield user
    user.close()


@pytest.fixture
def address(server, windows):
    """The test agent on a Linux server, for which the Windows user has a token."""
    windows.env["ACTP_TOKEN"] = server.token
    return f"test@{server.url}"


@pytest.fixture
def project(server, windows):
    """A checkout as Git for Windows makes it by default, with CRLF in its files."""
    origin = make_project(server)
    folder = windows.home / "app"
    git(origin, "clone", "-qc", "core.autocrlf=true", origin, folder)
    for setting in ("core.ignoreCase=true", "core.fileMode=false", "core.symlinks=false"):
        git(folder, "config", *setting.split("="))
    return folder


def crlf(text):
    return text.replace("\n", "\r\n").encode()


def test_a_bridge_rides_out_a_cut_and_text_is_whole_in_pipes(server, windows, address):
    proxy = server.proxy()
    editor = windows.connect(
        f"test@{proxy.url}", "--map", f"{on_windows(windows.home)}=actp://project"
    )
    session = editor.new_session(cwd=editor.cwd.lower())
    assert editor.ask_json(session, "cwd") == str(server.workspace)
    turn = editor.prompt(session, "stream 100 5")
    editor.wait_for_text("40 ")
    proxy.cut()
    assert turn.text() == counted(100)
    assert not any(line.endswith(b"\r\n") for line in editor.lines)
    assert editor.close() == 0

    said = windows.actp(address, "-p", "-", input=f"echo {NOT_IN_CODE_PAGE}").stdout
    assert said == NOT_IN_CODE_PAGE
    assert NOT_IN_CODE_PAGE in windows.actp("sessions", server.url).stdout


def test_attach_in_a_console(server, windows, address):
    with Tmux(windows.command("attach", address, "--new"), windows.env, windows.home) as console:
        console.see_last(">")
        console.enter("stream 1000 50")
        wait_until(lambda: server.agent_received("session/prompt"), "the prompt")
        console.enter("/cancel")
        console.see("cancelled")  # Wine's console draws escape sequences as text
        console.press("C-d")
        console.see("exit status 0")


def test_here_keeps_crlf_and_refuses_names_that_windows_cannot_hold(
    server, windows, address, project
):
    shutil.copy(SCRIPTS / "actp.exe", project / "git.exe")  # Windows would look here first
    (project / ".git/info/exclude").write_text("git.exe\n")
    write(project, {"src/main.py": crlf("print(2)\n"), "é 世界.txt": "x"})
    edits = "sed -i 's/line 3/agent/' notes.txt; mkdir -p new; echo made > new/file.txt"
    bad_names = "touch NOTES.txt aux.c 'a:b' 'dot.'"
    prompt = f"shell git -c core.quotePath=false status --short; {edits}; {bad_names}"
    done = windows.actp(address, "--here", "-p", prompt, cwd=project, check=False)
    assert json.loads(done.stdout)["output"] == ' M src/main.py\n?? "é 世界.txt"\n', done.stderr
    assert (project / "notes.txt").read_bytes() == crlf(LINES.replace("line 3", "agent"))
    assert (project / "new/file.txt").read_bytes() == crlf("made\n")
    for name in ("NOTES.txt", "aux.c", "a:b", "dot."):
        assert f"`{name}`" in done.stderr and not (project / name).exists()
        assert (copy_of(server) / name).exists()

    [session] = server.http("/api/v1/sessions").json()["sessions"]
    where = f"{session['id']}@{server.url}"
    assert "+agent" in windows.actp("diff", where, cwd=project).stdout
    windows.actp("undo", where, cwd=project)
    assert (project / "notes.txt").read_bytes() == crlf(LINES)
    assert not (project / "new").exists()


def test_here_in_an_editor_with_commits_an_open_file_and_take(server, windows, address, project):
    editor = windows.connect(address, "--here", cwd=project / "src")
    session = editor.new_session()
    editor.ask(session, f"diff {copy_of(server)}/notes.txt")
    [shown] = editor.updates(kind="tool_call")[0]["locations"]
    assert shown["path"] == on_windows(project / "notes.txt")

    identity = "-c user.name=Agent -c user.email=agent@example.org"
    shell(editor, session, f"git mv main.py Main.py && git {identity} commit -qm Rename")
    assert [path.name for path in (project / "src").iterdir()] == ["Main.py"]
    assert git(project, "log", "-1", "--format=%s") == "Rename"
    assert git(project, "status", "--short") == ""

    holder = windows.stand_in("hold", on_windows(project / "notes.txt"))
    failure = editor.prompt(session, "shell echo more >> ../notes.txt").error()
    assert "Could not write 'notes.txt'" in failure["message"]
    assert (project / "notes.txt").read_bytes() == crlf(LINES)
    holder.close()
    windows.actp("take", f"{session}@{server.url}", cwd=project)
    assert (project / "notes.txt").read_bytes() == crlf(f"{LINES}more\n")


def test_a_port_is_forwarded_until_ctrl_c(server, windows, address):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_SECONDS)
        command = windows.start("forward", server.url, listener.getsockname()[1])
        wait_until(lambda: command.lines, "the forwarded port")
        port = int(re.match(rb"http://localhost:(\d+)", command.lines[0])[1])
        with socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as near:
            near.sendall(b"request")
            near.shutdown(socket.SHUT_WR)
            with listener.accept()[0] as far, far.makefile("rb") as received:
                far.sendall(received.read().upper())
            assert near.recv(100) == b"REQUEST"
    for process in windows.processes(" forward "):
        process.send_signal(signal.SIGINT)  # Wine makes it a Ctrl-C
    assert command.wait() == 0


def test_tools_and_ssh_keys_are_forwarded(server, windows, address):
    keygen(windows.home / "key")
    public_key = (windows.home / "key.pub").read_text().split()[1]
    windows.stand_in("ssh_agent", r"\\.\pipe\openssh-ssh-agent", public_key)
    windows.add_script("tools")
    editor = windows.connect(address, "--cwd", "actp://project", "--forward", "mcp,ssh-agent")
    entry = {"name": "laptop", "command": "tools", "args": [], "env": []}
    session = editor.new_session(mcpServers=[entry])
    assert f"{public_key} on Windows" in shell(editor, session, "ssh-add -L")

    [given] = editor.ask_json(session, "mcp")
    shim = server.client([given["command"], *given["args"]])
    shim.request("initialize", protocolVersion="2025-11-25", capabilities={})
    shim.notify("notifications/initialized")
    assert shim.request("tools/call", name="where")["content"][0]["text"] == "win32"
    assert editor.close() == 0
    wait_until(lambda: not windows.processes(" tools"), "the MCP server to end")


def test_ssh_logs_in_for_each_dial_and_a_refusal_says_what_to_do(windows, laptop, make_host):
    host = make_host().preinstall()
    laptop.knows(host)
    with windows.ssh_of(laptop):
        windows.actp("up", "devbox")
        editor = windows.connect("demo@devbox", "--cwd", "actp://home")
        session = editor.new_session()
        turn = editor.prompt(session, ENDLESS)
        editor.wait_for_text("20 ")
        laptop.kill_ssh()
        assert_streams_whole(editor, session, turn)
        assert editor.close() == 0

        (host.home / ".ssh/authorized_keys").write_text("")
        refused = windows.actp("demo@devbox", "-p", "echo hi", check=False)
        assert refused.returncode and "ssh-add" in refused.stderr
        assert host.logged("Connection closed by authenticating user") == 1


def test_a_turn_on_a_windows_server_survives_a_restart_and_a_kill(windows):
    agent = {
        "id": "test",
        "command": on_windows(SCRIPTS / "python.exe"),
        "args": [on_windows(AGENT)],
    }
    url = windows.set_up_server(agent)
    windows.env["ACTP_TOKEN"] = windows.actp("token", "create", "--name", "laptop").stdout.strip()
    windows.actp("serve", "--detach")
    editor = windows.connect(f"test@{url}")
    session = editor.new_session()
    turn = editor.prompt(session, "echo one\ngate restarted\necho two\ngate killed\necho three")
    editor.wait_for_text("one")
    gates = windows.home / "actp/gates"
    gates.mkdir(exist_ok=True)

    windows.actp("restart")
    (gates / "restarted").touch()
    editor.wait_for_text("two")
    for process in windows.processes(" serve "):
        process.kill()
    (gates / "killed").touch()
    windows.actp("serve", "--detach")
    assert turn.text() == "onetwothree"

    assert "fatal error" in str(editor.prompt(session, "exit 3").error())
    assert editor.ask(session, "echo revived") == "revived"
    windows.actp("stop")
    wait_until(lambda: not windows.processes("agent.py"), "the agents and their keepers to end")
