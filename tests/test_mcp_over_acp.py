"""An agent's `mcp/message` reaches only the client that declared the MCP server."""

import json

METHOD = "mcp/message"
CALL = f'call {METHOD} {{"serverId": "tools"}}'
DECLARED = [{"type": "acp", "name": "Tools", "serverId": "tools"}]


def notify(**params):
    message = {"jsonrpc": "2.0", "method": METHOD, "params": {"serverId": "tools", **params}}
    return "raw " + json.dumps(json.dumps(message) + "\n")


def test_only_the_declaring_client_is_called_until_another_takes_its_place(server):
    editor = server.connect()
    session = editor.new_session(mcpServers=DECLARED)
    watcher = server.connect()
    watcher.load(session)

    turn = watcher.prompt(session, "\n".join([notify(), notify(sessionId="$SESSION"), CALL]))
    editor.answer(
        editor.wait_for(lambda m: m.get("method") == METHOD and "id" in m), {"from": "editor"}
    )
    assert "editor" in turn.text()
    assert len(editor.received(METHOD)) == 3

    editor.close()
    assert "is gone" in json.dumps(watcher.prompt(session, CALL).messages() + watcher.messages)

    reopened = server.connect()
    reopened.load(session, mcpServers=DECLARED)
    turn = watcher.prompt(session, CALL)
    reopened.answer(reopened.question(METHOD), {"from": "reopened"})
    assert "reopened" in turn.text()
    assert watcher.received(METHOD) == []
