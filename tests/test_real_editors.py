"""Unmodified Zed, Toad and Claude Code. Only the model is scripted. `make test-editors` runs these.

Each test leaves screenshots and Zed's log in its `tmp_path`.
"""

import re
from functools import partial

import pytest
from support import ACTP, agent_entry, counted, real_agents, scripted_model, wait_until
from support.copies import commit, edit
from support.here import blind_to, copy_of, make_project
from support.scripted_model import ScriptedModel, Text, ToolCall
from support.toad import Toad
from support.zed import QUESTION, Zed

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

IN_PROJECT = ("--cwd", "actp://project")
CHUNKS = 150
STREAM = f"do:stream {CHUNKS} 70"


@pytest.fixture
def claude(make_server):
    """A running server whose agent is Claude Code."""
    with ScriptedModel() as model:
        server = make_server(start=False)
        server.configure(agents=[real_agents.claude(server.home.parent, model.url)])
        yield server.start()


def sessions(server, state):
    return [session for session in server.status()["sessions"] if session["state"] == state]


def wait_for(server, state):
    return wait_until(lambda: sessions(server, state), f"a session to be {state}")[0]["id"]


def cut_and_kill(server, proxy):
    """Both, in the middle of the answer to STREAM."""
    session = wait_for(server, "running")
    wait_until(lambda: counted(3) in server.actp("sessions", "show", session).stdout, "a chunk")
    proxy.cut_and_wait()
    assert sessions(server, "running"), "the turn was over too soon"
    server.kill()
    server.start()
    wait_for(server, "idle")


def has_each_chunk_once(shown):
    answer = re.sub(r"actp:.*", "", shown.rpartition(STREAM)[2])  # a slow restart is announced
    return re.findall(r"\d+", answer)[:CHUNKS] == counted(CHUNKS).split()


def test_zed_loses_nothing_in_a_cut_and_a_server_kill(claude, tmp_path):
    proxy = claude.proxy()
    file = claude.workspace / "hello.txt"
    with Zed(claude, tmp_path) as zed:
        zed.set_up("claude", *IN_PROJECT, via=proxy)
        zed.start()
        zed.new_thread()
        zed.say(f"do:write {file} hello")
        wait_for(claude, "waiting")
        proxy.cut_and_wait()
        zed.allow()
        zed.screen.see("tool result")
        assert file.read_text() == "hello\n" and not any(zed.project.iterdir())

        wait_for(claude, "idle")
        zed.say(STREAM)
        cut_and_kill(claude, proxy)
        zed.screen.see(f"{CHUNKS - 2} {CHUNKS - 1}")
        assert has_each_chunk_once(zed.thread())


GREET = '''"""Greets people."""


def greet(name):
    return f"Hello, {name}!"
'''


def give_a_default(server, conversation):
    """A model's script: it reads greet.py, edits it, and reports the greeting that it read."""
    if not conversation.tools:
        return Text(["ok"])
    file = {"file_path": str(copy_of(server) / "greet.py")}
    if conversation.tool_result is None:
        return ToolCall("Read", file)
    if "def greet(name):" in conversation.tool_result:
        read = re.search(r'def greet\(name\):[^"]*"([\w ]+),', conversation.tool_result)
        server.greeting = read[1]
        return ToolCall("Edit", file | {"old_string": "(name)", "new_string": '(name="traveller")'})
    return Text([f'Done. `greet()` now returns "{server.greeting}, traveller!".'])


def test_claude_works_on_the_folder_that_zed_has_open(make_server, tmp_path, monkeypatch):
    server = make_server(start=False)
    monkeypatch.setattr(scripted_model, "decide", partial(give_a_default, server))
    project = make_project(server)
    file = project / "greet.py"
    commit(project, {"greet.py": GREET})
    edit(project, "greet.py", "Hello", "Good morning")
    layout = {"project_panel": {"starts_open": False}, "agent": {"default_width": 560}}
    with ScriptedModel() as model, Zed(server, tmp_path, layout) as zed:
        server.configure(agents=[real_agents.claude(server.home.parent, model.url)])
        server.start(command=[*blind_to(server.root / "laptop"), *ACTP])
        zed.set_up("claude", "--here")
        zed.start(file, wrapper=blind_to(server.home.parent))
        zed.screen.see("Greets people")
        zed.new_thread()
        zed.say("Give the name in greet.py a default.")
        zed.allow()
        zed.screen.see("now returns")
        zed.screen.screenshot("here")
        assert server.greeting == "Good morning"
        expected = GREET.replace("Hello", "Good morning").replace("(name)", '(name="traveller")')
        assert file.read_text() == expected

        def open_file():
            zed.screen.click("Greets people")
            zed.screen.press("ctrl+a", "ctrl+c")
            return zed.screen.clipboard()

        wait_until(lambda: open_file() == expected, "the edit in Zed's buffer")


