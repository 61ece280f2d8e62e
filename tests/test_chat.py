"""The chat page in real Chromium, at the size of a phone."""

import json
import re
import shlex

import pytest
from playwright.sync_api import expect
from support import ACTP, agent_entry, counted, need, real_agents, wait_until
from support.nginx import nginx
from support.phone import Phone
from support.prompts import say, update
from support.proxy import DIRECTIONS
from support.scripted_model import ScriptedModel
from websockets.sync.client import connect

UP, DOWN = DIRECTIONS
HOSTILE = """<img src=x onerror="document.title='owned'"><script>document.title='owned'</script>"""


def phone_links(server):
    return [link for link in server.status()["links"] if link["client"] == "chat page"]


def test_approving_for_acpx_and_claude_code_across_a_restart(browser, make_server):
    with ScriptedModel() as model:
        server = make_server(start=False)
        server.configure(agents=[real_agents.claude(server.home.parent, model.url)])
        server.start()
        file = server.workspace / "hello.txt"
        argv = [need("acpx"), "--agent", shlex.join([*ACTP, f"claude@{server.url}"])]
        argv += ["--format", "json", "--cwd", str(server.workspace)]
        argv += ["exec", f"do:write {file} hello"]
        acpx = server.client(argv, {"ACTP_TOKEN": server.token}, terminal=True)
        phone = Phone(browser, server, server.actp("pair", check=True).stdout.strip())
        phone.page.get_by_role("link", name="Needs you").tap()
        expect(phone.tail.locator(".added")).to_have_text("+hello")

        server.kill()
        expect(phone.page.get_by_text("Reconnecting")).to_be_visible()
        server.start()
        assert not file.exists()
        phone.tap("Yes")
        reply = acpx.wait_for(lambda message: "stopReason" in (message.get("result") or {}))
        assert reply["result"]["stopReason"] == "end_turn"
        assert file.read_text() == "hello\n"
        expect(phone.log.get_by_label("Done")).to_have_count(1)

        phone.prompt("do:recall")
        expect(phone.log).to_contain_text('recall: ["write')


def test_an_editor_and_the_phone_share_a_session(browser, server):
    editor = server.connect()
    asking, newer = editor.new_session(), editor.new_session()
    turn = editor.prompt(asking, "permission Delete the logs")
    editor.question()
    editor.ask(newer, "echo newer")
    phone = Phone(browser, server)
    listed = phone.page.locator(".session")
    expect(listed).to_have_text([re.compile("Needs you"), re.compile("echo newer")])

    listed.first.tap()
    phone.prompt("echo from the phone")
    expect(phone.tail).to_contain_text("Sent when this turn ends")
    phone.tap("Reject")
    assert turn.text() == "permission: reject"
    editor.wait_for_text("from the phone")
    assert len(editor.received("$/cancel_request")) == 1

    editor.prompt(asking, "permission Second")
    expect(phone.button("Allow")).to_be_visible()
    editor.choose(editor.question())
    expect(phone.button("Allow")).to_be_hidden()
    expect(phone.log).to_contain_text("permission: allow")

    turn = editor.prompt(asking, "gate never")
    phone.tap("Stop")
    assert turn.result()["stopReason"] == "cancelled"
    expect(phone.log).to_contain_text("Stopped")
    assert len([run for run in server.status()["runs"] if not run["spare"]]) == 1


