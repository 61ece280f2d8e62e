"""An agent's requests to people. Every watcher is asked, and the first answer wins."""

from actp.acp.fields import describe_answer
from actp.acp.shapes import mapping
from actp.core import checks, choices, configuring, events, outcomes
from actp.core.board import Board
from actp.core.modes import ModePolicy
from actp.core.records import Link, Question, Run, Session
from actp.wire import acp, rpc
from actp.wire.jsontext import Json, dig, members, objects, text
from actp.wire.rpc import Message, RpcError

PERMISSION_MARK = "_actp/permission"
_FOR_PEOPLE = (acp.PERMISSION, acp.ELICITATION, "session/elicitation")
_AUTOMATIC_KINDS = {"auto_allow": "allow_once", "auto_deny": "reject_once"}


def title(question: Question) -> str:
    places = [("toolCall", "title"), ("title",), ("message",)]
    found = (text(question.line, "params", *place) for place in places)
    return next(filter(None, found), question.method)


def _audience(board: Board, question: Question) -> list[Link]:
    """The links that may answer. Nobody else may allow what a refusal's turn asks for."""
    if not question.session:
        link = board.links.get(question.link)
        return [link] if link and link.state != "left" else []
    session = board.sessions[question.session]
    refusers = [turn.link for turn in session.turns if turn.refuses]
    if refusers and question.method == acp.PERMISSION:
        return [link for link in board.watchers(session) if link.id in refusers]
    return board.watchers(session)


def _owners(board: Board, question: Question) -> list[Link]:
    """The links whose turn this is; with no turn, all who could answer."""
    turns = board.sessions[question.session].turns if question.session else ()
    return [board.links[turn.link] for turn in turns] or _audience(board, question)


