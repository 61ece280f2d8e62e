"""The chat page in Chromium: it loses nothing, says what is true, and does the whole job."""

import base64
import json
import re
import struct

import pytest
from playwright.sync_api import expect
from support import Server, agent_entry, real_agents, wait_until
from support.browser import DESKTOP
from support.phone import Phone
from support.prompts import call, captured, form, say, update
from support.scripted_model import ScriptedModel
from support.terminal import Terminal

OPTIONS = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]
PATCH = "apply_patch <<'END'\n*** Begin Patch\n*** Add File: new.txt\n+hello\n*** End Patch\nEND"
REAL_EDITS = {
    "claude": "do:write new.txt hello",
    "codex": "do:tool exec_command " + json.dumps({"cmd": PATCH}),
}
TOP_ROW = """() => {
    const top = document.getElementById("scroll").getBoundingClientRect().top;
    const rows = [...document.querySelectorAll(".rows > *")];
    const row = rows.find((each) => each.getBoundingClientRect().bottom > top);
    return [row.textContent, Math.round(row.getBoundingClientRect().top)];
}"""
PICTURE = """() => {
    const canvas = Object.assign(document.createElement("canvas"), {width: 4000, height: 2000});
    canvas.getContext("2d").fillRect(0, 0, 900, 900);
    return canvas.toDataURL("image/png").split(",")[1];
}"""


@pytest.fixture(scope="module")
def shared():
    """For tests that neither stop the server nor count its sessions."""
    server = Server(agents=[agent_entry(spare=False)]).start()
    yield server
    server.close()


def beside_an_editor(browser, server, **options):
    editor = server.connect()
    session = editor.new_session()
    phone = Phone(browser, server, **options)
    phone.open(session)
    return phone, editor, session


def results(text):
    """The answers that the test agent reported."""
    return [json.loads(each)["result"] for each in re.split(r'(?=\{"jsonrpc")', text) if each]


def test_taking_back_and_stopping_are_different_controls(browser, shared):
    phone, editor, session = beside_an_editor(browser, shared)
    theirs = editor.prompt(session, "gate never")
    expect(phone.badge).to_have_text("Working")
    phone.prompt("echo queued")
    expect(phone.tail).to_contain_text("Sent when this turn ends")
    phone.draft.fill("a new draft")
    phone.reload()
    phone.double_tap("Take back")
    expect(phone.draft).to_have_value("echo queued\n\na new draft")
    expect(phone.alert).to_have_count(0)
    assert not theirs.done()

    phone.prompt("gate mine\necho mine ran")
    expect(phone.tail).to_contain_text("Sent when this turn ends")
    phone.double_tap("Stop")
    assert theirs.result()["stopReason"] == "cancelled"
    shared.open_gate("mine")
    expect(phone.log.locator(".prose")).to_have_text("mine ran")


def test_a_prompt_outlives_a_stopped_server_and_a_closed_tab(browser, server):
    network = server.proxy()
    phone, editor, session = beside_an_editor(browser, server, via=network)
    editor.prompt(session, "gate never")
    expect(phone.badge).to_have_text("Working")
    phone.prompt("echo queued")
    expect(phone.tail).to_contain_text("Sent when this turn ends")
    server.stop()
    expect(phone.badge).to_have_text("Connecting")
    server.start()
    expect(phone.draft).to_have_value("echo queued")
    expect(phone.alert).to_contain_text("back in your draft: the server is stopping")

    phone.wait_until_live()
    network.black_hole(new_too=True)
    phone.prompt("echo in flight")
    expect(phone.tail).to_contain_text("Sending…")
    address = phone.page.url
    again = phone.page.context.new_page()
    phone.page.close()
    network.restore()
    network.cut()
    again.goto(address)
    expect(again.get_by_label("Prompt")).to_have_value("echo in flight")


def test_earlier_rows_and_the_place_survive_a_lock_and_a_cut(browser, shared):
    network = shared.proxy()
    phone, editor, session = beside_an_editor(browser, shared, via=network)
    rows = [say(f"row {number}", messageId=str(number)) for number in range(2000)]
    editor.ask(session, "\n".join(rows))
    phone.reload()
    shown = phone.log.locator(".prose")
    phone.tap("Show earlier")
    expect(shown).to_have_count(119)
    place = phone.page.evaluate(TOP_ROW)
    phone.sleep()
    editor.ask(session, "\n".join(rows[:100]))
    phone.wake()
    expect(shown).to_have_count(219)
    assert phone.page.evaluate(TOP_ROW) == place

    phone.tap("Go to the start")
    expect(phone.log.locator(".bubble").first).to_be_in_viewport()
    expect(shown).to_have_count(2100)
    place = phone.page.evaluate(TOP_ROW)
    network.cut()
    editor.ask(session, "echo after")
    expect(shown).to_have_count(2101)
    assert phone.page.evaluate(TOP_ROW) == place