def test_what_an_agent_sends_is_shown_and_stays_text(browser, make_server):
    server = make_server(name=HOSTILE, agents=[agent_entry(name=HOSTILE)])
    elsewhere = f"{server.url}/health"
    markdown = (
        f"**bold** {HOSTILE} ![picture]({elsewhere}) [script](javascript:alert(1)) [in](#pair=x)"
        "\n\n| a |\n|--:|\n| 1 |\n\nhalf a character: \ud83d"
    )
    diff = {"type": "diff", "path": HOSTILE, "oldText": "same\nold\n", "newText": "same\nnew\n"}
    image = {"type": "image", "mimeType": "image/svg+xml", "data": "AAAA", "uri": elsewhere}
    script = [
        f"echo {HOSTILE}",
        say(markdown, messageId="1"),
        update("tool_call", toolCallId="1", title=HOSTILE, kind=HOSTILE, content=[diff]),
        update("plan", entries=[{"content": HOSTILE, "status": "completed"}]),
        update("agent_message_chunk", content=image),
        update("notice", title=HOSTILE, severity=HOSTILE),
        "subagent echo from a child",
        f"permission rm \u202e{HOSTILE}",
    ]
    editor = server.connect()
    editor.prompt(editor.new_session(), "\n".join(script))
    phone = Phone(browser, server)
    expect(phone.page.locator("#host")).to_have_text(HOSTILE)
    phone.page.get_by_role("link", name="Needs you").tap()

    expect(phone.tail.get_by_role("heading")).to_have_text(f"rm \\u202e{HOSTILE}")
    expect(phone.log.locator("strong")).to_have_text("bold")
    expect(phone.log.locator("td.right")).to_have_text("1")
    expect(phone.log.locator("[href]")).to_have_text(["picture"])
    expect(phone.log.locator(".step")).to_have_text(HOSTILE)
    expect(phone.log.locator(".nested")).to_contain_text(["from a child"])
    phone.log.locator("summary").first.tap()
    expect(phone.log.locator(".removed, .added")).to_have_text(["-old", "+new"])
    expect(phone.page.locator("body img, body script")).to_have_count(0)
    assert phone.page.title() == "actp"


def test_a_form_is_answered_with_typed_values_and_survives_a_restart(browser, server):
    fields = {
        "count": {"type": "integer", "title": "How many"},
        "colour": {"type": "string", "oneOf": [{"const": "r", "title": "Red"}]},
        "tags": {"type": "array", "title": "Tags", "items": {"enum": ["one", "two"]}},
        "sure": {"type": "boolean", "default": False},
        "note": {"type": "string"},
    }
    schema = {"type": "object", "properties": fields, "required": ["count", "tags"]}
    form = {"mode": "form", "message": "Which?", "requestedSchema": schema}
    phone = Phone(browser, server)
    phone.start_session()
    phone.prompt(f"call elicitation/create {json.dumps(form)}")
    phone.page.get_by_label("How many").fill("3")
    phone.page.get_by_label("Red", exact=True).check()
    phone.tap("Answer")
    expect(phone.page.get_by_role("alert")).to_contain_text("“Tags” needs a valid answer")

    server.restart()
    wait_until(lambda: server.audit("link_resumed")[1:])
    phone.wait_until_live()
    phone.page.get_by_label("two", exact=True).check()
    phone.tap("Answer")
    [reply] = wait_until(lambda: server.agent_received(None))
    content = {"count": 3, "colour": "r", "tags": ["two"], "sure": False}
    assert reply["result"] == {"action": "accept", "content": content}


def test_a_sleeping_phone_keeps_its_turn_and_needs_no_second_link(browser, make_server):
    server = make_server(start=False, reopen_grace="1ms")
    server.create_token("one", max_links=1)
    server.start()
    phone = Phone(browser, server, server.admin("POST", "/pair?token=one").json()["url"])
    phone.start_session()
    phone.prompt("gate go\nstream 50\npermission")
    expect(phone.tail).to_contain_text("is working")
    phone.sleep()
    [link] = wait_until(lambda: [k for k in phone_links(server) if k["state"] == "detached"])
    server.open_gate("go")
    wait_until(lambda: server.status()["questions"])

    phone.wake()
    phone.tap("Allow")
    expect(phone.log.locator(".prose")).to_have_text([counted(50), "permission: allow"])
    assert [each["id"] for each in phone_links(server)] == [link["id"]]

    phone.back()  # its idle link makes room for the next
    wait_until(lambda: phone_links(server)[0]["state"] == "detached")
    phone.start_session()
    assert len(server.status()["sessions"]) == 2


