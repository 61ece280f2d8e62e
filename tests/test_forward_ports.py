"""`actp forward` and `--forward ports`, against listeners that each test or its agent starts."""

import json
import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import ACTP, Client, agent_entry, need, wait_until
from support.ports import announced, forward, is_free, page_at, start_dev_server, unused_port
from support.waiting import PATIENCE_SECONDS

DATA = random.Random(1).randbytes(3 << 20)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(PATIENCE_SECONDS)
        yield listening


def port_of(listener):
    return listener.getsockname()[1]


def connect(local, listener):
    """Both ends of a connection through the forwarded port."""
    near = socket.create_connection(("127.0.0.1", local), PATIENCE_SECONDS)
    far = listener.accept()[0]
    far.settimeout(PATIENCE_SECONDS)
    return near, far


def read_all(connection):
    with connection.makefile("rb") as file:
        return file.read()


def send_and_close(connection):
    with connection:
        connection.sendall(DATA)


def shell(client, session, command):
    done = client.ask_json(session, f"shell {command}")
    assert done["code"] == 0, done
    return done["output"].strip()


def guest(server, name, **fields):
    need("bwrap"), need("slirp4netns")
    return server.create_token(name, workspaces=["project"], sandbox=None, **fields)


def test_everything_arrives_before_a_close_or_a_half_close(server, listener):
    _, local = forward(server, port_of(listener))
    with ThreadPoolExecutor() as pool:
        for swapped in (False, True):
            first, second = connect(local, listener)[:: -1 if swapped else 1]
            request = pool.submit(read_all, second)
            first.sendall(DATA)
            first.shutdown(socket.SHUT_WR)
            assert request.result() == DATA
            pool.submit(send_and_close, second)
            assert read_all(first) == DATA
            first.close()


def test_a_connection_survives_a_cut_and_the_port_survives_a_crash(server, listener):
    proxy = server.proxy()
    command, local = forward(server, port_of(listener), via=proxy)
    near, far = connect(local, listener)
    with near, far:
        near.sendall(b"a")
        assert far.recv(1) == b"a"
        proxy.cut_and_wait()
        near.sendall(b"b")
        assert far.recv(1) == b"b"
        server.kill()
        server.start()
        with pytest.raises(ConnectionResetError):  # and no clean end, which would pass for success
            near.recv(1)
    near, far = connect(local, listener)
    with near, far:
        far.sendall(b"c")
        assert near.recv(1) == b"c"
    command.process.send_signal(signal.SIGINT)
    assert command.wait() == 0
    assert is_free(local)


@pytest.mark.full
@needs_linux
def test_a_connection_over_ssh_outlives_ssh(make_host, laptop, listener):
    """The host's sshd forbids its own forwarding."""
    laptop.knows(make_host(network=True).preinstall()).up()
    local = unused_port()
    argv = [*ACTP, "forward", "devbox", f"{local}:{port_of(listener)}"]
    command = Client(argv, laptop.env, "/")
    try:
        wait_until(lambda: command.lines, "the forwarded port")
        near, far = connect(local, listener)
        with near, far:
            near.sendall(b"a")
            assert far.recv(1) == b"a"
            laptop.kill_ssh()
            far.sendall(b"b")
            assert near.recv(1) == b"b"
    finally:
        command.kill()


def test_a_taken_port_is_left_alone_and_one_machine_never_loops(server, listener):
    taken = port_of(listener)
    idle = unused_port()
    command, instead, beside = forward(server, taken, idle)
    assert f"port {taken} is not free here, so {instead} takes its place" in wait_until(
        lambda: command.stderr
    )
    assert beside != idle and is_free(idle)
    bound = psutil.Process(command.process.pid).net_connections()
    assert {c.laddr.ip for c in bound if c.status == "LISTEN"} <= {"127.0.0.1", "::1"}

    assert page_at(beside) is None
    wait_until(lambda: f"nothing accepts connections on port {idle}" in command.stderr)
    for ports, words in [
        (f"{taken}:{idle}", f"cannot listen on port {taken}"),
        (f"{idle}:{idle}", "would lead to itself"),
        ("70000", "is not [LOCAL:]REMOTE"),
        ("db:5432", "is not [LOCAL:]REMOTE"),
    ]:
        done = server.client_actp("forward", server.url, ports)
        assert done.returncode == 1 and words in done.stderr


def test_a_token_can_be_forbidden_each_kind(server):
    made = server.actp("token", "create", "--name", "bot", "--forbid", "ports,login", check=True)
    token = made.stdout.strip()
    done = server.client_actp("forward", server.url, 3000, token=token)
    assert done.returncode == 1 and "token bot may not use ports" in done.stderr
    client = server.connect("test", "--forward", "ports", token=token)
    wait_until(lambda: "token bot may not use ports" in client.stderr)
    assert "not one of" in server.actp("token", "create", "--name", "b", "--forbid", "x").stderr


