from contextlib import ExitStack

import pytest
from support.nodes import Node


@pytest.fixture
def make_node(tmp_path):
    with ExitStack() as teardown:

        def make(name, *flags, **options):
            node = Node(tmp_path, name, *flags, **options)
            teardown.callback(node.close)
            return node.start()

        yield make


@pytest.fixture
def pair(make_node):
    """B has dialled A. Each is the other's peer_001."""
    a = make_node("A")
    return a, make_node("B", "--join", a.link)
