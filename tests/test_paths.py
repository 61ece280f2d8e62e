"""--map: an editor with its own checkout. And `actp setup`, which writes an editor's command."""

import json
import os
import shlex

import pytest
from support import need, run_actp

from actp.client.paths import Paths, parse_map
from actp.wire import rpc
from actp.wire.folders import swap_prefix, swap_uri


def link(uri):
    return {"type": "resource_link", "name": "/w/app/a b.py", "uri": uri}


@pytest.mark.parametrize(
    ("source", "target", "uri", "expected"),
    [
        ("/w/app", "/srv/app", "file:///w/app/a%20b.py#L1:9", "file:///srv/app/a%20b.py#L1:9"),
        (
            "/w/app",
            "/srv/app",
            "file:///w/app/[id] 9%.ts?s=a/b",
            "file:///srv/app/[id] 9%.ts?s=a/b",
        ),
        ("/w/app/", "/srv/app", "file://localhost/w/app/", "file:///srv/app/"),
        ("/w/app", "/srv/app", "file:/w/app", "file:///srv/app"),
        ("/w/app", "/srv/app", "/w/app/a\\b#c", "/srv/app/a\\b#c"),
        ("/w/é x", "/srv/a #1", "file:///w/%C3%A9%20x/a", "file:///srv/a%20%231/a"),
        ("/", "/srv", "file:///a", "file:///srv/a"),
        ("/w/app", "/srv/app", "file:///w/app2/x", None),
        ("/w/app", "/srv/app", "file:///W/App/x", None),
        ("/w/app", "/srv/app", "file://other/w/app/x", None),
        ("/w/app", "/srv/app", "https://example.com/w/app/x", None),
        ("C:\\work\\app", "/srv/app", "file:///c%3A/Work/app/A.py", "file:///srv/app/A.py"),
        ("C:\\work\\app", "/srv/app", "file://C:\\work\\app\\src\\a", "file:///srv/app/src/a"),
        ("C:\\work\\app", "/srv/app", "c:/work/app/a.py", "/srv/app/a.py"),
        ("\\\\wsl$\\Ubuntu\\app", "/srv/app", "file://wsl$/Ubuntu/app/a", "file:///srv/app/a"),
        ("/srv/app", "C:\\my work", "file:///srv/app/s/a", "file:///C:/my%20work/s/a"),
        ("/srv/app", "\\\\wsl$\\Ubuntu\\app", "file:///srv/app/a", "file://wsl$/Ubuntu/app/a"),
    ],
)
def test_a_uri_changes_only_in_its_folder(source, target, uri, expected):
    assert swap_uri(uri, {source: target}) == expected


def test_a_path_takes_the_longest_map_and_its_targets_separator():
    maps = {"/srv": "c:/all", "/srv/app": "C:\\app\\", "D:\\": "/d"}
    paths = ["/srv/app/s/a.py", "/srv/apple", "d:\\x\\y", "", "srv/app"]
    expected = ["C:\\app\\s\\a.py", "c:/all/apple", "/d/x/y", None, None]
    assert [swap_prefix(path, maps) for path in paths] == expected


def test_only_what_acp_defines_as_a_path_changes():
    def permission(root):
        diff = {"changes": [{"oldPath": f"{root}/a", "path": f"{root}/b"}], "patch": "/srv/a"}
        call = {"content": [diff, 7], "rawInput": {"path": "/srv/a"}, "title": "/srv/a \ud83d"}
        return {"subject": {"toolCall": call, "cwd": root}, "_meta": {"path": "/srv/a"}}

    paths = Paths(maps=["/w=/srv"])
    [line] = paths.to_client([rpc.request(1, "session/request_permission", permission("/srv"))])
    assert json.loads(line)["params"] == permission("/w")

    deep = b'{"content":' * 2000 + b'{"path":"/srv"}' + b"}" * 2000
    untouched = [
        b'{"method": "session/update", "params": {"update": {"locations": [{"path": "/x"}]}}}',
        b'{"method": "session/update", "params": %b}' % deep,
        rpc.notification("_vendor/event", {"path": "/srv/a"}),
        rpc.result(5, {"sessions": [{"cwd": "/srv"}]}),
    ]
    assert paths.to_client(untouched) == untouched