@pytest.mark.full
def test_in_a_silent_drop_nothing_is_discarded_without_a_word(browser, shared):
    network = shared.proxy()
    phone, editor, session = beside_an_editor(browser, shared, via=network)
    waiting = phone.page.locator("#waiting")
    turn = editor.prompt(session, "permission\ngate never")
    expect(phone.button("Allow")).to_be_enabled()
    network.black_hole()
    phone.tap("Allow")
    expect(waiting).to_contain_text("Your answer has not reached the server")
    expect(phone.log).to_contain_text("permission: allow")

    expect(phone.button("Stop")).to_be_enabled()
    network.black_hole()
    phone.tap("Stop")
    expect(waiting).to_contain_text("Stop has not reached the server")
    assert turn.result()["stopReason"] == "cancelled"

    expect(phone.badge).to_have_text("Ready")
    turn = editor.prompt(session, "gate never")
    expect(phone.button("Stop")).to_be_enabled()
    network.refuse()
    phone.tap("Stop")
    editor.cancel(session)
    turn.result()
    later = editor.prompt(session, "echo begun\ngate later")
    editor.wait_for_text("begun")
    network.restore()
    phone.wait_until_live()
    expect(waiting).to_be_hidden()
    shared.open_gate("later")
    assert later.result()["stopReason"] == "end_turn"

    expect(phone.badge).to_have_text("Ready")
    network.black_hole()
    phone.prompt("echo lost")
    expect(phone.badge).to_have_text("Sending")
    expect(phone.draft).to_have_value("echo lost")


def test_tool_calls_tables_and_task_lists_are_shown_as_they_are(browser, shared):
    phone, editor, session = beside_an_editor(browser, shared)
    table = "| n | words |\n|--|--|\n" + "".join(f"| {n} | {'w' * 80} |\n" for n in range(300))
    running = {"status": "in_progress", "rawOutput": {"exit": {"code": 17}}}
    script = [
        captured("claude image"),
        captured("codex image"),
        say(f"- [ ] open\n- [x] done\n\n{table}"),
        update("tool_call", toolCallId="1", title="Build", **running),
        "gate never",
    ]
    editor.prompt(session, "\n".join(script))
    tools = phone.log.locator(".tool")
    expect(tools.last).to_contain_text("Running")
    expect(tools.last).to_contain_text('"code": 17')
    expect(tools.first.locator("img")).to_have_js_property("naturalWidth", 1)
    expect(tools.nth(1)).to_contain_text("/home/ann/project/dot.png")
    expect(phone.log.locator("table")).to_have_count(1)
    expect(phone.log.locator("tbody tr")).to_have_count(300)
    expect(phone.log.locator(".task:has(:checked)")).to_have_text("done")
    phone.tap("Stop")
    expect(tools.last).to_contain_text("Not finished")

    editor.prompt(session, update("tool_call", toolCallId="2", title="Test", **running) + "\nexit")
    expect(phone.log.get_by_text("Not finished")).to_have_count(2)
    phone.reload()
    expect(phone.log.get_by_text("Not finished")).to_have_count(2)


def test_permission_cards_show_all_that_is_asked(browser, shared):
    phone, editor, session = beside_an_editor(browser, shared)
    card = phone.page.get_by_role("form", name="Permission")
    diff = {"type": "diff", "path": "/long.txt", "newText": "line\n" * 400}
    words = {"type": "content", "content": {"type": "text", "text": "It is needed"}}
    tool = {"toolCallId": "1", "title": "Long", "content": [words, diff], "rawInput": {"a": 1}}
    names = ("claude shell", "claude write", "claude plan", "codex shell")
    script = [
        *map(captured, names),
        call("session/request_permission", toolCall=tool, options=OPTIONS),
    ]
    turn = editor.prompt(session, "\n".join(script))

    expect(card.get_by_label("Files")).to_have_text("/home/ann/project/made.txt")
    phone.double_tap("Yes")
    expect(card.locator(".added")).to_have_text("+hello")
    expect(phone.alert).to_have_count(0)
    phone.tap("No")
    expect(card.locator(".prose h1")).to_have_text("Add a cache")
    expect(card.locator(".task strong")).to_have_text("first")
    phone.tap("No, keep planning")
    expect(card.locator("header h2")).to_have_text("touch made.txt && echo made")
    phone.tap("Yes, proceed")
    expect(card.get_by_role("heading", name="Long")).to_be_in_viewport()
    expect(card.get_by_text("It is needed")).to_be_in_viewport()
    phone.tap("Yes")
    chosen = [result["outcome"]["optionId"] for result in results(turn.text())]
    assert chosen == ["allow-once", "reject", "reject", "allow_once", "yes"]
    expect(phone.log.locator(".tool").nth(3).locator("pre").last).to_have_text("made")