def test_zed_opens_twelve_threads_in_a_row(server, tmp_path):
    with Zed(server, tmp_path) as zed:
        zed.set_up("test", *IN_PROJECT)
        zed.start()
        for _ in range(12):
            zed.new_thread()
        zed.say("stream 5")
        zed.screen.see(counted(5))


def test_a_reopened_thread_has_its_slash_commands(claude, tmp_path):
    command = "---\ndescription: Greets the harbour\n---\ndo:echo the command has run\n"
    real_agents.write(claude.workspace / ".claude/commands/wave.md", command)
    other = claude.connect("claude")  # it keeps the session live, so that actp answers the load
    other.ask(other.new_session(), "do:echo lighthouse")
    with Zed(claude, tmp_path) as zed:
        zed.set_up("claude", *IN_PROJECT)
        zed.start()
        zed.new_thread()
        zed.reopen("lighthouse")
        zed.screen.see("for commands")
        zed.say("/wave now")
        zed.screen.see("the command has run")


def test_zed_closes_a_question_that_was_answered_elsewhere(claude, tmp_path):
    with Zed(claude, tmp_path) as zed:
        zed.set_up("claude", *IN_PROJECT)
        zed.start()
        zed.new_thread()
        zed.say("do:shell touch begun; until test -e gate; do sleep 0.1; done")
        zed.screen.see(QUESTION)
        zed.screen.screenshot("asked")
        phone = claude.connect("claude")
        phone.load(wait_for(claude, "waiting"))
        phone.choose(phone.question())
        wait_until((claude.workspace / "begun").exists, "the command to start")
        zed.screen.see("This question was answered elsewhere")
        zed.screen.screenshot("answered")
        assert not zed.screen.find(QUESTION)
        (claude.workspace / "gate").touch()
        zed.screen.see("tool result")


def test_zed_shows_what_is_wrong(server, tmp_path):
    proxy = server.proxy()
    tools = {"context_servers": {"notebook": {"command": "/bin/cat", "args": []}}}
    with Zed(server, tmp_path, settings=tools) as zed:

        def shows(text):
            zed.screen.see(text)
            zed.screen.screenshot(text.replace(" ", "-"))

        zed.set_up("test", *IN_PROJECT, via=proxy)
        proxy.refuse()
        zed.start()
        zed.ask_for_thread()
        shows("no actp server answers")

        proxy.restore()
        zed.new_thread()
        shows("notebook")
        zed.say("fail -32000 Authentication required")
        shows("must be logged in on workstation")

        zed.new_thread()
        zed.say("gate never")
        wait_for(server, "running")
        proxy.refuse()
        shows("Lost the connection to workstation")
        zed.screen.press("Escape")
        shows("the agent may still be working")
        proxy.restore()
        shows("The agent has now stopped")

        server.actp("token", "revoke", "laptop", check=True)
        shows("This thread is disconnected")
        zed.say("echo more")
        shows("remote session lost")
    assert not any(b"actp:**" in line for line in server.agent_lines())


def test_zed_shows_how_to_log_in_before_a_session_opens(make_server, tmp_path):
    server = make_server(agents=[agent_entry("test", "--needs-login")])
    with Zed(server, tmp_path) as zed:
        zed.set_up("test", *IN_PROJECT)
        zed.start()
        zed.ask_for_thread()
        zed.screen.see("must be logged in on workstation")


def test_toad_loses_nothing_in_a_cut_and_a_server_kill(claude):
    proxy = claude.proxy()
    file = claude.workspace / "hello.txt"
    with Toad(claude, f"claude@{proxy.url}", *IN_PROJECT) as toad:
        wait_for(claude, "idle")
        toad.see("How can I help you")
        toad.say(f"do:write {file} hello")
        toad.see("Yes")
        proxy.refuse()
        toad.press("Enter")
        toad.see("Lost the connection")
        proxy.restore()
        toad.see("tool result")
        assert file.read_text() == "hello\n"

        wait_for(claude, "idle")
        toad.say(STREAM)
        cut_and_kill(claude, proxy)
        wait_until(lambda: has_each_chunk_once(toad.screen()), "each chunk, once")
        toad.press("C-q")
        wait_until(lambda: not claude.status()["links"], "its link to end")
