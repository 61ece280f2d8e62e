"""A live session's slash commands, which a client must get after the reply that opens the session.

Zed drops a list that comes before that reply, and can miss one that comes just behind it, as a
network may deliver it. So the list follows the reply, and is sent once more a moment later.
"""

from actp.core.board import Board
from actp.core.records import Link, Run, Session

UPDATE = "available_commands_update"
REPEAT_AFTER_SECONDS = 0.4


def remember(run: Run, session: Session, line: bytes) -> None:
    run.slash_commands = {**run.slash_commands, session.id: line}
    # A client that has prompted is past the reply, so it cannot miss this list.
    prompting = {turn.link for turn in session.turns}
    sent = session.commands_sent_at
    session.commands_sent_at = {id: sent[id] for id in sent if id not in prompting}


def forget(run: Run, session: Session) -> None:
    run.slash_commands = {id: line for id, line in run.slash_commands.items() if id != session.id}


def follow_reply(board: Board, session: Session, link: Link) -> None:
    _send(board, session, link)
    if not link.marks:  # our own clients miss nothing
        session.commands_sent_at = {**session.commands_sent_at, link.id: board.now}


def repeat_due(board: Board) -> None:
    for session in board.sessions.values():
        sent = session.commands_sent_at
        due = [id for id in sent if board.now - sent[id] >= REPEAT_AFTER_SECONDS]
        session.commands_sent_at = {id: sent[id] for id in sent if id not in due}
        for link in board.watchers(session):
            if link.id in due:
                _send(board, session, link)


def _send(board: Board, session: Session, link: Link) -> None:
    run = board.runs.get(session.run)
    if run and session.id in run.slash_commands:
        board.send(link, run.slash_commands[session.id])
