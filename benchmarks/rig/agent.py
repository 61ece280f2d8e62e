"""A scripted agent that costs next to nothing. It writes one message a system call.

Prompts: `nothing`; `size` (reports the CRC of its image); `flood N` (N numbered 190-byte lines);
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
        action = {"flood": flood, "paced": paced, "prose": prose}[command]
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
