"""A fleet on three NATS nodes, set up as docs/guides/fleet.md says."""

import asyncio
import ssl

import nats
import pytest
from support import counted, wait_until
from support.fleet import Fleet

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]
BUCKETS = [f"KV_actp_{name}" for name in ("tokens", "hosts", "users", "drained")]


def with_jetstream(fleet, work):
    async def run():
        login = fleet.login("admin")
        client = await nats.connect(
            fleet.url.split(","),
            user="admin",
            password=(fleet.root / "admin.password").read_text().strip(),
            tls=ssl.create_default_context(cafile=login["tls_ca"]),
        )
        try:
            return [await work(client.jetstream(), name) for name in BUCKETS]
        finally:
            await client.close()

    return asyncio.run(run())


def current_copies(fleet):
    async def count(jetstream, name):
        try:
            cluster = (await jetstream.stream_info(name)).cluster
        except (nats.errors.Error, TimeoutError):
            return 0
        return 1 + sum(replica.current for replica in cluster.replicas or ())

    return set(with_jetstream(fleet, count))


def as_the_last_release_made_it(fleet):
    async def shrink(jetstream, name):
        await jetstream.update_stream((await jetstream.stream_info(name)).config, num_replicas=1)

    with_jetstream(fleet, shrink)


def test_each_node_is_killed_in_turn_during_a_stream():
    with Fleet(nodes=3) as fleet:
        wait_until(lambda: current_copies(fleet) == {3})
        as_the_last_release_made_it(fleet)
        wait_until(lambda: current_copies(fleet) == {1})
        fleet.actp("fleet", "replicate", check=True)
        host, gateway = fleet.host("ws1"), fleet.gateway()
        client, size = host.connect(via=gateway.url, token=fleet.token), 2000
        turn = client.prompt(client.new_session(), f"bursts 4 {size}")
        for number, node in enumerate(fleet.nodes):
            wait_until(lambda: current_copies(fleet) == {3}, "three copies", timeout=60)
            host.open_gate(f"burst-{number}")
            node.kill()
            client.wait_for_text(f" {(number + 1) * size - 1} ")
            token = fleet.create_token(f"new-{number}")
            newcomer = host.connect(via=gateway.url, token=token)
            assert newcomer.ask(newcomer.new_session(), "echo here") == "here"
            node.start()
        host.open_gate("burst-3")
        assert turn.text() == counted(4 * size)
