"""`ssh://` remotes, against a real sshd. The host has this actp already; test_up.py installs it."""

import asyncio
import os
import re
import stat
import threading
from subprocess import PIPE, Popen
from types import SimpleNamespace

import psutil
import pytest
from support import ACTP, wait_until
from support.sshd import ENDLESS, PASSWORD, assert_streams_whole
from support.terminal import Terminal

import actp
from actp.config.ssh_url import SshAddress, parse_ssh_url
from actp.errors import LoginNeeded
from actp.net import ssh_login

BY_PASSWORD = "PasswordAuthentication yes\nPubkeyAuthentication no"


def at_terminal(laptop, *args):
    return Terminal(SimpleNamespace(client_env=laptop.env, token=""), *args)


def with_askpass(laptop, answer):
    """Has ssh ask a program for passwords. Returns a function that counts its questions."""
    log = laptop.home / "asked"
    log.touch()
    program = laptop.add_program("askpass", f"echo >> {log}; echo '{answer}'")
    laptop.env |= {"SSH_ASKPASS": program, "SSH_ASKPASS_REQUIRE": "force"}
    return lambda: len(log.read_text())


@pytest.mark.parametrize(
    "address",
    [
        SshAddress("Dev-Box.example"),
        SshAddress("fe80::1%eth0", "me@corp", 2222, "/srv/my actp#1"),
        SshAddress("::1"),
    ],
)
def test_an_address_comes_back_from_its_url(address):
    assert parse_ssh_url(address.url) == address


@pytest.mark.parametrize(
    "url", ["ssh://-oProxyCommand=x", "ssh://a$(b)@c", "ssh://me:secret@c", "ssh://", "ssh://a:b"]
)
def test_what_ssh_could_misread_is_refused(url):
    with pytest.raises(ValueError, match=r"HOST|password"):
        parse_ssh_url(url)


def test_a_detached_server_with_no_port_is_private(make_server):
    server = make_server(start=False, listen="off")
    try:
        assert "is running at unix:" in server.actp("serve", "--detach", check=True).stdout
        assert "already running" in server.actp("serve", "--detach", check=True).stdout
        pid = server.info()["pid"]
        assert os.getsid(pid) == pid
        assert psutil.Process(pid).net_connections("inet") == []
        assert stat.S_IMODE((server.home / "state/server.sock").stat().st_mode) == 0o600
        assert "has no port" in server.actp("pair").stderr
    finally:
        server.actp("stop", check=True)


def test_a_detached_server_that_cannot_start_says_why(server, make_server):
    second = make_server(start=False, listen=f"127.0.0.1:{server.port}")
    assert "did not start: cannot listen on" in second.actp("serve", "--detach").stderr


def test_a_turn_survives_ssh_being_killed_twenty_times(make_host, laptop):
    """The host forbids forwarding, as all of these do, and its fish prints as it starts."""
    host = make_host(shell="fish").preinstall()
    laptop.knows(host).up()
    client = laptop.connect()
    session = client.new_session()
    turn = client.prompt(session, ENDLESS)
    client.wait_for_text("1 ")
    for kills in range(1, 21):
        (laptop.kill_ssh if kills % 2 else host.cut_connections)()
        wait_until(lambda kills=kills: client.stderr.count("reconnected") >= kills, "a redial")
    assert_streams_whole(client, session, turn)


def test_one_password_serves_three_bridges(make_host, laptop):
    host = make_host(sshd=BY_PASSWORD).preinstall()
    with at_terminal(laptop.knows(host), "up", "devbox") as terminal:
        terminal.expect("password:")
        terminal.type(PASSWORD + "\n")
        terminal.expect("devbox is ready")
        assert terminal.wait() == 0
    clients = [laptop.bridge() for _ in range(3)]
    for client in clients:
        client.initialize()
        assert client.ask(client.new_session(), "echo hi") == "hi"
    assert host.logged("Accepted password") == 1


@pytest.mark.full
def test_three_bridges_that_start_together_ask_once(make_host, laptop):
    host = make_host(sshd=BY_PASSWORD).preinstall()
    asked = with_askpass(laptop.knows(host), PASSWORD)
    laptop.up()
    laptop.kill_ssh()
    clients = [laptop.bridge() for _ in range(3)]
    for client in clients:
        client.initialize()
    assert asked() == 2


