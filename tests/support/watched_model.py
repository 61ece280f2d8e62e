"""A ScriptedModel that keeps what it was sent."""

import json

from .scripted_model import ScriptedModel


class WatchedModel(ScriptedModel):
    def __init__(self):
        super().__init__()
        self.bodies = []

    def record(self, method, path, body):
        self.bodies.append(body or {})

    def has_seen(self, text):
        return text in json.dumps(self.bodies)
