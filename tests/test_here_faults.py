"""Random edits on both sides of `--here`, while the network, the bridge and the server fail.

Each side appends unique words to shared files. At the end the folder and the copy are equal, and
each word is there once. Only a conflict may keep a word of the agent's out, and never the user's.
"""

import random
import time

import pytest
from support import wait_until
from support.copies import commit, contents
from support.here import TOOL_DONE, copy_of, make_project

FILES = ("one.txt", "src/two.txt")
SLOTS = 6  # lines of each file, far enough apart to merge
FAULTS = ("none", "cut", "bridge", "server")
LONGEST_DELAY_SECONDS = 0.15  # about one turn, so that a fault can fall anywhere in it


class World:
    def __init__(self, server, seed):
        self.random = random.Random(seed)
        self.server = server
        self.proxy = server.proxy()
        self.project = make_project(server)
        text = "".join(f"slot{slot}:\n.\n.\n.\n" for slot in range(SLOTS))
        commit(self.project, dict.fromkeys(FILES, text))
        self.users = []
        self.words = 0
        self.session = None
        self.ran = server.root / "ran"  # the words that the agent has written
        self.ran.touch()
        self.connect()

    def connect(self):
        self.client = self.server.connect("test", "--here", via=self.proxy)
        self.client.cwd = str(self.project)
        if self.session:
            self.client.load(self.session)
        else:
            self.session = self.client.new_session()

    def pick(self, side):
        """A new word, and where it goes. The sides meet in the last slot only."""
        self.words += 1
        slots = [0, 2] if side == "u" else [1, 3]
        slot = SLOTS - 1 if self.random.random() < 0.15 else self.random.choice(slots)
        name = self.random.choice([*FILES, *FILES, f"new-{self.words}.txt"])
        return f"<{side}{self.words}>", name, slot

    def user_edits(self):
        word, name, slot = self.pick("u")
        path = self.project / name
        text = path.read_text() if name in FILES else f"slot{slot}:\n"
        path.write_text(text.replace(f"slot{slot}:", f"slot{slot}:{word}"))
        self.users.append(word)

    def agent_edits(self):
        word, name, slot = self.pick("a")
        edit = (
            f"sed -i 's/^slot{slot}:/&{word}/' {name}"
            if name in FILES
            else f"echo '{word}' > {name}"
        )
        return f"shell {edit} && echo '{word}' >> {self.ran}"

    def round(self, number):
        self.user_edits()
        script = [
            "echo begun",
            f"gate g{number}",
            self.agent_edits(),
            TOOL_DONE,
            self.agent_edits(),
        ]
        turn = self.client.prompt(self.session, "\n".join(script))
        if self.random.random() < 0.6:  # else the fault may hit the prompt's own files
            wait_until(lambda: any(f"g{number}" in str(m) for m in self.prompts()), "the prompt")
            self.user_edits()
        self.server.open_gate(f"g{number}")
        time.sleep(self.random.uniform(0, LONGEST_DELAY_SECONDS))
        fault = FAULTS[number % len(FAULTS)]
        if fault == "cut":
            self.proxy.cut()
        elif fault == "server":
            self.server.kill()
            self.server.start()
        elif fault == "bridge":
            self.client.kill()
            wait_until(self.is_idle, "the turn to end")
            self.user_edits()
            self.connect()
            return
        assert turn.result() == {"stopReason": "end_turn"}

    def prompts(self):
        return self.server.agent_received("session/prompt")

    def is_idle(self):
        return all(each["state"] != "running" for each in self.server.status()["sessions"])

    def check(self):
        self.client.ask(self.session, "echo done")
        here = contents(self.project)
        assert here == contents(copy_of(self.server))
        everything = "".join(here.values())
        assert [word for word in self.users if everything.count(word) != 1] == []
        saved = self.server.root.glob("laptop/.actp/checkouts/*/*/conflicts/*/*")
        put_aside = "".join(path.read_text() for path in saved)
        for word in self.ran.read_text().split():
            assert everything.count(word) == 1 or (word not in everything and word in put_aside)


def play(server, seed, rounds):
    world = World(server, seed)
    for number in range(rounds):
        world.round(number)
    world.check()


def test_no_edit_is_lost(server):
    play(server, seed=0, rounds=8)


@pytest.mark.full
@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(1, 5))
def test_no_edit_is_lost_in_a_long_run(server, seed):
    play(server, seed, rounds=32)
