"""The dialler: proxies, names and addresses. Only loopback is ever dialled."""

import asyncio
import socket
import subprocess
import threading

import pytest
from support import counted, need, wait_until
from support.certificates import self_signed
from support.forward_proxies import ForwardProxy

from actp.client import api
from actp.client.target import Target
from actp.errors import ActpError
from actp.net import async_dialler, backoff, http_client, tcp
from actp.net.endpoint import Endpoint, endpoint_of
from actp.net.proxies import choose_proxy
from actp.net.socket import Socket
from actp.net.tcp import Deadline
from actp.system import proxy_settings
from actp.wire import codecs

NAME = "workstation.test"  # only the stand-in proxies know it


def chosen(url, system=None, **environment):
    proxy = choose_proxy(endpoint_of(url), environment, lambda: system)
    return proxy and f"{proxy.scheme}://{proxy.endpoint.address}"


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("*", "example.com", "-"),
        ("example.com", "a.example.com", "notexample.com"),
        (".Example.com.", "example.com.", "example.com.test"),
        ("*.example.com", "a.b.example.com", "example.org"),
        ("a.test, b.test c.test", "c.test", "d.test"),
        ("example.com:7860", "example.com:7860", "example.com"),
        ("example.com:443", "example.com", "example.com:7860"),
        ("192.0.2.0/24", "192.0.2.200", "198.51.100.1"),
        ("192.0.2.9/30", "192.0.2.11", "192.0.2.12"),
        ("192.0.2/24", "192.0.2.1", "198.51.100.1"),
        ("192.0.2.1,2.11", "192.0.2.1", "192.0.2.11"),
        ("192.0.2.*", "192.0.2.1", "198.51.100.1"),
        ("2001:db8::/48", "[2001:db8::1]", "[2001:db8:1::1]"),
        ("[2001:db8:0::1]:7860", "[2001:db8::1]:7860", "[2001:db8::1]"),
        ("bücher.example", "xn--bcher-kva.example", "bucher.example"),
        ("<local>,,/,:,[,1/99", "devbox", "devbox.test"),
    ],
)
def test_no_proxy(no_proxy, exempt, proxied):
    assert chosen(f"https://{exempt}", HTTPS_PROXY="p:1", NO_PROXY=no_proxy) is None
    if proxied != "-":
        assert chosen(f"https://{proxied}", HTTPS_PROXY="p:1", NO_PROXY=no_proxy) == "http://p:1"


def test_which_variable_wins():
    url = f"https://{NAME}"
    assert chosen(url, https_proxy="a:1", HTTPS_PROXY="b:1", all_proxy="c:1") == "http://a:1"
    assert chosen(url, https_proxy="", HTTPS_PROXY="https://b") == "https://b:443"
    assert chosen(url, HTTP_PROXY="a:1", ALL_PROXY="socks5h://c") == "socks5h://c:1080"
    assert chosen(url, HTTP_PROXY="a:1") is None
    assert chosen(f"http://{NAME}", HTTP_PROXY="a:1") == "http://a:1"
    assert chosen(f"http://{NAME}", HTTP_PROXY="a:1", REQUEST_METHOD="GET") is None
    for host in ("localhost", "app.localhost", "127.0.0.2", "[::1]"):
        assert chosen(f"https://{host}", ALL_PROXY="a:1") is None


@pytest.mark.parametrize("url", ["socks4://ann:secret@p:1", "http://ann:secret@p:x", "http://"])
def test_a_malformed_proxy_is_blamed_on_its_variable_and_not_shown(url):
    with pytest.raises(ActpError, match="in all_proxy must be") as raised:
        chosen(f"https://{NAME}", all_proxy=url)
    assert "secret" not in str(raised.value)


GNOME = """\
org.gnome.system.proxy ignore-hosts ['localhost', '*.corp.test']
org.gnome.system.proxy mode 'manual'
org.gnome.system.proxy.http host ''
org.gnome.system.proxy.http port 8080
org.gnome.system.proxy.https host 'p'
org.gnome.system.proxy.https port 1
org.gnome.system.proxy.socks host 's'
org.gnome.system.proxy.socks port 2
"""
KDE = "ProxyType=1\nhttpsProxy=http://p 1\nsocksProxy=socks://s 2\nNoProxyFor=x,.corp.test\n"
WINDOWS = {"ProxyEnable": 1, "ProxyServer": "https=p:1;socks=s:2", "ProxyOverride": "*.corp.test"}
MACOS = {"https": "http://p:1", "socks": "http://s:2"}, {"exceptions": ("*.corp.test",)}


