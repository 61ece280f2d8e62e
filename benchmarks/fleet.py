"""Through a gateway and NATS with TLS, beside the same host's own port.

NATS has the configuration of docs/guides/fleet.md. The users connect a few at a time, through two
gateways, and each keeps a link open.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import partial

from actp.config.schema import Nats
from tests.support.fleet import Fleet

from .rig import peers
from .rig.table import Goal, Table
from .stdio import CHUNKS, REQUESTS, ROUNDS, compare, image, ping, round_trip, throughput

HOSTS = ("ws1", "ws2", "ws3")
USERS, AT_ONCE = 60, 4


def run(quick):
    table = Table("direct", "actp")
    rounds, scale = (1, 10) if quick else (ROUNDS, 1)
    try:
        peers._program("nats-server")
    except peers.Missing as reason:
        table.note(f"The fleet is left out: {reason}")
        return table
    # The harness prints every log, for pytest.
    with redirect_stdout(None), Fleet() as fleet, ExitStack() as stack:
        agent = {"id": "bench", "command": peers.AGENT[0], "args": peers.AGENT[1:], "spare": False}
        hosts = [fleet.host(name, agents=[agent | {"max_links": USERS}]) for name in HOSTS]
        gateways = [fleet.gateway(), fleet.gateway()]
        direct = peers.actp(hosts[0])

        def through(gateway, name, token):
            argv = [peers.ACTP, f"{name}@{gateway.url}", "--cwd", "actp://project"]
            return replace(direct, argv=argv, env=direct.env | {"ACTP_TOKEN": token})

        both = {"direct": direct, "actp": through(gateways[0], "ws1.bench", fleet.token)}
        for label, measure, *goals in [
            ("chunks a second", partial(throughput, CHUNKS // scale), Goal(">=", 0.5, "direct")),
            ("request and reply, median µs", partial(round_trip, ping, REQUESTS // scale)),
            ("4 MiB image prompt, ms", image),
        ]:
            table.add(label, compare(table, label, both, measure, rounds), *goals)

        tokens = make_tokens(fleet, USERS // scale)
        users = [through(gateways[n % 2], "bench", token) for n, token in enumerate(tokens)]
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda user: stack.enter_context(user.open()), users))
        links = [sum(k["state"] == "attached" for k in h.status()["links"]) for h in hosts]
        label = f"{len(users)} users' links on {', '.join(HOSTS)}"
        table.add(label, {"actp": ", ".join(map(str, links))})
    return table


def make_tokens(fleet, count):
    from actp.fleet.admin import create_token

    login = Nats(url=fleet.url, **fleet.login("admin"))
    scope = {"hosts": ["*"], "agents": ["*"], "workspaces": ["*"], "lifetime_seconds": None}
    return [create_token(login, f"user-{number}", **scope)[0] for number in range(count)]
