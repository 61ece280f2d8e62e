"""Other people's clients, unmodified: the official SDKs, acpremote and a browser."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from support import ROOT, counted, need, wait_until
from support.programs import TOOLS
from support.waiting import PATIENCE_SECONDS
from support.web import socket_url

SCRIPTS = ROOT / "tests/support/sdks"


def installed(path):
    if not path.exists():
        reason = f"{path.relative_to(ROOT)} is not installed: run `make tools`"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path


def command(sdk):
    language, _, previous = sdk.partition("-")
    folder = "sdk-previous" if previous else "sdk"
    if language == "typescript":
        return [need("node"), SCRIPTS / "client.mjs", installed(TOOLS / "npm" / folder)]
    python = installed(TOOLS / "python" / folder / "bin/python") if previous else sys.executable
    return [python, SCRIPTS / "client.py"]


@pytest.mark.parametrize("sdk", ["typescript", "typescript-previous", "python", "python-previous"])
def test_an_official_sdk_works_over_both_profiles(server, sdk):
    for url in (server.url + "/acp/test", socket_url(server, "/acp/test")):
        done = subprocess.run(
            [*command(sdk), url],
            env=server.client_env | {"TOKEN": server.token},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stderr
        seen = json.loads(done.stdout)
        assert "llow" in seen["permitted"], url
        assert seen == {
            "refused": -32602,
            "streamed": counted(200),
            "permitted": seen["permitted"],
            "cancelled": "cancelled",
            "replayed": counted(200) + seen["permitted"] + "é\u2028!",
            "recalled": "recall: "
            + json.dumps(["stream 200", "permission", "echo é\u2028!\ngate never"]),
        }, url
        wait_until(lambda: all(k["state"] == "left" for k in server.status()["links"]), "goodbyes")


def test_acpremote_mirror_works(server):
    def mirror():
        url = socket_url(server, "/acp/test/ws?cwd=actp://project")
        argv = [need("acpremote"), "mirror", url, "--token-env", "TOKEN"]
        client = server.client(argv, {"TOKEN": server.token})
        client.initialize()
        return client

    first = mirror()
    session = first.new_session(cwd="/on/the/laptop")
    assert first.ask_json(session, "cwd") == str(server.workspace)
    turn = first.prompt(session, "permission")
    first.choose(first.question())
    assert turn.result()["stopReason"] == "end_turn"

    # Its limit of 1 MiB would end the connection.
    first.ask(session, f"big {2 << 20}")
    assert "limit of 1 MiB" in first.wait_for_update("agent_thought_chunk")["content"]["text"]
    assert first.ask(session, "echo alive") == "alive"
    first.kill()

    second = mirror()
    second.load(session)
    second.wait_for_text("alive")
    assert "resume" in server.connect().initialized["agentCapabilities"]["sessionCapabilities"]
    assert "resume" not in second.initialized["agentCapabilities"]["sessionCapabilities"]


@pytest.mark.full
@pytest.mark.parametrize("path", ["/acp/test/ws", "/agent/v1/acp?harness=test"])
def test_acpx_keeps_its_session_through_acpremote_mirror(make_server, path):
    server = make_server(harness_route=True)
    mirror = [need("acpremote"), "mirror", socket_url(server, path), "--token-env", "T"]
    acpx = [need("acpx"), "--agent", shlex.join(mirror), "--format", "json", "--ttl", "1"]

    def run(*words):
        client = server.client([*acpx, "--cwd", server.workspace, *words], {"T": server.token})
        assert client.close() == 0, client.stderr
        wait_until(lambda: all(k["state"] == "left" for k in server.status()["links"]), "its end")

    run("sessions", "new")
    run("prompt", "echo first")
    run("prompt", "echo second")
    [session] = server.http("/api/v1/sessions").json()["sessions"]
    shown = server.connect().load(session["id"])
    assert shown == "firstsecond"


BROWSER_CLIENT = """async ([url, protocols]) => {
  const socket = new WebSocket(url, protocols), replies = new Map();
  const send = (message) => socket.send(JSON.stringify({ jsonrpc: "2.0", ...message }) + "\\n");
  const call = (method, params) =>
    new Promise((done) => { replies.set(method, done); send({ id: method, method, params }); });
  let said = "";
  socket.onmessage = ({ data }) => {
    const { id, method, params, result } = JSON.parse(data);
    if (!method) replies.get(id)(result);
    else if (method === "session/update") said += params.update.content?.text ?? "";
    else send({ id, result: { outcome: { outcome: "selected", ...params.options[0] } } });
  };
  if (!await new Promise((done) => { socket.onopen = done; socket.onerror = () => done(null); }))
    return "refused";
  await call("initialize", { protocolVersion: 1, clientCapabilities: {} });
  send({ method: "$/ping" });
  const { sessionId } = await call("session/new", { cwd: "actp://project", mcpServers: [] });
  await call("session/prompt", { sessionId, prompt: [{ type: "text", text: "permission" }] });
  return [socket.protocol, said];
}"""


def test_a_page_gives_its_token_as_a_subprotocol(make_server):
    from playwright.sync_api import sync_playwright

    program, server = need("chromium"), make_server(harness_route=True)
    bearer, official = f"bearer.{server.token}", socket_url(server, "/acp/test")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        page.goto(server.proxy().url + "/health")  # another origin
        for url, offered in (
            (official, ["acp.v1", bearer]),
            (official, [bearer]),
            (socket_url(server, "/agent/v1/acp?harness=test"), ["acp.v1", bearer]),
        ):
            protocol, said = page.evaluate(BROWSER_CLIENT, [url, offered])
            assert protocol == offered[0]
            assert "llow" in said
        assert page.evaluate(BROWSER_CLIENT, [official, ["acp.v1", "bearer.wrong"]]) == "refused"
    assert server.token not in server.log() + json.dumps(server.audit())
