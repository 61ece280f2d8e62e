"""An agent's requests to people. Every watcher is asked, and the first answer wins."""

from contextlib import suppress

from actp.core import events
from actp.core.board import Board
from actp.core.policy import Grant
from actp.core.records import Link, Question, Run, Session
from actp.wire import acp, rpc
from actp.wire.jsontext import members, text
from actp.wire.rpc import Message, RpcError

PERMISSION_MARK = "_actp/permission"


def of(board: Board, session: Session) -> list[Question]:
    return [question for question in board.questions.values() if question.session == session.id]


def title(question: Question) -> str:
    places = ("toolCall", "title"), ("title",), ("message",)
    found = (text(question.line, "params", *place) for place in places)
    return next(filter(None, found), question.method)


def _audience(board: Board, question: Question) -> list[Link]:
    if question.session:
        return board.watchers(board.sessions[question.session])
    link = board.links.get(question.link)
    return [link] if link and link.state != "left" else []


def _askers(board: Board, question: Question) -> list[Link]:
    """The links whose turn this is; with no turn, all who could answer."""
    turns = board.sessions[question.session].turns if question.session else []
    links = [board.links[board.requests[turn].link] for turn in turns]
    return links or _audience(board, question)


def _grant(board: Board, link: Link) -> Grant | None:
    with suppress(RpcError):
        return board.grant(link)
    return None


def ask(board: Board, run: Run, message: Message, session: Session | None, link: int) -> None:
    assert message.id is not None
    question = board.save(
        Question(
            id=board.new_id(),
            run=run.id,
            agent_id=message.id,
            method=message.method,
            line=message.line,
            since=board.now,
            session=session.id if session else 0,
            link=link,
        )
    )
    audience = _audience(board, question)
    if message.method == acp.PERMISSION and audience:
        asker = _askers(board, question)[0]
        grant = _grant(board, asker)
        if grant and (outcome := grant.automatic_answer(message.params)):
            _report(board, question, asker, outcome, by="policy", policy=grant.permissions)
            return _settle(board, question, rpc.result(message.id, {"outcome": outcome}))
    if audience and len(message.line) > (limit := max(link.max_message for link in audience)):
        return _settle(board, question, rpc.error(message.id, rpc.why_unfit(message.line, limit)))
    _mark(board, question, state="asked", request=message.params)
    for watcher in audience:
        _offer(board, question, watcher)
    review(board, question)
    return None


def _offer(board: Board, question: Question, link: Link) -> None:
    grant = _grant(board, link)
    barred = question.method == acp.PERMISSION and (not grant or grant.permissions == "auto_deny")
    message = rpc.parse(question.line)
    if message and not barred and len(question.line) <= link.max_message:
        id = board.new_id()
        board.save(question).asked[id] = link.id
        board.send(link, message.changed(id=id))


def ask_again(board: Board, session: Session, link: Link) -> None:
    """Put the session's open questions to a link that has just joined it."""
    for question in of(board, session):
        withdraw(board, question, link)
        _offer(board, question, link)
        review(board, question)


def withdraw(board: Board, question: Question, only: Link | None = None) -> None:
    """Tell those who were asked that their answer is no longer wanted."""
    for id, link in list(question.asked.items()):
        if only is None or link == only.id:
            del board.save(question).asked[id]
            cancel = rpc.notification(acp.CANCEL_REQUEST, {"requestId": id})
            board.send(board.links.get(link), cancel)


def answer(board: Board, link: Link, message: Message) -> None:
    """A client's response. One to a question that is settled already is dropped."""
    id = rpc.own_id(message.id)
    question = next((q for q in board.questions.values() if q.asked.get(id) == link.id), None)
    if question is None:
        return
    del board.save(question).asked[id]
    if message.failed and question.asked:
        return  # this client cannot answer, and another still may
    message.fields.pop("result" if message.failed else "error", None)  # an agent might read either
    line = message.changed(id=question.agent_id)
    if question.method == acp.PERMISSION and not message.failed:
        result = members(message.fields.get("result")) or {}
        choice = {key: text(result, "outcome", key) for key in ("outcome", "optionId")}
        if board.grant(link).check_answer(result):
            line = message.changed(id=question.agent_id, result=result)
        else:
            board.report(events.RequestRefused(link, "mode_refused", {"mode": choice["optionId"]}))
            choice, line = (
                {"outcome": "cancelled"},
                acp.unanswered(question.agent_id, acp.PERMISSION),
            )
        _report(board, question, link, choice, by="client", token=link.token, client=link.client)
    _settle(board, question, line)


def cancelled_by_agent(board: Board, run: Run, agent_id: bytes) -> None:
    for question in list(board.questions.values()):
        if question.run == run.id and rpc.id_key(question.agent_id) == rpc.id_key(agent_id):
            problem = RpcError(rpc.CANCELLED, "request cancelled")
            _settle(board, question, rpc.error(question.agent_id, problem))


def cancel(board: Board, question: Question) -> None:
    if question.method == acp.PERMISSION:
        _report(board, question, None, {"outcome": "cancelled"}, by="server")
    _settle(board, question, acp.unanswered(question.agent_id, question.method))


def review(board: Board, question: Question) -> None:
    """Cancel the question if nobody is going to answer it."""
    asked = question.asked.values()
    if any(link.state == "attached" and link.id in asked for link in _audience(board, question)):
        if question.alone_at or not question.seen:
            board.save(question).alone_at, question.seen = 0.0, True
        return
    if not question.alone_at:
        board.save(question).alone_at = board.now
    if board.now - question.alone_at >= _patience(board, question):
        cancel(board, question)


def _patience(board: Board, question: Question) -> float:
    """How long a question waits with no client attached."""
    settings = board.rules.server
    away = any(link.state == "detached" for link in _askers(board, question))
    # Whoever lost their connection in front of the question is waited for too.
    away |= any(link.since > question.since for link in _audience(board, question))
    session = board.sessions.get(question.session)
    if away or (session and board.rules.notify_urls(session, board.now)):
        return settings.prompt_timeout
    # Someone who quits an editor in front of a question may be about to open it again.
    return settings.reopen_grace if question.seen and question.session else 0.0


def _mark(board: Board, question: Question, **fields: object) -> None:
    """Keep in the transcript what a person was asked to permit, and the answer."""
    if question.method == acp.PERMISSION and (session := board.sessions.get(question.session)):
        params = {"sessionId": session.name, "question": question.id, **fields}
        board.output((), [rpc.notification(PERMISSION_MARK, params)], session.id, mark=True)


def _settle(board: Board, question: Question, line: bytes) -> None:
    _mark(board, question, state="settled", optionId=text(line, "result", "outcome", "optionId"))
    withdraw(board, question)
    board.delete(question)
    board.send(board.runs[question.run], line)


def _report(
    board: Board, question: Question, link: Link | None, outcome: object, **who: str
) -> None:
    board.report(
        events.PermissionAnswered(
            link=link,
            who=who,
            session_id=text(question.line, "params", "sessionId"),
            tool=title(question),
            outcome=text(outcome, "outcome"),
            option=text(outcome, "optionId"),
        )
    )
