import stat
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import keyring
import pytest

from actp.config import keychain
from actp.config.home import home
from actp.config.remote_store import add_remote, remove_remote
from actp.config.remotes import SavedRemote, find_remote
from actp.config.settings import load_settings
from actp.errors import ActpError

URL = "https://agents.example"
PIN = "#sha256=" + "ab" * 32


@pytest.fixture
def vault(monkeypatch):
    """Stands in for the OS keychain."""
    entries = {}
    monkeypatch.setattr(keyring, "get_password", lambda *key: entries.get(key))
    monkeypatch.setattr(keyring, "set_password", lambda s, a, v: entries.update({(s, a): v}))
    monkeypatch.setattr(keyring, "delete_password", lambda *key: entries.pop(key))
    return entries


def add(name="work", url=URL, token=None, **fields):
    return add_remote(load_settings(), SavedRemote(name=name, url=url, **fields), token)


def everything_on_disk():
    return "".join(path.read_text() for path in Path(home()).rglob("*") if path.is_file())


def test_a_token_goes_to_the_keychain(vault):
    add(token="actp_secret")
    assert vault == {("actp", "remote:work"): "actp_secret"}
    assert find_remote("work", None).token() == "actp_secret"
    assert "actp_secret" not in everything_on_disk()
    remove_remote(load_settings(), "work")
    assert vault == {} and find_remote("work", None) is None


def test_without_a_keychain_it_goes_to_a_private_file():
    path = Path(add(token="actp_secret").token_file)
    assert path == Path(home(), "remotes/work.token") and path.read_text() == "actp_secret\n"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]
    assert find_remote("work", None).token() == "actp_secret"
    remove_remote(load_settings(), "work")
    assert "actp_secret" not in everything_on_disk()


def test_on_a_desktop_the_keychain_has_time_to_ask_for_a_password(monkeypatch):
    told = threading.Event()
    monkeypatch.setattr(keychain, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(keychain, "has_screen", lambda: True)
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=lambda words: told.set()))
    monkeypatch.setattr(keyring, "get_password", lambda *_: told.wait() and "actp_secret")
    assert keychain.fetch("work") == "actp_secret"


def test_a_stuck_keychain_is_given_up(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(keychain, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(keychain, "has_screen", lambda: False)
    for call in ("get_password", "set_password"):
        monkeypatch.setattr(keyring, call, lambda *_: released.wait())
    try:
        assert add(token="actp_secret").token_file
        with pytest.raises(ActpError, match=r"no answer.*--token-file"):
            SavedRemote(name="old", url=URL, token_keychain=True).token()
    finally:
        released.set()


def test_a_users_own_token_file_is_read_and_never_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").write_bytes(b"\xef\xbb\xbfactp_mine\r\n")
    remote = add(token_file="mine")
    monkeypatch.chdir("/")
    assert find_remote("work", None).token() == "actp_mine"
    remove_remote(load_settings(), "work")
    (tmp_path / "mine").unlink()
    with pytest.raises(ActpError, match="No such file"):
        remote.token()


def test_a_named_variable_must_be_set(monkeypatch):
    remote = add(token_env="WORK_TOKEN")
    with pytest.raises(ActpError, match=r"\$WORK_TOKEN"):
        remote.token()
    monkeypatch.setenv("WORK_TOKEN", " actp_x\n")
    assert remote.token() == "actp_x"
    assert add("bare").token() is None


def test_pins_and_insecure_are_saved():
    add("pinned", f"{URL}:7860/{PIN}")
    add("vpn", "http://agents.example", insecure=True)
    add("here", "http://[::1]:7860")
    assert find_remote("pinned", None).url == f"{URL}:7860{PIN}"
    assert [find_remote(name, None).insecure for name in ("vpn", "here")] == [True, False]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"name": "../up"}, "name is up to 64"),
        ({"name": "taken"}, "already a remote"),
        ({"url": "agents.example"}, "https://HOST:PORT"),
        ({"url": f"{URL}:99999"}, "https://HOST:PORT"),
        ({"url": "http://agents.example"}, "--insecure"),
        ({"url": "https://me:pw@agents.example"}, "no user, password"),
        ({"url": URL + PIN[:-1]}, "whole pin"),
        ({"url": "http://localhost" + PIN}, "whole pin"),
        ({"token": ""}, "not a token"),
        ({"token": "two words"}, "not a token"),
        ({"token": "actp_x", "token_env": "A"}, "only one of"),
        ({"token_env": "actp_x"}, "not its value"),
    ],
)
def test_a_refused_remote_changes_nothing(options, problem):
    add("taken", token="actp_first")
    before = everything_on_disk()
    with pytest.raises(ActpError, match=problem):
        add(**options)
    assert everything_on_disk() == before


def test_the_cache_follows_both_files(tmp_path):
    add()
    assert find_remote("work", None).url == URL
    remotes = Path(home(), "remotes.yaml")
    remotes.write_text(remotes.read_text().replace("agents.", "moved."))
    assert find_remote("work", None).url == "https://moved.example"
    Path(home(), "actp.yaml").write_text(f"remotes: [{{name: fixed, url: '{URL}'}}]")
    assert find_remote("fixed", None).url == URL
    with pytest.raises(ActpError, match="delete its entry there"):
        remove_remote(load_settings(), "fixed")
    (tmp_path / "other.yaml").write_text("remotes_file: none.yaml")
    assert find_remote("work", str(tmp_path / "other.yaml")) is None
    cache = Path(home(), "cache/remotes.json")
    for damage in (b"\xff{", b"[]", b"{}", cache.read_bytes().replace(b'"url"', b'"x"')):
        cache.write_bytes(damage)
        assert find_remote("fixed", None).url == URL


@pytest.mark.parametrize("scheme", ["https", "ssh"])
def test_the_bridge_dials_before_it_imports_msgspec(scheme):
    add(url=f"{scheme}://agents.example", token="actp_secret")
    find_remote("work", None)
    script = """if True:
        import sys
        from actp.cli import bridge
        bridge.Target.connect_ahead = lambda *args: sys.exit("msgspec" in sys.modules)
        bridge.main(["test@work"])
        sys.exit("it never dialled")
    """
    subprocess.run([sys.executable, "-c", script], stdin=subprocess.DEVNULL, check=True)


def test_a_warm_lookup_imports_nothing_heavy():
    add(token="actp_secret")
    find_remote("work", None)
    script = """if True:
        import json, sys, msgspec
        before = set(sys.modules)
        from actp.config.remotes import find_remote
        print(find_remote("work", None).token())
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - {"encodings"})
    """
    assert subprocess.check_output([sys.executable, "-c", script]) == b"actp_secret\nactp\n"
