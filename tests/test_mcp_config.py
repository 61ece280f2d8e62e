"""`--mcp-config` reads the files that agents and editors write."""

import json
import os

import pytest

from actp.client.forwarding.mcp.config import read_configs
from actp.errors import ActpError

TOOL = {"command": "npx", "args": ["café", 8080], "env": {"KEY": "${TICKET_KEY}"}}
PLAIN = json.dumps({"mcpServers": {"tickets": TOOL}}, indent=2, ensure_ascii=False)
LISTED = TOOL | {"name": "tickets", "env": [{"name": "KEY", "value": "${UNSET:-made-up}"}]}
FILES = {
    "plain.json": PLAIN.encode(),
    "notepad.json": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.json": PLAIN.encode("utf-16"),
    "vscode.json": b"""// Mine
        {"inputs": [], "servers": {"tickets": {"type": "stdio", "command": "npx",
         "args": ["caf\\u00e9", "8080",], "env": {"KEY": "${env:TICKET_KEY}"}},}}""",
    "settings.json": json.dumps({"mcp": {"servers": {"tickets": TOOL}}}).encode(),
    "zed.json": json.dumps(
        {"context_servers": {"tickets": TOOL, "extension": {"enabled": False, "settings": {}}}}
    ).encode(),
    "acp.json": json.dumps({"mcpServers": [LISTED]}).encode(),
    "config.toml": """model = "any"
        [mcp_servers.tickets]
        command = "npx"
        args = ["café", "8080"]
        env = { KEY = "made-up" }""".encode(),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("TICKET_KEY", "made-up")

    def read(content, name="mcp.json"):
        (tmp_path / name).write_bytes(content)
        return read_configs([str(tmp_path / name)])

    return read


@pytest.mark.parametrize("name", FILES)
def test_each_spelling_gives_the_same_server(read, name):
    [server] = read(FILES[name], name)
    assert (server.name, server.command, server.args) == ("tickets", "npx", ["café", "8080"])
    assert (server.env, server.folder) == ({"KEY": "made-up"}, os.getcwd())


def test_urls_and_their_headers(read):
    content = b"""[mcp_servers]
        new = { url = "https://a.example/mcp", bearer_token_env_var = "TICKET_KEY" }
        old = { url = "http://localhost:1/sse", http_headers = { X-Key = "k" } }"""
    new, old = read(content, "config.toml")
    assert (new.sse, new.headers) == (False, {"Authorization": "Bearer made-up"})
    assert (old.sse, old.headers) == (True, {"X-Key": "k"})


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, "either a `command` or a `url`"),
        ({"command": "x", "args": "-y"}, "args"),
        ({"command": "x", "env": {"A": "${NOT_SET}"}}, "NOT_SET is not set"),
        ({"command": "x", "excludeTools": ["delete"]}, "cannot limit its tools"),
        ({"url": "localhost:3000"}, "must begin with http"),
    ],
)
def test_a_mistake_names_its_server(read, entry, problem):
    with pytest.raises(ActpError, match=f"mcp.json: server tickets: .*{problem}"):
        read(json.dumps({"mcpServers": {"tickets": entry}}).encode())


def test_a_file_that_cannot_be_used_is_explained(read, tmp_path):
    with pytest.raises(ActpError, match="line 2: a comma"):
        read(b'{"mcpServers": {}\n"more": 1}')
    with pytest.raises(ActpError, match="lists no servers"):
        read(b'{"theme": "dark"}')
    with pytest.raises(ActpError, match="Save the file as UTF-8"):
        read(PLAIN.encode("cp1252"))
    with pytest.raises(ActpError, match="cannot read"):
        read_configs([str(tmp_path / "missing.json")])
