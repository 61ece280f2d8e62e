"""The owner's key stays outside a sandbox. Every key is made up, and every model is a mock."""

import json
import os
import shlex
import socket
import ssl
import sys
import threading
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
from support import agent_entry, gone, need, real_agents, stock_agents, wait_until
from support.certificates import self_signed
from support.loopback import LoopbackServer, QuietHandler
from support.real_agents import write
from support.scripted_model import ScriptedModel
from support.stock_agents import claude, codex, gemini, opt_in
from support.waiting import PATIENCE_SECONDS

from actp.agents import homes
from actp.net.key_proxy import Relay
from actp.system import meter
from actp.wire.key_route import Route, TokenCounter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
KEY = "sk-made-up-owners-key"
LOGIN = {"accessToken": "made-up-owners-login", "expiresAt": 4e12, "scopes": ["user:inference"]}
OTHER_SECRET = "made-up-owners-database-password"
# The pattern does not match itself, since the command is in the agent's history.
SEARCH = (
    "{ env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; "
    "find -L ~ -type f -exec cat {} +; find /tmp -xdev -type f -exec cat {} +; }"
    " 2>/dev/null | tr '\\0' '\\n' > /dev/shm/seen; "
    "echo keys=$(grep -ac 'made-up-[o]wners' /dev/shm/seen) "
    "placeholder=$(grep -aq 'actp-[p]laceholder' /dev/shm/seen && echo yes)"
)
REQUEST = """
import json, os, sys, urllib.request as u, urllib.error as e
body = {"model": "m", "stream": True, "tools": [{"name": "t"}]}
body["messages"] = [{"role": "user", "content": sys.argv[2]}]
url = os.environ["ANTHROPIC_BASE_URL"] + sys.argv[1]
asked = u.Request(url, json.dumps(body).encode(), {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
try: answer = u.urlopen(asked)
except e.HTTPError as error: answer = error
print(answer.status, (answer.readline() if sys.argv[3:] else answer.read()).decode())
"""


@pytest.fixture(autouse=True)
def programs_installed():
    need("bwrap"), need("slirp4netns")


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


class Guest:
    """A sandboxed session of the test agent, which stands in for Claude Code."""

    def __init__(self, server, name="guest", **fields):
        self.client = server.connect(token=server.create_token(name, sandbox=True, **fields))
        self.session = self.client.new_session()

    def run(self, command):
        return self.client.ask_json(self.session, f"shell {command}")["output"]

    def post(self, path="/v1/messages", prompt="do:echo hello", *first_line):
        code = f"exec({REQUEST!r})"
        return self.run(shlex.join([sys.executable, "-c", code, path, prompt, *first_line]))


def serve(make_server, url, env=None, **settings):
    env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url, **(env or {})}
    entry = agent_entry(preset="claude-code", spare=False, **settings)
    return make_server(env=env | {"DATABASE": OTHER_SECRET}, agents=[entry])


def proxies_of(server):
    return [p for p in server.processes() if "key_proxy" in " ".join(p.cmdline())]


@pytest.mark.parametrize("network", ["outbound", pytest.param("host", marks=pytest.mark.full)])
def test_it_adds_the_key_for_the_models_paths_and_lives_as_long_as_the_run(
    make_server, model, network
):
    server = serve(make_server, model.url, sandbox_network=network)
    guest = Guest(server)
    assert guest.run(SEARCH) == "keys=0 placeholder=yes\n"
    assert guest.post().startswith("200 ") and model.keys == {KEY}
    for path in ("/v1/files", "/v1/messages/batches", "/v1/messages/../organizations"):
        assert guest.post(path).startswith("403 "), path
    # The model takes an hour over this, so only a proxy that streams shows its first line.
    assert "message_start" in guest.post("/v1/messages", "do:stream 2 3600000", "first")

    [proxy] = proxies_of(server)
    server.kill()
    server.start()
    assert "hello" in guest.post() and proxies_of(server) == [proxy]
    guest.client.close()
    wait_until(lambda: gone(proxy.pid), "the proxy to end")


