"""What a token may do, and what the agent is really given."""

import json
import time

import pytest
from support import agent_entry, wait_until

EVERYTHING = {
    "fs": {"readTextFile": True},
    "terminal": True,
    "auth": {"terminal": True},
    "elicitation": {"form": {}},
}


def refusal(client, **params):
    error = client.setup("session/new", **params).error()
    assert error["code"] == -32602
    return error["message"]


def test_the_clients_disk_and_terminal_are_out_of_reach(server):
    client = server.connect(capabilities=EVERYTHING)
    session = client.new_session()
    assert client.ask_json(session, "caps") == {"auth": {}, "elicitation": {"form": {}}}
    assert [client.ask_json(session, word)["error"]["code"] for word in ("fs", "terminal")] == [
        -32601
    ] * 2
    assert not client.received("fs/read_text_file")
    assert "terminal" not in json.dumps(client.initialized["authMethods"]).lower()
    assert "not offered to the agent" in client.stderr


def test_folders_resolve_inside_workspaces_only(server):
    inside = server.folder("project/sub")
    (server.workspace / "out").symlink_to(server.folder("secret"))
    client = server.connect()
    for cwd in ("actp://project/sub", str(inside), f"{inside}/../sub/"):
        assert client.ask_json(client.new_session(cwd=cwd), "cwd") == str(inside)
    for cwd in (
        "actp://project/../secret",
        "actp://project/out",
        "actp://other",
        f"{server.workspace}2",
        "sub",
        "/\0",
        5,
    ):
        assert "cwd not allowed" in refusal(client, cwd=cwd)
    missing = refusal(client, cwd="actp://project/gone")
    assert "actp://project/gone" in missing
    assert "no such folder" in missing
    assert "--map" in refusal(client, cwd="C:\\work\\app")
    assert "additional directory not allowed" in refusal(client, additionalDirectories=["/etc"])
    assert server.audit("cwd_rejected")[0]["cwd"] == "actp://project/../secret"


def test_folders_are_mapped_by_the_bridge_or_by_the_token(server):
    sub = str(server.folder("project/sub"))
    maps = [
        "--map",
        "C:\\work\\app=actp://project",
        "--map",
        "\\\\wsl$\\Ubuntu\\srv\\app=actp://project",
    ]
    mapped = server.connect("test", *maps)
    for cwd in ("C:\\work\\app\\sub", "c:/work/app/sub", "\\\\wsl$\\Ubuntu\\srv\\app\\sub"):
        assert mapped.ask_json(mapped.new_session(cwd=cwd), "cwd") == sub
    assert "not allowed" in refusal(mapped, cwd="C:\\work\\app2")
    forced = server.connect("test", "--cwd", "actp://project/sub")
    assert forced.ask_json(forced.new_session(cwd="/anywhere"), "cwd") == sub
    token = server.create_token(
        "t", map={"/w": "project"}, default_workspace="project", cwd_fallback=True
    )
    client = server.connect(token=token)
    assert client.ask_json(client.new_session(cwd="/w/sub"), "cwd") == sub
    assert client.ask_json(client.new_session(cwd="/else"), "cwd") == str(server.workspace)
    assert "not allowed" in refusal(client, cwd="actp://nope")
    listed = client.request("session/list", cwd="/w/sub")["sessions"]
    assert [entry["cwd"] for entry in listed] == ["/w/sub"]


def test_local_mcp_servers_are_dropped_and_the_client_is_told(server):
    remote = {"type": "http", "name": "docs", "url": "https://docs.example/mcp", "headers": []}
    local = [{"name": "laptop-tool", "command": "touch", "args": ["x"], "env": []}] + [
        remote | {"url": f"http://{host}/"}
        for host in (
            "localhost:1",
            "a.localhost.",
            "127.1",
            "0x7f000001",
            "[::ffff:127.0.0.1]",
            "0",
        )
    ]
    client = server.connect("test", "--offer-mcp", capabilities={"session": {"notices": {}}})
    assert client.ask_json(client.new_session(mcpServers=[*local, remote]), "mcp") == [remote]
    assert "laptop-tool" in client.wait_for_update("notice")["title"]
    assert "cannot read mcpServers" in refusal(client, mcpServers={"a": local[0]})
    for policy, kept in (("all", [*local, remote]), ("none", [])):
        token = server.create_token(policy, mcp_servers=policy)
        other = server.connect("test", "--offer-mcp", token=token)
        assert other.ask_json(other.new_session(mcpServers=[*local, remote]), "mcp") == kept


