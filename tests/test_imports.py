"""Imports point one way, also those inside functions."""

import ast
from graphlib import TopologicalSorter

from support import ROOT

# A package may import those in the rows above its own.
LAYERS = [
    "allowance errors",
    "wire",
    "acp config",
    "system",
    "agents checkout core net pages",
    "store",
    "client server",
    "doors",
    "addons hosts",
    "desktop fleet peer",
    "features",
    "cli",
    "__main__",
]
DEPTH = {package: depth for depth, row in enumerate(LAYERS) for package in row.split()}
MODULES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "src/actp").rglob("*.py")
}
del MODULES["actp"]  # the public names, each imported on first use


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_point_one_way():
    graph = {name: MODULES.keys() & imported_by(path) for name, path in MODULES.items()}
    package = {name: name.split(".")[1] for name in MODULES}
    wrong = [
        f"{name} imports {used}"
        for name in graph
        for used in graph[name]
        if package[used] != package[name] and DEPTH[package[used]] >= DEPTH[package[name]]
    ]
    assert wrong == []
    del graph["actp.cli"]  # its `main` imports the command to run, late
    TopologicalSorter(graph).prepare()  # raises CycleError, naming the modules


# Besides core/ and store/, only these may look inside the core.
INSIDERS = "engine hub keepers launcher paths preflight pruning reloading starting storage"
SESSION_API = "control jobs.book links sessions status"
PUBLIC_CORE = {"actp.core.events", "actp.core.records"}
PRIVATE_ATTRIBUTES = {"board", "engine", "step", "open_link"}


def test_the_core_is_reached_only_through_the_session_api():
    allowed = {f"actp.server.{name}" for name in f"{INSIDERS} {SESSION_API}".split()}
    wrong = []
    for name, path in MODULES.items():
        if name in allowed or name.split(".")[1] not in ("addons", "doors", "fleet", "server"):
            continue
        for used in set(imported_by(path)) - PUBLIC_CORE:
            if used.startswith(("actp.core", "actp.store", "actp.server.engine")):
                wrong.append(f"{name} imports {used}")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and node.attr in PRIVATE_ATTRIBUTES:
                wrong.append(f"{name}:{node.lineno} uses .{node.attr}")
    assert wrong == []