def test_a_token_that_refuses_everything_reaches_no_port_and_no_login(server):
    token = server.create_token("reader", permissions="auto_deny", sandbox=False)
    done = server.client_actp("forward", server.url, unused_port(), token=token)
    assert done.returncode == 1 and "token reader may not use ports" in done.stderr
    done = server.client_actp("login", f"test@{server.url}", token=token)
    assert done.returncode == 1 and "token reader may not use login" in done.stderr


def test_the_flag_is_checked_and_saved(server):
    address = f"test@{server.url}"
    done = server.client_actp("setup", "json", address, "--forward", "ssh-agent,ports", check=True)
    assert json.loads(done.stdout)["args"][-2:] == ["--forward", "ports,ssh-agent"]
    done = server.client_actp(address, "--forward", "3000", "-p", "echo hi")
    assert done.returncode == 1 and "use `actp forward`" in done.stderr


def test_only_lasting_listeners_of_the_session_are_offered(server, listener):
    client = server.connect("test", "--forward", "ports")
    plain = server.connect()
    session = client.new_session()
    plain.load(session)
    brief, port = unused_port(), unused_port()
    client.ask(session, f"echo See http://localhost:{port_of(listener)}")
    os.kill(int(shell(client, session, start_dev_server(server, brief, "brief"))), signal.SIGKILL)
    shell(client, session, start_dev_server(server, 0, "picked"))
    shell(client, session, start_dev_server(server, port, host="::1"))

    local = announced(client, port)
    assert local != port  # since both ends are one machine
    assert page_at(local) == page_at(local, "::1") == "site"
    assert str(client.updates()).count(" is at http") == 1
    assert " is at http" not in str(plain.updates())
    client.close()
    assert is_free(local)


@pytest.mark.full
def test_an_offered_port_outlives_restarts_and_not_its_listener(server):
    client = server.connect("test", "--forward", "ports")
    session = client.new_session()
    port = unused_port()
    pid = int(shell(client, session, start_dev_server(server, port)))
    local = announced(client, port)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_free(port))
    pid = int(shell(client, session, start_dev_server(server, port, "again")))
    assert page_at(local) == "again"
    server.kill()
    server.start()
    wait_until(lambda: page_at(local) == "again")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_free(local), timeout=2 * PATIENCE_SECONDS)
    assert str(client.updates()).count(" is at http") == 1


@pytest.mark.full
def test_a_stalled_connection_holds_up_no_prompt(server):
    client = server.connect("test", "--forward", "ports")
    session = client.new_session()
    port = unused_port()
    deaf = f"import socket, time; s = socket.create_server(('127.0.0.1', {port})); time.sleep(99)"
    shell(client, session, f'{sys.executable} -c "{deaf}" >/dev/null 2>&1 &')
    with socket.create_connection(("127.0.0.1", announced(client, port)), timeout=1) as stalled:
        with pytest.raises(TimeoutError):  # the bridge and the server hold only so much
            for _ in range(30):
                stalled.sendall(DATA)
        assert client.ask(session, "echo passes") == "passes"


@needs_linux
@pytest.mark.parametrize("network", ["outbound", pytest.param("host", marks=pytest.mark.full)])
def test_a_sandboxed_token_reaches_only_its_own_ports(make_server, listener, network):
    server = make_server(agents=[agent_entry(sandbox_network=network)])
    token = guest(server, "guest")
    port = unused_port()
    client = server.connect(token=token)
    shell(client, client.new_session(), start_dev_server(server, port, "inside"))

    command, own, hosts = forward(server, port, port_of(listener), token=token)
    assert page_at(own) == "inside"
    assert page_at(hosts) is None
    wait_until(lambda: "in your sandboxes on workstation" in command.stderr)
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()
    _, others = forward(server, port, token=guest(server, "other"))
    assert page_at(others) is None


@pytest.mark.full
@needs_linux
@pytest.mark.parametrize("sandboxed", [False, True])
def test_chromium_loads_the_agents_page_with_its_websocket(server, sandboxed):
    from support.browser import chromium, expect

    token = guest(server, "guest") if sandboxed else server.token
    client = server.connect("test", "--forward", "ports", token=token)
    port = unused_port()
    shell(client, client.new_session(), start_dev_server(server, port))
    local = announced(client, port)
    assert (local == port) == sandboxed
    with chromium() as browser:
        page = browser.page()
        page.goto(f"http://127.0.0.1:{local}/")
        expect(page.get_by_role("heading")).to_have_text("site")
        expect(page.get_by_role("status")).to_have_text("heard ping")


@pytest.mark.full
def test_attach_shows_the_url(server):
    client = server.connect()
    session = client.new_session()
    port = unused_port()
    shell(client, session, start_dev_server(server, port))
    argv = [*ACTP, "attach", f"test@{server.url}", session, "--forward", "ports"]
    attached = server.client(argv, {"ACTP_TOKEN": server.token}, terminal=True)
    wait_until(lambda: " is at http://localhost:" in attached.stderr + str(attached.lines))