def test_the_agent_reads_only_what_was_checked(make_server):
    server = make_server(agents=[agent_entry(keep_session_meta=["trace"])])
    client = server.connect()
    tricks = {"additional_directories": ["/"], "CWD": "/", "mcp_servers": [{"command": "x"}]}
    session = client.new_session(**tricks, _meta={"cwd": "/", "trace": 1}, novel=True)
    expected = {
        "cwd": str(server.workspace),
        "mcpServers": [],
        "novel": True,
        "_meta": {"trace": 1},
    }
    assert client.ask_json(session, "setup") == expected
    client.write(
        b'{"jsonrpc":"2.0","id":"dup","method":"session/new","params":{"cwd":"/","cwd":"actp://project"}}\n'
    )
    client.write(b'{"jsonrpc":"2.0","id":"case","method":"_x","Method":"session/new"}\n')
    client.write(b'{"jsonrpc":"2.0","id":"list","method":"session/new","params":["/"]}\n')
    replies = [
        client.wait_for(lambda m, id=id: m.get("id") == id) for id in ("dup", "case", "list")
    ]
    assert ["result" in reply for reply in replies] == [True, False, False]
    assert not any(b'"/"' in line for line in server.agent_lines())


def test_modes_that_switch_permissions_off_need_listing(make_server):
    listed = agent_entry("open", allowed_modes=["default", "bypassPermissions"])
    server = make_server(agents=[agent_entry("test", "--start-mode", "bypassPermissions"), listed])
    client = server.connect()
    opened = client.setup("session/new").result()
    session = opened["sessionId"]
    assert opened["modes"]["currentModeId"] == client.ask_json(session, "mode")["mode"] == "default"
    for method, params in (
        ("session/set_mode", {"modeId": "bypassPermissions"}),
        ("session/set_config_option", {"configId": "mode", "value": "bypassPermissions"}),
        ("session/set_config_option", {"configId": "allow_all", "value": "on"}),
    ):
        assert (
            "mode not allowed"
            in client.start(method, sessionId=session, **params).error()["message"]
        )
    client.ask(session, "switch bypassPermissions")
    assert client.ask_json(session, "mode")["mode"] == "default"
    turn = client.prompt(session, "permission")
    client.answer(
        client.question(), {"outcome": {"outcome": "selected", "optionId": "bypassPermissions"}}
    )
    assert turn.text() == "permission: cancelled"
    other = server.connect("open")
    assert (
        other.request("session/set_mode", sessionId=other.new_session(), modeId="bypassPermissions")
        == {}
    )


def test_permission_policies_answer_and_every_answer_is_audited(server):
    for policy, choice in (("auto_allow", "allow"), ("auto_deny", "reject")):
        client = server.connect(token=server.create_token(policy, permissions=policy))
        assert client.ask(client.new_session(), "permission") == f"permission: {choice}"
    person = server.connect()
    turn = person.prompt(person.new_session(), "permission Edit a.txt")
    person.choose(person.question())
    turn.result()
    answers = server.audit("permission_answered")
    assert [(a["by"], a["option"]) for a in answers] == [
        ("policy", "allow"),
        ("policy", "reject"),
        ("client", "allow"),
    ]
    assert (answers[2]["token"], answers[2]["tool"]) == ("laptop", "Edit a.txt")


