"""Which key reaches the model, with real agents on their own providers."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import stock_agents, wait_until
from support.ahp import Bare, said
from support.real_agents import write
from support.scripted_model import ScriptedModel
from support.stock_agents import claude, codex, copilot, gemini, opencode, opt_in, pi, qwen

# Copilot checks the prefix.
OFFERED = "gho_made_up_offered_key"
OWNERS = "gho_made_up_owners_key"
OAUTH = {"accessToken": OWNERS, "expiresAt": 4e12, "scopes": ["user:inference"]}
# For each agent: the variable to offer, and every way in which its owner could be logged in.
VARIABLES = {
    claude: ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"],
    codex: ["OPENAI_API_KEY", "CODEX_API_KEY"],
    copilot: ["COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"],
    gemini: ["GEMINI_API_KEY", "GOOGLE_API_KEY"],
    opencode: ["ANTHROPIC_API_KEY"],
    pi: ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN"],
    qwen: ["OPENAI_API_KEY"],
}
LOGINS = {
    claude: {
        ".claude/.credentials.json": {"claudeAiOauth": OAUTH},
        ".claude/settings.json": {
            "env": {"ANTHROPIC_API_KEY": OWNERS},
            "apiKeyHelper": f"echo {OWNERS}",
        },
    },
    codex: {".codex/auth.json": {"auth_mode": "apikey", "OPENAI_API_KEY": OWNERS}},
    copilot: {},  # Its login is in a file that it rewrites at every start.
    gemini: {
        ".gemini/oauth_creds.json": {"access_token": OWNERS, "expiry_date": 4e12},
        ".gemini/settings.json": {"security": {"auth": {"selectedType": "oauth-personal"}}},
    },
    opencode: {
        ".local/share/opencode/auth.json": {"anthropic": {"type": "api", "key": OWNERS}},
        ".config/opencode/config.json": {
            "$schema": "https://opencode.ai/config.json",  # which it would otherwise add
            "provider": {"anthropic": {"options": {"apiKey": OWNERS}}},
        },
    },
    pi: {".pi/agent/auth.json": {"anthropic": {"type": "api_key", "key": OWNERS}}},
    qwen: {".qwen/oauth_creds.json": {"access_token": OWNERS, "expiry_date": 4e12}},
}
OTHERS = [opt_in(agent) for agent in (copilot, gemini, opencode, pi, qwen)]


class Machine:
    """A running server with one stock agent, whose owner may have a login and keys."""

    def __init__(self, server, model, agent, login=False, keys_in=None):
        self.server = server
        self.model = model
        self.name = agent.__name__
        self.variable = VARIABLES[agent][0]
        keys = dict.fromkeys(VARIABLES[agent], OWNERS)
        server.env |= keys if keys_in == "server" else {}

        def with_login(home, model_url):
            entry = agent(home, model_url)
            for name, content in LOGINS[agent].items() if login else ():
                before = json.loads((home / name).read_text()) if (home / name).exists() else {}
                write(home / name, json.dumps(before | content))
            return entry

        env = keys if keys_in == "agent" else {}
        stock_agents.set_up(server, with_login, model, env=env, permissions="auto_allow")
        self._paths = [server.home.parent / name for name in LOGINS[agent]] if login else []
        self._logins = [path.read_bytes() for path in self._paths]
        stock_agents.start(server)
        model.keys.clear()  # That trial runs on the owner's account.

    def offer(self, sandbox=False, variable=None):
        variable = variable or self.variable
        token = self.server.create_token("guest", sandbox=sandbox)
        flags = ["--offer-env", variable, "--log-file", "~/log"]
        return self.server.connect(self.name, *flags, token=token, env={variable: OFFERED})

    def kill_agent(self):
        [run] = self.server.status()["runs"]
        for process in psutil.Process(run["keeperPid"]).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not self.server.status()["runs"], "the run to end")

    def check(self):
        """The model saw only the offered key, no file holds it, and the login is as it was."""
        assert self.model.keys == {OFFERED}
        assert [path.read_bytes() for path in self._paths] == self._logins
        found = os.walk(self.server.root)  # rglob fails on a folder that has just gone
        for path in (Path(folder, name) for folder, _, names in found for name in names):
            with suppress(FileNotFoundError):
                holds_key = path.is_file() and OFFERED.encode() in path.read_bytes()
                assert not holds_key, path


@pytest.fixture
def machine(make_server):
    with ScriptedModel() as model:
        yield lambda agent, **owner: Machine(make_server(start=False), model, agent, **owner)


@pytest.mark.parametrize("agent", [claude, codex, *OTHERS])
def test_a_key_is_enough_on_a_server_with_no_login(machine, agent):
    host = machine(agent)
    editor = host.offer()
    assert "hello" in editor.ask(editor.new_session(), "do:echo hello")
    host.check()


@pytest.mark.parametrize("sandbox, keys_in", [(False, "server"), (True, "agent")])
@pytest.mark.parametrize("agent", [claude, codex, *OTHERS])
def test_it_outranks_the_owners_login_and_keys_through_a_revival(machine, agent, sandbox, keys_in):
    host = machine(agent, login=True, keys_in=keys_in)
    editor = host.offer(sandbox)
    session = editor.new_session()
    assert "tool result" in editor.ask(session, "do:run ls")
    host.check()
    host.kill_agent()
    assert '"run ls"' in editor.ask(session, "do:recall")
    host.check()


@pytest.mark.full
@pytest.mark.parametrize(
    "agent, variable",
    [
        (claude, "CLAUDE_CODE_OAUTH_TOKEN"),
        (codex, "CODEX_API_KEY"),
        opt_in(gemini, "GOOGLE_API_KEY"),
    ],
)
def test_so_does_an_agents_second_kind_of_key(machine, agent, variable):
    host = machine(agent, login=agent is not claude, keys_in="server")
    editor = host.offer(variable=variable)
    assert "hello" in editor.ask(editor.new_session(), "do:echo hello")
    host.check()


def test_claude_is_not_started_on_a_token_that_it_would_ignore(machine):
    host = machine(claude, login=True)
    flags = ["--offer-env", "CLAUDE_CODE_OAUTH_TOKEN"]
    editor = host.server.bridge("claude", *flags, env={flags[1]: OFFERED})
    assert "apiKeyHelper" in editor.start("initialize", protocolVersion=1).error()["message"]


def test_codex_keeps_the_owners_login_whatever_the_client_calls(machine):
    host = machine(codex, login=True)
    editor = host.offer()
    editor.request("authenticate", methodId="api-key")
    session = editor.new_session()
    assert "hello" in editor.ask(session, "do:echo hello")
    host.check()
    editor.prompt(session, "/logout").reply()
    editor.start("authentication/logout").error()
    assert "again" in editor.ask(editor.new_session(), "do:echo again")
    host.check()

    host.server.actp("token", "revoke", "guest", check=True)  # or Codex may still ask for a title
    wait_until(lambda: host.server.audit("agent_exited"), "the guest's agent to stop")
    host.model.keys.clear()
    owner = host.server.connect("codex")
    owner.ask(owner.new_session(), "do:echo mine")
    assert host.model.keys == {OWNERS}


@pytest.mark.parametrize("agent", [claude, codex, opt_in(gemini)])
def test_a_client_on_its_own_key_cannot_change_the_owners_login(machine, agent):
    host = machine(agent, login=True)
    editor = host.offer()
    with_key = {"methodId": "api-key", "_meta": {"api-key": {"apiKey": OFFERED}}}
    assert "--offer-env" in editor.start("authenticate", **with_key).error()["message"]
    assert "--offer-env" in editor.start("logout").error()["message"]
    assert "hello" in editor.ask(editor.new_session(), "do:echo hello")
    host.check()


@pytest.mark.full
def test_a_key_from_an_ahp_client_is_used_too(machine):
    host = machine(codex, login=True)
    with Bare(host.server) as client:
        client.initialize()
        client.request("authenticate", resource="actp://credentials/OPENAI_API_KEY", token=OFFERED)
        _, chat = client.create()
        assert "hello" in said(client.ask(chat, "do:echo hello"))
        host.check()


def test_claude_still_calls_the_address_in_its_owners_settings(make_server):
    with ScriptedModel() as usual, ScriptedModel() as gateway:
        host = Machine(make_server(start=False), usual, claude)
        settings = {"env": {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_AUTH_TOKEN": OWNERS}}
        write(host.server.home.parent / ".claude/settings.json", json.dumps(settings))
        editor = host.offer()
        assert "hello" in editor.ask(editor.new_session(), "do:echo hello")
        assert (usual.keys, gateway.keys) == (set(), {OFFERED})