def test_forms_keep_their_rules_their_drafts_and_their_answers(browser, shared):
    phone, editor, session = beside_an_editor(browser, shared)
    card = phone.page.get_by_role("form", name="Question")
    fields = {
        "name": {"title": "Name", "minLength": 3, "pattern": "^[a-z]+$"},
        "mail": {"title": "Mail", "format": "email"},
        "tags": {"type": "array", "maxItems": 1, "items": {"enum": ["one", "two"]}},
        "key": {"title": "Key", "_meta": {"codex": {"isSecret": True}}},
    }
    script = [form(fields, ["name"]), captured("claude form"), captured("codex form")]
    turn = editor.prompt(session, "\n".join(script))
    expect(card.get_by_label("Name Required")).to_be_visible()
    expect(card).to_contain_text("At least 3 characters, matching ^[a-z]+$")
    expect(card.get_by_label("Mail")).to_have_attribute("type", "email")
    for tag in ("one", "two"):
        card.get_by_label(tag, exact=True).check()
    for typed, rule in (("ab", "at least 3"), ("ABC", "pattern"), ("abc", "at most 1")):
        card.get_by_label("Name").fill(typed)
        phone.tap("Answer")
        expect(card.get_by_role("alert")).to_contain_text(rule)
    card.get_by_label("one", exact=True).uncheck()
    phone.reload()
    card.get_by_label("Key").fill("hunter2")
    assert "hunter2" not in phone.page.evaluate("JSON.stringify(localStorage)")
    phone.tap("Answer")

    card.get_by_label("One file, no server").check()
    phone.tap("Answer")
    expect(card).to_contain_text("Which database? Required")
    phone.tap("Decline")
    assert [result.get("content") for result in results(turn.text())] == [
        {"name": "abc", "tags": ["two"], "key": "hunter2"},
        {"question_0": "SQLite"},
        None,
    ]
    history = ["Name: abc tags: two Key: (hidden)", "Database: SQLite", "Declined"]
    expect(phone.log.locator(".answered p")).to_have_text(history)
    phone.reload()
    expect(phone.log.locator(".answered p")).to_have_text(history)


@pytest.mark.full
def test_the_phone_answers_a_form_in_a_scripts_turn(browser, shared):
    phone, editor, session = beside_an_editor(browser, shared)
    editor.close()
    with Terminal(shared, f"test@{shared.url}", "-p", "form", "--session", session) as script:
        script.expect("left to the session's other clients")
        phone.page.get_by_label("Project name").fill("orders")
        phone.page.get_by_label("SQLite").check()
        phone.tap("Answer")
        script.expect('"database": "sqlite"')
        assert script.wait() == 0


def test_pairing_again_warns_and_a_used_link_leads_on(browser, server):
    used = server.admin("POST", "/pair").json()["url"]
    phone = Phone(browser, server, used)
    phone.start_session()
    phone.prompt("gate never")
    expect(phone.badge).to_have_text("Working")
    phone.page.goto(used)
    expect(phone.page.locator("#pair")).to_contain_text("stops the turn that it is running")
    phone.tap("Pair")
    expect(phone.alert).to_contain_text("has been used already")
    phone.page.get_by_role("link", name="Keep the pairing").tap()
    expect(phone.page.locator(".session")).to_contain_text("Working")

    server.create_token("other")
    printed = server.actp("pair", "--token", "other", check=True).stderr
    phone.page.goto(used)
    phone.tap("Pair")
    phone.page.get_by_label("Code").fill(re.search(r"instead: (\S+)", printed)[1].lower())
    phone.page.evaluate("() => { WebSocket = class { close() {} } }")  # no list can arrive
    phone.tap("Pair")
    expect(phone.page.get_by_role("heading", name="Sessions")).to_be_visible()
    assert phone.page.locator(".session").count() == 0
    assert "paired with other" in server.actp("token", "list").stdout


def test_folders_search_and_removal_on_a_wide_screen(browser, server):
    for name in ("website/src", "api/src"):
        server.folder(f"project/{name}")
    (server.workspace / "out").symlink_to(server.root)
    for folder in ("..", "out", "%00"):
        assert server.http(f"/chat/folders?workspace=project&folder={folder}").status == 404
    editor = server.connect()
    editor.ask(editor.new_session(cwd=str(server.workspace / "api/src")), "echo first")
    phone = Phone(browser, server, viewport=DESKTOP["viewport"])
    phone.tap("New session")
    expect(phone.page.locator("#folders button")).to_have_text(["api", "website"])
    for name in ("website", "src", "Start"):
        phone.page.get_by_role("dialog").get_by_text(name, exact=True).tap()
    phone.prompt("cwd")
    expect(phone.log).to_contain_text("project/website/src")
    listed = phone.page.locator(".session")
    expect(listed).to_contain_text(["project/website/src", "project/api/src"])
    expect(listed.first).to_have_attribute("aria-current", "page")
    phone.page.get_by_label("Search").fill("FIRST api")
    expect(listed).to_have_text([re.compile("echo first")])

    expect(phone.badge).to_have_text("Ready")
    phone.draft.fill("not yet sent")
    session = phone.page.url.rpartition("=")[2]
    assert server.http(f"/api/v1/agents/test/sessions/{session}", "DELETE").status == 200
    expect(phone.badge).to_have_text("Removed")
    expect(phone.draft).to_have_value("not yet sent")
    expect(phone.button("Send")).to_be_disabled()


