import asyncio
import os
import sys

import psutil
import pytest

from actp.agents import probe as probing
from actp.agents.launch import Launch, base_environment, prepare
from actp.config.home import home
from actp.config.schema import Agent, ServerSettings, Token, Tunnel, Workspace
from actp.config.tokens import generate_token
from actp.errors import ActpError


@pytest.fixture(autouse=True)
def scratch_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/sh")


def probe(script, tmp_path):
    launch = Launch(["/bin/sh", "-c", script], dict(os.environ), str(tmp_path))
    return asyncio.run(probing.probe(launch))


def test_agents_get_the_login_environment_without_tokens(tmp_path, monkeypatch):
    (tmp_path / ".profile").write_text(
        f"echo Welcome; export MINE='a\nb' SAVED={generate_token()} PATH=/from/profile:.:/usr/bin"
    )
    monkeypatch.setenv("PATH", "/ahead:/usr/bin:/behind")
    secrets = {"ACTP_TOKEN": "x", "TUNNEL": "y", "HEADER": f"Bearer {generate_token()}"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    env = base_environment(ServerSettings(tunnel=Tunnel(token_env="TUNNEL")))
    assert (env["MINE"], env["ACTP_HOME"]) == ("a\nb", home())
    assert env["PATH"] == f"/ahead:/from/profile:/usr/bin:/behind:{home()}/agents/bin"
    assert not {*secrets, "SAVED"} & set(env)
    assert "MINE" not in base_environment(ServerSettings(shell_env=False))


def test_a_broken_login_shell_leaves_our_own_environment(monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/false")
    assert base_environment(ServerSettings())["SHELL"] == "/bin/false"


def test_command_environment_and_folder(tmp_path):
    server = ServerSettings(workspaces=[Workspace("gone", "/absent"), Workspace("a", "/usr")])
    server.workspaces.append(Workspace("b", "/etc"))
    agent = Agent(id="a", command="sh", args=["-x"], env={"NEW": "1"}, env_remove=["OLD"])
    token = Token(name="t", hash="sha256:0", workspaces=["*"])
    base = {"PATH": "/bin", "OLD": "1"}
    expected = Launch(["/bin/sh", "-x"], {"PATH": "/bin", "NEW": "1"}, "/usr")
    assert prepare(server, agent, token, base) == expected
    token.default_workspace = "b"
    assert prepare(server, agent, token, base).cwd == "/etc"
    assert prepare(server, agent, None, base).cwd == str(tmp_path)
    with pytest.raises(ActpError, match="installing Gemini CLI needs Node"):
        prepare(server, Agent(id="g", preset="gemini"), None, {"PATH": str(tmp_path)})


def test_the_demonstration_agent_is_ready(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('a file of the folder was imported')")
    launch = prepare(ServerSettings(), Agent(id="d", preset="demo"), None, dict(os.environ))
    result = asyncio.run(probing.probe(launch))
    assert (result.status, launch.argv[0]) == ("ready", sys.executable)
    assert result.agent_capabilities["loadSession"] and result.agent_info["name"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('"result":{"authMethods":[1,{"description":"Log in"}]}', ("ready", "Log in", "")),
        ('"error":{"code":-32000,"message":"no"}', ("auth_required", "", "refused initialize: no")),
        ('"error":{"code":-1,"message":"no"}', ("unavailable", "", "refused initialize: no")),
    ],
)
def test_the_answer_is_found_among_other_output(tmp_path, answer, expected):
    reply = f"""head -n 1 | sed -E 's/.*("id":"[^"]*").*/{{\\1,{answer}}}/'"""
    result = probe(f"echo banner; echo '[]'; {reply}", tmp_path)
    assert (result.status, result.auth_hint, result.error) == expected


def test_an_early_exit_shows_its_code_and_stderr(tmp_path):
    result = probe("printf 'node: not found\\n    at main.js\\n' >&2; exit 127", tmp_path)
    assert result.error == "exited with code 127 before it answered: node: not found"


def test_a_silent_agent_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "ANSWER_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(probing, "EXIT_TIMEOUT_SECONDS", 1)
    result = probe("sleep 600 & echo $$ $! > pids; wait", tmp_path)
    assert result.status == "unavailable" and "did not answer" in result.error
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