def ask(board: Board, run: Run, message: Message, session: Session | None, link: int) -> None:
    assert message.id is not None
    question = board.add(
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
    if session:
        board.follow_activity(session)
    if session and session.cancelled_at and message.method in _FOR_PEOPLE:
        cancel(board, question)  # as its turn's other questions were
        return
    audience = _audience(board, question)
    if message.method == acp.PERMISSION and _answer_by_policy(board, question):
        return
    if audience and len(message.line) > (limit := max(link.max_message for link in audience)):
        _settle(board, question, rpc.error(message.id, rpc.why_unfit(message.line, limit)))
        return
    _mark(board, question, state="asked", request=message.params)
    for watcher in audience:
        _offer(board, question, watcher)
    review(board, question)


def _answer_by_policy(board: Board, question: Question) -> bool:
    owner = next(iter(_owners(board, question)), None)
    grant = board.rules.find_grant(owner.token, owner.agent) if owner else None
    if owner is None or grant is None:
        return False
    policy = "auto_deny" if owner.refuses and owner.state == "left" else grant.permissions
    if owner.allows and policy == "forward":
        policy = "auto_allow"
    if policy not in _AUTOMATIC_KINDS or (owner.refuses and policy == "auto_allow"):
        return False
    options = objects(question.line, "params", "options")
    fitting = (o for o in options if o.get("kind") == _AUTOMATIC_KINDS[policy])
    allowed = (o for o in fitting if not _refusal(board, question, owner, text(o, "optionId")))
    outcome: Json = {"outcome": "cancelled"}
    if option := next(allowed, None):
        outcome = {"outcome": "selected", "optionId": option.get("optionId")}
    elif policy != "auto_deny":
        return False
    who = {"by": "policy", "policy": policy}
    if owner.job and policy != grant.permissions:
        who = {"by": "job", "flag": "--yes" if owner.allows else "--no", "token": owner.token}
    _report(board, question, owner, outcome, **who)
    _settle(board, question, rpc.result(question.agent_id, {"outcome": outcome}))
    return True


def _refusal(board: Board, question: Question, link: Link, option: object) -> RpcError | None:
    """Some answers switch the session's mode, and that mode may not be allowed."""
    policy = ModePolicy(board.grant(link), refusing=configuring.refuses(board, link))
    if not isinstance(option, str):
        return None if option is None else policy.refusal(option)
    mode = _mode_entered(board, question, policy, option)
    return policy.refusal(mode) if mode and not policy.allows(mode) else None


def _mode_entered(board: Board, question: Question, policy: ModePolicy, option: str) -> str:
    session = board.sessions.get(question.session)
    if session and _is_rejection(question, option) and option == session.choices.mode:
        return ""
    offered = choices.offered_modes(session.choices) if session else []
    return policy.mode_entered_by(option, _tool_kind(question), offered)


def _is_rejection(question: Question, option: str) -> bool:
    options = objects(question.line, "params", "options")
    return any(o.get("optionId") == option and o.get("kind") == "reject_once" for o in options)


def _tool_kind(question: Question) -> str:
    return text(question.line, "params", "toolCall", "kind")


def _offer(board: Board, question: Question, link: Link) -> None:
    grant = board.rules.find_grant(link.token, link.agent)
    barred = question.method == acp.PERMISSION and (not grant or grant.permissions == "auto_deny")
    message = rpc.parse(question.line)
    if message and not barred and len(question.line) <= link.max_message:
        id = board.new_id()
        question.asked = {**question.asked, id: link.id}
        board.send(link, message.changed(id=id))


def _stop_asking(question: Question, id: int) -> None:
    question.asked = {other: link for other, link in question.asked.items() if other != id}


def ask_again(board: Board, session: Session, link: Link) -> None:
    """Put the session's open questions to a link that has just joined it."""
    for question in board.questions_in(session):
        withdraw(board, question, link)
        if link in _audience(board, question):
            _offer(board, question, link)
        review(board, question)


def repeat(board: Board, session: Session, link: Link) -> None:
    """Ask a link once more when it prompts behind another's turn: some editors ignore a question
    that comes outside a prompt of their own. Either of its two answers counts."""
    if any(turn.link == link.id for turn in session.turns):
        return
    for question in board.questions_in(session):
        if list(question.asked.values()).count(link.id) == 1:
            _offer(board, question, link)


def withdraw(board: Board, question: Question, only: Link | None = None, chosen: str = "") -> None:
    """Tell those who were asked that their answer is no longer wanted.

    Without `only`, the question is over, and `chosen` is the option that settled it, if one did.
    """
    asked = {id: link for id, link in question.asked.items() if only is None or link == only.id}
    for id, link in asked.items():
        _stop_asking(question, id)
        board.send(board.links.get(link), rpc.notification(acp.CANCEL_REQUEST, {"requestId": id}))
    if only is None and question.method == acp.PERMISSION:
        for link in dict.fromkeys(asked.values()):
            _close_card(board, question, board.links.get(link), chosen)


def _close_card(board: Board, question: Question, link: Link | None, chosen: str) -> None:
    """Editors ignore `$/cancel_request`, and offer the options until the tool call moves on."""
    if link is None or not acp.is_editor(link.initialize):
        return
    session = text(question.line, "params", "sessionId")
    options = objects(question.line, "params", "options")
    option = next((o for o in options if chosen and o.get("optionId") == chosen), None)
    status = "in_progress" if text(option, "kind").startswith("allow") else "failed"
    if call := text(question.line, "params", "toolCall", "toolCallId"):
        board.send(link, acp.update(session, "tool_call_update", toolCallId=call, status=status))
    if option:
        words = f'This question was answered elsewhere: "{text(option, "name") or chosen}".'
        board.send(link, acp.notice(session, words, understood=link.notices))


def answer(board: Board, link: Link, message: Message) -> None:
    """A client's response. One to a question that is settled already is dropped."""
    id = rpc.own_id(message.id)
    question = next((q for q in board.questions.values() if q.asked.get(id) == link.id), None)
    if question is None:
        return
    _stop_asking(question, id)
    if message.failed and question.asked:
        return  # this client cannot answer, and another still may
    message.fields.pop("result" if message.failed else "error", None)  # an agent might read either
    withdraw(board, question, link)  # it may have been asked twice
    if question.method == acp.PERMISSION and not message.failed:
        _answer_permission(board, question, link, message)
    else:
        _settle(board, question, message.changed(id=question.agent_id))


def _answer_permission(board: Board, question: Question, link: Link, message: Message) -> None:
    result = members(message.fields.get("result")) or {}
    option = checks.chosen_option(result)
    session = board.sessions.get(question.session)
    if refusal := _refusal(board, question, link, option):
        board.refuse(link, None, refusal)
        if session:
            board.notify(link, session, f"That answer was not passed on: {refusal}")
        result = {"outcome": {"outcome": "cancelled"}}
    elif session and isinstance(option, str) and _tool_kind(question) == "edit":
        # Gemini does not announce the mode that "always allow" puts it in.
        policy = ModePolicy(board.grant(link), refusing=False)
        mode = _mode_entered(board, question, policy, option)
        if mode in choices.offered_modes(session.choices):
            session.choices = choices.after_update(session.choices, {"currentModeId": mode})
    who = {"by": "client", "token": link.token, "client": link.client}
    _report(board, question, link, result["outcome"], **who)
    _settle(board, question, message.changed(id=question.agent_id, result=result))


def cancelled_by_agent(board: Board, run: Run, agent_id: bytes) -> None:
    for question in list(board.questions.values()):
        if question.run == run.id and rpc.id_key(question.agent_id) == rpc.id_key(agent_id):
            problem = RpcError(rpc.CANCELLED, "request cancelled")
            _settle(board, question, rpc.error(question.agent_id, problem))


def cancel(board: Board, question: Question) -> None:
    if question.method == acp.PERMISSION:
        _report(board, question, None, {"outcome": "cancelled"}, by="server")
    _settle(board, question, acp.unanswered(question.agent_id, question.method))


def cancel_all(board: Board, session: Session) -> None:
    for question in board.questions_in(session):
        cancel(board, question)


def review_all(board: Board) -> None:
    for question in list(board.questions.values()):
        review(board, question)


def review(board: Board, question: Question) -> None:
    """Cancel the question if nobody is going to answer it."""
    asked = question.asked.values()
    if any(link.state == "attached" and link.id in asked for link in _audience(board, question)):
        question.alone_at = 0.0
        question.seen = True
        return
    if not question.alone_at:
        question.alone_at = board.now
    if board.now - question.alone_at >= _patience(board, question):
        session = board.sessions.get(question.session)
        if session and question.method in _FOR_PEOPLE and not _is_refused(session, question):
            outcomes.note_problem(session, outcomes.UNANSWERED)
        cancel(board, question)


def _patience(board: Board, question: Question) -> float:
    """How long a question waits with no client attached."""
    settings = board.rules.server
    away = any(link.state == "detached" for link in _owners(board, question))
    # Whoever lost their connection in front of the question is waited for too.
    away |= any(link.since > question.since for link in _audience(board, question))
    session = board.sessions.get(question.session)
    if session is None or question.method not in _FOR_PEOPLE or _is_refused(session, question):
        return settings.prompt_timeout if away else 0.0
    agent = settings.agent(session.agent)
    waits = agent and agent.unattended_questions == "wait"
    if away or waits or board.rules.notify_urls(session, board.now):
        return settings.prompt_timeout
    # Someone who quits an editor in front of a question may be about to open it again.
    return settings.reopen_grace if question.seen else 0.0


def _is_refused(session: Session, question: Question) -> bool:
    return question.method == acp.PERMISSION and any(turn.refuses for turn in session.turns)


def _mark(board: Board, question: Question, **fields: object) -> None:
    """Keep in the transcript what a person was asked to permit, and the answer."""
    if question.method == acp.PERMISSION and (session := board.sessions.get(question.session)):
        params = {"sessionId": session.client_session_id, "question": question.id, **fields}
        board.output((), [rpc.notification(PERMISSION_MARK, params)], session.id, mark=True)


def _mark_form(board: Board, question: Question, response: bytes) -> None:
    """Keep a form's answer in the transcript, where no agent puts it."""
    if question.method == acp.ELICITATION and (session := board.sessions.get(question.session)):
        request = mapping(dig(question.line, "params"))
        params = {
            "sessionId": session.client_session_id,
            "message": text(request, "message"),
            "answer": describe_answer(request, mapping(dig(response, "result"))),
        }
        wanting = [link.id for link in board.watchers(session) if link.marks]
        board.output(wanting, [rpc.notification(acp.FORM_MARK, params)], session.id, mark=True)


def _settle(board: Board, question: Question, line: bytes) -> None:
    chosen = text(line, "result", "outcome", "optionId")
    _mark(board, question, state="settled", optionId=chosen)
    _mark_form(board, question, line)
    withdraw(board, question, chosen=chosen)
    board.delete(question)
    board.send(board.runs[question.run], line)
    if question.session:
        board.follow_activity(board.sessions[question.session])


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
