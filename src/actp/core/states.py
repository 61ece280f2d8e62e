"""A session's states, and every legal move. docs/internals/architecture.md draws this table."""

from enum import StrEnum


class State(StrEnum):
    PREPARING = "preparing"  # its folder is being made ready, before an agent may open it
    OPENING = "opening"  # the agent is making, loading or resuming it
    CONFIGURING = "configuring"  # we are setting its model, options or mode
    IDLE = "idle"
    RUNNING = "running"  # a turn is under way
    WAITING = "waiting"  # a question needs an answer
    CLOSING = "closing"  # the agent is letting go of it
    STOPPED = "stopped"  # it is on no run, and its next use revives it
    EXPIRED = "expired"  # it was removed; the record stays so that its id keeps its owner


# Clients' messages pass. In any of these, the session's turns and questions decide which.
OPEN = frozenset((State.IDLE, State.RUNNING, State.WAITING))
# Clients' messages wait.
IN_TRANSITION = frozenset((State.PREPARING, State.OPENING, State.CONFIGURING, State.CLOSING))

_FROM_OPEN = OPEN | {State.CONFIGURING, State.CLOSING, State.STOPPED}
MOVES: dict[State, frozenset[State]] = {
    State.STOPPED: frozenset((State.PREPARING, State.OPENING, State.EXPIRED)),
    State.PREPARING: frozenset((State.OPENING, State.STOPPED)),
    State.OPENING: OPEN | {State.CONFIGURING, State.STOPPED},
    State.CONFIGURING: OPEN | {State.CLOSING, State.STOPPED},
    State.IDLE: _FROM_OPEN,
    State.RUNNING: _FROM_OPEN,
    State.WAITING: _FROM_OPEN,
    State.CLOSING: OPEN | {State.STOPPED},  # an agent may refuse to close
    State.EXPIRED: frozenset(),
}


class IllegalMove(Exception):
    """A fault of ours. The change that tried it is rolled back."""


def check_move(before: State, after: State) -> None:
    if after != before and after not in MOVES[before]:
        raise IllegalMove(f"a session cannot go from {before} to {after}")


def diagram() -> str:
    """The table in Mermaid's notation, with the three open states drawn as one box."""

    def box(state: State) -> str:
        return "open" if state in OPEN else state

    arrows = {(box(before), box(after)) for before, moves in MOVES.items() for after in moves}
    rows = ["stateDiagram-v2", f"  open: {', '.join(sorted(OPEN))}", "  [*] --> opening"]
    rows.append("  [*] --> preparing")
    rows += [f"  {before} --> {after}" for before, after in sorted(arrows) if before != after]
    return "\n".join(rows)
