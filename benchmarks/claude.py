"""Real Claude Code, from spawn to a ready session: through actp, and started directly.

No prompt is sent, and its model is the scripted one. The contenders take turns within each round.
"""

import shutil
import time
from contextlib import ExitStack
from dataclasses import replace

from tests.support import real_agents
from tests.support.programs import search_path
from tests.support.scripted_model import ScriptedModel

from .rig import peers
from .rig.table import Goal, Table
from .stdio import compare

ROUNDS = 11
SPARE_START_SECONDS = 1.5  # a spare's own start cannot be seen from outside


def run(quick):
    table = Table("direct", "actp")
    if not (program := shutil.which("claude-agent-acp", path=search_path())):
        table.note("Claude Code is not installed: run `make tools`")
        return table
    with ExitStack() as stack:
        model = stack.enter_context(ScriptedModel())
        ours = {
            "actp, spare ready": through_actp(stack, model, sandbox=False),
            "actp, spare ready, in the sandbox": through_actp(stack, model, sandbox=True),
        }
        direct = peers.direct(stack)
        entry = real_agents.claude(direct.cwd, model.url)
        everyone = {"direct": replace(direct, argv=[program], env=direct.env | entry["env"])} | ours
        compare(table, "to start", everyone, lambda peer: peer.open().close() or 0, 1)

        def spawn(peer):
            for each in ours.values():
                each.settle()
            time.sleep(SPARE_START_SECONDS)
            with peer.open() as editor:
                return editor.spawn_seconds * 1e3

        figures = compare(table, "to start", everyone, spawn, 1 if quick else ROUNDS)
    for name in ours:
        label = f"spawn to session/new reply, ms ({name.removeprefix('actp, ')})"
        table.add(label, figures | {"actp": figures[name]}, Goal("<=", 0.5, "direct"))
    return table


def through_actp(stack, model, sandbox):
    server = peers.actp_server(stack)
    entry = real_agents.claude(server.home.parent, model.url)
    server.stop()
    server.configure(agents=[entry | {"id": "bench", "spare": True, "sandbox_network": "host"}])
    server.token = server.create_token("claude", sandbox=sandbox)
    return peers.actp(server.start())
