"""`actp run` and `actp wait`, in a folder that is no repository."""

import json
import random
import time
import uuid

import pytest
from support import Network, agent_entry, gone, need, wait_until
from support.fleet import Fleet
from support.jobs import path_of, post, prompts, reaches, run, start, wait

from actp.cli.run import parse_addresses

CODEX_ERROR = {
    "sessionUpdate": "session_info_update",
    "_meta": {"codex": {"threadStatus": {"type": "systemError"}}},
}
AWAIT_GO = "echo $$ >> pids; until [ -e go ]; do sleep 0.02; done"


def pids(server, count):
    path = server.workspace / "pids"
    wait_until(lambda: path.exists() and path.read_text().count("\n") == count, "the command")
    return list(map(int, path.read_text().split()))


def test_run_returns_at_once_and_wait_lists_the_best_first(server):
    flags = "--check", "echo broken; exit 3", "--title", "first"
    (bad,) = run(server, "gate go\necho one", *flags)
    (good,) = run(server, "permission\nmode", "--yes", "--check", "true", "--model", "LARGE")
    early = server.client_actp("wait", f"{bad}@{server.url}", "--timeout", "0")
    assert early.returncode == 124
    server.open_gate("go")
    shown = server.client_actp("wait", f"first@{server.url}", f"{good[:8]}@{server.url}")
    assert shown.returncode == 1
    first, second = shown.stdout.split("\n\n")
    assert first.startswith(good) and "done, check passed" in first and '"large"' in first
    assert second.startswith(bad) and "check failed" in second
    assert second.splitlines()[1:] == [
        "  one",
        "  $ echo broken; exit 3  (exit code 3)",
        "  broken",
    ]
    assert wait(server, good)[0] == 0
    (answered,) = server.audit("permission_answered")
    assert (answered["by"], answered["flag"], answered["token"]) == ("job", "--yes", "laptop")
    assert [entry["exit_code"] for entry in server.audit("job_command")] == ["3", "0"]
    assert "check failed" in server.actp("sessions").stdout


def test_each_way_of_failing_is_a_failure_and_is_not_checked(server):
    cases = {
        "fail -32603 overloaded": "overloaded",
        f"update {json.dumps(CODEX_ERROR)}": "met an error",
        "exit 3": "exited with code 3",
    }
    for prompt, reason in cases.items():
        ended = reaches(server, start(server, prompt, check="touch checked"), "failed")
        assert reason in ended["error"]
    assert not (server.workspace / "checked").exists()
    wrong = server.client_actp("run", f"test@{server.url}", "--model", "huge", "echo")
    assert wrong.returncode == 1 and "large" in wrong.stderr
    refused = reaches(server, start(server, "echo", mode="bypassPermissions"), "failed")
    assert "mode not allowed" in refused["error"]
    assert (
        "oops"
        in reaches(server, start(server, "echo", setup="echo oops; false"), "failed")["error"]
    )
    assert sorted(prompts(server)) == sorted(cases)


def test_an_ordinary_session_has_an_outcome_too(server):
    client = server.connect()
    session = client.new_session()
    client.prompt(session, f"update {json.dumps(CODEX_ERROR)}").text()
    reaches(server, session, "failed")
    client.prompt(session, "echo fine").text()
    assert reaches(server, session, "done")["answer"] == "fine"


def test_a_question_waits_for_any_client_and_the_session_goes_on_after_the_job(make_server):
    server = make_server(max_jobs=1)
    id = start(server, "permission", check="false")
    reaches(server, id, "needs_you")
    (server.workspace / "other").mkdir()
    reaches(server, start(server, "echo", cwd="actp://project/other"), "done")
    client = server.connect()
    client.load(id)
    client.choose(client.question())
    reaches(server, id, "check_failed")
    assert "permission" in client.prompt(id, "recall").text()
    assert reaches(server, id, "done")["check"] is None


def test_no_refuses_and_an_unanswered_question_fails_the_job(make_server):
    server = make_server(prompt_timeout="100ms")
    reaches(server, start(server, "permission", answer="no"), "done")
    assert server.audit("permission_answered")[0]["flag"] == "--no"
    assert "reject" in server.audit("permission_answered")[0]["option"]
    assert "nobody answered" in reaches(server, start(server, "permission"), "failed")["error"]


def test_a_failed_check_goes_back_to_the_agent(server):
    fixable = "test -e fixed || { echo 'shell touch fixed'; false; }"
    ended = reaches(server, start(server, "echo", check=fixable, retries=3), "done")
    assert ended["turns"] == 2 and ended["check"]["passed"]
    ended = reaches(server, start(server, "echo", check="false", retries=1), "check_failed")
    assert ended["turns"] == 2


