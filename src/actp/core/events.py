"""What has happened, for add-ons and doors. Listeners get each event after its commit.

An event names records as they are when it is delivered. Listeners read them and never change them.
"""

from dataclasses import dataclass

from actp.core.records import CommandResult, JobOrder, Link, Session


class Event:
    pass


@dataclass
class LinkOpened(Event):
    link: Link


@dataclass
class LinkResumed(Event):
    link: Link


@dataclass
class LinkEnded(Event):
    link: Link
    code: str
    reason: str


@dataclass
class RequestRefused(Event):
    link: Link
    kind: str  # such as `cwd_rejected`
    details: dict[str, object]


@dataclass
class SessionOpened(Event):
    link: Link
    session: Session
    method: str


@dataclass
class BaselineAwaited(Event):
    """A prompt waits for `Sessions.baseline_taken`."""

    session: Session


@dataclass
class PromptSent(Event):
    """Reported only if the settings ask for prompts in the audit log."""

    link: Link
    session: Session
    text: str


@dataclass
class TurnBegan(Event):
    session: Session


@dataclass
class SandboxTurnBegan(Event):
    account: str  # the token that the run's key proxy charges, if it has one
    budget: int
    spent: int  # today, as agents have reported it


@dataclass
class TurnUnattended(Event):
    session: Session


@dataclass
class TurnEnded(Event):
    session: Session


@dataclass
class ToolsUpdated(Event):
    """These lines begin or update tool calls. The core does not read them."""

    session: Session
    updates: list[bytes]


@dataclass
class PermissionAnswered(Event):
    link: Link | None
    who: dict[str, str]  # `by`, with the token and client, or with the policy
    session_id: str
    tool: str
    outcome: str
    option: str


@dataclass
class JobSubmitted(Event):
    link: Link
    session: Session
    order: JobOrder


@dataclass
class JobAnswered(Event):
    """Some job has the reply to its request."""


@dataclass
class JobCommandEnded(Event):
    link: Link
    session: Session
    result: CommandResult


@dataclass
class JobEnded(Event):
    link: Link
    session: Session
    outcome: str


@dataclass
class ModeReset(Event):
    session: Session
    refused: str
    mode: str


@dataclass
class ModeResetFailed(Event):
    session: Session
    mode: str


@dataclass
class AgentReady(Event):
    agent: str


@dataclass
class AgentNeedsLogin(Event):
    agent: str
    withheld: bool = False  # in a sandbox that would not get the owner's login anyway


@dataclass
class AgentLoggedIn(Event):
    agent: str
    token: str
    sandboxed: bool


@dataclass
class AgentExited(Event):
    link: Link | None
    agent: str
    reason: str


@dataclass
class SandboxStopped(Event):
    agent: str
    token: str
    file: str  # that was armed again


@dataclass
class DevicePaired(Event):
    token: str
    parent: str