@pytest.mark.full
def test_after_a_refused_login_bridges_wait_for_the_user(make_host, laptop):
    host = make_host(sshd=BY_PASSWORD).preinstall()
    asked = with_askpass(laptop.knows(host), PASSWORD)
    laptop.up()
    clients = [laptop.bridge() for _ in range(3)]
    turns = []
    for client in clients:
        client.initialize(clientInfo={"name": "zed", "version": "1"})
        turns.append(client.prompt(client.new_session(), "permission"))
        client.wait_for_update("tool_call")
    with_askpass(laptop, "wrong")
    laptop.kill_ssh()
    for client in clients:  # an editor is told after some seconds, and so after many redials
        client.wait_for_text("`actp up devbox`")
        assert client.text().count("Permission denied") == 1
    assert asked() == 2
    assert host.logged("Failed password") == 1

    with_askpass(laptop, PASSWORD)
    laptop.up()
    for client, turn in zip(clients, turns, strict=True):
        client.choose(client.question())
        assert "permission: " in turn.text()
    assert asked() == 3


@pytest.mark.full
def test_a_question_that_nobody_answers_is_not_asked_again(make_host, laptop, monkeypatch):
    asked = with_askpass(laptop.knows(make_host(sshd=BY_PASSWORD)), PASSWORD)
    # This one ends only when its ssh has.
    laptop.add_program("askpass", f"echo >> {laptop.home}/asked; tail --pid=$PPID -f /dev/null")
    for name in ("PATH", "ACTP_HOME", "SSH_ASKPASS", "SSH_ASKPASS_REQUIRE"):
        monkeypatch.setenv(name, laptop.env[name])
    monkeypatch.setattr(ssh_login, "ATTENDED_LOGIN_SECONDS", 5)
    for _ in range(2):
        with pytest.raises(LoginNeeded, match="was not answered"):
            ssh_login.Login(SshAddress("devbox")).command("true")
    assert asked() == 1


@pytest.mark.full
def test_an_editor_gets_sshs_own_error_and_no_question(make_host, laptop):
    host = make_host(sshd=BY_PASSWORD).preinstall()
    with_askpass(laptop.knows(host), PASSWORD)
    laptop.up()
    laptop.kill_ssh()
    del laptop.env["SSH_ASKPASS"]
    error = laptop.bridge().start("initialize", protocolVersion=1).error()["message"]
    assert "Permission denied (password)" in error and "`actp up devbox`" in error
    assert host.logged("Failed password") == 0

    host.close()
    assert "Connection refused" in laptop.actp("agents", "devbox").stderr


@pytest.mark.full
def test_through_a_jump_host(make_host, laptop):
    jump = make_host(sshd="DisableForwarding no", network=True)
    host = make_host().preinstall()
    laptop.knows(jump, "gate").knows(host, "devbox", "ProxyJump gate").up()
    client = laptop.connect()
    turn = client.prompt(client.new_session(), "permission")
    question = client.question()
    jump.cut_connections()
    client.choose(question)
    assert "permission: " in turn.text()
    assert jump.logged("Accepted publickey") == 2


@pytest.mark.full
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "tcsh"])
def test_settings_for_a_shell_on_the_host_do_not_get_in_the_way(make_host, laptop, server, shell):
    busy = [f"LocalForward 127.0.0.1:{server.port} localhost:1", "ExitOnForwardFailure yes"]
    host = make_host(shell=shell).preinstall()
    laptop.knows(host, "devbox", "RemoteCommand tmux attach", "RequestTTY force", *busy)
    assert "`RemoteCommand tmux attach`" in laptop.up().stderr
    assert laptop.actp("demo@devbox", "-p", "echo it's a \\n!").stdout == "it's a \\n!"
    with at_terminal(
        laptop, "on", "devbox", "token", "create", "--name", "it's \\ $me!"
    ) as terminal:
        terminal.expect("Created token it's \\ $me!.")


