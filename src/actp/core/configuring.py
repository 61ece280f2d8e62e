"""Our own requests that set a live session's model, options and mode.

They bring a revived session back to its user's choices, take a session out of what policy forbids,
and put it in a mode that asks for as long as a refusal's turn lasts.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from actp.config import catalog
from actp.core import choices, events, runs
from actp.core.board import Board
from actp.core.modes import ModePolicy
from actp.core.records import Choices, Link, Session, SetupRequest
from actp.core.states import OPEN, State
from actp.wire import acp
from actp.wire.jsontext import Members, dig, elements, encode, members, objects, text, value


def refuses(board: Board, link: Link) -> bool:
    grant = board.rules.find_grant(link.token, link.agent)
    return link.refuses or (grant is not None and grant.permissions == "auto_deny")


def under_refusal(board: Board, session: Session) -> bool:
    """Whether one of its turns must ask. A token can become auto_deny while its turn runs."""
    for turn in session.turns:
        grant = board.rules.find_grant(turn.token, session.agent)
        if turn.refuses or (grant and grant.permissions == "auto_deny"):
            return True
    return False


def guards_permissions(option: str) -> bool:
    return any(option == unsafe for unsafe, _ in catalog.UNSAFE_OPTIONS)


def send(board: Board, session: Session, requests: Sequence[SetupRequest]) -> None:
    """Send them one by one, while clients' messages wait. The choices show them as done at once."""
    for request in requests:
        session.choices = choices.after_request(session.choices, request)
    session.setup_requests += tuple(requests)
    if session.state != State.CONFIGURING:
        send_next(board, session)


def send_next(board: Board, session: Session) -> None:
    """After the last request, the session is open."""
    if not session.setup_requests:
        board.move(session, board.open_state(session))
        return
    board.move(session, State.CONFIGURING)
    method, params = session.setup_requests[0]
    session.setup_requests = session.setup_requests[1:]
    request = runs.ask(board, board.runs[session.run], method, _named(session, params), session.id)
    request.params = params


def _named(session: Session, params: bytes) -> Members:
    return (members(params) or {}) | {"sessionId": session.agent_session_id}


def answered(board: Board, session: Session, result: Any) -> None:
    """The agent has taken one of our requests. A model can bring other options with it."""
    before = session.choices
    if options := dig(result, "configOptions"):
        update = {"configOptions": options, "currentModeId": before.mode}
        shown = choices.after_update(before, update)
        for request in session.setup_requests:
            shown = choices.after_request(shown, request)
        session.choices = shown
        announce(board, session, before, session.watchers)
    send_next(board, session)


def after_opening(board: Board, session: Session, result: Members, policy: ModePolicy) -> bool:
    """Bring a session that the agent has just opened to its choices. Raises Denied.

    Changes `result`, the agent's answer, to show what it will be like. True if that differs.
    """
    wanted = session.choices
    allowed = {
        option: params
        for option, params in wanted.options.items()
        if policy.allows_option(option, dig(params, "value"))  # another token may have set it
    }
    session.choices = choices.after_opening(replace(wanted, options=allowed), result)
    requests: list[SetupRequest] = []
    if wanted.model:
        requests.append((choices.SET_MODEL, encode({"modelId": wanted.model})))
    requests += [(choices.SET_OPTION, params) for params in allowed.values()]
    if wanted.mode and wanted.mode != session.choices.mode and policy.allows(wanted.mode):
        requests.append(choices.mode_request(session.choices, wanted.mode))
    else:
        requests += _leave_forbidden_mode(board, session, policy)
    requests += [off for off, _ in _forbidden_options(session.choices, policy)]
    if session.naming and not session.stored:
        runs.ask(board, board.runs[session.run], choices.SET_TITLE, _named(session, session.naming))
    send(board, session, requests)
    if requests:
        shown = value(session.choices.offered)
        result.update({key: shown[key] for key in choices.FIELDS if key in result})
    return bool(requests)


def reset_to_allowed(board: Board, session: Session) -> None:
    """Call this when the agent has changed its own mode or options, or the rules have changed."""
    grant = board.rules.find_grant(session.token, session.agent)
    if grant is None or (session.state not in OPEN and session.state != State.CONFIGURING):
        return
    policy = ModePolicy(grant, refusing=under_refusal(board, session))
    requests = _leave_forbidden_mode(board, session, policy)
    requests += [off for off, _ in _forbidden_options(session.choices, policy)]
    if requests:
        _change(board, session, requests)


def _leave_forbidden_mode(board: Board, session: Session, policy: ModePolicy) -> list[SetupRequest]:
    mode = session.choices.mode
    if not mode or policy.allows(mode):
        return []
    safest = policy.safest(choices.offered_modes(session.choices))
    board.report(events.ModeReset(session, mode, safest))
    return [choices.mode_request(session.choices, safest)]


