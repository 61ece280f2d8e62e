"""A scripted agent that costs next to nothing. It writes one message a system call.

Prompts: `nothing`; `size` (reports the CRC of its image); `flood N` (N numbered 190-byte lines);
`mixed N` (N updates as real agents send them);
`paced HZ` (numbered, time-stamped lines until it is cancelled); `prose N HZ` (N pieces of English).
"""

import json
import os
import select
import sys
import time
import zlib

LINE_BYTES = 190
PACED_SECONDS = 25  # at most, so that a machine which cannot keep up gets its breath back
PIECE_CHARACTERS = (3, 24)  # a model's tokens reach a client a few at a time


def write(data):
    while data:
        data = data[os.write(1, data) :]


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


def chunk(session, text, **more):
    content = {"type": "text", "text": text}
    update = {"sessionUpdate": "agent_message_chunk", "content": content, **more}
    return line(method="session/update", params={"sessionId": session, "update": update})


def flood(session, count):
    padding = "x" * (LINE_BYTES - len(chunk(session, "0" * 8)))
    template = chunk(session, "%08d" + padding)
    for number in range(count):
        os.write(1, template % number)


def mixed(session, count):
    import random

    words, rng = pieces(100_000), random.Random(1)

    def some(size):
        return "".join(next(words) for _ in range(size // 14 + 1))

    def commands():
        listed = [{"name": some(1), "description": some(200), "input": None} for _ in range(30)]
        return {"availableCommands": listed}

    def said():
        return {"content": {"type": "text", "text": some(20)}, "messageId": f"msg_{rng.random()}"}

    def tool(size):
        content = [{"type": "content", "content": {"type": "text", "text": some(size)}}]
        return {"toolCallId": f"call_{rng.random()}", "status": "pending", "content": content}

    shapes = {  # how often each came in recorded sessions of Claude Code and Codex
        "agent_message_chunk": (37, said),
        "usage_update": (28, lambda: {"used": rng.randrange(200_000), "size": 200_000}),
        "session_info_update": (27, lambda: {"title": some(50)}),
        "tool_call_update": (17, lambda: tool(100)),
        "user_message_chunk": (13, said),
        "tool_call": (12, lambda: tool(130) | {"title": some(30), "rawInput": {"path": some(30)}}),
        "available_commands_update": (9, commands),
    }
    kinds = [kind for kind, (often, _) in shapes.items() for _ in range(often)]
    updates = [{"sessionUpdate": k, **shapes[k][1]()} for k in rng.sample(kinds, len(kinds))]
    texts = [
        line(method="session/update", params={"sessionId": session, "update": u}) for u in updates
    ]
    for number in range(count):
        write(texts[number % len(texts)])


def paced(session, hertz):
    template, start, count = chunk(session, "<%d@%.6f>"), time.monotonic(), 0
    while not select.select([0], [], [], max(0, start + count / hertz - time.monotonic()))[0]:
        os.write(1, template % (count, time.monotonic()))
        count += 1
        if time.monotonic() - start > PACED_SECONDS:
            break
    return count


def pieces(count):
    """Python's language reference, prose and code, cut at random places. No piece repeats."""
    import random
    from pydoc_data.topics import topics

    paragraphs = (p for _, topic in sorted(topics.items()) for p in topic.split("\n\n"))
    text, at, cuts = "\n\n".join(dict.fromkeys(paragraphs)), 0, random.Random(1)
    for _ in range(count):
        size = cuts.randint(*PIECE_CHARACTERS)
        yield text[at : at + size]
        at += size


def prose(session, count, hertz):
    for number, piece in enumerate(pieces(count)):
        if number % 100 == 0:
            message_id = f"msg_{os.urandom(12).hex()}"
        write(chunk(session, piece, messageId=message_id))
        time.sleep(1 / hertz)


def turn(params):
    command, *numbers = params["prompt"][0]["text"].split()
    report = None
    if command == "size":
        report = zlib.crc32(params["prompt"][1]["data"].encode())
    elif command != "nothing":
        action = {"flood": flood, "mixed": mixed, "paced": paced, "prose": prose}[command]
        report = action(params["sessionId"], *map(int, numbers))
    return {"stopReason": "end_turn", "_meta": {"report": report}}


def answer(method, params):
    if method == "initialize":
        capabilities = {"promptCapabilities": {"image": True}}
        return {"protocolVersion": 1, "agentCapabilities": capabilities, "authMethods": []}
    if method == "session/new":
        return {"sessionId": os.urandom(8).hex()}
    return turn(params) if method == "session/prompt" else params


if __name__ == "__main__":
    for message in map(json.loads, open(sys.stdin.fileno(), "rb", buffering=1 << 20)):  # noqa: SIM115
        if "id" in message and "method" in message:
            write(line(id=message["id"], result=answer(message["method"], message.get("params"))))
