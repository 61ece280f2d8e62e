"""200 links for 20 minutes, through cuts, server kills, agent crashes and slow readers.

SOAK_LINKS and SOAK_MINUTES change its size. With `-s` it prints what it measured.
"""

import json
import os
import queue
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import agent_entry, counted
from support.soak import SECONDS, assert_level, samples_between

from actp.client.bridge import Bridge
from actp.client.target import Target
from actp.system.processes import allow_many_files

LINKS = int(os.environ.get("SOAK_LINKS", 200))
PATIENCE_SECONDS = 180
THINK_SECONDS = 20  # at most, between one link's turns


class User:
    def __init__(self, number, target):
        self.rng, self.inbox, self.asked = random.Random(number), queue.Queue(), 0
        self.slow = number % 10 == 0
        self.bridge = Bridge(target, "test", self.deliver)
        self.bridge.start()
        self.call("initialize", protocolVersion=1)
        self.session = self.call("session/new", cwd="actp://project")[0]["result"]["sessionId"]

    def deliver(self, data):
        if self.slow:
            time.sleep(self.rng.random())
        for line in data.splitlines():
            self.inbox.put(json.loads(line))

    def send(self, **message):
        self.bridge.send(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def call(self, method, **params):
        """The reply, and what the agent said before it."""
        self.asked += 1
        self.send(id=self.asked, method=method, params=params)
        said = []
        while "method" in (message := self.inbox.get(timeout=PATIENCE_SECONDS)):
            if "id" in message:
                self.send(id=message["id"], result={"outcome": {"optionId": "allow"}})
            elif "content" in (update := message["params"]["update"]):
                said.append(update["content"]["text"])
        assert message["id"] == self.asked
        return message, "".join(said)

    def work(self, until):
        done = Counter()
        while time.monotonic() < until:
            time.sleep(self.rng.random() * THINK_SECONDS)
            count, crash = self.rng.choice([5, 50, 500]), self.rng.random() < 0.01
            text = f"flood {count}\npermission\nstream 5 100" + "\nexit" * crash
            prompt = [{"type": "text", "text": text}]
            reply, said = self.call("session/prompt", sessionId=self.session, prompt=prompt)
            assert said == f"{counted(count)}permission: allow{counted(5)}", reply
            assert ("error" in reply) == crash, reply
            done.update(turns=1, chunks=count + 6, crashes=crash)
        self.bridge.close()
        return done


def measure(server):
    process = psutil.Process(server.process.pid)
    journal = sum(path.stat().st_size for path in server.home.glob("state/journal.db*"))
    return {
        "memory": process.memory_info().rss,
        "descriptors": process.num_fds(),
        "journal": journal,
    }


@pytest.mark.full
@pytest.mark.timeout(SECONDS + 600)
def test_nothing_is_lost_or_repeated_and_the_server_levels_off(make_server):
    allow_many_files()
    server = make_server(
        agents=[agent_entry(max_links=LINKS, spare=False)], transcript_limit="50MB"
    )
    proxy = server.proxy()
    targets = [
        Target("w", proxy.url, server.create_token(f"user{n}")) for n in range(LINKS // 8 + 1)
    ]
    users = [User(number, targets[number // 8]) for number in range(LINKS)]

    def kill():
        server.kill()
        server.start()

    def sample():
        proxy.forget_broken()
        return measure(server)

    with ThreadPoolExecutor(LINKS) as pool:
        work = [pool.submit(user.work, time.monotonic() + SECONDS) for user in users]
        samples = samples_between([proxy.cut, proxy.black_hole], kill, sample)
        print(dict(sum((each.result() for each in work), Counter())))
    assert_level(samples)
