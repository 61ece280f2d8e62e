"""`actp login`, its button and its advice, with a stand-in for the agent's own login."""

import json
import shlex
import signal
import subprocess
import sys

import pytest
from support import ACTP, agent_entry, need, wait_until
from support.server import AGENT

# With Claude Code's arguments for a login, it asks for a code and saves that as its login.
PROGRAM = r"""#!/bin/sh
test "$1" = --cli || exec %s
printf '\033[94mOpen https://example.com/login\033[0m\033]0;title\007\n'
read code
test "$code" != wrong || { echo Invalid code >&2; exit 3; }
mkdir -p ~/.claude
echo "{\"claudeAiOauth\": {\"accessToken\": \"made-up-$code\"}}" >~/.claude/.credentials.json
"""
LOGIN_FILE = ".claude/.credentials.json"
READ_LOGIN = f"shell cat ~/{LOGIN_FILE}"
TERMINAL = {"auth": {"terminal": True}}


@pytest.fixture
def start(make_server):
    def start_with(**settings):
        server = make_server(start=False)
        program = server.folder("programs") / "claude"
        program.write_text(PROGRAM % shlex.join([sys.executable, str(AGENT)]))
        program.chmod(0o755)
        needed = [program, AGENT, sys.prefix, sys.base_prefix, AGENT.parents[2] / "src"]
        entry = {"id": "claude", "preset": "claude-code", "command": program}
        server.configure(agents=[entry | {"sandbox_read": needed} | settings, agent_entry()])
        return server.start()

    return start_with


def log_in(server, code, agent="claude", token=None):
    return server.client_actp("login", f"{agent}@{server.url}", input=f"{code}\n", token=token)


def test_it_relays_the_link_and_the_code_and_renews_idle_agents(start):
    server = start()
    client = server.connect("claude")
    client.new_session()

    failed = log_in(server, "wrong")
    assert failed.stdout == "Open https://example.com/login\nInvalid code\n"
    assert failed.returncode == 1 and "claude is not logged in" in failed.stderr
    assert not server.audit("agent_logged_in")

    done = log_in(server, "http://localhost:5555/callback?code=the-code&state=its-state")
    assert done.returncode == 0 and "claude is now logged in" in done.stderr
    assert "made-up-the-code#its-state" in (server.home.parent / LOGIN_FILE).read_text()
    wait_until(lambda: "it has a new login" in str(server.audit("agent_exited")))
    assert client.ask(client.new_session(), "echo hi") == "hi"
    assert "the-code" not in server.log() + str(server.audit())


def test_refusals_and_an_abandoned_login(start):
    server = start()
    forbidden = server.create_token("bot", forbid=["login"])
    other = server.create_token("other", agents=["test"])
    for done, words in [
        (log_in(server, "code", token=forbidden), "token bot may not use login"),
        (log_in(server, "code", token=other), "may not use agent claude"),
        (log_in(server, "code", agent="test"), "cannot relay the login of agent test"),
        (log_in(server, "code", agent="nobody"), "no agent named nobody"),
    ]:
        assert done.returncode == 1 and words in done.stderr

    def waiting():
        command = server.client(
            [*ACTP, "login", f"claude@{server.url}"], {"ACTP_TOKEN": server.token}
        )
        wait_until(lambda: command.lines)
        return command

    first, second = waiting(), waiting()
    assert first.wait() == 1 and "a newer login" in first.stderr
    second.process.send_signal(signal.SIGINT)
    assert second.wait() == 130
    wait_until(lambda: "--cli" not in str([process.cmdline() for process in server.processes()]))
    assert not (server.home.parent / LOGIN_FILE).exists()


@pytest.mark.full
def test_a_turn_is_not_interrupted(start):
    server = start()
    client = server.connect("claude")
    session = client.new_session()
    pid = client.ask_json(session, "pid")
    turn = client.prompt(session, "gate go\necho done")
    assert "may keep the old login" in log_in(server, "code").stderr
    server.open_gate("go")
    assert turn.text() == "done"
    wait_until(lambda: all(run["spare"] for run in server.status()["runs"]))
    assert client.ask_json(session, "pid") != pid


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
def test_a_sandboxed_token_logs_in_its_own_home(start):
    need("bwrap"), need("slirp4netns")
    server = start(share_login=True)
    assert log_in(server, "for-the-owner").returncode == 0
    token = server.create_token("guest", workspaces=["project"], sandbox=None)

    def login_in_sandbox():
        client = server.connect("claude", token=token)
        return client.ask_json(client.new_session(), READ_LOGIN)["output"]

    assert log_in(server, "for-the-guest", token=token).returncode == 0
    assert "for-the-owner" in (server.home.parent / LOGIN_FILE).read_text()
    assert log_in(server, "for-the-owner-again").returncode == 0
    assert "for-the-guest" in login_in_sandbox()


def test_the_bridge_builds_the_button_and_the_advice(start):
    server = start()
    address = f"claude@{server.url}"

    def methods(capabilities, agent="claude", **options):
        client = server.connect(agent, capabilities=capabilities, **options)
        return {method["id"]: method for method in client.initialized["authMethods"]}

    assert methods(TERMINAL)["actp-login"]["args"] == ["--login"]
    older = methods({"_meta": {"terminal-auth": True}})
    assert "test-agent" not in json.dumps([method.get("_meta") for method in older.values()])
    command = older["actp-login"]["_meta"]["terminal-auth"]
    assert server.token not in json.dumps(command)
    env = server.client_env | {"ACTP_TOKEN": server.token} | command["env"]
    subprocess.run([command["command"], *command["args"]], env=env, input=b"a\n", check=True)
    assert (server.home.parent / LOGIN_FILE).exists()
    assert "actp-login" not in methods({}) | methods(TERMINAL, "test")
    assert "actp-login" not in methods(TERMINAL, token=server.create_token("b", forbid=["login"]))

    def advice(**env):
        client = server.connect("claude", env=env)
        return client.prompt(client.new_session(), "fail -32000 Not logged in").error()["message"]

    assert advice().endswith(f"run `actp login {address}`.")
    with_key = advice(ANTHROPIC_API_KEY="made-up-key")
    assert "add `--offer-env ANTHROPIC_API_KEY`" in with_key and "made-up" not in with_key
