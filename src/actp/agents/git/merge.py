"""Decides which changes pass between the owner's Git directory and a sandbox's. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from actp.agents.git.state import FILE, GITLINK, INDEX, STASH, State, objects_in

KEPT = "refs/actp/kept/"


@dataclass
class Merge:
    to_owner: State = field(default_factory=dict)
    to_agent: State = field(default_factory=dict)
    displaced: State = field(default_factory=dict)  # the agent's changes that lost to the owner's


def merge(owners: State, owners_before: State, agents: State, agents_before: State) -> Merge:
    """Each side gets the other's changes. Where both changed one thing, the owner's counts.

    A commit that would lose its name, by that or by the agent's deletion, gets one under KEPT.
    """
    result = Merge()
    for key in {**owners, **agents, **owners_before, **agents_before}:
        owner = owners.get(key, "")
        agent = agents.get(key, "")
        if owner == agent:
            continue
        agent_changed = agent != agents_before.get(key, "")
        if owner != owners_before.get(key, ""):
            result.to_agent[key] = owner
            if agent_changed:
                result.displaced[key] = agent
                _keep(result, key, agent)
        elif agent_changed and not _adds_submodule(key, owner, agent):
            result.to_owner[key] = agent
            if not agent:
                _keep(result, key, owner)
    _displace_clashing_names(result, owners)
    return result


def _displace_clashing_names(result: Merge, owners: State) -> None:
    """Git cannot hold both a branch `a` and a branch `a/b`."""
    staying = [key for key in owners if key.startswith("refs/") and result.to_owner.get(key) != ""]
    names = set(map(PurePosixPath, staying))
    folders = {folder for name in names for folder in name.parents}
    for key in [key for key in result.to_owner if key.startswith("refs/") and key not in owners]:
        name = PurePosixPath(key)
        if name in folders or names.intersection(name.parents):
            result.displaced[key] = result.to_owner.pop(key)
            result.to_agent[key] = ""
            _keep(result, key, result.displaced[key])


def hold_back(result: Merge, keys: Collection[str]) -> None:
    """Keeps those changes of the agent's from the owner. Their commits get a name under KEPT."""
    for key in keys:
        _keep(result, key, result.to_owner.pop(key))
    if result.to_owner.get("HEAD") in keys:
        del result.to_owner["HEAD"]


def _keep(result: Merge, key: str, value: str) -> None:
    if not key.startswith((INDEX, FILE, "refs/remotes/")):
        name = "stash" if key.startswith(STASH) else key.removeprefix("refs/").replace("/", "-")
        for commit in objects_in({key: value}):
            result.to_owner[f"{KEPT}{name}-{commit[:12]}"] = commit


def _adds_submodule(key: str, owner: str, agent: str) -> bool:
    """With such an entry, the owner's `git status` would enter a repository of the agent's."""
    has_one = any(entry.startswith(GITLINK) for entry in agent.splitlines())
    return key.startswith(INDEX) and has_one and not owner.startswith(GITLINK)


def after(state: State, changes: State) -> State:
    changed = state | changes
    return {key: value for key, value in changed.items() if value and not key.startswith(KEPT)}
