"""`--forward ssh-agent`, with agents, keys and an sshd of each test's own."""

import json
import subprocess
import sys

import pytest
from support import agent_entry, need, wait_until
from support.sshd import Host, keygen

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sshd needs namespaces")
FLAG = "--forward", "ssh-agent"


@pytest.fixture
def ssh_agent():
    """`ssh_agent(folder, "name")` starts one with a key of that name, and gives its variables."""
    started = []

    def start(folder, *names):
        env = {"SSH_AUTH_SOCK": str(folder / "agent")}
        argv = [need("ssh-agent"), "-D", "-a", env["SSH_AUTH_SOCK"]]
        started.append(subprocess.Popen(argv, env={}, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        for name in names:
            keygen(folder / name)
            add = [need("ssh-add"), "-q", folder / name]
            subprocess.run(add, env=env, check=True)
            (folder / name).unlink()  # only the agent has it now
        return env

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def shell(client, session, command):
    """In a shared session, the text of the others' turns may come first."""
    said = client.ask(session, f"shell {command}")
    return json.loads(said[said.rindex('{"code"') :])


def keys(client, session):
    listed = shell(client, session, "ssh-add -L")
    return listed["output"] if listed["code"] == 0 else None


@pytest.mark.parametrize("sandboxed", [False, pytest.param(True, marks=pytest.mark.full)])
def test_git_push_with_a_key_that_only_the_client_has(make_server, ssh_agent, request, sandboxed):
    server = make_server(agents=[agent_entry(sandbox_network="host")])
    laptop = server.folder("laptop")
    env = ssh_agent(laptop, "key")
    host = Host()
    request.addfinalizer(host.close)
    (host.home / ".bashrc").unlink()  # its greeting would spoil Git's protocol
    (host.home / ".ssh/authorized_keys").write_text((laptop / "key.pub").read_text())
    subprocess.run([need("git"), "init", "-q", "--bare", host.home / "site.git"], check=True)
    subprocess.run(["git", "init", "-q", server.workspace], check=True)
    (server.workspace / "known").write_text(f"site {(host.root / 'key.pub').read_text()}")
    ssh = "ssh -F none -oBatchMode=yes -oIdentityFile=none -oHostKeyAlias=site"
    push = (
        "git -c user.name=A -c user.email=a@b commit -q --allow-empty -m Pushed && "
        f"GIT_SSH_COMMAND='{ssh} -oUserKnownHostsFile=known' "
        f"git push ssh://dev@127.0.0.1:{host.port}/home/dev/site.git HEAD:refs/heads/main"
    )
    token = server.create_token("user", workspaces=["project"], sandbox=sandboxed)

    without_flag = server.connect(token=token, env=env)
    assert "Permission denied" in shell(without_flag, without_flag.new_session(), push)["output"]
    client = server.connect("test", *FLAG, token=token, env=env)
    done = shell(client, client.new_session(), push)
    assert done["code"] == 0, done
    log = ["git", "-C", host.home / "site.git", "log", "-1", "--format=%s", "main"]
    assert subprocess.check_output(log, text=True) == "Pushed\n"


def test_one_socket_lasts_and_fails_at_once_while_the_client_is_away(server, ssh_agent):
    laptop = server.folder("laptop")
    proxy = server.proxy()
    client = server.connect("test", *FLAG, via=proxy, env=ssh_agent(laptop, "key"))
    key = (laptop / "key.pub").read_text()
    session = client.new_session()
    keyless = server.connect("test", *FLAG, env=ssh_agent(server.folder("second")))
    keyless.load(session)
    assert keys(keyless, session) == key

    assert shell(client, session, "ssh-add -D")["code"] != 0
    server.kill()
    server.start()
    assert keys(client, session) == key

    keyless.close()
    phone = server.connect()
    phone.load(session)
    proxy.refuse()
    proxy.cut()
    assert keys(phone, session) is None
    proxy.restore()
    wait_until(lambda: keys(phone, session) == key)
    client.prompt(session, "kill").error()
    assert keys(phone, session) == key


@pytest.mark.full
def test_a_sleeping_client_is_not_waited_for(server, ssh_agent):
    proxy = server.proxy()
    env = ssh_agent(server.folder("laptop"), "key")
    session = server.connect("test", *FLAG, via=proxy, env=env).new_session()
    phone = server.connect()
    phone.load(session)
    proxy.black_hole(new_too=True)
    assert shell(phone, session, "timeout 12 ssh-add -L")["code"] == 1


def test_the_servers_own_agent_stays_until_a_client_forwards_one(make_server, ssh_agent):
    server = make_server(start=False)
    (server.home / "state").symlink_to(server.folder("long" * 25))  # too long for a socket's path
    owner, laptop = server.folder("owner"), server.folder("laptop")
    server.env |= ssh_agent(owner, "key")
    env = ssh_agent(laptop, "key")
    server.start()
    plain = server.connect(env=env)
    session = plain.new_session()
    assert keys(plain, session) == (owner / "key.pub").read_text()
    server.connect("test", *FLAG, env=env).load(session)
    assert keys(plain, session) == (laptop / "key.pub").read_text()

    token = server.create_token("bot", forbid=["ssh-agent"])
    forbidden = server.connect("test", *FLAG, token=token, env=env)
    assert keys(forbidden, forbidden.new_session()) == (owner / "key.pub").read_text()
    done = server.client_actp(f"test@{server.url}", *FLAG, "-p", "echo hi")
    assert done.returncode == 1 and "SSH_AUTH_SOCK is not set here" in done.stderr
