import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from ruamel.yaml import YAML
from support import ACTP, agent_entry, clean_environment, run_actp, wait_until
from support.server import reserve_port

from actp import __version__
from actp.client import api, sessions
from actp.client.target import Target
from actp.config.settings import load_settings
from actp.errors import ActpError


@pytest.fixture
def env(tmp_path):
    """A user with actp on PATH, and no agent but those that a test puts in ~/bin."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/actp").write_text(f'#!/bin/sh\nexec {shlex.join(ACTP)} "$@"\n')
    (tmp_path / "bin/actp").chmod(0o700)
    return clean_environment(tmp_path, PATH=str(tmp_path / "bin"), SHELL="/bin/false")


@pytest.fixture
def actp(env):
    return lambda *args, **options: run_actp(*args, env=env, **options)


@pytest.mark.parametrize(
    ("args", "code", "stream", "text"),
    [
        ("", 2, "stdout", "Usage:"),
        ("--help", 0, "stdout", "doctor"),
        ("help token create", 0, "stdout", "--default-workspace"),
        ("help bridge", 0, "stdout", "--map"),
        ("token create -h", 2, "stdout", "--default-workspace"),
        ("-v", 0, "stdout", f"actp {__version__}\n"),
        ("docter", 1, "stderr", "actp: unknown command 'docter'. Did you mean `actp doctor`?"),
        ("claude", 1, "stderr", "An agent needs its server"),
        ("agents localhost", 1, "stderr", "If you can ssh to it, run `actp up localhost`"),
        ("remote list", 0, "stderr", "No remote is saved"),
        ("remote add desk https://127.0.0.1:1", 0, "stderr", "No token was saved"),
        ("setup zed a@127.0.0.1:1 --token-env T", 0, "stderr", "add --cwd actp://WORKSPACE"),
        ("run ssh://me@127.0.0.1:1 hello", 1, "stderr", "is not AGENT@SERVER"),
        ("copies ssh://me@127.0.0.1:1", 1, "stderr", "no token for ssh://me@127.0.0.1:1"),
        ("copies a@ssh://me@127.0.0.1:1", 1, "stderr", "no token for ssh://me@127.0.0.1:1"),
        ("remote defaults desk --map /w", 1, "stderr", "write it like"),
        ("remote defaults desk --here --cwd actp://w", 1, "stderr", "Leave out --map and --cwd"),
        ("login ssh://me@127.0.0.1:1", 1, "stderr", "name the agent and its server"),
        ("\udcff@127.0.0.1:1 -p hello", 1, "stderr", "name the agent and its server"),
        ("remote add desk https://127.0.0.1:1/é", 1, "stderr", "must be ASCII"),
        ("init --listen off", 1, "stderr", "--listen takes HOST:PORT"),
        ("token", 1, "stderr", "actp: a subcommand is missing"),
        ("token revoke", 1, "stderr", "actp: Missing argument 'NAME'"),
        ("token list --bogus", 2, "stderr", "actp: No such option"),
        ("token create --sandbox", 2, "stderr", "sandbox'. See `actp token create --help`"),
        ("token create --name a --expires soon", 2, "stderr", "like 90s"),
        ("token list", 1, "stderr", "actp init"),
        ("doctor", 0, "stdout", "server: not configured"),
    ],
)
def test_exit_codes(actp, args, code, stream, text):
    done = actp(*args.split())
    assert done.returncode == code and text in getattr(done, stream)


def test_a_repeated_list_flag_adds_to_a_tokens_list(make_server, tmp_path):
    workspaces = [{"name": name, "path": str(tmp_path)} for name in "abc"]
    agents = [{"id": name, "preset": "demo"} for name in "xyz"]
    server = make_server(start=False, workspaces=workspaces, agents=agents)
    flags = "--forbid ports,mcp --forbid login --workspaces a --workspaces b --agents x --agents y"
    server.actp("token", "create", "--name", "bob", *flags.split(), check=True)
    bob = YAML(typ="safe").load(server.home / "tokens.yaml")["tokens"][-1]
    assert bob["forbid"] == ["ports", "mcp", "login"]
    assert (bob["workspaces"], bob["agents"]) == (["a", "b"], ["x", "y"])


def test_tokens_from_the_command_line(make_server):
    actp = make_server(start=False).actp
    wide = actp("token", "create", "-name", "-user", "-expires=30d", "-user", "me", check=True)
    assert re.fullmatch(r"actp_[a-z2-7]{52}\n", wide.stdout) and "as a shell" in wide.stderr
    narrow = ["token", "create", "--workspaces", "project", "--agents=test", "--name"]
    assert "as a shell" not in actp(*narrow, "boxed", check=True).stderr
    assert "as a shell" in actp(*narrow, "open", "-no-sandbox", check=True).stderr
    actp("token", "revoke", "laptop", check=True)
    assert actp("token", "generate").stdout.startswith("actp_")
    rows = [re.split(r"  +", line) for line in actp("token", "list").stdout.splitlines()]
    assert [row[:6] for row in rows] == [
        ["NAME", "AGENTS", "WORKSPACES", "SOURCE", "USER", "SANDBOX"],
        ["-user", "*", "*", "tokens file", "me", "no"],
        ["boxed", "test", "project", "tokens file", "boxed", "yes"],
        ["open", "test", "project", "tokens file", "open", "no"],
    ]


def test_a_saved_remote_is_listed_checked_and_removed(server):
    actp = server.client_actp
    actp("remote", "add", "work", server.url + "/", "--token-stdin", input=f"{server.token}\r\n")
    assert actp("remote", "list").stdout.split()[3:5] == ["work", server.url]
    wait_until(lambda: server.status()["agents"][0]["status"] == "ready", "the probe")
    row = actp("agents", "work", check=True).stdout.splitlines()[1]
    assert row.split() == ["test", "ready", "project", "actp", "test@work"]
    assert f"remote work: ok {server.url} (test ready)" in actp("doctor", check=True).stdout
    actp("remote", "add", "wrong", server.url, "--token-stdin", input="actp_wrong")
    done = actp("doctor")
    assert done.returncode == 1 and "remote wrong: FAIL" in done.stdout
    actp("remote", "remove", "wrong", check=True)
    assert "wrong" not in actp("remote", "list").stdout


def test_a_second_server_prints_no_link_to_its_dashboard(server):
    done = server.actp("serve", "--dashboard")
    assert (done.returncode, done.stdout) == (1, "") and "already running" in done.stderr


def test_another_programs_json_is_not_taken_for_a_list(monkeypatch):
    monkeypatch.setattr(api, "request", lambda *_: b'{"status": "ok"}')
    target = Target("other", "http://127.0.0.1:1", "token")
    for ask in (sessions.list_sessions, sessions.default_folder):
        with pytest.raises(ActpError, match="no actp server answers"):
            ask(target, "claude")


def test_doctor_reports_every_problem(make_server, tmp_path):
    script = tmp_path / "needs-node"
    script.write_text("#!/usr/bin/env no-such-node\n")
    script.chmod(0o700)
    agents = [agent_entry(), {"id": "bare", "command": str(script)}, {"id": "gone", "command": "?"}]
    server = make_server(start=False, agents=agents, workspaces=[{"name": "w", "path": "/absent"}])
    server.create_token("stale", agents=["removed"], notify=["nfty://hidden", "ntfy://hidden"])
    done = server.actp("doctor")
    assert done.stdout.count("Apprise cannot read") == 1 and "hidden" not in done.stdout
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert lines["agent test"] == f"ready ({sys.executable})"
    assert re.match(r"unavailable .*code 127.*no-such-node", lines["agent bare"])
    assert "was not found" in lines["agent gone"] and "no agent 'removed'" in lines["tokens"]
    assert lines["workspace w"].startswith("FAIL /absent")
    assert done.returncode == 1
    assert done.stderr == "actp: these checks failed: workspace w, agent bare, agent gone\n"


def test_the_commands_that_init_prints_work_as_typed(actp, env, tmp_path):
    folder = tmp_path / 'My "site": #1 é'
    folder.mkdir()
    (folder / "proof.txt").touch()
    holder, port = reserve_port()
    printed = actp("init", folder, "--listen", f"127.0.0.1:{port}", check=True).stdout
    token, serve, add, prompt, editor, _ssh = re.findall(r"^    (\S.*)", printed, re.M)

    def run(line, typed=""):
        options = {"input": typed, "env": env, "cwd": tmp_path, "text": True, "timeout": 30}
        return subprocess.check_output(line, shell=True, **options)

    with holder, subprocess.Popen(f"exec {serve}", shell=True, env=env) as server:
        try:
            wait_until((tmp_path / ".actp/state/server.json").exists, "the server")
            run(add, token + "\n")
            assert "proof.txt" in run(prompt)
            assert "through" in run(f"{editor} -p 'echo through'")
        finally:
            server.send_signal(2)


def test_init_finds_agents_and_pins_its_certificate(actp, tmp_path):
    for program in ("gemini", "claude"):
        shutil.copy("/bin/sh", tmp_path / "bin" / program)
    for folder in ("a/site", "b/site"):
        (tmp_path / folder).mkdir(parents=True)
    printed = actp("init", "a/site", "b/site", "-listen", "box.example:7860", check=True).stdout
    server = load_settings().server
    assert [agent.id for agent in server.agents] == ["claude", "gemini", "demo"]
    assert [workspace.name for workspace in server.workspaces] == ["site", "site-2"]
    assert re.search(r"'https://box.example:7860#sha256=[0-9a-f]{64}' --token-stdin", printed)


def test_init_keeps_what_is_there(actp, tmp_path):
    path = tmp_path / ".actp/actp.yaml"
    assert "not a folder" in actp("init", "absent").stderr and not path.exists()
    os.makedirs(path.parent, exist_ok=True)
    path.write_text("# Mine.\nremotes: [{name: a, url: 'https://a.example'}]")
    actp("init", check=True)
    written = path.read_text()
    assert written.startswith("# Mine.\nremotes:") and load_settings().server
    again = actp("init")
    assert again.returncode == 1 and "left as it is" in again.stderr
    assert path.read_text() == written


def test_a_closed_stdin_is_an_empty_one(server):
    def without_stdin(*args):
        argv = ["sh", "-c", 'exec "$@" <&-', "sh", *ACTP, *args]
        env = server.client_env | {"ACTP_TOKEN": server.token}
        return subprocess.run(argv, env=env, cwd=server.workspace, capture_output=True, text=True)

    assert without_stdin(f"test@{server.url}", "-p", "echo hello").stdout == "hello"
    assert without_stdin(f"test@{server.url}").returncode == 0
    refused = without_stdin("remote", "add", "work", server.url, "--token-stdin")
    assert refused.returncode == 1 and refused.stderr.startswith("actp: ")
