"""Pairing codes, and the child tokens that they become."""

import json
import re
import socket
import time
from types import SimpleNamespace

import pytest
from support import agent_entry, wait_until
from support.server import write_yaml
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from actp.config import tokens
from actp.config.schema import ServerSettings, Token
from actp.doors.chat.address import obstacle
from actp.doors.chat.pairing import CODE_SECONDS, Codes
from actp.errors import ActpError, Refused


def redeem(server, url, device="phone"):
    body = json.dumps({"code": url.partition("#pair=")[2], "device": device}).encode()
    return server.http("/chat/pair", "POST", token=None, body=body)


def test_the_command_says_which_token_and_when_a_phone_cannot_reach_the_server(make_server):
    server = make_server(start=False)
    assert "actp serve" in server.actp("pair").stderr
    done = server.start().actp("pair", check=True)
    assert re.fullmatch(rf"{server.url}/chat#pair=[\w-]{{22}}\n", done.stdout)
    assert "A phone cannot reach this address" in done.stderr
    assert (
        redeem(server, done.stdout.strip(), "Ann's <Pixel>").json()["name"] == "laptop-ann-s-pixel"
    )
    assert "paired with laptop" in server.actp("token", "list").stdout

    server.create_token("bot")
    for flags in ([], ["--token", "laptop-ann-s-pixel"]):
        assert "Choose one with --token: laptop, bot" in server.actp("pair", *flags).stderr
    server.configure(public_url="https://proxy.example/actp")
    done = server.actp("pair", "--token", "bot", check=True)
    assert done.stdout.startswith("https://proxy.example/actp/chat#pair=")
    assert "cannot reach" not in done.stderr


def test_off_loopback_a_self_made_certificate_is_a_warning_and_plain_http_a_refusal():
    def at(url):
        return obstacle(SimpleNamespace(settings=ServerSettings(), public_url="", url=url))

    assert "self-made certificate" in at("https://host.invalid#sha256=00")
    with pytest.raises(Refused, match="clear text"):
        at("http://host.invalid")


def test_a_page_that_hangs_up_leaves_no_link_and_no_traceback(make_server):
    server = make_server(agents=[agent_entry("test", "--hold", "session/new")])
    body = json.dumps({"agent": "test", "workspace": "project"})

    def post(path, size):
        page = socket.create_connection(("127.0.0.1", server.port))
        head = f"Host: x\r\nAuthorization: Bearer {server.token}\r\nContent-Length: {size}"
        page.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        return page

    with post("/chat/pair", len(body) + 1), post("/chat/sessions", len(body)):
        wait_until(lambda: server.agent_received("session/new"))
    wait_until(lambda: server.audit("link_ended"))
    assert "Traceback" not in server.log()


def test_the_page_holds_no_data_and_the_rest_needs_the_paired_token(server):
    page = server.http("/chat", token=None)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert b"workstation" not in page.body
    assert server.http("/chat/static/..%2Fpage.py", token=None).status == 404
    assert server.http("/chat/sessions", "POST", token=None).status == 401
    assert server.http("/chat/pair", "POST", token=None, body=b"[nonsense").status == 404
    assert server.http("/chat/pair", "DELETE").status == 403
    address = server.url.replace("http", "ws") + "/chat/socket"
    with pytest.raises(InvalidStatus, match="401"):
        connect(address, subprotocols=["actp.chat"], proxy=None)

    url = server.admin("POST", "/pair").json()["url"]
    paired = redeem(server, url)
    child = paired.json()["token"]
    assert "Set-Cookie" not in paired.headers  # so no other site's request carries it
    client = server.connect(token=child)
    server.actp("token", "revoke", "laptop-phone", check=True)
    assert client.wait() != 0
    assert server.http("/api/v1/info").status == 200
    kept = server.log() + json.dumps(server.audit()) + (server.home / "tokens.yaml").read_text()
    assert child not in kept and url.partition("=")[2] not in kept
    assert wait_until(lambda: server.audit("device_paired"))[0]["parent"] == "laptop"


def test_a_code_says_what_became_of_it():
    parent, codes = Token(name="laptop", hash="sha256:1"), Codes()

    def refusal(code, now=0, holder=parent):
        with pytest.raises(Refused) as refused:
            codes.spend(code, {"laptop": holder}, now)
        return refused.value.code

    code = codes.make(parent, 0).long
    assert refusal("guess") == "unknown_code"
    assert refusal(code, now=CODE_SECONDS) == "code_expired"
    assert refusal(code, holder=Token(name="laptop", hash="sha256:2")) == "token_gone"
    assert codes.spend(code, {"laptop": parent}, CODE_SECONDS - 1) is parent
    assert refusal(code) == "code_used"


def test_a_child_follows_its_parent_and_goes_with_it(tmp_path):
    parent = Token(name="laptop", hash="sha256:1", agents=["a"], workspaces=["*"])
    server = ServerSettings(tokens_file=str(tmp_path / "tokens.yaml"), tokens=[parent])
    text, name = tokens.create_child(server, parent, "")
    parent.user, parent.workspaces, parent.expires = "ann", ["site"], time.time()
    child = tokens.load_tokens(server)[name]
    assert (child.hash, child.user, child.agents) == (tokens.hash_token(text), "ann", ["a"])
    assert child.sandboxed and child.expired(time.time())

    parent.hash = "sha256:2"  # another token under the same name
    assert list(tokens.load_tokens(server)) == ["laptop"]
    assert tokens.create_child(server, parent, "")[1] == "laptop-phone-2"

    _, other = tokens.create_token(server, "other")
    for device in ("a", "b"):
        tokens.create_child(server, other, device)
    tokens.revoke_token(server, "other")
    assert "other" not in (tmp_path / "tokens.yaml").read_text()
    assert list(tokens.load_tokens(server)) == ["laptop", "laptop-phone-2"]


def test_a_setting_on_a_child_is_refused_not_ignored(tmp_path):
    entry = {"name": "phone", "hash": "sha256:1", "parent": "laptop", "expires": "2030-01-01"}
    write_yaml(tmp_path / "tokens.yaml", {"tokens": [entry]})
    with pytest.raises(ActpError, match=r"tokens.yaml:2: .* takes its settings from its parent"):
        tokens.load_tokens(ServerSettings(tokens_file=str(tmp_path / "tokens.yaml")))


def test_a_short_code_forgives_typing_and_spends_its_link():
    parent = Token(name="laptop", hash="sha256:1")
    codes = Codes()
    code = codes.make(parent, 0)
    typed = code.short.lower().replace("-", " ").replace("0", "o").replace("1", "l")
    assert codes.spend(typed, {"laptop": parent}, 0) is parent
    with pytest.raises(Refused, match="used already"):
        codes.spend(code.long, {"laptop": parent}, 0)
