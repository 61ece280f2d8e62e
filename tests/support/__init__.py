"""The test harness: real processes on loopback, each test in a home of its own.

    Client (an editor) -> bridge -> Proxy (the network) -> Server -> agent.py

    def test_a_cut_loses_nothing(server):
        proxy = server.proxy()
        client = server.connect(via=proxy)
        turn = client.prompt(client.new_session(), "stream 100 5")
        client.wait_for_text("40 ")
        proxy.cut()
        assert turn.text() == counted(100)

`server.proxy(network=FAR)` also delays and paces bytes; see bottleneck.py.
The fixtures `server` and `make_server` are in conftest.py. The prompts are in agent.py.
"""

from .bottleneck import FAR, SLOW, Network
from .client import Client, counted
from .programs import ACTP, ROOT, clean_environment, need, run_actp
from .proxy import Proxy
from .server import Server, agent_entry
from .waiting import gone, wait_until

__all__ = [
    "ACTP",
    "FAR",
    "ROOT",
    "SLOW",
    "Client",
    "Network",
    "Proxy",
    "Server",
    "agent_entry",
    "clean_environment",
    "counted",
    "gone",
    "need",
    "run_actp",
    "wait_until",
]
