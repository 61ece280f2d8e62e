"""Starting jobs and reading their outcomes, as a user's commands do."""

import json

from .waiting import wait_until


def run(server, prompt, *flags, agent="test", **options):
    """The ids that `actp run` prints."""
    address = f"{agent}@{server.url}"
    return server.client_actp("run", address, *flags, prompt, check=True, **options).stdout.split()


def wait(server, *ids, token=None):
    """The exit code of `actp wait`, and its sessions."""
    names = [f"{id}@{server.url}" for id in ids]
    done = server.client_actp("wait", "--json", *names, token=token)
    return done.returncode, json.loads(done.stdout)["sessions"]


def post(server, prompt, agent="test", token=..., **fields):
    body = json.dumps({"prompt": prompt, **fields}).encode()
    return server.http(f"/api/v1/agents/{agent}/jobs", "POST", token, body=body)


def start(server, prompt, **fields):
    """One job's id. It is quicker than `run`."""
    response = post(server, prompt, **fields)
    assert response.status == 200, response.body
    return response.json()["sessions"][0]["id"]


def path_of(id, agent="test"):
    return f"/api/v1/agents/{agent}/sessions/{id}"


def reaches(server, id, outcome, agent="test", token=...):
    """Waits for that outcome, and gives all that is known then."""
    seen = {}

    def has_reached():
        seen.update(server.http(f"{path_of(id, agent)}/outcome", token=token).json())
        ended = seen.get("outcome") in ("done", "failed", "cancelled", "check_failed")
        return ended or seen.get("outcome") == outcome

    wait_until(has_reached, f"the outcome {outcome}")
    assert seen["outcome"] == outcome, seen
    return seen


def prompts(server):
    """The text of each prompt that a test agent has had, in no set order."""
    received = server.agent_received("session/prompt")
    return [message["params"]["prompt"][0]["text"] for message in received]
