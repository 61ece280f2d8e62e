"""Web Push, through a mock service that decrypts each message."""

import json
import time

import pytest
from playwright.sync_api import expect
from support import jobs, wait_until
from support.browser import chromium
from support.phone import Phone
from support.prompts import captured
from support.push_service import PushService

from actp.acp.conversation import Conversation
from actp.acp.questions import read_permission
from actp.addons.push import messages
from actp.addons.push.pusher import NO_CONTACT, contact
from actp.addons.push.services import allowed_address
from actp.agents.demo import PERMISSION_OPTIONS
from actp.errors import Refused
from actp.net.tls import own_certificate

# Chromium can subscribe only at Google's service, so the page is handed the mock's subscription.
SUBSCRIBE = """PushManager.prototype.subscribe = async () => ({toJSON: () => (%s)})"""
SHOWN = """async () => (await registration.getNotifications()).map(
    (each) => [each.title, each.body, ...each.actions.map((action) => action.title)])"""
TAP = """async ([title, action]) => {
    const shown = await registration.getNotifications();
    const notification = shown.find((each) => each.title.includes(title));
    const event = new NotificationEvent("notificationclick", {notification, action});
    await new Promise((resolve) => {
        event.waitUntil = resolve;
        dispatchEvent(event);
    });
}"""


@pytest.fixture
def service():
    with PushService() as running:
        yield running


@pytest.fixture
def server(make_server, service):
    return make_server(push_origins=[service.origin], notify_after="1ms")


def send(server, method, path, body=None, token=...):
    return server.http(f"/chat/push{path}", method, token, body=json.dumps(body).encode())


def test_a_button_answers_its_own_question_once(server, service):
    stranger = server.create_token("stranger")
    send(server, "PUT", "", service.subscription("stranger"), stranger)
    send(server, "PUT", "", service.subscription())
    editor = server.connect()
    session = editor.new_session()
    turn = editor.prompt(session, captured("codex shell") + "\npermission Second")
    push = service.wait_for("touch made.txt")
    assert push["key"] == server.http("/chat/push").json()["key"]
    assert push["claims"]["aud"] == service.origin and push["claims"]["sub"] == NO_CONTACT
    assert 0 < push["claims"]["exp"] - time.time() < 24 * 3600
    assert push["message"]["buttons"] == ["allow", "refuse"]

    allow = push["message"]["place"] | {"choice": "allow"}
    assert send(server, "POST", "/answer", allow, stranger).status == 410
    assert send(server, "POST", "/answer", allow).json() == {"message": "Allowed"}
    refuse = service.wait_for("Second")["message"]["place"] | {"choice": "refuse"}
    assert "already answered" in send(server, "POST", "/answer", allow).json()["message"]
    assert send(server, "POST", "/answer", refuse).json() == {"message": "Refused"}
    assert '"optionId": "allow_once"' in turn.text() and "permission: reject" in turn.text()

    editor.prompt(session, "permission " + "x" * 5000)
    cut = service.wait_for("xxx")["message"]
    assert cut["buttons"] == ["refuse"]
    assert send(server, "POST", "/answer", cut["place"] | {"choice": "allow"}).status == 400
    assert {each["path"] for each in service.received} == {"/phone"}


@pytest.mark.full
def test_a_jobs_question_is_answered_by_a_button_and_its_outcome_is_told(server, service):
    send(server, "PUT", "", service.subscription())
    id = jobs.start(server, "permission Deploy", check="false")
    allow = service.wait_for("Deploy")["message"]["place"] | {"choice": "allow"}
    assert send(server, "POST", "/answer", allow).json() == {"message": "Allowed"}
    assert service.wait_for("whose check fails")["message"]["place"]["session"] == id


def test_only_listed_services_are_called_and_their_replies_are_shown(server, service):
    with PushService() as inside:
        refused = send(server, "PUT", "", inside.subscription())
        assert refused.status == 403 and "push_origins" in refused.json()["message"]
        assert send(server, "PUT", "", service.subscription() | {"keys": {}}).status == 400
        send(server, "PUT", "", service.subscription())
        service.reply = 307, {"Location": f"{inside.origin}/phone"}, b""
        assert "HTTP 307" in send(server, "POST", "/test").json()["message"]
        assert inside.received == []

    service.reply = 403, {}, b'{"reason": "BadJwtToken"}'
    assert "BadJwtToken" in send(server, "POST", "/test").json()["message"]
    service.reply = 410, {}, b""
    send(server, "POST", "/test")
    before = server.http("/chat/push").json()
    assert before["lapsed"]
    server.configure(push_origins=[])
    server.restart()
    assert server.http("/chat/push").json() == before
    assert send(server, "POST", "/test").status == 403 and len(service.received) == 3


