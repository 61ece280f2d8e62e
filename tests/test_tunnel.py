"""Cloudflare tunnels, against stand-ins for cloudflared, the edge, the resolver and GitHub."""

import hashlib
import io
import json
import os
import tarfile
from pathlib import Path

import psutil
import pytest
from support import clean_environment, counted, gone, run_actp, wait_until
from support.cloudflare import Cloudflare

from actp.addons.tunnel import download
from actp.addons.tunnel.cloudflared import ROTATE_BYTES, Log
from actp.errors import ActpError

QUICK = {"mode": "quick"}
NAMED = {"mode": "named", "token_env": "MY_TUNNEL"}


@pytest.fixture
def cloudflare(tmp_path):
    stand_in = Cloudflare(tmp_path / "cloudflare")
    yield stand_in
    stand_in.close()


def tunnel_is(server, state, error=""):
    def found():
        tunnel = server.status()["tunnel"]
        return tunnel and tunnel["state"] == state and error in tunnel["error"] and tunnel

    return wait_until(found, f"the tunnel to be {state}")


def test_a_quick_tunnel_carries_a_turn_across_restarts_and_keeps_its_url(cloudflare, make_server):
    cloudflare.put_on_path()
    server = make_server(env=cloudflare.env, tunnel=QUICK)
    url = tunnel_is(server, "reachable")["url"]
    assert url == "https://quiet-river-maple-1.trycloudflare.com" and url in server.log()
    assert server.http("/api/v1/info").json()["publicUrl"] == url
    assert f"{url} (reachable)" in server.actp("status").stdout
    client = server.connect(via=url, env=cloudflare.env)
    turn = client.prompt(client.new_session(), "stream 60 20")
    client.wait_for_text("5 ")
    server.restart()
    server.kill()
    server.start()
    assert turn.text() == counted(60)
    assert tunnel_is(server, "reachable")["url"] == url
    [start] = cloudflare.starts()
    assert start["url"] == server.url and start["no_autoupdate"] and not start["no_tls_verify"]
    server.stop()
    assert gone(start["pid"])


def test_it_is_replaced_when_it_dies_or_expires_and_ended_when_turned_off(cloudflare, make_server):
    cloudflare.put_on_path()
    server = make_server(env=cloudflare.env, tunnel=QUICK)
    tunnel_is(server, "reachable")
    psutil.Process(cloudflare.starts()[0]["pid"]).parent().kill()  # its keeper
    wait_until(lambda: "maple-2" in tunnel_is(server, "reachable")["url"], "a second tunnel")
    (cloudflare.folder / "say").write_text("Unauthorized: Tunnel not found")
    wait_until(lambda: "maple-3" in tunnel_is(server, "reachable")["url"], "a third tunnel")
    server.configure(tunnel={"mode": "off"})
    wait_until(lambda: all(gone(start["pid"]) for start in cloudflare.starts()), "them to end")
    assert server.status()["tunnel"] is None
    assert "publicUrl" not in server.http("/api/v1/info").json()


def test_the_log_stays_short_and_still_tells_the_next_server_the_url(cloudflare, make_server):
    cloudflare.put_on_path()
    server = make_server(env=cloudflare.env, tunnel=QUICK)
    url, log = tunnel_is(server, "reachable")["url"], server.home / "logs/cloudflared.log"
    (cloudflare.folder / "long").write_text("x" * ROTATE_BYTES)
    (cloudflare.folder / "long").replace(cloudflare.folder / "say")
    wait_until(lambda: Path(f"{log}.1").exists() and log.stat().st_size < 1000)
    assert Path(f"{log}.1").stat().st_size > ROTATE_BYTES
    server.restart()
    assert tunnel_is(server, "reachable")["url"] == url
    (cloudflare.folder / "say").write_text("Unauthorized: Tunnel not found")
    wait_until(lambda: "maple-2" in tunnel_is(server, "reachable")["url"], "a later line to count")


@pytest.mark.full
def test_each_thing_that_is_wrong_is_named_until_it_is_mended(cloudflare, make_server):
    (cloudflare.folder / "offline").touch()
    cloudflare.published = False
    server = make_server(env=cloudflare.env, tunnel=QUICK)
    tunnel_is(server, "missing", "actp tunnel install")
    cloudflare.put_on_path()
    assert tunnel_is(server, "failed", "failed to request quick Tunnel")["url"] == ""
    (cloudflare.folder / "offline").unlink()
    tunnel_is(server, "unreachable", "not in the DNS yet")
    assert set(cloudflare.hosts) == {"1.1.1.1"}  # so no "not found" is kept on this machine
    cloudflare.published = True
    tunnel_is(server, "reachable")


