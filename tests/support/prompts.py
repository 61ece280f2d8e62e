"""Prompts that make the test agent send given messages.

captured_turns.json has the tool calls and questions that the real Claude Code and Codex sent in
turns against the scripted model.
"""

import json
from pathlib import Path

_CAPTURED = json.loads(Path(__file__).with_name("captured_turns.json").read_bytes())


def update(kind, /, **fields):
    return "update " + json.dumps({"sessionUpdate": kind, **fields})


def say(text, **fields):
    return update("agent_message_chunk", content={"type": "text", "text": text}, **fields)


def call(method, **params):
    return f"call {method} {json.dumps(params)}"


def form(properties, required=()):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return call("elicitation/create", mode="form", message="Which?", requestedSchema=schema)


def captured(name):
    """Such as `claude write`."""
    return "\n".join(
        call(step["method"], **step["params"]) if "method" in step else "update " + json.dumps(step)
        for step in _CAPTURED[name]
    )