def test_jobs_wait_their_turn_and_can_be_cancelled_at_any_stage(make_server):
    server = make_server(max_jobs=1)
    (server.workspace / "other").mkdir()
    checking = start(server, "echo a", check=AWAIT_GO)
    queued, running, last = (
        start(server, prompt, cwd="actp://project/other")
        for prompt in ("echo b", "gate x", "echo c")
    )
    (pid,) = pids(server, 1)
    client = server.connect()
    client.load(last)
    follow_up = client.prompt(last, "echo d")
    assert server.http(path_of(queued), "DELETE").status == 409

    def cancel(id, stage):
        reaches(server, id, stage)
        assert server.http(path_of(id) + "/cancel", "POST").json() == {"cancelled": True}
        reaches(server, id, "cancelled")

    cancel(queued, "queued")
    cancel(checking, "checking")
    wait_until(lambda: "gate x" in prompts(server))
    cancel(running, "running")
    wait_until(lambda: gone(pid))
    follow_up.text()
    assert sorted(prompts(server)) == ["echo a", "echo c", "echo d", "gate x"]
    assert reaches(server, last, "done")["answer"] == "d"


@pytest.mark.full
def test_a_job_goes_on_through_a_kill_at_each_stage(make_server):
    server = make_server(agents=[agent_entry("test", "--hold", "session/new")])
    go = server.workspace / "go"
    id = start(server, "gate turn\npermission", answer="yes", setup=AWAIT_GO, check=AWAIT_GO)

    def crash():
        server.kill()
        server.start()

    pids(server, 1)
    crash()
    assert gone(pids(server, 2)[0])
    go.touch()
    wait_until(lambda: len(server.agent_received("session/new")) >= 1)
    reaches(server, id, "running")
    go.unlink()
    crash()
    server.open_gate("hold")
    wait_until(lambda: prompts(server))
    server.kill()
    server.open_gate("turn")
    server.start()
    pids(server, 3)
    crash()
    assert gone(pids(server, 4)[2])
    go.touch()
    assert reaches(server, id, "done")["check"]["passed"]
    assert len(prompts(server)) == 1


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_no_prompt_runs_twice_or_is_lost_wherever_the_server_is_killed(make_server, seed):
    server = make_server()
    chance = random.Random(seed)
    ids = []
    for number in range(12):
        (server.workspace / str(number)).mkdir()
        check = f"test -e fixed || {{ echo 'echo {number}'; echo 'shell touch fixed'; false; }}"
        cwd = f"actp://project/{number}"
        prompt = f"echo {number}\npermission"
        ids.append(start(server, prompt, cwd=cwd, answer="yes", check=check, retries=1))
        time.sleep(chance.random() * 0.6)  # the moment of the kill, not a wait
        server.kill()
        server.start()
    assert [reaches(server, id, "done")["turns"] for id in ids] == [2] * len(ids)
    assert len(prompts(server)) == len(set(prompts(server))) == 2 * len(ids)


def test_a_request_that_is_sent_twice_starts_one_job(server):
    ids = [str(uuid.uuid4())]
    assert start(server, "echo", ids=ids) == start(server, "echo", ids=ids)
    reaches(server, ids[0], "done")
    assert len(prompts(server)) == 1
    other = server.create_token("other")
    assert post(server, "echo", token=other, ids=ids).status == 409
    assert server.http(path_of(ids[0]) + "/outcome", token=other).status == 404


def test_what_a_token_may_not_do_and_bad_requests_are_refused(server):
    reader = server.create_token("reader", permissions="auto_deny")
    for fields in ({"check": "true"}, {"setup": "true"}, {"answer": "yes"}):
        assert post(server, "echo", token=reader, **fields).status == 403
    assert post(server, "echo", cwd="/").status == 403
    assert post(server, "echo", agent="none").status == 404
    for fields in ({"retries": 1}, {"ids": ["../x"]}, {"answer": 1}, {"check": "\0"}, {"x": 1}):
        assert post(server, "echo", **fields).status == 400
    assert post(server, " ").status == 400
    assert server.http("/api/v1/sessions").json()["sessions"] == []


def test_a_flag_that_is_not_text_is_named(server):
    done = server.client_actp("run", f"test@{server.url}", "--check", "caf\udce9", "echo")
    assert (done.returncode, done.stderr) == (1, "actp: --check is not UTF-8 text.\n")


def test_revoking_a_token_ends_its_jobs(server):
    token = server.create_token("guest", user="laptop")
    at_work = start(server, "echo", token=token, check=AWAIT_GO)
    queued = start(server, "echo never", token=token)
    (pid,) = pids(server, 1)
    server.actp("token", "revoke", "guest", check=True)
    assert "guest" in reaches(server, queued, "failed")["error"]
    reaches(server, at_work, "failed")
    wait_until(lambda: gone(pid))
    assert prompts(server) == ["echo"]


def test_a_check_that_hangs_is_stopped(make_server):
    server = make_server(job_command_timeout="200ms")
    ended = reaches(server, start(server, "echo", check="sleep 300"), "check_failed")
    assert ended["check"]["exitCode"] is None


def test_a_sandboxed_tokens_check_is_confined(server):
    need("bwrap")
    token = server.create_token("guest", workspaces=["project"], sandbox=True)
    secret = server.folder("private") / "secret"
    secret.write_text("#!/bin/sh\necho hidden\n")
    secret.chmod(0o755)
    id = start(server, "echo", token=token, setup="touch made", check=str(secret))
    assert reaches(server, id, "check_failed", token=token)["check"]["exitCode"] == 127
    assert (server.workspace / "made").exists()