def test_a_named_tunnels_token_reaches_cloudflared_alone(cloudflare, make_server):
    cloudflare.put_on_path()
    server = make_server(start=False, env=cloudflare.env, tunnel=NAMED)
    (cloudflare.folder / "service").write_text(f"http://localhost:{server.port}")
    tunnel_is(server.start(), "failed", "MY_TUNNEL is empty")
    server.stop()
    server.env |= dict.fromkeys(("MY_TUNNEL", "A_COPY"), "made-up-secret")
    assert tunnel_is(server.start(), "reachable")["url"] == "https://agents.example.com"
    server.connect().new_session()
    [start] = cloudflare.starts()
    assert start["token"] == "made-up-secret" and "1.1.1.1" not in cloudflare.hosts
    assert "made-up-secret" not in " ".join(psutil.Process(start["pid"]).cmdline()) + server.log()
    keeper = psutil.Process(next(r["keeperPid"] for r in server.status()["runs"] if not r["spare"]))
    [agent] = keeper.children()
    assert "made-up-secret" not in agent.environ().values()


def test_a_token_in_place_of_its_variable_is_refused_and_not_repeated(make_server):
    done = make_server(start=False, tunnel=NAMED | {"token_env": "eyJtYWRl"}).actp("serve")
    assert "not the token" in done.stderr and "eyJ" not in done.stderr


def test_a_named_tunnel_with_no_route_to_the_server_says_so(cloudflare, make_server):
    cloudflare.put_on_path()
    (cloudflare.folder / "service").write_text("http://localhost:2")
    server = make_server(env=cloudflare.env | {"MY_TUNNEL": "made-up"}, tunnel=NAMED)
    assert tunnel_is(server, "unrouted", server.url)["url"] == ""


@pytest.mark.full
def test_a_quick_tunnel_connects_where_udp_is_blocked(cloudflare, make_server):
    cloudflare.put_on_path()
    (cloudflare.folder / "no_udp").touch()
    tunnel_is(make_server(env=cloudflare.env, tunnel=QUICK), "reachable")


@pytest.mark.full
def test_a_named_tunnel_says_what_its_route_needs_for_a_self_made_certificate(
    cloudflare, make_server
):
    cloudflare.put_on_path()
    cloudflare.origin_uses_tls = True
    server = make_server(start=False, env=cloudflare.env | {"MY_TUNNEL": "made-up"}, tunnel=NAMED)
    server.configure(listen=f"0.0.0.0:{server.port}")
    origin = f"https://127.0.0.1:{server.port}"
    (cloudflare.folder / "service").write_text(server.url)
    tunnel_is(server.start(), "unreachable", f"service to {origin}, and turn on No TLS Verify")
    server.stop()
    (cloudflare.folder / "service").write_text(origin)
    (cloudflare.folder / "no_tls_verify").touch()
    tunnel_is(server.start(), "reachable")


def test_a_wrong_checksum_installs_nothing(cloudflare, tmp_path):
    done = run_actp("tunnel", "install", env=clean_environment(tmp_path, **cloudflare.env))
    assert done.returncode == 1 and hashlib.sha256(cloudflare.download).hexdigest() in done.stderr
    assert cloudflare.hosts == ["github.com"] and not list((tmp_path / ".actp/bin").iterdir())


@pytest.mark.parametrize("build", ["linux-amd64", "darwin-arm64.tgz"])
def test_the_right_checksum_installs_the_program(cloudflare, monkeypatch, build):
    if build.endswith(".tgz"):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            member = tarfile.TarInfo("cloudflared")
            member.size = len(cloudflare.program)
            archive.addfile(member, io.BytesIO(cloudflare.program))
        cloudflare.download = packed.getvalue()
    for name, value in cloudflare.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(download, "this_build", lambda: build)
    monkeypatch.setitem(download.SHA256, build, hashlib.sha256(cloudflare.download).hexdigest())
    steps = []
    path = Path(download.install(lambda *step: steps.append(step)))
    assert path.read_bytes() == cloudflare.program and os.access(path, os.X_OK)
    assert steps[-1] == (len(cloudflare.download),) * 2

    monkeypatch.setattr(download, "LARGEST_BYTES", 10)
    with pytest.raises(ActpError, match="larger than"):
        download.install(lambda *_: None)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == cloudflare.program


def test_no_line_is_lost_if_cloudflared_does_not_append(tmp_path):
    with open(path := tmp_path / "log", "w", buffering=1) as file:
        log = Log(path, "http://127.0.0.1:1")
        for message in ("x" * ROTATE_BYTES, "second", "third"):
            print(json.dumps({"level": "error", "message": message}), file=file)
            log.catch_up()
            assert log.error[:6] == message[:6]
    assert Path(f"{path}.1").read_text().count("x") == ROTATE_BYTES
