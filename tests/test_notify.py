"""Notifications, through real Apprise to a web hook on loopback."""

import json
import threading

import pytest
from support import wait_until
from support.loopback import LoopbackServer, QuietHandler


@pytest.fixture
def hook():
    """Keeps what is posted. A path with `hang` gets no answer, and `fail` a malformed error."""
    released = threading.Event()

    class Handler(QuietHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            service.received.append(body | {"path": self.path})
            if "hang" in self.path:
                released.wait()
                return
            self.send_response(500 if "fail" in self.path else 200)
            if "fail" in self.path:
                self.send_header("not a header", "urllib3 warns of this, with the whole URL")
            self.end_headers()

    with LoopbackServer(Handler) as service:
        service.received, service.url = [], f"json://127.0.0.1:{service.server_port}"
        yield service
        released.set()


def test_a_question_outlives_the_editor_and_is_announced_once(make_server, hook):
    server = make_server(notify_after="100ms", reopen_grace="1ms")
    token = server.create_token("ann", notify=[hook.url])
    server.create_token("other", notify=[f"{hook.url}/other"])
    server.create_token("old", user="ann", expires="2020-01-01", notify=[f"{hook.url}/old"])
    editor = server.connect(token=token)
    session = editor.new_session()
    editor.ask(session, "echo watched, so not announced")
    editor.prompt(session, "echo secret\ngate go\npermission secret\ngate end")
    editor.wait_for_text("secret")
    editor.close()
    wait_until(lambda: server.audit("link_ended"))
    server.open_gate("go")
    wait_until(lambda: hook.received)

    editor = server.connect(token=token)
    editor.load(session)
    editor.choose(editor.question())
    editor.wait_for_text("permission: allow")
    editor.close()
    wait_until(lambda: server.audit("link_ended")[1:])
    server.open_gate("end")
    wait_until(lambda: hook.received[1:])
    link = f"{server.url}/chat#agent=test&session={session}"
    assert [(each["title"], each["message"]) for each in hook.received] == [
        ("test on workstation is waiting for your answer", link),
        ("test on workstation has ended its turn", link),
    ]
    assert "secret" not in json.dumps(hook.received)


def test_failing_services_hold_nothing_up_and_keep_their_secrets(make_server, hook):
    server = make_server(notify_after="1ms")
    urls = [f"{hook.url}/hang?rto=600", f"{hook.url}/fail/hush", "nonsense://hush", hook.url]
    editor = server.connect(token=server.create_token("ann", notify=urls))
    turn = editor.prompt(editor.new_session(), "permission")
    wait_until(lambda: len(hook.received) == 3)
    editor.choose(editor.question())
    assert turn.text() == "permission: allow"
    wait_until(lambda: "json:// URL under `notify` failed" in server.log())
    wait_until(lambda: "cannot read the nonsense:// URL" in server.log())
    assert server.stop() == 0
    assert "hush" not in server.log()