@pytest.mark.parametrize(
    "system",
    [
        proxy_settings.from_gnome(GNOME),
        proxy_settings.from_kde(KDE),
        proxy_settings.from_windows(WINDOWS),
        proxy_settings.from_macos(*MACOS),
    ],
)
def test_the_systems_settings_apply_unless_the_environment_has_its_own(system):
    assert chosen(f"https://{NAME}", system) == "http://p:1"
    assert chosen(f"http://{NAME}", system) == "socks5h://s:2"
    assert chosen("https://a.corp.test", system) is None
    assert chosen(f"https://{NAME}", system, NO_PROXY=NAME) is None
    assert chosen(f"https://{NAME}", system, HTTPS_PROXY="e:3") == "http://e:3"


def test_system_settings_that_are_switched_off_name_no_proxy():
    assert proxy_settings.from_gnome(GNOME.replace("manual", "none")) is None
    assert proxy_settings.from_kde(KDE.replace("Type=1", "Type=0")) is None
    assert proxy_settings.from_windows(WINDOWS | {"ProxyEnable": 0}) is None


@pytest.mark.parametrize(
    ("url", "host", "header"),
    [
        ("https://Faß.example", "xn--fa-hia.example", "xn--fa-hia.example"),
        ("https://b%C3%BCcher.example:1", "xn--bcher-kva.example", "xn--bcher-kva.example:1"),
        ("http://[fe80::1%25eth0]:1", "fe80::1%eth0", "[fe80::1]:1"),
    ],
)
def test_host_names(url, host, header):
    target = Target("w", url, "")
    assert (target.host, target.host_header) == (host, header)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("certificate"), f"IP:127.0.0.1,DNS:{NAME}")


@pytest.mark.parametrize("scheme", ["https", "socks5h"])
def test_a_session_through_a_proxy_with_a_password(make_server, certificate, scheme):
    server = make_server(**certificate)
    server.client_env["SSL_CERT_FILE"] = certificate["tls_cert"]
    with ForwardProxy(scheme, server.port, b"ann:p@ss", certificate) as proxy:
        url = f"{scheme}://ann:p%40ss@{proxy.address}"
        client = server.connect(via=NAME, env={"ALL_PROXY": url})
        session = client.new_session()
        assert client.ask_json(session, "size" + " x" * (1 << 20)) == [4 + (2 << 20)]
        assert client.ask(session, "flood 5000") == counted(5000)
        assert proxy.asked == [f"{NAME}:443"]


@pytest.mark.parametrize("scheme", ["http", "https", "socks5h"])
def test_a_proxys_refusal_names_its_variable(certificate, monkeypatch, scheme):
    monkeypatch.setenv("SSL_CERT_FILE", certificate["tls_cert"])
    target = Target("w", f"https://{NAME}", "token")
    with ForwardProxy(scheme, 0, b"ann:right", certificate) as proxy:
        for login, problem in [("", "wants a login"), ("ann:wrong@", "refused the user")]:
            monkeypatch.setenv("all_proxy", f"{scheme}://{login}{proxy.address}")
            with pytest.raises(ActpError, match=f"{problem}.*Check all_proxy") as raised:
                api.request(target, "GET", "/health")
            assert "wrong" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5h"])
def test_curl_and_an_event_loop_use_the_same_proxy(make_server, certificate, monkeypatch, scheme):
    server = make_server(**certificate)

    async def ping():
        socket = Socket(1 << 20, masks=True)
        received = asyncio.Queue()
        socket.on_frames = received.put_nowait
        headers = {"Authorization": f"Bearer {server.token}", "Sec-WebSocket-Protocol": "actp.v1"}
        endpoint = Endpoint(NAME, 443, tls=True)
        path = "/actp/v1/agents/test/link"
        await async_dialler.open_websocket(socket, endpoint, path, headers, 30)
        socket.send([codecs.control("ping")])
        while codecs.control("pong") not in await received.get():
            pass
        socket.abort()
        await asyncio.sleep(0)

    with ForwardProxy(scheme, server.port, b"ann:p@ss", certificate) as proxy:
        roots = certificate["tls_cert"]
        monkeypatch.setenv("SSL_CERT_FILE", roots)
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://ann:p%40ss@{proxy.address}")
        curl = [need("curl"), "-qfsS", "--cacert", roots, "--proxy-cacert", roots]
        subprocess.run([*curl, f"https://{NAME}/health"], check=True, capture_output=True)
        asyncio.run(ping())
        assert proxy.asked == [f"{NAME}:443"] * 2
        wait_until(lambda: "actp-relay" not in [thread.name for thread in threading.enumerate()])


