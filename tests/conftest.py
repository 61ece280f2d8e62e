"""Fixtures for every test. support/__init__.py introduces the harness."""

import os
import signal
from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("support")

from support import Server  # noqa: E402

# A shell's background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    """Keep code that runs inside pytest away from the developer's settings, keychain and proxy."""
    for name in list(os.environ):
        if name.startswith("ACTP_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ACTP_HOME", str(tmp_path / ".actp"))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.null.Keyring")


@pytest.fixture
def make_server():
    """`make_server(idle_close="1s")` gives a running Server; with `start=False`, a stopped one."""
    with ExitStack() as teardown:

        def make(start=True, **settings):
            server = Server(**settings)
            teardown.callback(server.close)
            return server.start() if start else server

        yield make


@pytest.fixture
def server(make_server):
    """A running Server with the default settings."""
    return make_server()


@pytest.fixture
def script(tmp_path, caplog):
    """The engine, driven by hand. The test fails if the engine logs an exception."""
    from support.script import Script

    yield Script(tmp_path.resolve())
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture(scope="module")
def running_browser():
    from support.browser import chromium  # Playwright is slow to import

    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(running_browser):
    yield running_browser
    running_browser.close_pages()


@pytest.fixture
def make_host():
    """`make_host(shell="fish")` gives a running sshd in namespaces of its own."""
    from support.sshd import Host

    with ExitStack() as teardown:
        yield lambda **options: teardown.enter_context(closing(Host(**options)))


@pytest.fixture
def laptop():
    """A user who can ssh to the hosts that `laptop.knows`."""
    from support.sshd import Laptop

    with closing(Laptop()) as user:
        yield user