@pytest.mark.full
def test_the_users_own_shared_connection_is_used(make_host, laptop):
    host = make_host().preinstall()
    laptop.knows(host, "devbox", f"ControlPath {laptop.home}/own")
    psutil.Popen([laptop.home / "bin/ssh", "-fMN", "devbox"]).wait()
    laptop.up()
    assert laptop.actp("demo@devbox", "-p", "echo hi").stdout == "hi"
    assert host.logged("Accepted publickey") == 1


@pytest.mark.full
def test_more_windows_than_one_connection_may_carry(make_host, laptop):
    laptop.knows(make_host(sshd="MaxSessions 2").preinstall()).up()
    for client in [laptop.connect() for _ in range(4)]:
        assert client.ask(client.new_session(), "echo hi") == "hi"


@pytest.mark.full
def test_after_a_reboot_the_next_connections_start_one_server(make_host, laptop):
    host = make_host().preinstall()
    laptop.knows(host).up()
    laptop.actp("demo@devbox", "-p", "echo before", check=True)
    host.power_off()
    host.boot()
    for client in [laptop.bridge() for _ in range(3)]:
        client.initialize()
    assert len(host.servers()) == 1
    assert "echo before" in laptop.actp("demo@devbox", "--continue", "-p", "recall").stdout


@pytest.mark.full
def test_every_command_works_over_ssh(make_host, laptop, monkeypatch):
    host = make_host().preinstall()
    laptop.knows(host).up()
    client = laptop.connect()
    session = client.new_session()
    client.ask(session, "echo remember me")
    assert session[:8] in laptop.actp("sessions", "devbox").stdout
    assert "demo@devbox" in laptop.actp("agents", "devbox").stdout
    assert "remote devbox: ok ssh://devbox" in laptop.actp("doctor").stdout
    with at_terminal(laptop, "attach", "demo@devbox", session) as terminal:
        terminal.expect("remember me")

    assert laptop.actp("on", "devbox", "status").stdout.startswith("actp ")
    token = laptop.actp("on", "devbox", "token", "create", "--name", "phone").stdout
    assert re.fullmatch(r"actp_\w+\n", token)
    refused = laptop.actp("on", "devbox", "token", "revoke", "nobody")
    assert refused.returncode == 1 and refused.stderr.startswith("actp: there is no token")

    settings = host.home / ".actp/actp.yaml"
    settings.write_text(settings.read_text().replace("listen: off", "listen: 127.0.0.1:7860"))
    [before] = host.servers()
    laptop.actp("on", "devbox", "restart", check=True)
    assert client.ask(session, "echo again") == "again"
    assert host.servers() == [before]
    assert "/chat#pair=" in laptop.actp("on", "devbox", "pair", "--token", "phone").stdout

    async def initialize():
        async with actp.connect("demo@devbox") as transport:
            params = {"protocolVersion": 1}
            await transport.send(
                {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
            )
            return await transport.receive()

    for name in ("PATH", "ACTP_HOME"):
        monkeypatch.setenv(name, laptop.env[name])
    assert asyncio.run(initialize())["result"]["protocolVersion"] == 1
    wait_until(lambda: "actp-ssh" not in [each.name for each in threading.enumerate()], "ssh's end")


@pytest.mark.full
def test_a_command_on_the_host_is_piped_as_it_runs(make_host, laptop):
    host = make_host().preinstall()
    host.add_program("claude-agent-acp", 'echo "Paste the code:"; read code; echo "got $code" >&2')
    laptop.knows(host).up()
    argv = [*ACTP, "on", "devbox", "runtimes", "login", "claude-code"]
    with Popen(argv, env=laptop.env, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as login:
        assert login.stdout.readline() == "Paste the code:\n"
        assert login.communicate("1234\n") == ("", "got 1234\n")
    assert login.returncode == 0


@pytest.mark.full
def test_a_login_that_reaches_another_machine_names_it(make_host, laptop):
    laptop.knows(make_host().preinstall()).up()
    laptop.kill_ssh()
    (laptop.home / "ssh_config").unlink()
    laptop.knows(make_host(mounts=["--unshare-uts", "--hostname", "login2"]))
    assert "not installed in /home/dev/.actp on login2" in laptop.actp("agents", "devbox").stderr