def test_a_prompt_in_doubt_is_settled_when_the_phone_is_back(browser, server):
    network, editor = server.proxy(), server.connect()
    session = editor.new_session()
    url = server.admin("POST", "/pair").json()["url"]
    phone = Phone(browser, server, url.replace(server.url, network.url))
    phone.open(session)
    draft, alert = phone.page.get_by_label("Prompt"), phone.page.get_by_role("alert")

    def send_losing(direction, words):
        before = network.dropped[direction]
        network.drop(direction)
        phone.prompt(words)
        wait_until(lambda: network.dropped[direction] > before)

    send_losing(UP, "echo lost")
    network.cut()
    expect(alert).to_contain_text("before your prompt arrived")
    expect(draft).to_have_value("echo lost")

    send_losing(DOWN, "echo arrived")
    editor.wait_for_text("arrived")
    network.cut()
    expect(draft).to_have_value("")
    expect(alert).to_have_count(0)

    editor.prompt(session, "gate go")
    expect(phone.tail).to_contain_text("is working")
    send_losing(DOWN, "echo queued")
    network.cut()
    expect(phone.tail).to_contain_text("Sent when this turn ends")
    expect(draft).to_have_value("")
    server.open_gate("go")
    expect(phone.log.locator(".prose")).to_have_text(["arrived", "queued"])
    assert len(server.agent_received("session/prompt")) == 3


def test_a_question_waits_for_the_phone_that_slept_in_front_of_it(browser, make_server):
    server = make_server(reopen_grace="1ms")
    editor = server.connect()
    glanced_at, session = editor.new_session(), editor.new_session()
    editor.prompt(session, "permission")
    phone, other = Phone(browser, server), Phone(browser, server)
    other.open(glanced_at)
    phone.open(session)
    expect(phone.button("Allow")).to_be_visible()
    editor.close()
    phone.sleep()
    wait_until(lambda: "detached" in [link["state"] for link in phone_links(server)])
    other.sleep()  # nothing depends on this one, and its end shows that the grace is over
    wait_until(lambda: [link["token"] for link in phone_links(server)] == ["laptop-phone"])

    phone.wake()
    phone.tap("Allow")
    expect(phone.log).to_contain_text("permission: allow")


def test_a_long_stopped_session_opens_at_its_end_with_no_agent(browser, make_server):
    server = make_server(agents=[agent_entry(spare=False)])
    editor = server.connect()
    session = editor.new_session()
    editor.ask(session, "echo the beginning")
    editor.ask(session, "flood 20000")
    editor.close()
    wait_until(lambda: not server.status()["runs"])
    phone = Phone(browser, server)
    phone.open(session)
    expect(phone.log.locator(".prose").last).to_contain_text("19999")
    assert phone.page.evaluate(
        "s = document.getElementById('scroll'); s.scrollTop > s.clientHeight"
    )
    expect(phone.log).not_to_contain_text("the beginning")
    assert not server.status()["runs"]

    phone.tap("Show earlier")
    expect(phone.log.locator(".prose").first).to_have_text("the beginning")
    words = " ".join(phone.log.locator(".prose").all_text_contents()[1:]).split()
    assert words == counted(20000).split()
    expect(phone.button("Show earlier")).to_be_hidden()
    phone.prompt("recall")
    expect(phone.log).to_contain_text('recall: ["echo the beginning"')


def test_pairing_again_revokes_the_token_that_it_replaces(browser, server):
    phone = Phone(browser, server)
    phone.page.goto(server.admin("POST", "/pair").json()["url"])
    phone.page.get_by_label("Device name").fill("Again")
    phone.tap("Pair")
    expect(phone.page.get_by_text("No sessions yet")).to_be_visible()
    listed = server.actp("token", "list", check=True).stdout
    assert "laptop-again" in listed and "laptop-phone" not in listed


