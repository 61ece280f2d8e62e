"""What a client made the server hold is freed when it goes, and does not wait for the collector."""

import psutil
import pytest
from support.ahp import Bare, chat_of
from support.chat_socket import visit_chat
from support.web import socket_client

HISTORY_BYTES = 8 << 20
COMPRESSOR_BYTES = 200_000
VISITS = 16


def growth(server, visit):
    """Of the server's memory over many visits, once the first few have sized its heap."""
    sizes = []
    for _ in range(4 + VISITS):
        visit()
        sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    return max(sizes[4:]) - max(sizes[:4])


def test_a_lost_socket_frees_its_compressor(server):
    proxy = server.proxy()
    clients = [server.connect(via=proxy) for _ in range(8)]
    sessions = {client: client.new_session() for client in clients}

    def cut():
        proxy.cut()
        for client, session in sessions.items():
            client.ask(session, "flood 500")

    assert growth(server, cut) < len(clients) * VISITS * COMPRESSOR_BYTES / 4


def ahp_client(server, session):
    with Bare(server) as client:
        client.initialize(clientId="one, since a lost client is kept for its return")
        [entry] = client.request("listSessions")["items"]
        client.snapshot(chat_of(entry["resource"]))


def web_client(server, session):
    client = socket_client(server)
    client.load(session)
    client.close()


@pytest.mark.parametrize("view", [visit_chat, ahp_client, web_client])
def test_a_viewer_that_leaves_frees_its_copy_of_the_session(server, view):
    client = server.connect()
    session = client.new_session()
    for _ in range(8):
        client.ask(session, "echo " + "word " * (HISTORY_BYTES // 80))
    assert growth(server, lambda: view(server, session)) < 2 * HISTORY_BYTES
