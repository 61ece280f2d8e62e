"""Changing settings and remotes as people wrote them."""

import re

import pytest
from ruamel.yaml import YAML

from actp.config import changes, editing
from actp.config.names import workspace_name
from actp.config.remote_store import add_remote, edit_remote, load_remotes, remove_remote
from actp.config.saved_remote import SavedRemote
from actp.config.schema import Settings, Tunnel
from actp.config.settings import load_settings
from actp.config.setup import write_server_settings
from actp.errors import ActpError

BLOCK = """\
# top
server:
    listen: '127.0.0.1:7860'   # beside listen
    workspaces:
    # above a
    - name: a
      path: /a
    # above b
    - {name: b, path: /b}

    # above agents
    agents:   # beside agents
    # above tunnel
    tunnel:
        mode: off # beside mode
# bottom
"""
LAYOUTS = {
    "block": BLOCK,
    "windows": "\ufeff" + BLOCK.replace("\n", "\r\n"),
    "empty list": BLOCK.replace("agents: ", "agents: []"),
    "no tunnel": BLOCK.partition("    tunnel:")[0].rstrip(),
    "empty tunnel": BLOCK.replace("mode: off ", ""),
    "flow": "# top\nserver:\n  tunnel: {mode: off}  # beside\n"
    "  workspaces: [{name: a, path: /a}, {name: b, path: /b}]\n",
    "anchor": "# top\nserver:\n  workspaces: &all\n    - {name: a, path: /a}\n"
    "    - {name: b, path: /b}\n",
    "ampersand": BLOCK.replace("# top", "# top, R&D\u2028"),
    "flow on many lines": "server: {  # one\n  workspaces: [\n    {name: a, path: /a},  # two\n"
    "    # three\n    {name: b, path: /b},  # four\n  ],\n  agents: [  # five\n  ],\n}",
    "json": '{"server": {"workspaces": [{"name":"b", "path":"/b"}, {"name":"a", "path":"/a"}]}}',
    "merge": "server:\n  <<:  # one\n    workspaces:\n    - name: a\n      path: /a\n"
    "    # two\n    - {name: b, path: /b}\n  tunnel: ~  # three\n",
    "alias": "server:\n  workspaces:\n  - &a {name: a, path: /b}\n  # one\n  - <<: *a  # two\n"
    "    name: b\n  agents: &none []  # three\n  tokens: *none\n",
    "markers": "---\n# top\nserver:\n  workspaces:\n  -\n    name: a\n    path: /a\n"
    "  - name: b\n    path: >-\n      /b\n\n  # below\n...\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_changes_keep_every_comment(tmp_path, layout):
    file, folder = tmp_path / "actp.yaml", tmp_path / "odd: #name"
    folder.mkdir()
    file.write_bytes(LAYOUTS[layout].encode())
    path = str(file)
    changes.add_workspace(path, str(folder))
    changes.remove_workspace(path, "a")
    for preset in ("claude-code", "demo", "demo"):
        changes.add_agent(path, preset)
    changes.remove_agent(path, "demo")
    changes.set_address(path, "[::]:9", Tunnel(mode="named", token_env="T"))
    server = load_settings(path).server
    assert [(w.name, w.path) for w in server.workspaces] == [("b", "/b"), ("odd-name", str(folder))]
    assert [agent.id for agent in server.agents] == ["claude", "demo-2"]
    assert (server.listen, server.tunnel) == ("[::]:9", Tunnel(mode="named", token_env="T"))
    assert re.findall(r"# [a-z ]+", file.read_text()) == re.findall(r"# [a-z ]+", LAYOUTS[layout])
    assert len(set(re.findall(rb"\r?\n", file.read_bytes()))) <= 1
    assert file.read_text().count("\ufeff") == LAYOUTS[layout].count("\ufeff")


def test_a_removed_entrys_comments_stay_and_do_not_head_the_next():
    entry = "  - name: a  # beside\n    # inside\n    path: '/a #1'\n"
    after = editing.removed(f"all:\n  # above\n{entry}  - name: b\n", ["all"], 0)
    note = "  # (The entry a was here, and has been removed.)\n"
    assert after == f"all:\n  # above\n  # beside\n  # inside\n{note}\n  - name: b\n"
    assert editing.removed("all:\n- a\n- b\n", ["all"], 0) == "all:\n- b\n"


@pytest.mark.parametrize(
    ("folder", "name"),
    [("Проект", "проект"), ("cafe\u0301 N", "café-n"), ("हिंदी", "हिंदी"), ("$ !", "workspace")],
)
def test_a_workspace_is_named_in_its_folders_own_script(folder, name):
    assert workspace_name(f"/code/{folder}") == name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_entries_go_together_as_they_would_one_by_one(layout):
    text, keys = LAYOUTS[layout].removeprefix("\ufeff"), ["server", "workspaces"]
    text = editing.appended(text, keys, {"name": "c", "path": "/c"})
    for doomed in ([0, 1], [0, 2], [1, 2], [0, 1, 2]):
        expected = text
        for index in reversed(doomed):
            expected = editing.removed(expected, keys, index)
        assert editing.removed(text, keys, *doomed) == expected


@pytest.mark.parametrize("text", ["", "# mine", "---\n", "{}\n", "tokens:", "tokens: []  # mine"])
def test_the_first_entry_of_a_file(text):
    after = editing.appended(text, ["tokens"], {"name": "null", "agents": ["*"]})
    assert YAML().load(after) == {"tokens": [{"name": "null", "agents": ["*"]}]}
    assert ("# mine" in after) == ("# mine" in text)


def test_a_first_server_section_follows_the_files_line_ends(tmp_path):
    (file := tmp_path / "actp.yaml").write_text("\ufeff# mine\r\nremotes: []")
    write_server_settings(str(file), folders=[str(tmp_path)], presets=["demo"], listen=":1")
    assert set(re.findall(rb"\r?\n", file.read_bytes())) == {b"\r\n"}
    assert file.read_text().startswith("\ufeff# mine")


def test_the_remotes_file_keeps_its_byte_order_mark(tmp_path):
    (file := tmp_path / "remotes.yaml").write_text("\ufeffremotes:\n")
    settings = Settings(remotes_file=str(file))
    for name in ("one", "two"):
        add_remote(settings, SavedRemote(name=name, url="https://old.example"))
    edit_remote(settings, SavedRemote(name="two", url="https://new.example"))
    remove_remote(settings, "one")
    assert file.read_text() == "\ufeffremotes:\n  - name: two\n    url: https://new.example\n"


def test_a_key_is_removed_alone_or_not_at_all():
    text = "- token_env: A\n  # the URL\n  url: u\n- url: v\n  token_env: B\n# end\n"
    for index in (0, 1):
        text = editing.assigned(text, [index, "token_env"], None)
    assert text == "- \n  # the URL\n  url: u\n- url: v\n# end\n"
    with pytest.raises(ActpError, match="by hand"):
        editing.assigned("a: {<<: {b: 1}, b: 2}", ["a", "b"], None)


def test_a_change_that_would_break_the_settings_changes_nothing(tmp_path):
    file = tmp_path / "actp.yaml"
    text = BLOCK + "    tokens:\n    - {name: t, hash: 'sha256:0', workspaces: [a]}\n"
    file.write_text(text)
    with pytest.raises(ActpError, match="token t: there is no workspace 'a'"):
        changes.remove_workspace(str(file), "a")
    with pytest.raises(ActpError, match="needs token_env"):
        changes.set_address(str(file), "", Tunnel(mode="named"))
    with pytest.raises(ActpError, match="is not a folder"):
        changes.add_workspace(str(file), str(file))
    assert file.read_text() == text


def test_an_edited_remote_keeps_its_token_unless_given_another():
    settings = load_settings()
    add_remote(settings, SavedRemote(name="one", url="https://one.example", token_env="ONE"))
    add_remote(settings, SavedRemote(name="two", url="https://two.example"), "first")
    edit_remote(settings, SavedRemote(name="two", url="http://new.example", insecure=True))
    edit_remote(settings, SavedRemote(name="one", url="https://one.example"), "second")
    with pytest.raises(ActpError, match="clear text"):
        edit_remote(settings, SavedRemote(name="one", url="http://one.example"), "third")
    assert [(r.url, r.insecure, r.token()) for r in load_remotes(settings).values()] == [
        ("https://one.example", False, "second"),
        ("http://new.example", True, "first"),
    ]
