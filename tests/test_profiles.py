"""Agents get what a terminal would, even from a server that runs as a service."""

import pytest
from support import clean_environment, gone, need, wait_until

from actp.system import profiles, shell

BASH_GUARD = "case $- in *i*) ;; *) return;; esac\n"  # as Debian's and Ubuntu's files begin
FILES = {
    "bash": {".bash_profile": "export LOGIN=1", ".bashrc": BASH_GUARD + "export KEY=2"},
    "zsh": {".zprofile": "export LOGIN=1", ".zshrc": "export KEY=2"},
    "fish": {
        ".config/fish/conf.d/a.fish": "status is-login; and set -x LOGIN 1",
        ".config/fish/config.fish": "status is-interactive; and set -x KEY 2",
        ".local/share/fish/generated_completions/none": "",  # or fish starts making them
    },
}


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text + "\n")


@pytest.mark.parametrize("name", FILES)
def test_login_and_interactive_files_are_both_read_and_watched(tmp_path, name):
    write(tmp_path, FILES[name])
    env = shell.login_environment(clean_environment(tmp_path, SHELL=need(name)))
    assert (env["LOGIN"], env["KEY"]) == ("1", "2")
    watched = profiles.stamps(profiles.patterns(env))
    assert all(str(tmp_path / file) in watched for file, text in FILES[name].items() if text)


@pytest.mark.parametrize("habit", ["exec sh", "exit 1", "sleep 600 & echo $! >~/pid; wait"])
def test_a_bashrc_that_never_returns_leaves_the_login_environment(tmp_path, monkeypatch, habit):
    monkeypatch.setattr(shell, "INTERACTIVE_TIMEOUT_SECONDS", 1)
    write(tmp_path, FILES["bash"] | {".bashrc": habit})
    assert shell.login_environment(clean_environment(tmp_path, SHELL=need("bash")))["LOGIN"] == "1"
    if (pid := tmp_path / "pid").exists():
        wait_until(lambda: gone(int(pid.read_text())), "its child to be ended")


@pytest.mark.parametrize(
    "line",
    [
        "source ~/keys/a",
        '[ -s "$HOME/keys/a" ] && \\. "${HOME}/keys/a"',
        "export KEY=$(cat ~/keys/a)",
        'export KEY="$(<$KEYS/a)"',
        'for f in ~/keys/*; do . "$f"; done',
        ". ~/more",
    ],
)
def test_a_file_that_a_profile_reads_is_watched(tmp_path, line):
    home = tmp_path / "home[work]"  # which is no pattern
    write(home, {".bashrc": f"HISTFILE=~/history\n{line}", "more": ". ~/more; . ~/keys/a"})
    watched = profiles.patterns({"HOME": str(home), "KEYS": f"{home}/keys"})
    before = profiles.stamps(watched)
    write(home, {"history": "ls"})
    assert profiles.stamps(watched) == before
    write(home, {"keys/a": "KEY=1"})
    assert profiles.stamps(watched) != before


@pytest.fixture
def service(make_server):
    server = make_server(start=False, shell_env=True, env={"SHELL": need("bash")})
    write(server.home.parent, {".bashrc": BASH_GUARD + "export KEY=old; eval $(cd; cat hidden)"})
    return server.start()


def key_of_a_new_agent(server):
    client = server.connect()
    return client.ask_json(client.new_session(), "env").get("KEY")


def wait_for_spare(server):
    def spares():
        return [run["keeperPid"] for run in server.status()["runs"] if run["spare"]]

    return wait_until(lambda: any(spares()) and spares()[0], "a spare")


def test_the_next_agent_gets_a_new_key_although_a_spare_was_waiting(service):
    assert key_of_a_new_agent(service) == "old"
    wait_for_spare(service)
    write(service.home.parent, {".bashrc": "export KEY=new"})
    assert key_of_a_new_agent(service) == "new"


def test_a_revived_session_gets_a_new_key(service):
    client = service.connect()
    session = client.new_session()
    spare = wait_for_spare(service)
    write(service.home.parent, {".bashrc": "export KEY=new"})
    wait_until(lambda: gone(spare), "the spare to be stopped")
    client.prompt(session, "exit 1").error()
    assert client.ask_json(session, "env")["KEY"] == "new"


def test_a_failed_login_makes_the_server_look_again(service):
    client = service.connect()
    session = client.new_session()
    write(service.home.parent, {"hidden": "KEY=new"})
    assert key_of_a_new_agent(service) == "old"
    client.prompt(session, "fail -32000 Authentication required").error()
    assert key_of_a_new_agent(service) == "new"
