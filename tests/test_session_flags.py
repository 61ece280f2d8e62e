"""--model, --mode, --title and --file, a remote's saved flags, and finding a session anywhere."""

import base64
import json
import socket

import pytest
from support import prompts, real_agents
from support.scripted_model import ScriptedModel

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def save(laptop, name, url, token):
    laptop.client_actp("remote", "add", name, url, "--token-stdin", input=token, check=True)


def listed(laptop, *filters):
    done = laptop.client_actp("sessions", "--json", *filters, check=True)
    return [(row["server"], row["title"]) for row in json.loads(done.stdout)["sessions"]]


def test_model_mode_and_files_reach_the_agent_and_wrong_ones_send_nothing(server):
    def run(*flags):
        return server.client_actp(f"test@{server.url}", "-p", "mode", *flags, cwd=server.root)

    (server.root / "a.txt").write_text("echo é")
    (server.root / "b.dat").write_bytes(PNG)
    (server.root / "c.txt").write_bytes(b"\xff\x00")
    for flags, why in (
        (["--model", "huge"], "no model 'huge'. Choose one of:\n  small"),
        (["--model", "large", "--mode", "x"], "no mode 'x'. Choose one of:\n  default"),
        (["--file", "c.txt"], "neither UTF-8 text"),
        (["--file", "missing"], "cannot read missing"),
    ):
        done = run(*flags)
        assert done.returncode == 1 and why in done.stderr
    assert not server.agent_received("session/prompt")
    assert not server.agent_received("session/set_config_option")
    done = run("--model", "LARGE", "--mode", "plan", "--file", "a.txt", "--file", "b.dat")
    assert '{"mode": "plan", "model": "large"}' in done.stdout
    [sent] = server.agent_received("session/prompt")
    _, text, image = sent["params"]["prompt"]
    assert text["resource"] == {"uri": "attachment:///a.txt", "text": "echo é"}
    assert (image["mimeType"], base64.b64decode(image["data"])) == ("image/png", PNG)


def test_saved_flags_set_up_new_sessions_and_give_way_to_typed_ones(server):
    def model(*flags):
        done = server.client_actp("test@ws", "-p", "mode", *flags, check=True)
        return json.loads(done.stdout)["model"]

    save(server, "ws", server.url, server.token)
    assert "test@ws" in server.client_actp("agents", check=True).stdout
    assert "cannot be saved" in server.client_actp("remote", "defaults", "ws", "--json").stderr
    server.client_actp("remote", "defaults", "ws", "--model", "other", "--yes", check=True)
    server.client_actp("remote", "defaults", "test@ws", "--model", "large", check=True)
    assert model() == "large"
    assert model("--model", "small") == model("--continue") == model("--no-defaults") == "small"
    assert "large" in server.client_actp("attach", "test@ws", "--new", input="mode").stdout
    assert "allow" in server.client_actp("test@ws", "-p", "permission").stdout
    assert "reject" in server.client_actp("test@ws", "--no", "-p", "permission").stdout
    server.client_actp("remote", "defaults", "test@ws", "--clear", check=True)
    assert "a saved flag" in server.client_actp("test@ws", "-p", "mode").stderr


def test_an_id_or_a_title_finds_a_session_on_any_remote(server, make_server):
    other = make_server()
    save(server, "one", server.url, server.token)
    save(server, "two", other.url, other.token)
    renaming = prompts.update("session_info_update", title="The agent's idea")
    server.client_actp("test@one", "-p", "echo first", check=True)
    server.client_actp("test@two", "--title", "port it", "-p", renaming, check=True)
    other.stop()
    other.start()
    assert listed(server) == [("two", "port it"), ("one", "echo first")]
    assert listed(server, "--search", "FIRST", "--agent", "test") == [("one", "echo first")]
    assert listed(server, "--state", "running") == []
    assert "again" in server.client_actp("attach", "port it", input="echo again", check=True).stdout
    [first] = server.status()["sessions"]
    server.client_actp("attach", first["id"][:-1], "--title", "port it", check=True)
    assert "2 sessions match" in server.client_actp("sessions", "rm", "port it").stderr
    assert "first" in server.client_actp("sessions", "show", "port it@one", check=True).stdout
    assert "again" in other.client_actp("attach", f"test@{other.url}", "port it").stdout
    assert "first" in server.actp("sessions", "show", "port it", check=True).stdout