@pytest.mark.parametrize(
    ("local", "uri", "file"),
    [
        ("/w/app", "file:///w/app", "/w/app/src/a b.py"),
        ("C:\\work\\app", "file:///C:/work/app", "C:\\work\\app\\src\\a b.py"),
    ],
)
def test_a_map_translates_both_ways(make_server, local, uri, file):
    server = make_server(start=False)
    (server.root / "link").symlink_to(server.workspace)
    server.configure(workspaces=[{"name": "app", "path": str(server.root / "link")}])
    remote = server.start().workspace
    editor = server.connect("test", "--map", f"{local}=actp://app")
    session = editor.new_session(cwd=local)

    def blocks(root):
        embedded = {"type": "resource", "resource": {"uri": f"{root}/c.py", "text": uri}}
        prose = {"type": "text", "text": f"stderr look at {uri}/a%20b.py"}
        return [link(f"{root}/a%20b.py"), link(f"{uri}2/x"), embedded, prose]

    assert editor.ask_json(session, "blocks", *blocks(uri))[1:] == blocks(remote.as_uri())

    editor.ask(session, f"diff {remote}/src/a b.py")
    call = editor.wait_for_update("tool_call")
    assert call["locations"][0]["path"] == call["content"][0]["path"] == file
    assert call["title"] == f"Edit {remote}/src/a b.py"
    for wanted in ({}, {"cwd": local}):
        assert [s["cwd"] for s in editor.request("session/list", **wanted)["sessions"]] == [local]

    other = server.connect("test", "--map", "/home/b/app=actp://app")
    other.load(session, cwd="/home/b/app")
    mention = other.updates(kind="user_message_chunk")[1]["content"]
    assert mention["uri"] == "file:///home/b/app/a%20b.py"
    assert other.wait_for_update("tool_call")["locations"][0]["path"] == "/home/b/app/src/a b.py"


def test_a_token_learns_the_paths_of_its_own_workspaces_only(server):
    spaces = [*server.settings["workspaces"], {"name": "secret", "path": str(server.folder("s"))}]
    server.configure(workspaces=spaces)
    token = server.create_token("narrow", workspaces=["project"])
    maps = ["--map", "/a=actp://project", "--map", "/b=actp://secret"]
    answer = server.connect("test", *maps, token=token).initialized
    assert answer["_meta"]["actp/folders"] == {"actp://project": str(server.workspace)}


@pytest.mark.parametrize("source", ["/w/app", "/w/year=2030", "C:\\a=b"])
@pytest.mark.parametrize("target", ["actp://app/k=v", "actp://app/k=/v", "/srv/k=v", "D:\\k=v"])
def test_either_side_of_a_map_may_hold_an_equals_sign(source, target):
    assert parse_map(f"{source}={target}") == (source, target)


def test_setup_prints_commands_that_work(server):
    server.client_actp("remote", "add", "ws", server.url, "--token-stdin", input=server.token)
    flags = ["test@ws", "--map", "my app=actp://project"]
    local = os.path.join(server.client_env["HOME"], "my app")
    printed = {
        client: server.client_actp("setup", client, *flags, check=True).stdout
        for client in ("zed", "jetbrains", "acpx", "toad", "json")
    }
    entry = json.loads(printed["json"])
    assert os.path.isabs(entry["command"])
    assert json.loads(printed["jetbrains"]) == {"agent_servers": {"test@ws": entry}}
    assert json.loads(printed["zed"]) == {"agent_servers": {"test@ws": entry | {"type": "custom"}}}
    for argv in ([entry["command"], *entry["args"]], shlex.split(shlex.split(printed["toad"])[2])):
        editor = server.client(argv, entry["env"])
        editor.initialize()
        assert editor.ask_json(editor.new_session(cwd=local), "cwd") == str(server.workspace)

    os.mkdir(local)
    (server.folder("laptop/.acpx") / "config.json").write_text(printed["acpx"])
    acpx = [need("acpx"), "--format", "json", "--cwd", local, "test@ws", "exec", "echo hi"]
    client = server.client(acpx)
    assert (client.wait(), client.text()) == (0, "hi"), client.stderr


def test_setup_refuses_what_cannot_work(server):
    for args, cause in (
        (["test"], "claude@workstation"),
        (["test@http://example.com"], "clear text"),
        ([f"test@{server.url}", "--map", "/w"], "write it like"),
        ([f"test@{server.url}", "--offer-env", "KEY=secret"], "a variable's name"),
        ([f"test@{server.url}", "--token-env", server.token], "a variable's name"),
    ):
        done = server.client_actp("setup", "zed", *args)
        assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)
        assert "secret" not in done.stderr and server.token not in done.stderr
    done = server.client_actp("setup", "zed", f"test@{server.url}", check=True)
    assert "ACTP_TOKEN" in done.stderr
    assert server.token not in done.stdout


@pytest.mark.parametrize("name", ["actp_token", "WORK-TOKEN"])
def test_a_variable_that_is_set_may_have_any_name(server, name):
    env = server.client_env | {name: server.token}
    assert "test" in run_actp("agents", server.url, "--token-env", name, env=env, check=True).stdout
