"""TLS, pins, a reverse proxy in front, and a company's proxy in between."""

import base64
import socket
import threading
from contextlib import suppress

import pytest
from support import counted
from support.certificates import self_signed
from support.nginx import nginx

from actp.config.schema import ServerSettings
from actp.net import listening, tls

NAME = "workstation.test"  # only the stand-in proxy knows it


@pytest.fixture
def certificate(tmp_path):
    return self_signed(tmp_path, f"IP:127.0.0.1,DNS:{NAME}")


def test_a_given_certificate_must_be_trusted(make_server, certificate):
    server = make_server(**certificate)
    assert "SSL_CERT_FILE" in server.client_actp(f"test@{server.url}", input="").stderr
    client = server.connect(env={"SSL_CERT_FILE": certificate["tls_cert"]})
    session, image = client.new_session(), {"type": "image", "data": "A" * (12 << 20)}
    assert client.ask_json(session, "size", image) == [4, 12 << 20]
    assert client.ask(session, "flood 20000") == counted(20000)


def test_off_loopback_the_server_makes_a_certificate_that_lasts(tmp_path):
    def pin(listen, **more):
        return listening.tls_for(ServerSettings(listen=listen, state_dir=str(tmp_path), **more))[1]

    assert pin("127.0.0.1:1") == pin("0.0.0.0:1", insecure_listen=True) == ""
    assert len(pin("0.0.0.0:1")) == 64
    assert pin("0.0.0.0:1") == pin("[::]:1")
    assert (tmp_path / "tls.pem").stat().st_mode & 0o777 == 0o600


def test_the_pin_is_checked_before_the_token_is_sent(make_server, tmp_path):
    pin = tls.own_certificate(path := str(tmp_path / "own.pem"))
    server = make_server(tls_cert=path, tls_key=path)
    proxy = server.proxy()
    url = f"https://127.0.0.1:{proxy.port}#sha256="
    assert "does not match its pin" in server.client_actp(f"test@{url}{'0' * 64}", input="").stderr
    assert not server.audit()
    client = server.connect(via=url + pin)
    turn = client.prompt(client.new_session(), "stream 200 2")
    client.wait_for_text("50 ")
    proxy.cut()
    assert turn.text() == counted(200)
    assert "test" in server.client_actp("agents", url + pin).stdout


def test_behind_nginx_with_a_path_prefix_through_a_server_crash(server, certificate, tmp_path):
    server.client_env["SSL_CERT_FILE"] = certificate["tls_cert"]
    with nginx(tmp_path, server.url, **certificate) as url:
        assert (
            "never follows a redirect" in server.client_actp(f"test@{url}/moved", input="").stderr
        )
        client = server.connect(via=f"{url}/agents")
        turn = client.prompt(client.new_session(), "stream 300 2")
        client.wait_for_text("50 ")
        server.kill()  # nginx now answers 502
        server.start()
        assert turn.text() == counted(300)


def test_through_a_company_proxy_that_wants_a_password(make_server, certificate):
    server = make_server(**certificate)
    heads, login = [], base64.b64encode(b"ann:p@ss")

    def relay(source, sink):
        with source, suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def accept(listener):
        for _ in range(2):
            client, _ = listener.accept()
            heads.append(client.recv(4096))
            if login not in heads[-1]:
                client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
                continue
            upstream = socket.create_connection(("127.0.0.1", server.port))
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for ends in ((client, upstream), (upstream, client)):
                threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        server.client_env |= {"SSL_CERT_FILE": certificate["tls_cert"], "HTTPS_PROXY": address}
        assert "407" in server.client_actp(f"test@{NAME}", input="").stderr
        client = server.connect(via=NAME, env={"HTTPS_PROXY": f"http://ann:p%40ss@{address}"})
        assert client.ask(client.new_session(), "echo hi") == "hi"
    assert heads[1].startswith(f"CONNECT {NAME}:443 ".encode())
    assert server.token.encode() not in b"".join(heads)