def test_a_remote_that_is_offline_is_left_out_and_gets_no_other_token(server):
    server.client_actp(f"test@{server.url}", "-p", "echo hi", check=True)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name, listener in (("silent", silent), ("closed", closed)):
            save(server, name, f"http://127.0.0.1:{listener.getsockname()[1]}", "x")
        save(server, "ws", server.url, server.token)
        save(server, "twin", server.url, server.token)
        server.client_actp("remote", "add", "bare", server.url, check=True)
        (session,) = server.http("/api/v1/sessions").json()["sessions"]
        assert not server.client_actp("sessions", "show", session["id"][:4], check=True).stderr
        done = server.client_actp("sessions", check=True)
    assert done.stdout.count("echo hi") == 1
    assert (server.root / "laptop/.actp/cache/silent-silent").exists()
    for note in ("silent is left out", "closed is left out", "bare is left out: it has no saved"):
        assert note in done.stderr


def test_an_empty_list_does_not_speak_for_a_remote_that_is_left_out(server):
    save(server, "ws", server.url, server.token)
    assert server.client_actp("sessions").stdout == "No sessions yet.\n"
    save(server, "closed", "http://127.0.0.1:1", "x")
    assert server.client_actp("sessions").stdout == "No sessions on the servers that answered.\n"


def test_a_mistake_in_the_settings_does_not_hide_this_machines_sessions(server):
    server.client_actp(f"test@{server.url}", "-p", "echo hi", check=True)
    with (server.home / "actp.yaml").open("a") as settings:
        settings.write("\n[broken")
    done = server.actp("sessions", check=True)
    assert "echo hi" in done.stdout and "saved remotes are left out" in done.stderr


def test_show_prints_the_edits_that_were_made(server):
    def edit(name, status):
        diff = {"type": "diff", "path": name, "oldText": "old", "newText": f"new \x1b{name}"}
        return prompts.update("tool_call", toolCallId=name, status=status, content=[diff])

    editor = server.connect()
    session = editor.new_session()
    editor.ask(session, f"{edit('a', 'completed')}\n{edit('b', 'failed')}")
    shown = server.actp("sessions", "show", session, check=True).stdout
    assert "  | a\n  | @@ -1 +1 @@\n  | -old\n  | +new a\n" in shown and "+new b" not in shown


@pytest.mark.full
@pytest.mark.parametrize("agent", [real_agents.claude, real_agents.codex], ids=["claude", "codex"])
def test_the_flags_with_a_real_agent(make_server, agent, tmp_path):
    log = tmp_path / "model.log"
    with ScriptedModel(log=log) as model:
        server = make_server(start=False)
        entry = agent(server.home.parent, model.url)
        server.configure(agents=[entry])
        address = f"{entry['id']}@{server.start().url}"
        flags = []
        for flag, place in (("--model", -1), ("--mode", 0)):
            wrong = server.client_actp(address, flag, "wrong", "-p", "do:echo no")
            print(wrong.stderr)
            rows = wrong.stderr.partition("Choose one of:\n")[2].splitlines()
            flags += [flag, rows[place].split()[0]]
        (server.root / "notes.txt").write_text("words from a file")
        (server.root / "dot.png").write_bytes(PNG)
        flags += ["--file", "notes.txt", "--file", "dot.png", "--title", "real"]
        server.client_actp(address, *flags, "-p", "Look", cwd=server.root, check=True)
        bodies = [json.loads(line)["body"] for line in log.read_text().splitlines()]
        asked = [each for each in bodies if "words from a file" in json.dumps(each)]
        print(flags, [each.get("model") for each in asked])
        assert any("image/png" in json.dumps(each) for each in asked)
        assert any(flags[1] in each["model"] for each in asked)
        assert "Look" in server.actp("sessions", "show", "real", check=True).stdout
        unasking = {"claude": "acceptEdits", "codex": "workspace-write"}[entry["id"]]
        file = server.workspace / "written"
        server.client_actp(address, "--no", "--mode", unasking, "-p", f"do:run touch {file}")
        assert not file.exists()
        server.client_actp(address, "--mode", unasking, "-p", f"do:run touch {file}", check=True)
        assert file.exists()
