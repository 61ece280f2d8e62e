"""Tab in the real shells, and the list of commands."""

import os
import sys

import pytest
from support import need
from support.tmux import Tmux

from actp.cli import _completer, _group

SHELLS = {
    "bash": (["--norc"], "PS1='$ '; eval \"$(actp completion bash)\""),
    "zsh": (["-f"], "PS1='$ '; eval \"$(actp completion zsh)\""),
    "fish": (
        ["--no-config"],
        "function fish_prompt; echo '$ '; end; set fish_autosuggestion_enabled 0; "
        "actp completion fish | source",
    ),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(server, shell):
    server.client_actp("remote", "add", "ws", server.url, "--token-stdin", input=server.token)
    server.client_actp("test@ws", "--title", "parser", "-p", "echo a", check=True)
    (server.root / "notes.txt").touch()
    flags, setup = SHELLS[shell]
    path = os.path.dirname(sys.executable) + os.pathsep + server.client_env["PATH"]
    with Tmux([need(shell), *flags], server.client_env | {"PATH": path}, server.root) as terminal:
        terminal.enter(setup)
        terminal.see_last("$")
        for typed, completed in (
            ("rem\tdef\tw\t", "remote defaults ws"),
            ("test@\t--tit\t'a b' --file not\t", "test@ws --title 'a b' --file notes.txt"),
            ("sessions sh\tpar\t", "sessions show parser"),
        ):
            terminal.type(f"actp {typed}")
            terminal.see_last(f"$ actp {completed}")
            terminal.press("C-u")


def test_every_command_is_listed_and_completes_its_flags(capsys, monkeypatch):
    monkeypatch.delitem(_group._GROUPS, "Run a server")
    _group._print_usage()
    usage = capsys.readouterr().out
    assert usage.index("\n  attach ") < usage.index("\n  token ") < usage.index("\nMore:")
    assert "\n  serve " in usage.partition("\nMore:")[2]
    for name in _group.command_names():
        assert usage.count(f"\n  {name} ") == 1
        assert name in _completer.complete([], name[:2])
        assert "--help" in _completer.complete([name], "--")
    assert list(_completer.complete(["token", "create"], "--exp")) == ["--expires"]


def test_a_title_that_a_shell_would_interpret_is_not_offered(monkeypatch):
    monkeypatch.setattr(_completer, "_sessions", lambda: {"a;b": "", "a$(b)": "", "ab": "\x1bx"})
    assert _completer.complete(["sessions", "show"], "a") == {"ab": "x"}
