"""Real agents, installed by actp or inside its sandbox. Only the model is scripted.

The other four agents are over a gigabyte to download, so they wait to be asked for:

    ACTP_TEST_OTHER_AGENTS=1 pytest tests/test_real_runtimes.py -k other
"""

import json
import os
import subprocess
from contextlib import suppress

import psutil
import pytest
from support import ACTP, real_agents, wait_until
from support.registry import node_folder
from support.scripted_model import ScriptedModel

INSTALL_SECONDS = 600
OTHERS_WANTED = bool(os.environ.get("ACTP_TEST_OTHER_AGENTS"))
# How the machine that runs the tests reaches its npm registry. Read before a test clears proxies.
NPM_SETTINGS = {"npm_config_userconfig": os.path.expanduser("~/.npmrc")} | {
    name: value
    for name, value in os.environ.items()
    if name.lower().startswith(("npm_config_", "node_extra_ca")) or name.lower().endswith("_proxy")
}


@pytest.fixture
def model():
    with ScriptedModel() as running:
        yield running


def empty_machine(make_server, agent, model):
    """A running server with Node and no agent program. npm's settings stop at npm."""
    server = make_server(start=False, env=NPM_SETTINGS)
    server.env["PATH"] = f"{node_folder(server.root / 'bin')}:/usr/bin:/bin"
    entry = agent(server.home.parent, model.url, installed=False)
    server.configure(agents=[entry | {"env_remove": list(NPM_SETTINGS), "spare": False}])
    return server


def prompt(server, agent, *flags):
    env = server.client_env | {"ACTP_TOKEN": server.token}
    argv = [*ACTP, f"{agent}@{server.url}", *flags]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=INSTALL_SECONDS)
    assert done.returncode == 0, done.stderr
    return done


def recalled(text):
    return json.loads(text.rpartition("recall: ")[2])


@pytest.mark.full  # it downloads hundreds of MB; test_runtimes.py installs from a local registry
@pytest.mark.timeout(INSTALL_SECONDS)
def test_from_an_empty_home_one_prompt_installs_claude_and_is_answered(make_server, model):
    server = empty_machine(make_server, real_agents.isolated_claude, model).start()
    done = prompt(server, "claude", "-p", "do:echo hello")
    assert done.stdout == "hello" and "installing Claude Code" in done.stderr
    assert any(server.home.glob("agents/config/claude/projects/*/*.jsonl"))


@pytest.mark.parametrize("how", ["isolated", "sandboxed", "offered"])
def test_claude_finds_its_login(make_server, model, how):
    server = make_server(start=False)
    entry = real_agents.isolated_claude(server.home.parent, model.url)
    key = entry["env"].pop("ANTHROPIC_API_KEY")
    # If Claude read these settings, it would have another model.
    real_agents.write(server.home.parent / ".claude/settings.json", '{"model": "personal"}')
    flags = ["--offer-env", "ANTHROPIC_API_KEY"] if how == "offered" else []
    if not flags:
        login = {"accessToken": key, "expiresAt": 4e12, "scopes": ["user:inference"]}
        path = server.home.parent / ".claude/.credentials.json"
        real_agents.write(path, json.dumps({"claudeAiOauth": login}))
    entry["share_login"] = how == "sandboxed"
    server.configure(agents=[entry | {"sandbox_network": "host", "spare": False}])
    token = server.create_token("guest", sandbox=how == "sandboxed")
    client = server.start().connect("claude", *flags, token=token, env={"ANTHROPIC_API_KEY": key})
    opened = client.setup("session/new").result()
    assert "personal" not in json.dumps(opened)
    assert client.ask(opened["sessionId"], "do:echo hello") == "hello"
    files = [path for path in server.root.rglob("*") if path.is_file()] if flags else []
    assert [path for path in files if key.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("agent", [real_agents.claude, real_agents.codex])
def test_in_the_sandbox_an_agent_works_survives_and_resumes(make_server, model, agent):
    server = make_server(start=False)
    entry = agent(server.home.parent, model.url)
    # The model is on loopback, and is named in the agent's own settings.
    settings = ["~/.claude/settings.json", "~/.codex/config.toml"]
    entry |= {"sandbox_network": "host", "sandbox_read": settings, "spare": False}
    server.configure(agents=[entry | {"permissions": "auto_allow"}])
    token = server.create_token("guest", workspaces=["project"], sandbox=None)
    editor = server.start().connect(entry["id"], token=token)
    session, project = editor.new_session(), server.workspace

    commands = [f"write {project}/hello.txt hello"]
    editor.ask(session, f"do:{commands[-1]}")
    assert (project / "hello.txt").read_text() == "hello\n"
    real_agents.write(secret := server.root / "outside/key", "private")
    commands += [f"shell cat {secret}"]
    assert "No such file" in editor.ask(session, f"do:{commands[-1]}")

    commands += ["shell echo ran >> runs; until test -e gate; do sleep 0.1; done; echo $((6*7))!"]
    turn = editor.prompt(session, f"do:{commands[-1]}")
    wait_until((project / "runs").exists, "the tool to start")
    server.kill()
    (project / "gate").touch()
    server.start()
    assert turn.text().count("42!") == 1 and (project / "runs").read_text() == "ran\n"

    [run] = server.status()["runs"]
    for process in psutil.Process(run["keeperPid"]).children():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not server.status()["runs"], "the run to end")
    assert recalled(editor.ask(session, "do:recall")) == commands


@pytest.mark.full
@pytest.mark.skipif(not OTHERS_WANTED, reason="set ACTP_TEST_OTHER_AGENTS=1 to download them")
@pytest.mark.timeout(INSTALL_SECONDS)
@pytest.mark.parametrize("name", ["gemini", "opencode", "copilot", "pi"])
def test_other_agents_install_answer_and_load(make_server, model, name):
    server = empty_machine(make_server, getattr(real_agents, name), model)
    settings = ["~/.gemini/settings.json", "~/.pi/agent/models.json", "~/.pi/agent/settings.json"]
    extra = {"sandbox_network": "host", "sandbox_read": settings}
    extra["share_login"] = name != "gemini"
    server.configure(agents=[server.settings["agents"][0] | extra])
    server.start()
    for sandbox in (False, True):
        server.token = server.create_token(f"user-{sandbox}", sandbox=sandbox)
        assert prompt(server, name, "-p", "do:echo first").stdout.endswith("first")
        wait_until(lambda: not server.status()["runs"], "the agent to stop")
        [session] = server.http("/api/v1/sessions").json()["sessions"]
        editor = server.connect(name)
        editor.load(session["id"])
        assert recalled(editor.ask(session["id"], "do:recall")) == ["echo first"]
        editor.close()
    wait_until(lambda: not any(server.workspace.iterdir()), "the placeholders to go")