@pytest.mark.parametrize(
    "endpoint",
    [
        "http://fcm.googleapis.com/a",
        "https://fcm.googleapis.com:8443/a",
        "https://fcm.googleapis.com.host.invalid/a",
        "https://fcm.googleapis.com@host.invalid/a",
        "https://host.invalid/.push.apple.com/a",
        "https://fcm.googleapis.com/a\r\nHost: host.invalid",
    ],
)
def test_an_address_that_only_looks_like_a_service_is_refused(endpoint):
    assert allowed_address("https://web.push.apple.com/a?b", []).path == "/a?b"
    with pytest.raises(Refused):
        allowed_address(endpoint, [])


def test_allow_is_offered_only_for_what_a_notification_can_show():
    def buttons(**tool):
        params = {"toolCall": {"title": "Tool", **tool}, "options": PERMISSION_OPTIONS}
        return list(messages.results(read_permission(1, params, Conversation())))

    assert buttons(rawInput={"query": "short"}) == ["allow", "refuse"]
    assert buttons(rawInput={"query": "long " * 50}) == ["refuse"]
    assert buttons(rawInput={"command": ["rm", "long " * 50]}) == ["refuse"]
    assert buttons(kind="switch_mode") == ["refuse"]
    assert buttons(content=[{"content": {"type": "text", "text": "long " * 50}}]) == ["refuse"]
    assert buttons(rawInput=json.loads('{"a":' * 600 + r'"\ud83d"' + "}" * 600)) == ["refuse"]


def test_the_contact_is_a_public_name():
    assert contact("https://box.example.com:8443/chat#") == "https://box.example.com"
    for page in ("http://localhost/chat", "https://box.local/chat", "https://127.0.0.1/chat"):
        assert contact(page) == NO_CONTACT


@pytest.mark.full
def test_from_the_switch_to_a_tap_in_chromium(server, service):
    with chromium() as browser:
        phone = Phone(browser, server, permissions=["notifications"])
        page = phone.page
        page.evaluate(f"() => {{ {SUBSCRIBE % json.dumps(service.subscription())} }}")
        phone.tap("This device")
        phone.tap("Turn on")
        phone.tap("Send a test")
        expect(page.get_by_text("The push service took it")).to_be_visible()
        phone.tap("Close")
        [worker] = page.context.service_workers
        devtools = page.context.new_cdp_session(page)
        registered = []
        devtools.on("ServiceWorker.workerRegistrationUpdated", registered.append)
        devtools.send("ServiceWorker.enable")
        wait_until(lambda: page.evaluate("1") and registered)
        target = {
            "origin": server.url,
            "registrationId": registered[0]["registrations"][0]["registrationId"],
        }

        def deliver(words):
            data = json.dumps(service.wait_for(words)["message"])
            devtools.send("ServiceWorker.deliverPushMessage", target | {"data": data})
            return wait_until(lambda: [n for n in worker.evaluate(SHOWN) if words in n[1]])[0]

        editor = server.connect()
        turn = editor.prompt(editor.new_session(), "permission First\npermission Second")
        assert deliver("First")[1:] == ["First", "Allow", "Refuse"]
        worker.evaluate(TAP, ["is waiting", "allow"])
        wait_until(lambda: worker.evaluate(SHOWN) == [["Allowed", "First"]])
        deliver("Second")
        worker.evaluate(TAP, ["is waiting", ""])
        expect(phone.tail.get_by_role("heading")).to_have_text("Second")
        phone.tap("Reject")
        assert turn.text() == "permission: allowpermission: reject"


@pytest.mark.full
def test_the_page_says_why_there_is_no_push(make_server, tmp_path):
    certificate = str(tmp_path / "tls.pem")
    own_certificate(certificate)
    server = make_server(tls_cert=certificate, tls_key=certificate)
    with chromium() as browser:
        options = {"permissions": ["notifications"], "ignore_https_errors": True}
        phone = Phone(browser, server, **options)
        phone.tap("This device")
        why = phone.page.locator("#push-message")
        expect(why).to_contain_text("certificate")
        expect(phone.button("Turn on")).to_be_hidden()
        phone.tap("Close")
        phone.page.evaluate("navigator.standalone = false")  # as Safari on iOS has it
        phone.tap("This device")
        expect(why).to_contain_text("Add to Home Screen")
