"""Jobs with unmodified Claude Code and Codex."""

import json

import pytest
from support import need, stock_agents, wait_until
from support.copies import LINES, contents, write
from support.here import make_project
from support.jobs import reaches, run, start, wait
from support.scripted_model import ScriptedModel

pytestmark = pytest.mark.full
KEY = "sk-made-up-0123456789"


@pytest.fixture
def server(make_server):
    with ScriptedModel() as model:
        server = make_server(start=False)
        claude = {"WHO": "claude", "ANTHROPIC_API_KEY": KEY}
        agents = [
            stock_agents.set_up(server, stock_agents.claude, model, env=claude),
            stock_agents.set_up(server, stock_agents.codex, model, env={"WHO": "codex"}),
        ]
        login = {"auth_mode": "apikey", "OPENAI_API_KEY": KEY}
        write(server.home.parent, {".codex/auth.json": json.dumps(login)})
        server.configure(agents=agents)
        yield server.start()


def test_two_agents_outlast_the_server_and_the_one_that_passes_is_taken(server):
    project = make_project(server)
    work = (
        "touch began; until [ -e go ]; do sleep 0.1; done; rm began go; sed -i 1s/^/$WHO/ notes.txt"
    )
    flags = "--here", "--yes", "--check", "grep -q ^codex notes.txt"
    ids = run(server, f"do:run {work}", *flags, agent="claude,codex", cwd=project)

    def at_work():
        return list(server.home.glob("copies/*/job-*/began"))

    wait_until(lambda: len(at_work()) == 2, "both agents' commands")
    server.kill()
    for began in at_work():
        began.with_name("go").touch()
    wait_until(lambda: not at_work())
    server.start()
    code, (best, other) = wait(server, *ids)
    assert (code, best["outcome"], other["outcome"]) == (1, "done", "check_failed")
    assert (best["agent"], best["turns"], other["turns"]) == ("codex", 1, 1)
    assert best["changes"] == other["changes"] == {"files": 1, "added": 1, "removed": 1}

    write(project, {"notes.txt": f"{LINES}mine\n", "draft.txt": "mine\n"})
    mine = contents(project)
    server.client_actp("take", f"{best['id']}@{server.url}", cwd=project, check=True)
    assert (project / "notes.txt").read_text() == f"codex{LINES}mine\n"
    server.client_actp("undo", f"{best['id']}@{server.url}", cwd=project, check=True)
    assert contents(project) == mine


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_models_error_a_refusal_a_retry_and_a_later_prompt(server, agent):
    def ends(outcome, prompt, **fields):
        return reaches(server, start(server, prompt, agent=agent, **fields), outcome, agent)

    failed = ends("failed", "do:fail 400", check="true")
    assert failed["check"] is None and "scripted" in f"{failed['error']} {failed['answer']}".lower()
    refused = start(server, "do:run touch written", agent=agent, answer="no")
    assert wait(server, refused)[1][0]["outcome"] in ("done", "cancelled")  # Codex gives up
    assert not (server.workspace / "written").exists()
    fixable = "test -e fixed || { printf 'do%s\\n' ':run touch fixed'; false; }"
    fixed = ends("done", "do:echo first", check=fixable, retries=1, answer="yes")
    assert fixed["turns"] == 2
    later = f"{agent}@{server.url}", "--session", fixed["id"], "-p", "do:recall"
    assert "first" in server.client_actp(*later, check=True).stdout


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_sandboxed_job_answers_and_its_check_has_no_key(server, agent):
    need("bwrap")
    project = make_project(server)
    token = server.create_token("guest", workspaces=["project"], sandbox=True)
    check = "test -e made && ! cat /proc/*/environ | grep -ac 'made[-]up'"
    flags = "--here", "--yes", "--check", check
    (id,) = run(server, "do:run touch made", *flags, agent=agent, cwd=project, token=token)
    code, (ended,) = wait(server, id, token=token)
    assert code == 0, str(ended)
