import sys

import pytest

from actp.config import values
from actp.config.catalog import UNSAFE_MODES, login_hint
from actp.config.home import home
from actp.config.settings import Agent, ServerSettings, Workspace, load_settings
from actp.errors import ActpError

EVERY_KEY = """\
version: 1
remotes_file: ~/elsewhere/remotes.yaml
remotes:
  - {name: work, url: "https://agents.example/actp/", token_env: WORK, token_keychain: false}
dashboard:
  terminal: true
server:
  name: café
  listen: "[::1]:9000"
  insecure_listen: yes
  idle_close: 1h30m
  prompt_timeout: 2d
  spool_limit: 512mb
  log_dir: logs-here
  state_dir: ~/state
  tokens_file: /etc/tokens.yaml
  shell_env: false
  audit: {log_prompts: true}
  tunnel: {provider: cloudflare, mode: named, token_env: TUNNEL}
  workspaces:
    - name: website
      path: ~/code/website/
  agents:
    - id: claude
      description: The usual one
      preset: claude-code
      env: {NODE_VERSION: 1.10, FLAG: true, EMPTY: ""}
      env_remove: [ANTHROPIC_API_KEY]
      permissions: auto_deny
      max_links: 2
      on_client_exit: cancel
      max_unattended: 90s
      keep_session_meta: [trace]
      allowed_modes: [plan]
  tokens:
    - name: 007
      hash: sha256:AB
      agents: ["*"]
      workspaces: [website]
      default_workspace: website
      cwd_fallback: true
      mcp_servers: none
      permissions: auto_allow
      max_links: 3
      map: {/Users/me/site: website}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def load(content):
        path = tmp_path / "actp.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(str(path))

    return load


def test_every_key_is_read(load, tmp_path):
    settings = load(EVERY_KEY)
    server = settings.require_server()
    assert settings.remotes_file == f"{tmp_path}/elsewhere/remotes.yaml"
    assert settings.remotes[0].url == "https://agents.example/actp"
    assert settings.dashboard.terminal and server.audit.log_prompts and server.insecure_listen
    assert (server.name, server.address, server.shell_env) == ("café", ("::1", 9000), False)
    assert (server.idle_close, server.prompt_timeout) == (5400, 172800)
    assert server.spool_limit == 512 * 2**20
    assert (server.log_dir, server.state_dir) == (f"{tmp_path}/logs-here", f"{tmp_path}/state")
    assert (server.tunnel.mode, server.tunnel.token_env) == ("named", "TUNNEL")
    assert server.workspaces == [Workspace("website", f"{tmp_path}/code/website")]
    agent, token = server.agent("claude"), server.tokens[0]
    assert (agent.name, agent.command, agent.max_unattended) == (
        "Claude Code",
        "claude-agent-acp",
        90,
    )
    assert agent.env == {"NODE_VERSION": "1.10", "FLAG": "true", "EMPTY": ""}
    assert (token.name, token.user, token.hash) == ("007", "007", "sha256:ab")
    assert token.map == {"/Users/me/site": "website"}


@pytest.mark.parametrize(
    "saved",
    [EVERY_KEY.replace("\n", "\r\n"), "\ufeff" + EVERY_KEY, "---\n" + EVERY_KEY.rstrip()],
    ids=["crlf", "bom", "no final newline"],
)
def test_the_way_an_editor_saves_it_changes_nothing(load, saved):
    assert load(saved) == load(EVERY_KEY)


def test_zero_and_empty_mean_the_default(load):
    text = """server: {listen: "", idle_close: 0, prompt_timeout: 0s, spool_limit: 0,
        log_dir: , agents: null, tunnel: {mode: false}, audit: {}}"""
    server = load(text).server
    assert server == ServerSettings()
    assert (server.address, server.idle_close) == (("127.0.0.1", 7860), 600)
    assert server.tokens_file == f"{home()}/tokens.yaml"


def test_zero_lifts_the_limits_that_can_be_lifted(load):
    text = """server: {job_command_timeout: 0,
        agents: [{id: a, preset: demo, sandbox_processes: 0, sandbox_memory: 0, sandbox_tmp: 0MB}],
        tokens: [{name: t, hash: "sha256:0", sandbox: true, copy_space: 0}]}"""
    server = load(text).server
    (agent,) = server.agents
    assert (agent.sandbox_processes, agent.sandbox_memory, agent.sandbox_tmp) == (0, 0, 0)
    assert (server.job_command_timeout, server.tokens[0].copy_bytes) == (0, 0)


def test_only_the_default_file_may_be_missing(tmp_path):
    with pytest.raises(ActpError, match="actp init"):
        load_settings().require_server()
    with pytest.raises(ActpError, match="no settings file at"):
        load_settings(str(tmp_path / "absent.yaml"))


def test_presets_yield_to_own_commands_and_arguments():
    assert Agent(id="a", preset="gemini").args == ["--acp"]
    assert Agent(id="a", preset="gemini", args=["-x"]).args == ["-x"]
    assert Agent(id="a", preset="gemini", command="mine").args == []
    assert Agent(id="a", preset="demo").command == sys.executable
    assert Agent(id="a", command="mine").name == "a"
    assert login_hint(Agent(id="a", preset="claude-code")).startswith("run `claude /login`")
    assert {"bypassPermissions", "agent-full-access", "yolo"} <= UNSAFE_MODES


def test_anchors_and_merges_work(load):
    text = "server:\n  agents:\n  - &a {id: a, command: x, max_links: 2}\n  - {<<: *a, id: b}\n"
    assert load(text).server.agent("b") == Agent(id="b", command="x", max_links=2)


AGENT = "server:\n  agents:\n    - id: a\n      command: x\n"


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("server:\n  lisen: x\n", 2, "Did you mean `listen`?"),
        ("server:\n  Name: x\n", 2, "Did you mean `name`?"),
        ("server:\n  name: x\nagents: []\n", 3, "It belongs under `server`"),
        ("server:\n  agents:\n  - id: a\n  preset: demo\n", 4, "in an entry of `server.agents`"),
        (AGENT + "      idle_close: 1m\n", 5, "It belongs under `server`"),
        ("server:\n  zzz: 1\n", 2, "The keys here are name, listen"),
        ("server:\n  name: x\n   listen: y\n", 3, "indentation"),
        ("server:\n    name: x\n  listen: y\n", 3, "indentation"),
        ("server:\n  name: x\n  listen\n  shell_env: no\n", 3, "`key: value`"),
        ("server:\n  name:\xa0x\n  listen: y\n", 2, "no-break space"),
        ("server:\n\tname: x\n", 2, "has a tab"),
        ('server:\n  name: "x\n  listen: y\n', 2, "quotes"),
        ("server:\n  tokens:\n  - agents: [*]\n", 3, 'in quotes: "*"'),
        ("server:\n  name: a\n  name: b\n", 3, "already set on line 2"),
        ("server:\n  idle_close: 10\n", 2, "like 90s"),
        ("server:\n  idle_close: -1m\n", 2, "not a duration"),
        ("server:\n  spool_limit: 1.5GB\n", 2, "like 512MB"),
        ("server:\n  shell_env: maybe\n", 2, "neither true nor false"),
        ("server:\n  name: [a]\n", 2, "a single value"),
        ("server:\n  agents: claude\n", 2, "must be a list"),
        ("server:\n  agents: [claude]\n", 2, "`key: value`"),
        ("server:\n  listen: 7860\n", 2, "HOST:PORT"),
        ("server:\n  tls_key: k\n", 2, "both tls_cert and tls_key"),
        ("server:\n  tls_cert: c\n  tls_key: k\n  tunnel: {mode: quick}\n", 2, "its own TLS"),
        ("server:\n  tunnel:\n    mode: named\n", 3, "needs token_env"),
        ("server:\n  relay: {url: x}\n", 2, "server.relay is not supported"),
        ("server:\n  org: {}\n", 2, "server.org is not supported"),
        ("future: 1\nversion: 2\n", 2, "Upgrade actp"),
        ("server:\n  workspaces:\n  - {name: a, path: code}\n", 3, "not a full path"),
        ("server:\n  workspaces:\n  - {name: a, path: ~}\n", 3, "write ~/"),
        ("server:\n  agents:\n  - preset: demo\n", 3, "needs `id`"),
        ("server:\n  agents:\n  - id: a\n", 3, "a `preset` or a `command`"),
        ("server:\n  agents:\n  - id: Big\n", 3, "lower-case"),
        (AGENT + "      preset: claude\n", 5, "one of claude-code"),
        (AGENT + "      max_links: -1\n", 5, "whole number"),
        (AGENT + "      keep_session_meta: [claudeCode]\n", 5, "cannot be kept"),
        (AGENT + "    - {id: a, command: y}\n", 5, "already an agent called 'a'"),
        (AGENT + "  tokens:\n  - {name: t, hash: 'sha256:0', agents: [b]}\n", 6, "no agent 'b'"),
        ("remotes:\n- {name: a, url: ftp://x}\n", 2, "https://HOST:PORT"),
        ("server: &s\n  <<: *s\n", 1, "into itself"),
        ("server:\n  name: \x1b\n", 2, "control character"),
        ("- a\n", 1, "`key: value`"),
    ],
)
def test_a_mistake_gives_its_line_and_advice(load, tmp_path, text, line, advice):
    with pytest.raises(ActpError) as caught:
        load(text)
    assert str(caught.value).startswith(f"{tmp_path}/actp.yaml:{line}: ")
    assert advice in str(caught.value)


def test_a_token_pasted_as_a_hash_is_not_repeated(load):
    with pytest.raises(ActpError, match="never the token") as caught:
        load("server:\n  tokens:\n  - {name: a, hash: actp_secret}\n")
    assert "actp_secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(EVERY_KEY.encode("utf-16"), "UTF-8"), (b"#" * 2**21, "1 MiB"), (b"- " * 5000, "nested")],
    ids=["utf-16", "huge", "deep"],
)
def test_an_unreadable_file_names_the_cause(load, content, cause):
    with pytest.raises(ActpError, match=cause):
        load(content)


def test_durations_and_addresses():
    texts = ["500ms", "1.5h", "1d12h", "2m30s", "0"]
    assert list(map(values.parse_duration, texts)) == [0.5, 5400, 129600, 150, 0]
    assert values.parse_address(":80") == ("0.0.0.0", 80)
    assert values.parse_address("localhost:0") == ("localhost", 0)