@pytest.mark.full
def test_a_job_starts_and_is_awaited_through_a_gateway():
    with Fleet() as fleet:
        host, gateway = fleet.host("ws1"), fleet.gateway()
        for agent in ("test", "ws1.test"):
            order = "run", f"{agent}@{gateway.url}", "--here", "--model", "large", "shell touch x"
            options = {"token": fleet.token, "cwd": host.folder("app"), "check": True}
            name = f"{host.client_actp(*order, **options).stdout.strip()}@{gateway.url}"
            assert "done" in host.client_actp("wait", name, **options).stdout
        assert host.client_actp("take", name, **options).stdout == "x\n"


@pytest.mark.full
def test_a_job_starts_and_is_taken_over_ssh(make_host, laptop):
    laptop.knows(make_host().preinstall()).up()
    project = laptop.home / "app"
    project.mkdir()
    (project / "file").write_text("kept\n")
    options = {"cwd": project, "check": True}
    order = "demo@devbox", "--here", "--check", "cp file made", "--title", "one", "echo hi"
    laptop.actp("run", *order, **options)
    assert "check passed" in laptop.actp("wait", "one", **options).stdout
    assert laptop.actp("take", "one", **options).stdout == "made\n"


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("a,b@one", "a@one b@one"),
        ("a@one,b@two", "a@one b@two"),
        ("a,b@one,two", "a@one b@one a@two b@two"),
        ("a@ssh://me@one,ssh://me@two", "a@ssh://me@one a@ssh://me@two"),
    ],
)
def test_addresses(word, expected):
    assert list(map("@".join, parse_addresses(word))) == expected.split()


def test_a_job_past_the_size_limit_is_refused(server):
    path = "/api/v1/agents/test/jobs"
    declared = server.http(path, "POST", headers={"Content-Length": str(25 << 20)}, body=b"{")
    chunked = server.http(path, "POST", body=iter([b" " * (24 << 20), b"{"]))
    for response in (declared, chunked):
        assert response.status == 413
        assert response.json()["message"] == "a job may have 24 MiB"


def test_a_clients_stop_ends_a_job_that_has_no_turn(server):
    checking = start(server, "echo", check=AWAIT_GO)
    queued = start(server, "echo never")
    pids(server, 1)
    client = server.connect()
    for id in (queued, checking):
        client.load(id)
        client.cancel(id)
        reaches(server, id, "cancelled")
    assert prompts(server) == ["echo"]


def test_a_missing_login_is_told_with_the_command_to_run_here(make_server):
    server = make_server(agents=[agent_entry("test", "--needs-login")])
    (id,) = run(server, "echo")
    told = server.client_actp("wait", f"{id}@{server.url}").stdout
    assert f"actp login test@{server.url}" in told and "could not bring" not in told


def test_one_command_starts_a_job_on_each_server(server, make_server):
    for name, each in (("one", server), ("two", make_server())):
        add = "remote", "add", name, each.url, "--token-stdin"
        server.client_actp(*add, input=each.token + "\n", check=True)
    ids = server.client_actp("run", "test@one,two", "echo hello", check=True).stdout.split()
    waited = server.client_actp("wait", "--json", *ids, check=True)
    sessions = json.loads(waited.stdout)["sessions"]
    assert sorted(each["server"] for each in sessions) == ["one", "two"]
    assert [each["outcome"] for each in sessions] == ["done", "done"]


@pytest.mark.full
def test_wait_misses_no_job_of_a_title_on_a_slow_server(make_server):
    near, far = make_server(), make_server()
    slow = far.proxy(network=Network(round_trip=1.3, bits_per_second=10e6, buffer_bytes=100_000))
    for name, url, token in (("near", near.url, near.token), ("far", slow.url, far.token)):
        near.client_actp("remote", "add", name, url, "--token-stdin", input=token, check=True)
    start(near, "echo", title="port")
    start(far, "echo", title="port", check="false")
    waited = near.client_actp("wait", "port")
    assert waited.returncode == 1 and "check failed" in waited.stdout
    far.stop()
    waited = near.client_actp("wait", "port")
    assert waited.returncode == 1 and "far may have sessions with that title" in waited.stderr
    near.client_actp("wait", "port@near", check=True)
    assert "a whole URL" in near.client_actp("diff", "port@127.0.0.1:1").stderr


def test_a_title_names_only_the_jobs_of_its_last_run(make_server):
    near, far = make_server(), make_server()
    for name, each in (("near", near), ("far", far)):
        add = "remote", "add", name, each.url, "--token-stdin"
        near.client_actp(*add, input=each.token, check=True)
    near.client_actp("run", "test@near", "--title", "port", "--check", "false", "echo", check=True)
    ids = near.client_actp("run", "test@near,far", "--title", "port", "echo", check=True).stdout
    waited = near.client_actp("wait", "--json", "port", check=True)
    assert {each["id"] for each in json.loads(waited.stdout)["sessions"]} == set(ids.split())
    assert "left out: 1" in waited.stderr
    near.client_actp("test@near", "--session", "port", "-p", "echo", check=True)