def test_an_https_proxy_must_be_trusted(certificate, monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with ForwardProxy("https", 0, certificate=certificate) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"https://{proxy.address}")
        with pytest.raises(ActpError, match=r"proxy.*not trusted.*system's roots.*HTTPS_PROXY"):
            api.request(Target("w", f"https://{NAME}", "token"), "GET", "/health")
        assert proxy.asked == []


def test_roots_can_come_from_a_folder(make_server, certificate, tmp_path, monkeypatch):
    server = make_server(**certificate)
    (roots := tmp_path / "roots").mkdir()
    (roots / "own.pem").symlink_to(certificate["tls_cert"])
    subprocess.run([need("openssl"), "rehash", roots], check=True)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(roots))
    assert api.get_json(Target("w", server.url, server.token), "/health")["ok"]


def test_socks5_looks_the_name_up_here_and_socks5h_there(server, monkeypatch):
    found = [(socket.AF_INET6, ("::1", 80, 0, 0)), (socket.AF_INET, ("127.0.0.9", 80))]
    resolve = tcp.resolve
    monkeypatch.setattr(
        tcp, "resolve", lambda host, *rest: found if host == NAME else resolve(host, *rest)
    )
    with ForwardProxy("socks5", server.port) as proxy:
        for scheme in ("socks5", "socks5h"):
            monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy.address}")
            assert api.get_json(Target("w", f"http://{NAME}", server.token), "/health")["ok"]
        assert proxy.asked == ["127.0.0.9:80", f"{NAME}:80"]


def test_an_address_that_does_not_answer_does_not_hold_up_the_next():
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),  # fills its queue
        socket.socket() as closed,
        socket.create_server(("127.0.0.1", 0)) as listening,
    ):
        closed.bind(("127.0.0.1", 0))
        addresses = [(socket.AF_INET, each.getsockname()) for each in (full, closed, listening)]
        with tcp.connect_to_first(addresses, Deadline(30)) as connection:
            assert connection.getpeername() == listening.getsockname()
        with pytest.raises(ConnectionRefusedError):
            tcp.connect_to_first(addresses[1:2], Deadline(30))
        with pytest.raises(TimeoutError):
            tcp.connect_to_first(addresses[:1], Deadline(0.05))


def test_families_take_turns_and_a_slow_resolver_is_left_behind(monkeypatch):
    released = threading.Event()

    def getaddrinfo(host, port, type, flags):
        if flags:
            raise socket.gaierror
        if host == b"slow.test":
            released.wait()
        families = [socket.AF_INET6, socket.AF_INET6, socket.AF_INET]
        return [(family, 0, 0, "", (n,)) for n, family in enumerate(families)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    assert [address for _, address in tcp.resolve(NAME, 1, Deadline(30))] == [(0,), (2,), (1,)]
    assert tcp.resolve("app.localhost", 1, Deadline(30))[0][1] == ("127.0.0.1", 1)
    with pytest.raises(TimeoutError):
        tcp.resolve("slow.test", 1, Deadline(0.05))
    released.set()


def test_a_download_follows_a_redirect_only_if_asked(server):
    def redirect(listener):
        for _ in range(2):
            with listener.accept()[0] as client:
                client.recv(4096)
                client.sendall(f"HTTP/1.1 302 -\r\nLocation: {server.url}/health\r\n\r\n".encode())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=redirect, args=[listener], daemon=True).start()
        url = f"http://{Endpoint(*listener.getsockname()).address}"
        with http_client.get(url, 30, redirects=1) as response:
            assert b'"ok"' in response.read()
        with pytest.raises(http_client.StatusError, match="302"), http_client.get(url, 30):
            pass


@pytest.mark.parametrize("location", ["http://[::1/file", "ftp://127.0.0.1/file"])
def test_a_redirect_to_an_unusable_url_is_a_bad_response(location):
    def redirect(listener):
        with listener.accept()[0] as client:
            client.recv(4096)
            client.sendall(f"HTTP/1.1 302 -\r\nLocation: {location}\r\n\r\n".encode())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=redirect, args=[listener], daemon=True).start()
        url = f"http://{Endpoint(*listener.getsockname()).address}"
        with pytest.raises(OSError, match="cannot use the URL"), http_client.get(url, 30, {}, 1):
            pass


def test_back_off_grows_within_its_bounds():
    assert [backoff.RESTART.pause(waited, 0) for waited in (0, 1, 3, 7, 999)] == [1, 2, 4, 8, 60]
    assert all(2.5 <= backoff.REDIAL.pause(999) <= 5 for _ in range(50))