def test_pickers_commands_and_files(browser, shared):
    phone, editor, session = beside_an_editor(browser, shared)
    page = phone.page
    mode = page.get_by_label("Mode", exact=True)
    page.get_by_label("Model").select_option("large")
    expect(page.get_by_label("Model")).to_have_value("large")
    editor.request("session/set_mode", sessionId=session, modeId="plan")
    expect(mode).to_have_value("plan")
    phone.reload()
    assert editor.ask_json(session, "mode") == {"mode": "plan", "model": "large"}

    commands = [{"name": "review", "description": "Look"}, {"name": "init", "description": ""}]
    editor.ask(session, update("available_commands_update", availableCommands=commands))
    phone.draft.fill("/re")
    page.get_by_role("group", name="Commands").get_by_role("button").tap()
    expect(phone.draft).to_have_value("/review ")

    files = {
        "photo.jpg": base64.b64decode(page.evaluate(PICTURE)),
        "notes.txt": "caf\u00e9".encode(),
        "heic.png": b"\0\0\0\x18ftypheic" + bytes(100),
        "paper.pdf": b"%PDF\0\xff",
    }
    page.locator("#file-input").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(phone.alert).to_contain_text(re.compile("cannot read the image heic.png.*paper.pdf is"))
    phone.reload()
    phone.prompt("echo with files")
    expect(phone.log.locator(".prompt img")).to_be_visible()
    sent = wait_until(lambda: [m for m in shared.agent_lines() if b"echo with files" in m])
    _, image, text = json.loads(sent[0])["params"]["prompt"]
    assert image["mimeType"] == "image/png"
    assert struct.unpack("!II", base64.b64decode(image["data"])[16:24]) == (1568, 784)
    assert text["resource"]["text"] == "caf\u00e9"


@pytest.mark.full
def test_chromium_can_install_it(browser, shared):
    page = Phone(browser, shared).page
    devtools = page.context.new_cdp_session(page)
    manifest = devtools.send("Page.getAppManifest")
    assert manifest["errors"] == [] and manifest["manifest"]["startUrl"] == f"{shared.url}/chat"
    problems = devtools.send("Page.getInstallabilityErrors")["installabilityErrors"]
    assert {each["errorId"] for each in problems} <= {"in-incognito"}


@pytest.mark.full
@pytest.mark.parametrize(("agent", "mode"), [("claude", "acceptEdits"), ("codex", "agent")])
def test_with_the_real_agents(browser, make_server, agent, mode):
    with ScriptedModel() as model:
        server = make_server(start=False)
        server.configure(agents=[getattr(real_agents, agent)(server.home.parent, model.url)])
        phone = Phone(browser, server.start())
        phone.start_session()
        phone.draft.fill("/compac")
        expect(phone.page.get_by_role("group", name="Commands")).to_contain_text("/compact")
        phone.prompt("do:shell touch made.txt")
        phone.tail.locator(".primary").tap()
        expect(phone.log.get_by_label("Done")).to_have_count(1)
        assert (server.workspace / "made.txt").exists()

        expect(phone.badge).to_have_text("Ready")
        phone.prompt(REAL_EDITS[agent])
        expect(phone.tail.locator(".diff")).to_contain_text(re.compile(r"new\.txt.*\+hello", re.S))
        phone.tail.locator(".primary").tap()
        expect(phone.log.get_by_label("Done")).to_have_count(2)
        assert (server.workspace / "new.txt").read_text() == "hello\n"

        picture = base64.b64decode(phone.page.evaluate(PICTURE))
        files = {"a.png": picture, "a.txt": b"do:images"}  # only the file has the command
        phone.page.locator("#file-input").set_input_files(
            [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        )
        phone.prompt("Look")
        expect(phone.log.locator(".prose").last).to_have_text(re.compile(r"images: \[\d+\]"))
        picker = phone.page.get_by_label("Mode", exact=True)
        picker.select_option(mode)
        expect(picker).to_have_value(mode)
        picker = phone.page.get_by_label("Model")
        other = picker.locator("option:not(:checked)").first.get_attribute("value")
        picker.select_option(other)
        expect(picker).to_have_value(other)
