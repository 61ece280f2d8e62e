"""What a laptop asks of the actp on a host, as JSON.

An older laptop speaks to a newer host, so a later release may only add fields that have defaults.
"""

import msgspec


class Inspect(msgspec.Struct, tag=True):
    """The answer is a list of the tools that the host lacks."""


class Start(msgspec.Struct, tag=True):
    tools: dict[str, str]  # the folders that have just been uploaded, by tool
    token_hash: str  # of the token that the laptop has, if any
    laptop: str


class Started(msgspec.Struct):
    outcome: str  # as from `server.bring_up`
    version: str  # of the server that runs
    token: str  # "" if the laptop's own is good
    agents: list[str]
    wrote_settings: bool
    warnings: list[str]


class Stop(msgspec.Struct, tag=True):
    purge: bool


class Stopped(msgspec.Struct):
    was_running: bool
    kept: str  # the folder with what a purge has left, if anything


Question = Inspect | Start | Stop
