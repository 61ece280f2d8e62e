"""The chat page in Chromium: starting a job, and what came of it."""

import re
import shlex

import pytest
from playwright.sync_api import expect
from support import agent_entry, jobs, real_agents
from support.copies import commit, git
from support.phone import Phone
from support.prompts import update
from support.scripted_model import ScriptedModel

from actp.doors.chat.overview import LISTED_SESSIONS


def make_repository(server):
    git(server.workspace, "init", "-qb", "main")
    commit(server.workspace, {"src/main.py": "print(1)\n"})


def write_job(phone, task, permissions="Ask me", check=""):
    phone.tap("New job")
    phone.page.get_by_label("Task").fill(task)
    phone.page.get_by_label("Permissions").select_option(label=permissions)
    phone.page.get_by_label("Check Optional").fill(check)


def outcome(phone):
    return phone.page.get_by_role("region", name="Outcome")


def test_a_job_is_started_and_shows_its_outcome_cost_and_changes(browser, server):
    make_repository(server)
    phone = Phone(browser, server, viewport={"width": 320, "height": 568})
    cost = update("usage_update", used=1, size=9, cost={"amount": 0.25, "currency": "USD"})
    task = f"permission\nshell echo made > made.txt\n{cost}"
    write_job(phone, task, "Allow everything", "test -f made.txt")
    phone.page.get_by_label("Retries").fill("2")
    phone.page.locator("#folders").get_by_text("src").tap()
    for _ in range(2):
        phone.page.reload()
        phone.tap("New job")
        expect(phone.page.get_by_label("Task")).to_have_value(task)
        expect(phone.page.get_by_label("Retries")).to_have_value("2")
        expect(phone.page.get_by_label("Permissions")).to_be_in_viewport()
    expect(phone.page.get_by_text("test in project/src")).to_be_in_viewport()
    expect(phone.button("Start")).to_be_in_viewport(ratio=1)
    phone.tap("Start")

    expect(phone.badge).to_have_text("Done")
    expect(phone.page.locator("#heading")).to_contain_text("project/src ·")
    expect(phone.log).to_contain_text("permission: allow")
    expect(outcome(phone)).to_contain_text("test -f made.txt passed")
    expect(outcome(phone)).to_contain_text("0.25 USD · 1 turn")
    phone.tap("See the changes")
    expect(phone.page.locator(".changed")).to_contain_text(["src/made.txt"])
    assert not (server.workspace / "src/made.txt").exists()
    take = shlex.split(outcome(phone).locator("p code").inner_text())
    server.client_actp("remote", "add", "box", server.url, "--token-stdin", input=server.token)
    server.client_actp(*take[1:], cwd=server.workspace, check=True)
    assert (server.workspace / "src/made.txt").read_text() == "made\n"

    phone.tap("Close")
    phone.back()
    expect(phone.page.locator(".session .badge")).to_have_text("Done")
    phone.tap("New job")
    expect(phone.page.get_by_label("Task")).to_be_empty()
    expect(phone.page.get_by_label("Permissions")).to_have_value("")


@pytest.mark.full
def test_a_job_asks_is_retried_and_shows_why_its_check_failed(browser, server):
    phone = Phone(browser, server)
    write_job(phone, "permission", check=r"printf '\033[31m<b>wrong</b>'; exit 3")
    phone.page.get_by_label("Retries").fill("1")
    phone.tap("Start")
    phone.tap("Allow")
    expect(phone.badge).to_have_text("Check failed")
    expect(outcome(phone)).to_contain_text("exited with 3")
    expect(outcome(phone).locator("pre")).to_have_text("<b>wrong</b>")
    expect(outcome(phone)).to_contain_text("The agent reported no cost.")
    assert len(jobs.prompts(server)) == 2
    expect(phone.tail.locator(".bubble")).to_have_count(0)
    phone.reload()
    expect(phone.log.locator(".notice")).to_contain_text(["The check", "The check"])
    phone.prompt("echo by myself")
    expect(phone.badge).to_have_text("Ready")
    expect(outcome(phone)).to_be_hidden()


@pytest.mark.full
def test_a_job_is_stopped_while_it_is_queued_or_checked(browser, make_server):
    server = make_server(max_jobs=1)
    checked = jobs.start(server, "echo first", check="sleep 600")
    queued = jobs.start(server, "echo second")
    phone = Phone(browser, server)
    expect(phone.page.locator(".session .badge")).to_have_text(["Checking", "Queued"])
    phone.open(queued)
    expect(phone.tail).to_contain_text(re.compile("echo second.*waits for its turn", re.S))
    phone.tap("Stop")
    expect(outcome(phone)).to_have_text("The job was stopped")
    expect(phone.tail).to_contain_text(re.compile("echo second.*Never sent", re.S))

    phone.open(checked)
    phone.prompt("echo afterwards")
    expect(phone.tail).to_contain_text("Sent when the job ends")
    phone.tap("Stop")
    expect(phone.log.locator(".prose").last).to_have_text("afterwards")
    assert jobs.prompts(server) == ["echo first", "echo afterwards"]


@pytest.mark.full
def test_a_queued_job_is_listed_behind_many_newer_sessions(browser, make_server):
    server = make_server(max_jobs=1)
    jobs.start(server, "gate never")
    jobs.start(server, "echo old")
    editor = server.connect()
    for _ in range(LISTED_SESSIONS):
        editor.ask(editor.new_session(), "echo newer")
    expect(Phone(browser, server).page.locator(".session").nth(1)).to_contain_text("Queued")


@pytest.mark.full
def test_a_refusal_keeps_the_task_and_a_lost_reply_starts_one_job(browser, make_server):
    server = make_server(agents=[agent_entry(permissions="auto_deny")])
    phone = Phone(browser, server)
    write_job(phone, "echo once", "Allow everything")
    phone.tap("Start")
    expect(phone.alert).to_contain_text("cannot allow everything")
    phone.page.get_by_label("Permissions").select_option("no")

    def lose_the_reply(route):
        assert route.fetch().ok
        route.abort()

    phone.page.route("**/jobs", lose_the_reply, times=1)
    phone.tap("Start")
    expect(phone.alert).to_contain_text("cannot be reached")
    phone.page.reload()
    phone.tap("New job")
    phone.tap("Start")
    expect(phone.badge).to_have_text("Done")
    assert len(server.status()["sessions"]) == 1
    assert jobs.prompts(server) == ["echo once"]


@pytest.mark.full
@pytest.mark.parametrize(("agent", "spent"), [("claude", "USD · .* tokens"), ("codex", "tokens")])
def test_jobs_of_the_real_agents(browser, make_server, agent, spent):
    with ScriptedModel() as model:
        server = make_server(start=False)
        server.configure(agents=[getattr(real_agents, agent)(server.home.parent, model.url)])
        make_repository(server)
        phone = Phone(browser, server.start())
        write_job(phone, "do:shell touch made.txt", "Allow everything", "test -f made.txt")
        phone.tap("Start")
        expect(phone.badge).to_have_text("Done")
        expect(outcome(phone).locator(".spent")).to_have_text(re.compile(spent))
        phone.back()
        write_job(phone, "do:fail 400")
        phone.tap("Start")
        expect(outcome(phone)).to_contain_text("The job failed")