def _forbidden_options(now: Choices, policy: ModePolicy) -> list[tuple[SetupRequest, SetupRequest]]:
    """For each, the request that switches it off and the one that would put it back."""
    found = []
    for option in choices.other_options(now):
        name = choices.option_id(option)
        current = option.get("currentValue")
        if not policy.allows_option(name, current):
            values = [text(entry, "value") for entry in objects(option, "options")]
            safe = (each for each in values if policy.allows_option(name, each))
            off = False if current is True else next(safe, "off")
            found.append(
                (choices.option_request(option, off), choices.option_request(option, current))
            )
    return found


# Turns under a refusal


def prepare_turn(board: Board, session: Session, link: Link) -> None:
    """Configure an open session for this link's prompt, if it needs that. Raises Denied."""
    policy = ModePolicy(board.grant(link), refusing=refuses(board, link))
    if not policy.refusing:
        restore(board, session)
    elif _needs_to_be_made_to_ask(session):
        _make_it_ask(board, session, policy)
    if session.choices.mode:
        policy.check(session.choices.mode)  # another token may have set it


def must_await_a_setter(board: Board, session: Session, link: Link) -> bool:
    """Whether this link's prompt needs to know the mode that a client's open request leads to."""
    setters = (r for r in board.requests.values() if r.method in choices.SETTERS)
    return refuses(board, link) and any(request.session == session.id for request in setters)


def _needs_to_be_made_to_ask(session: Session) -> bool:
    now = session.choices
    return now.restore is None or not (now.set_for_next_turn or session.turns)


def _make_it_ask(board: Board, session: Session, policy: ModePolicy) -> None:
    policy.check_can_ask()
    now = session.choices
    changes = _forbidden_options(now, policy)
    requests = [off for off, _ in changes]
    restoring = [back for _, back in changes]
    offered = choices.offered_modes(now)
    if now.mode or offered or policy.known_asking_modes:
        asking = now.mode if now.mode and policy.allows(now.mode) else policy.safest(offered)
        # Sent even if it seems to be in that mode, since some agents leave it without a word.
        requests.append(choices.mode_request(now, asking))
        if now.mode and now.mode != asking:
            restoring.append(choices.mode_request(now, now.mode))
    session.choices = replace(
        now, restore=(*restoring, *(now.restore or ())), set_for_next_turn=True
    )
    _change(board, session, requests)


def restore(board: Board, session: Session) -> None:
    """Give a session back what a refusal's turn took from it. A stopped one gets it on revival."""
    requests = session.choices.restore
    if requests is None:
        return
    session.choices = replace(session.choices, restore=None)
    if session.run:
        _change(board, session, requests)
        reset_to_allowed(board, session)  # the rules may have changed since
        return
    before = session.choices
    for request in requests:
        session.choices = choices.after_request(session.choices, request)
    announce(board, session, before, session.watchers)


def restore_if_due(board: Board, session: Session) -> None:
    """A refusal's turn may leave work in the background, which must go on asking. So the session
    gets its mode back only for a watcher that would use it, and once its subagents are done."""
    if session.choices.restore is None or session.state != State.IDLE:
        return
    if any(held.method == "session/prompt" for held in board.held_for(session.id)):
        return  # it may be the next refusal's
    if session.choices.set_for_next_turn:
        session.choices = replace(session.choices, set_for_next_turn=False)
    wanted = not all(refuses(board, link) for link in board.watchers(session))
    if wanted and not board.has_working_subagent(session):
        restore(board, session)


def _change(board: Board, session: Session, requests: Sequence[SetupRequest]) -> None:
    before = session.choices
    send(board, session, requests)
    announce(board, session, before, session.watchers)


def announce(board: Board, session: Session, before: Choices, links: Sequence[int]) -> None:
    """Tell these links what has changed. An agent need not announce what it was asked for."""
    now = session.choices
    if now.mode != before.mode and dig(now.offered, "modes"):
        line = acp.update(session.client_session_id, "current_mode_update", currentModeId=now.mode)
        board.output(links, [line])
    options = dig(now.offered, "configOptions")
    if options != dig(before.offered, "configOptions"):
        line = acp.update(session.client_session_id, "config_option_update", configOptions=options)
        board.output(links, [line])


def check_slash_commands(board: Board, link: Link, prompt: Any) -> None:
    """Raises Denied for one that switches permissions off."""
    policy = ModePolicy(board.grant(link), refusing=refuses(board, link))
    if forbidden := policy.forbidden_commands:
        for block in elements(prompt):
            command = "".join(text(block, "text").split(maxsplit=1)[:1]).lower()
            if command in forbidden:
                raise policy.refusal(command)