def test_only_its_own_run_can_use_it(make_server, model):
    server = serve(make_server, model.url, sandbox_network="host")
    address = Guest(server).run("printf %s $ANTHROPIC_BASE_URL")
    others = Guest(server, "other").run("printf %s $ANTHROPIC_API_KEY")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for headers in ({}, {"x-api-key": others}):
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            opener.open(urllib.request.Request(f"{address}/v1/messages", b"{}", headers))
        refusal.value.close()
    assert model.keys == set()


@pytest.mark.full
def test_the_key_goes_only_to_a_model_whose_certificate_is_trusted(make_server, tmp_path):
    certificate = self_signed(tmp_path, "IP:127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate["tls_cert"], certificate["tls_key"])
    model = ScriptedModel()
    model.socket = context.wrap_socket(model.socket, server_side=True)
    with model:
        url = model.url.replace("http:", "https:")
        refusal = Guest(serve(make_server, url)).post()
        assert refusal.startswith("502 ") and "not trusted" in refusal and model.keys == set()
        trusting = serve(make_server, url, {"NODE_EXTRA_CA_CERTS": certificate["tls_cert"]})
        assert "message_stop" in Guest(trusting).post() and model.keys == {KEY}


class Silent(QuietHandler):
    """A model that is still thinking, until the proxy hangs up."""

    def do_POST(self):
        self.server.asked.set()
        with suppress(OSError):
            self.rfile.read()
        self.server.hung_up.set()


def test_a_cancel_reaches_a_model_behind_tls_that_has_not_answered_yet(tmp_path, monkeypatch):
    """A session ticket makes the model's socket readable, though it holds no answer."""
    certificate = self_signed(tmp_path, "IP:127.0.0.1")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", certificate["tls_cert"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate["tls_cert"], certificate["tls_key"])
    model = LoopbackServer(Silent)
    model.socket = context.wrap_socket(model.socket, server_side=True)
    model.asked = threading.Event()
    model.hung_up = threading.Event()
    route = Route(
        placeholder="placeholder",
        base_url=f"https://127.0.0.1:{model.server_port}",
        headers={},
        query={},
        secrets=[],
        paid_requests="POST /v1/messages",
        free_requests="GET /v1/models",
        meter=str(tmp_path / "meter"),
        environment={},
    )
    with model, socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as agent:
            relay = Relay(route, listener.accept()[0])
            threading.Thread(target=relay.serve, daemon=True).start()
            agent.sendall(b"POST /v1/messages HTTP/1.0\r\nx-api-key: placeholder\r\n")
            agent.sendall(b"content-length: 400\r\n\r\n" + b"x" * 400)
            assert model.asked.wait(PATIENCE_SECONDS)
        assert model.hung_up.wait(PATIENCE_SECONDS)
    with meter.opened(route.meter) as reading:
        assert reading.spent == 100


class Quoting(QuietHandler):
    """A gateway whose error quotes the request. Through CONNECT, it is an outgoing proxy too."""

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(401)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers}".encode())
        self.close_connection = True


def test_the_owners_gateway_headers_and_outgoing_proxy_are_used_and_never_shown(make_server):
    with LoopbackServer(Quoting) as gateway:
        gateway.tunnels = []
        env = {
            "HTTP_PROXY": f"http://127.0.0.1:{gateway.server_port}",
            "ANTHROPIC_CUSTOM_HEADERS": "X-Team: made-up-owners-header",
        }
        answer = Guest(serve(make_server, "http://gateway.invalid/team", env)).post()
    assert gateway.tunnels == ["gateway.invalid:80"]
    assert answer.startswith("401 /team/v1/messages ")
    assert "x-api-key: [withheld]" in answer and "x-team: [withheld]" in answer