def test_a_login_error_names_the_host(make_server):
    server = make_server(agents=[agent_entry("test", "--needs-login")])
    client = server.connect()
    assert "logged in on workstation" in client.setup("session/new").error()["message"]
    assert server.http("/api/v1/agents").json()["agents"][0]["status"] == "auth_required"
    client.request("authenticate", methodId="key")
    client.new_session()
    assert server.http("/api/v1/agents").json()["agents"][0]["status"] == "ready"


def test_no_token_reaches_an_agent_or_the_disk(make_server):
    server = make_server(env={"ACTP_TOKEN": "actp_" + "a" * 52})
    client = server.connect()
    assert "actp_" not in client.ask(client.new_session(), "env")
    server.stop()
    files = [path for path in server.root.rglob("*") if path.is_file()]
    assert not [path for path in files if server.token.encode() in path.read_bytes()]
    assert (server.home / "state/journal.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_a_token_that_ends_takes_its_links_and_turns_with_it(server, how):
    client, bystander = server.connect(), server.connect(token=server.create_token("other"))
    session = client.new_session()
    pid = client.ask_json(session, "pid")
    turn = client.prompt(session, "echo a\ngate never")
    client.wait_for_text("a")
    if how == "revoked":
        assert server.actp("token", "revoke", "laptop").returncode == 0
    else:
        path = server.home / "tokens.yaml"
        soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 1))
        draft = path.with_suffix(".new")
        draft.write_text(
            path.read_text().replace("name: laptop", f"name: laptop\n  expires: {soon}")
        )
        draft.replace(path)
    assert how in turn.error()["message"]
    assert client.wait() == 1
    wait_until(lambda: pid not in [process.pid for process in server.processes()])
    assert server.agent_received("session/cancel")
    assert bystander.ask(bystander.new_session(), "echo fine") == "fine"


def test_sessions_have_owners_also_for_forks_subagents_and_after_a_restart(server):
    owner = server.connect()
    session = owner.new_session()
    owner.ask(session, "subagent echo private")
    child = owner.wait_for_update("subagent_update")["sessionId"]
    fork = owner.setup("session/fork", sessionId=session).result()["sessionId"]
    token = server.create_token("stranger")
    server.stop()
    stranger = server.start().connect(token=token)
    unknown = stranger.setup("session/load", sessionId="f" * 32).error()
    for name in (session, child, fork):
        for method in ("load", "resume", "fork", "delete", "prompt"):
            error = stranger.setup(f"session/{method}", sessionId=name).error()
            assert error == json.loads(json.dumps(unknown).replace("f" * 32, name))
        assert stranger.start("_test/echo", ids={"sessionIds": [name]}).error()["code"] == -32002
        path = f"/api/v1/agents/test/sessions/{name}/transcript"
        assert server.http(path, token=token).status == 404
    assert stranger.request("session/list")["sessions"] == []
    assert server.http("/api/v1/sessions", token=token).json() == {"sessions": []}
    assert len(owner.request("session/list")["sessions"]) == 2


def test_a_token_uses_only_sessions_that_it_could_have_started(make_server, tmp_path):
    server = make_server(start=False)
    spaces = [*server.settings["workspaces"], {"name": "other", "path": str(tmp_path)}]
    server.configure(workspaces=spaces)
    narrow = server.create_token("narrow", user="laptop", workspaces=["other"])
    wide = server.start().connect()
    here, there = wide.new_session(), wide.new_session(cwd="actp://other")
    client = server.connect(token=narrow)
    assert (
        client.setup("session/load", sessionId=here, cwd="actp://other").error()["code"] == -32002
    )
    assert client.load(there, cwd="actp://other") == ""


def test_a_session_started_outside_actp_is_adopted_by_its_first_user(server):
    entry = agent_entry()
    local = server.client([entry["command"], *entry["args"]], server.env)
    session = local.new_session()
    local.ask(session, "echo before")
    local.close()
    first, second = server.connect(), server.connect()
    assert [entry["sessionId"] for entry in first.request("session/list")["sessions"]] == [session]
    assert first.load(session) == second.load(session) == "before"
    stranger = server.connect(token=server.create_token("stranger"))
    assert stranger.setup("session/load", sessionId=session).error()["code"] == -32002
