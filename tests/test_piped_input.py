"""`-p TEXT` with something on stdin."""

import os
import socket
import subprocess

import pytest
from support import Server, agent_entry
from support.terminal import Terminal

from actp.client.piped_input import MAX_INPUT_BYTES


@pytest.fixture(scope="module")
def server():
    shared = Server(agents=[agent_entry(spare=False)]).start()  # so that its logs are in order
    yield shared
    shared.close()


def start(server, stdin, text="echo text"):
    return Terminal(server, f"test@{server.url}", "-p", text, stdin=stdin)


def last_prompt(server):
    [block] = server.agent_received("session/prompt")[-1]["params"]["prompt"]
    return block["text"]


@pytest.mark.parametrize(
    "data, sent",
    [
        (b"+new\n", "echo text\n\n+new\n"),
        (b"", "echo text"),
        (b"-caf\xe9\n+caf\xc3\xa9\n", "echo text\n\n-caf\\xe9\n+café\n"),
        ("+new".encode("utf-16"), "echo text\n\n+new"),
    ],
)
def test_a_pipe_follows_the_text(server, data, sent):
    with start(server, subprocess.PIPE) as terminal:
        terminal.process.communicate(data)
        assert terminal.wait() == 0
    assert last_prompt(server) == sent


def test_a_file_a_socket_and_the_null_device(server, tmp_path):
    (tmp_path / "diff").write_text("from a file")
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    with (
        ours,
        theirs,
        open(tmp_path / "diff") as file,
        open(os.devnull) as null,
        open(os.devnull, "w") as unreadable,
    ):
        ours.sendall(b"from a socket")
        ours.shutdown(socket.SHUT_WR)
        cases = {file: "\n\nfrom a file", theirs: "\n\nfrom a socket", null: "", unreadable: ""}
        for stdin, added in cases.items():
            with start(server, stdin) as terminal:
                assert terminal.wait() == 0 and "stdin" not in terminal.screen
            assert last_prompt(server) == "echo text" + added


def test_silent_slow_and_late_pipes(server):
    with (
        start(server, subprocess.PIPE, "echo silent") as silent,
        start(server, subprocess.PIPE, "echo slow") as slow,
        start(server, subprocess.PIPE, "echo begun\ngate late") as late,
    ):
        os.write(slow.process.stdin.fileno(), b"echo one\n")
        silent.expect("nothing came on stdin")
        assert silent.wait() == 0

        slow.expect("waiting for the end of stdin")
        slow.process.communicate(b"echo two")
        assert slow.wait() == 0 and "two" in slow.screen

        late.expect("begun")
        os.write(late.process.stdin.fileno(), b"x" * (1 << 20))  # more than a pipe holds
        server.open_gate("late")
        assert late.wait() == 1 and "too late" in late.screen
        for each in (silent, late):
            each.process.stdin.close()


def test_past_the_limit_nothing_is_sent(server):
    before = len(server.agent_received("session/prompt"))
    with start(server, subprocess.PIPE) as terminal:
        terminal.process.communicate(b"x" * (MAX_INPUT_BYTES + 1))
        assert terminal.wait() == 1 and "more than 16 MiB" in terminal.screen
    assert len(server.agent_received("session/prompt")) == before