def test_failures_are_put_into_words(browser, server):
    url = server.admin("POST", "/pair").json()["url"]
    phone = Phone(browser, server, url)
    alert = phone.page.get_by_role("alert")
    expect(phone.page.get_by_text("No sessions yet")).to_be_visible()
    late = browser.page(phone=True)
    late.goto(url)
    late.get_by_role("button", name="Pair").tap()
    expect(late.get_by_role("alert")).to_contain_text("has been used already")

    gone = server.folder("project/gone")
    phone.tap("New session")
    phone.tap("gone")
    expect(phone.page.get_by_text("There are no folders in it")).to_be_visible()
    gone.rmdir()
    phone.tap("Start")
    expect(alert).to_have_text("That folder is no longer there. Choose another.")
    phone.tap("Up one folder")
    phone.tap("Start")
    phone.prompt("crash")
    expect(phone.log).to_contain_text("exited with code 3")

    second_tab = phone.page.context.new_page()
    second_tab.goto(phone.page.url)
    expect(alert).to_contain_text("open in another tab")
    phone.tap("Continue here")
    expect(second_tab.get_by_role("alert")).to_contain_text("open in another tab")

    stranger = server.connect(token=server.create_token("stranger"))
    phone.page.goto(f"{phone.address}#agent=test&session={stranger.new_session()}")
    expect(alert).to_contain_text("is not yours")
    phone.back()
    expect(phone.page.locator(".session")).to_have_count(1)
    server.actp("token", "revoke", "laptop", check=True)
    expect(alert).to_contain_text("revoked or has expired")


def test_a_session_that_cannot_go_on_is_still_read_and_no_prompt_is_lost(browser, make_server):
    server = make_server(agents=[agent_entry("test", "--no-load", spare=False)], harness_route=True)
    editor = server.connect()
    session = editor.new_session()
    editor.prompt(session, "crash").error()
    phone = Phone(browser, server)
    phone.open(session)
    phone.prompt("echo again")
    expect(phone.page.get_by_role("alert")).to_contain_text("cannot load sessions")
    expect(phone.page.get_by_label("Prompt")).to_have_value("echo again")

    address = server.url.replace("http", "ws") + "/agent/v1/acp?harness=test"
    headers = {"Authorization": f"Bearer {server.token}"}
    with connect(address, additional_headers=headers, proxy=None) as harness:
        setup = {"cwd": str(server.workspace), "mcpServers": []}
        for method, params in (("initialize", {"protocolVersion": 1}), ("session/new", setup)):
            harness.send(
                json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
            )
            result = json.loads(harness.recv())["result"]
        phone.open(result["sessionId"])
        expect(phone.tail).to_contain_text("cannot be shared")
        expect(phone.page.get_by_label("Prompt")).to_be_hidden()


@pytest.mark.full
def test_a_silent_network_is_noticed_and_the_page_catches_up(browser, server):
    network = server.proxy()
    url = server.admin("POST", "/pair").json()["url"]
    phone = Phone(browser, server, url.replace(server.url, network.url))
    phone.start_session()
    phone.prompt("echo before\ngate go\npermission")
    expect(phone.log.locator(".prose")).to_have_text("before")
    network.black_hole()
    server.open_gate("go")
    phone.tap("Allow")
    expect(phone.log).to_contain_text("permission: allow")
    assert len(phone_links(server)) == 1


def test_behind_nginx_with_a_path_prefix(browser, server, tmp_path):
    with nginx(tmp_path, server.url) as url:
        server.configure(public_url=f"{url}/agents/")
        phone = Phone(browser, server)
        phone.page.goto(phone.address + "/")
        assert phone.page.url == f"{url}/agents/chat"
        phone.start_session()
        phone.prompt("echo through")
        expect(phone.log.locator(".prose")).to_have_text("through")
        phone.back()
        phone.tap("This device")
        phone.tap("Unpair")
        expect(phone.page.get_by_role("heading", name="Pair this device")).to_be_visible()
        assert "laptop-phone" not in (server.home / "tokens.yaml").read_text()
