"""The catalog, installs with real npm from a stand-in registry, and `isolate_config`."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support import ACTP, ROOT, agent_entry, wait_until
from support.registry import Registry, node_folder

from actp.config.catalog import PRESETS

NAME = "codex-acp"
PING = '{"jsonrpc": "2.0", "id": 7, "method": "initialize", "params": {}}\n'


@pytest.fixture
def registry():
    with Registry(NAME) as running:
        yield running


@pytest.fixture
def host(make_server, registry):
    """A stopped server with Node and no agent, whose user's npm knows only `registry`."""
    server = make_server(start=False, agents=[{"id": "codex", "preset": NAME}])
    server.env["PATH"] = str(node_folder(server.root / "bin"))
    (server.home.parent / ".npmrc").write_text(f"registry={registry.url}\nfetch-retries=0\n")
    return server


def folders(host):
    return [path.name for path in host.home.glob("runtimes/*") if path.is_dir()]


def state(host):
    listing = host.actp("runtimes", "list", check=True).stdout
    return re.search(rf"^{NAME} +Codex +(\w+)", listing, re.M)[1]


def start_install(host):
    argv = [*ACTP, "runtimes", "install", NAME]
    return subprocess.Popen(argv, env=host.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_packages_are_pinned_and_documented():
    page = (ROOT / "docs/reference/agents.md").read_text()
    for name, preset in PRESETS.items():
        assert all(re.fullmatch(r".+@\d+\.\d+\.\d+", package) for package in preset.packages)
        for word in (name, *preset.packages, *preset.credentials):
            assert f"`{word}`" in page
    for name, preset in (("claude", "claude-code"), ("codex", "codex")):
        tested = (ROOT / f"requirements/npm/{name}.txt").read_text().split()
        assert tested == list(PRESETS[preset].packages)


def test_first_use_installs_once_for_all_who_wait_and_tells_them(host, registry):
    assert "its first use installs it" in host.actp("doctor", check=True).stdout
    host.start()
    assert (state(host), registry.downloads) == ("installable", 0)
    registry.open.clear()
    clients = [host.bridge("codex") for _ in range(2)]
    for client in clients:
        wait_until(lambda c=client: "workstation: installing Codex" in c.stderr, "the notice")
    wait_until(lambda: registry.downloads, "the download")
    by_hand = start_install(host)
    registry.open.set()
    for client in clients:
        client.initialize()
        assert client.ask(client.new_session(), "echo hello") == "hello"
    assert Path(os.fsdecode(by_hand.communicate()[0].strip())).name == "codex-acp"
    assert (state(host), registry.downloads, len(folders(host))) == ("installed", 1, 1)

    # The stand-in ignores its arguments, and ends with its input.
    assert '"id": 7' in host.actp("runtimes", "login", NAME, input=PING, check=True).stdout

    host.stop()
    host.actp("runtimes", "remove", NAME, check=True)
    assert (state(host), folders(host)) == ("installable", [])
    assert "has not installed" in host.actp("runtimes", "remove", NAME).stderr


def test_a_failed_install_shows_npms_reason_and_is_tried_again(host, registry):
    registry.status = 403
    host.start()
    failed = host.client_actp(f"codex@{host.url}", "-p", "echo hello")
    assert failed.returncode == 1 and folders(host) == []
    assert "npm could not install Codex" in failed.stderr and "403 Forbidden" in failed.stderr
    registry.status = 200
    assert host.client_actp(f"codex@{host.url}", "-p", "echo hello").stdout == "hello"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_install_leaves_nothing_usable(host, registry, how):
    registry.open.clear()
    first = start_install(host)
    wait_until(lambda: registry.downloads, "the download")
    first.send_signal(how)
    first.communicate()
    assert state(host) == "installable" and (how == signal.SIGKILL or folders(host) == [])

    second = start_install(host)
    wait_until(lambda: registry.downloads == 2, "the second download")
    assert len(host.processes()) == 2, "the first npm must have been ended"
    registry.open.set()
    second.communicate()
    assert (second.returncode, state(host), len(folders(host))) == (0, "installed", 1)


def test_the_server_stops_during_an_install_and_the_next_one_finishes_it(host, registry):
    registry.open.clear()
    client = host.start().bridge("codex")
    greeting = client.start("initialize", protocolVersion=1)
    wait_until(lambda: registry.downloads, "the download")
    assert host.stop(signal.SIGTERM) == 0 and folders(host) == []
    registry.open.set()
    host.start()
    assert greeting.result()["protocolVersion"] == 1


def test_what_cannot_be_installed_says_what_to_do(host):
    (host.root / "bin/node").unlink()
    host.configure(agents=[{"id": name, "preset": name} for name in ("goose", NAME)])
    host.start()
    for name, fix in (("goose", "put `goose` on the server's PATH"), (NAME, "Install Node 22")):
        assert fix in host.actp("runtimes", "install", name).stderr
        assert fix in host.client_actp(f"{name}@{host.url}", "-p", "hello").stderr
    assert "no runtime named ../x" in host.actp("runtimes", "remove", "../x").stderr


def test_isolated_settings_have_the_login_and_nothing_else(make_server):
    server = make_server(
        agents=[
            agent_entry(preset="claude-code-acp"),
            agent_entry("plain", preset="claude-code"),
            agent_entry("custom", isolate_config=True),
        ]
    )
    personal = server.folder("host/.claude")
    for name in (".credentials.json", "settings.json"):
        (personal / name).write_text(name)

    def settings_of(agent):
        client = server.connect(agent)
        return client.ask_json(client.new_session(), "env").get("CLAUDE_CONFIG_DIR")

    own = Path(settings_of("test"))
    assert {p.name: p.read_text() for p in own.iterdir()} == {
        ".credentials.json": ".credentials.json"
    }
    assert settings_of("plain") is None
    assert "isolate_config" in server.client_actp(f"custom@{server.url}", "-p", "a").stderr

    server.stop()
    own.rename(own.with_name("moved"))
    own.touch()
    failed = server.start().client_actp(f"test@{server.url}", "-p", "echo hello")
    assert failed.returncode == 1 and "cannot give agent test its own settings" in failed.stderr