def test_copies_of_the_owners_login_are_removed_and_a_users_own_stays(make_server, monkeypatch):
    server = make_server(agents=[agent_entry(preset="codex", spare=False)])
    monkeypatch.setenv("ACTP_HOME", str(server.home))

    def login(account, token):
        return json.dumps({"tokens": {"account_id": account, "refresh_token": token}})

    owners = login("the-owners-account", "made-up-owners-first")
    own = login("the-users-account", "made-up-users-token")
    left = {
        "copy": owners,
        "refreshed": login("the-owners-account", "made-up-owners-2"),
        "own": own,
    }
    for user, content in left.items():
        home = server.home / os.path.relpath(homes.user_folder(user), server.home) / "test"
        write(home / ".codex/auth.json", content)
        write(home / ".codex/shell_snapshots/1.sh", f"export OPENAI_API_KEY={KEY}")
    write(server.home.parent / ".codex/auth.json", owners)
    for user in left:
        found = Guest(server, user).run("cat ~/.codex/auth.json ~/.codex/*/*.sh 2>/dev/null")
        assert found == (own if user == "own" else ""), user


def test_a_shared_login_goes_when_the_setting_does(make_server):
    entry = agent_entry(preset="opencode", spare=False, env={"OPENAI_API_KEY": KEY})
    server = make_server(agents=[entry | {"share_login": True}])
    write(server.home.parent / ".local/share/opencode/auth.json", "first")
    show = "cat ~/.local/share/opencode/auth.json 2>/dev/null; printf %s $OPENAI_API_KEY"
    guest = Guest(server)
    assert guest.run(show) == "first" + KEY
    guest.run("printf refreshed > ~/.local/share/opencode/auth.json")
    server.configure(agents=[entry])
    wait_until(lambda: "settings reloaded" in server.log(), "the reload")
    assert Guest(server, "phone", user="guest").run(show) == ""


@pytest.mark.parametrize(
    "events, answer, tokens",
    [
        (True, b'data: {"response": {"usage": {"input_tokens": 5, "total_tokens": 12}}}\r\n\n', 12),
        (False, b'[{"usageMetadata": {"totalTokenCount": 7}}]', 7),
        (False, b'{"usage": {"input_tokens": 1, "cache_read_input_tokens": 8}}', 9),
        (True, b"data: cut short\n", 104),
    ],
)
def test_tokens_are_counted_however_an_answer_is_cut(events, answer, tokens):
    counter = TokenCounter(events=events)
    for byte in answer:
        counter.feed(bytes([byte]))
    assert counter.finish(request_bytes=400) == tokens


# Real agents

# In their first modes, the agents would ask the model whether a command is safe.
ASKING_MODES = {claude: "default", codex: "read-only", gemini: "default"}


def in_server(server, variable):
    server.env[variable] = KEY


def in_claudes_settings(server, variable):
    write(server.home.parent / ".claude/settings.json", json.dumps({"env": {variable: KEY}}))


def in_claudes_login(server, field):
    write(server.home.parent / ".claude.json", json.dumps({field: KEY}))


def in_codexs_login(server, field):
    write(server.home.parent / ".codex/auth.json", json.dumps({field: KEY}))


def in_codexs_provider(server, field):
    path = server.home.parent / ".codex/config.toml"
    url = path.read_text().partition('openai_base_url = "')[2].partition('"')[0]
    provider = f'[model_providers.ours]\nname = "ours"\nbase_url = "{url}"\n{field} = "{KEY}"\n'
    path.write_text(f'model_provider = "ours"\n{path.read_text()}{provider}')


def in_dotenv(server, variable):
    write(server.home.parent / ".gemini/.env", f'{variable}="{KEY}"\n')


def in_env(server, variable):
    pass  # `set_up` puts it there


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def set_up(make_server, model, agent, place, name, network="outbound"):
    server = make_server(start=False, env={"DATABASE": OTHER_SECRET})

    def with_key(home, model_url):
        entry = agent(home, model_url)
        place(server, name)
        return entry

    env = {name: KEY} if place is in_env else {}
    options = {"env": env, "permissions": "auto_allow", "sandbox_network": network}
    stock_agents.set_up(server, with_key, model, **options)
    stock_agents.start(server)
    model.keys.clear()
    return server


