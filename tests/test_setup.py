"""`actp setup --write`, and the set-up for Neovim."""

import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import clean_environment, need, run_actp

from actp.config import jsonc

ADDRESS = "claude@127.0.0.1:1"
NAME = "claude@127.0.0.1"
ENTRY = {"servers": {"a": {"args": ["x"]}}}
MINE = """\
// Café settings
{
\t"theme": "One // Dark", /* "agent_servers": {} */
\t"agent_servers": {
\t\t"other": {"command": "x",}, // keep
\t},
}
"""


@pytest.fixture
def setup(tmp_path):
    def run(client, *flags, **env):
        env = clean_environment(tmp_path, **env)
        return run_actp("setup", client, ADDRESS, "--token-env", "T", *flags, env=env)

    return run


@pytest.fixture
def zed_file(tmp_path):
    (tmp_path / ".config/zed").mkdir(parents=True)
    return tmp_path / ".config/zed/settings.json"


def only_added(before, after):
    remaining = iter(after)
    return all(item in remaining for item in before)


@pytest.mark.parametrize(
    ("client", "file"),
    [
        ("zed", ".config/zed/settings.json"),
        ("jetbrains", ".jetbrains/acp.json"),
        ("acpx", ".acpx/config.json"),
    ],
)
def test_it_writes_what_it_would_print(setup, tmp_path, client, file):
    printed = setup(client).stdout
    assert not (tmp_path / file).exists()
    done = setup(client, "--write")
    assert (done.returncode, done.stdout) == (0, "") and file in done.stderr
    assert (tmp_path / file).read_text() == printed


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_linked_file_only_gains_lines(setup, zed_file, tmp_path, bom, newline):
    real = tmp_path / "dotfiles.json"
    before = (bom + MINE.replace("\n", newline)).encode()
    real.write_bytes(before)
    real.chmod(0o664)
    zed_file.symlink_to(real)
    assert setup("zed", "--write").returncode == 0
    after = real.read_bytes()
    assert zed_file.is_symlink() and real.stat().st_mode & 0o777 == 0o664
    assert only_added(before.splitlines(True), after.splitlines(True))
    assert f'// keep{newline}\t\t"{NAME}": {{{newline}\t\t\t"type"'.encode() in after
    assert after.count(b"\n") == after.count(newline.encode())
    assert "already has" in setup("zed", "--write").stderr and real.read_bytes() == after


def test_writing_again_keeps_what_the_user_added_to_the_entry(setup, zed_file, tmp_path):
    entry = {"args": ["old"], "env": {"MINE": "1"}, "default_mode": "plan"}
    zed_file.write_text(json.dumps({"agent_servers": {NAME: entry}}))
    setup("zed", "--write", "--cwd", "actp://new", XDG_CONFIG_HOME=str(tmp_path / ".config"))
    entry = json.loads(zed_file.read_text())["agent_servers"][NAME]
    assert "actp://new" in entry["args"] and "old" not in entry["args"]
    assert (entry["env"]["MINE"], entry["default_mode"]) == ("1", "plan")


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b'{\n"a": 1\n"b": 2}', 0o644, "settings.json:3: a comma or } was expected"),
        (b'{"agent_servers": []}', 0o644, '"agent_servers" must hold an object'),
        (b"[]", 0o644, "the file must hold an object"),
        (b"{} /* open", 0o644, "more text"),
        (b"[" * 5000, 0o644, "nested too deeply"),
        ("{}".encode("utf-16"), 0o644, "not UTF-8"),
        (b"{}", 0o444, "read-only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_changed_safely_is_left(setup, zed_file, content, mode, cause):
    zed_file.write_bytes(content)
    zed_file.chmod(mode)
    done = setup("zed", "--write")
    assert done.returncode == 1 and cause in done.stderr
    assert zed_file.read_bytes() == content


def test_a_client_with_no_json_file_cannot_be_written(setup):
    done = setup("neovim", "--write")
    assert (done.returncode, done.stdout) == (1, "") and "Leave out --write" in done.stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("// only this", '// only this\n{\n  "a": [\n    1\n  ]\n}\n'),
        ('{\n "b": 2 // two\n}', '{\n "b": 2, // two\n "a": [\n  1\n ]\n}'),
        ('{"a": [0, // why\n"//"]}', '{"a": // why\n[\n  1\n]}'),
        ('{"a": 0, "a": null}', '{"a": 0, "a": [\n  1\n]}'),
    ],
)
def test_comments_stay_beside_their_values(before, after):
    assert jsonc.merged(before, {"a": [1]}) == after


BLANKS = st.sampled_from(["", " ", "\n", "\r\n\t", '/* }," */', "// ],\n", "/*\n*/"])
NAMES = st.sampled_from(["servers", "a", "args", "/*", 'é"\\'])
OBJECTS = st.recursive(st.builds(dict), lambda inner: st.dictionaries(NAMES, inner), max_leaves=8)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(OBJECTS, st.data())
def test_any_layout_gets_the_entry_and_keeps_the_rest(content, data):
    def spell(value):
        def blank():
            return data.draw(BLANKS)

        members = [
            f"{blank()}{json.dumps(name)}{blank()}:{blank()}{spell(item)}{blank()}"
            for name, item in value.items()
        ]
        trailing = "," if members and data.draw(st.booleans()) else ""
        return "{" + ",".join(members) + trailing + blank() + "}"

    before = spell(content)
    after = jsonc.merged(before, ENTRY)
    content.setdefault("servers", {}).setdefault("a", {})["args"] = ["x"]
    assert jsonc._parse(after).value == content
    for comment in ('/* }," */', "// ],"):
        assert after.count(comment) == before.count(comment)


# CodeCompanion is in no package registry. This prints the command that it would be given.
CODECOMPANION = """\
package.preload["codecompanion.adapters"] = function()
  return { extend = function(_, adapter) return adapter end }
end
package.preload["codecompanion"] = function()
  return { setup = function(options)
    local adapter = options.adapters.acp[options.interactions.chat.adapter]()
    io.write(table.concat(adapter.commands.default, "\\0"))
  end }
end
"""


def test_an_agent_that_the_server_lacks_is_refused(server, setup):
    done = server.client_actp("setup", "zed", f"tset@{server.url}", "--write")
    assert done.returncode == 1 and "no agent named tset" in done.stderr
    assert not (server.root / "laptop/.config").exists()
    unreachable = setup("zed", T="token")
    assert unreachable.returncode == 0 and "was not checked" in unreachable.stderr


def test_the_lua_for_neovim_holds_a_command_that_works(server):
    server.client_actp("remote", "add", "ws", server.url, "--token-stdin", input=server.token)
    local = Path(server.client_env["HOME"], 'a "b" \\1 é\n2 $key')
    flags = ["test@ws", "--map", f"{local}=actp://project"]
    lua = CODECOMPANION + server.client_actp("setup", "neovim", *flags, check=True).stdout
    printed = subprocess.check_output([need("luajit"), "-"], input=lua, text=True)
    editor = server.client(printed.split("\0"))
    editor.initialize()
    assert editor.ask_json(editor.new_session(cwd=str(local)), "cwd") == str(server.workspace)
