"""`actp login` with real Claude Code and Codex, against a mock provider and the scripted model."""

import sys

import pytest
from support import ACTP, need, stock_agents, wait_until
from support.login_provider import ACCESS_TOKENS, LoginProvider
from support.scripted_model import ScriptedModel
from support.zed import Zed

pytestmark = pytest.mark.full
AGENTS = {"claude": stock_agents.claude, "codex": stock_agents.codex}
LOGIN_FILES = {"claude": ".claude/.credentials.json", "codex": ".codex/auth.json"}
KEYS = {"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY"}
OWNERS_KEY = "made-up-key-of-the-owner"


@pytest.fixture
def model():
    with ScriptedModel() as running:
        yield running


@pytest.fixture
def provider(tmp_path):
    (tmp_path / "provider").mkdir()
    with LoginProvider(tmp_path / "provider") as running:
        yield running


@pytest.fixture
def start(make_server, model, provider):
    def start_with(agent, **env):
        server = make_server(start=False)
        stock_agents.set_up(server, AGENTS[agent], model, env=provider.env | env, spare=True)
        if agent == "codex":  # with a login it would send zstd, which the scripted model lacks
            with open(server.home.parent / ".codex/config.toml", "a") as settings:
                settings.write("features.enable_request_compression = false\n")
        return stock_agents.start(server)

    return start_with


def log_in(server, agent, provider, token, mistyped=False):
    """As a user does it in a terminal. Returns the command, which has ended."""
    argv = [*ACTP, "login", f"{agent}@{server.url}"]
    command = server.client(argv, {"ACTP_TOKEN": token}, terminal=True)

    def shown():
        return b"".join(command.lines).decode()

    wait_until(lambda: provider.sign_in(shown()) is not None or command.process.poll(), "the link")
    assert "\x1b" not in shown() and "[0m" not in shown()
    if code := provider.sign_in(shown()):
        command.write(f"{'x' * mistyped}{code}\n".encode())
    command.wait()
    print(shown(), command.stderr)
    return command


@pytest.mark.parametrize("agent", AGENTS)
def test_a_login_reaches_a_client_that_is_already_connected(start, model, provider, agent):
    server = start(agent)
    address = f"{agent}@{server.url}"
    refused = server.client_actp(address, "-p", "do:echo hi")
    assert refused.returncode == 1 and f"run `actp login {address}`" in refused.stderr
    client = server.connect(agent)
    client.setup("session/new").reply()

    assert log_in(server, agent, provider, server.token).process.returncode == 0
    assert client.ask(client.new_session(), "do:echo hello").endswith("hello")
    assert model.keys == {ACCESS_TOKENS[agent]}
    assert (server.home.parent / LOGIN_FILES[agent]).exists()


def test_a_wrong_code_is_a_failure(start, provider):
    server = start("claude")
    command = log_in(server, "claude", provider, server.token, mistyped=True)
    assert command.process.returncode == 1 and "claude is not logged in" in command.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
@pytest.mark.parametrize("agent", AGENTS)
def test_a_sandboxs_own_login_replaces_the_owners_key(start, model, provider, agent):
    need("bwrap")
    server = start(agent, **{KEYS[agent]: OWNERS_KEY})
    token = server.create_token("guest", workspaces=["project"], sandbox=None)
    client = server.connect(agent, token=token)
    session = client.new_session()
    assert client.ask(session, "do:echo before").endswith("before")
    assert model.keys == {OWNERS_KEY}

    assert log_in(server, agent, provider, token).process.returncode == 0
    model.keys.clear()
    assert "echo before" in client.ask(session, "do:recall")
    assert model.keys == {ACCESS_TOKENS[agent]}
    assert not (server.home.parent / LOGIN_FILES[agent]).exists()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("agent", AGENTS)
def test_zeds_button_logs_in(start, model, provider, tmp_path, agent):
    server = start(agent)
    with Zed(server, tmp_path) as zed:
        zed.set_up(agent, "--cwd", "actp://project")
        zed.start()
        if agent == "claude":  # it opens a session without a login, and refuses the prompt
            zed.new_thread()
            zed.say("do:echo too early")
            zed.screen.click("Authenticate")
        else:
            zed.ask_for_thread()
        button = f"Log in {agent} on workstation"
        zed.screen.see(button)
        zed.screen.screenshot("button")
        zed.screen.click(button)
        zed.screen.see("Paste code here" if agent == "claude" else "one-time code")
        zed.screen.screenshot("terminal")

        def copy_from_terminal():
            zed.screen.press("ctrl+shift+a", "ctrl+shift+c")
            return provider.sign_in(zed.screen.clipboard()) is not None

        wait_until(copy_from_terminal, "the link")
        if code := provider.sign_in(zed.screen.clipboard()):
            zed.screen.type(code)
            zed.screen.press("Return")
        wait_until(lambda: server.audit("agent_logged_in"), "the login")
        wait_until(lambda: not zed.screen.find(button), "Zed to go on")
        zed.say("do:stream 3")
        zed.screen.see("0 1 2")
        zed.screen.screenshot("logged-in")
    assert model.keys == {ACCESS_TOKENS[agent]}
