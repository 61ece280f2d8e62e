"""The test agent, with one more command: `usage JSON` states that usage in the turn's answer."""

import json

import agent


class SpendingAgent(agent.AwkwardAgent):
    def do_usage(self, session, usage):
        self.stated = {"usage": json.loads(usage)}

    def run_turn(self, session, text):
        self.stated = {}
        return super().run_turn(session, text) | self.stated


if __name__ == "__main__":
    agent.AwkwardAgent = SpendingAgent
    agent.main()