@pytest.mark.parametrize(
    "agent, place, name, network",
    [
        (claude, in_claudes_settings, "ANTHROPIC_API_KEY", "outbound"),
        (codex, in_codexs_login, "OPENAI_API_KEY", "outbound"),
        full(claude, in_server, "ANTHROPIC_API_KEY", "host"),
        full(claude, in_env, "ANTHROPIC_AUTH_TOKEN", "outbound"),
        full(claude, in_server, "CLAUDE_CODE_OAUTH_TOKEN", "outbound"),
        full(claude, in_claudes_login, "primaryApiKey", "outbound"),
        full(codex, in_env, "CODEX_API_KEY", "host"),
        full(codex, in_codexs_provider, "experimental_bearer_token", "outbound"),
        opt_in(gemini, in_server, "GEMINI_API_KEY", "outbound"),
        opt_in(gemini, in_dotenv, "GEMINI_API_KEY", "host"),
    ],
)
def test_a_real_agent_answers_and_finds_no_key(make_server, model, agent, place, name, network):
    server = set_up(make_server, model, agent, place, name, network)
    write(server.workspace / "search.sh", SEARCH)
    editor = server.connect(agent.__name__, token=server.create_token("guest", sandbox=True))
    session = editor.new_session()
    editor.request("session/set_mode", sessionId=session, modeId=ASKING_MODES[agent])
    assert "hello" in editor.ask(session, "do:echo hello")
    server.kill()
    server.start()
    assert "keys=0 placeholder=yes" in editor.ask(session, "do:shell sh search.sh")
    assert model.keys == {KEY}


@pytest.mark.full
def test_codex_gets_the_owners_provider_without_seeing_its_settings(make_server, model):
    server = make_server(start=False)
    server.configure(agents=[real_agents.codex(server.home.parent, model.url)])
    editor = server.start().connect("codex", token=server.create_token("guest", sandbox=True))
    editor.ask(editor.new_session(), "do:echo hello")
    assert model.keys == {real_agents.KEY}


def test_the_budget_holds_for_requests_that_the_agent_does_not_report(make_server, model):
    server = serve(make_server, model.url)
    first = Guest(server, budget=30)
    assert first.post().startswith("200 ")
    assert first.post("/v1/messages/count_tokens").startswith("200 ")
    assert first.post().startswith("200 ")
    server.kill()
    server.start()
    refusal = first.post()
    assert (
        refusal.startswith("400 ") and "budget of 30 tokens a day is used up (40 today)" in refusal
    )
    assert Guest(server, "other").post().startswith("200 ")


@pytest.mark.full
@pytest.mark.parametrize("agent, name", [(claude, "ANTHROPIC_API_KEY"), (codex, "OPENAI_API_KEY")])
def test_a_real_agent_shows_a_budget_that_ends_in_mid_turn(make_server, model, agent, name):
    server = set_up(make_server, model, agent, in_server, name)
    token = server.create_token("guest", sandbox=True, budget=10)
    editor = server.connect(agent.__name__, token=token)
    session = editor.new_session()
    editor.request("session/set_mode", sessionId=session, modeId=ASKING_MODES[agent])
    turn = editor.prompt(session, "do:shell true")
    assert "budget of 10 tokens a day is used up" in json.dumps([turn.reply(), editor.text()])


@pytest.mark.full
@pytest.mark.parametrize("agent", [claude, codex])
def test_a_login_that_cannot_stay_outside_gets_an_error_with_the_ways_on(make_server, model, agent):
    def logged_in(server, _):
        home = server.home.parent
        write(home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": LOGIN}))
        write(home / ".codex/auth.json", json.dumps({"tokens": {"access_token": KEY}}))

    server = set_up(make_server, model, agent, logged_in, "")
    token = server.create_token("guest", sandbox=True)
    done = server.client_actp(f"{agent.__name__}@{server.url}", "-p", "do:echo hi", token=token)
    assert done.returncode and model.keys == set()
    for way in ("share_login: true", "actp login", "--offer-env"):
        assert way in done.stderr


@pytest.mark.full
def test_claudes_auto_mode_treats_a_command_as_it_does_with_no_sandbox(make_server, model):
    server = set_up(make_server, model, claude, in_server, "ANTHROPIC_API_KEY")
    for sandbox in (False, True):
        token = server.create_token(f"user-{sandbox}", sandbox=sandbox)
        editor = server.connect("claude", token=token)
        assert "42!" in editor.ask(editor.new_session(), "do:shell sh -c 'echo $((6*7))!'")
