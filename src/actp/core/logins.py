"""Logins and providers that a client sets for a process, and that its next process needs too.

They are repeated only on the same link's home run. Parameters that may hold a secret stay in
memory. A login that needed a person is never repeated: the agent has saved it, or asks again.
"""

from msgspec import Raw
from msgspec.structs import replace

from actp.config import catalog
from actp.core import checks, runs
from actp.core.board import Board
from actp.core.records import Link, Login, Request, Run
from actp.wire import rpc
from actp.wire.jsontext import Members, encode, text
from actp.wire.rpc import RpcError

INTERACTIVE_SECONDS = 5.0  # a login that took this long has waited for a person
GIVE_UP_SECONDS = 30.0
MAX_LOGINS = 16  # for each link
MAX_PARAMS_BYTES = 64 << 10
_ACCOUNT = ""  # the subject of a login or a logout; a provider's is its id


def sent(board: Board, link: Link, request: Request, params: Members) -> None:
    """A client has made a request from ACCOUNT_METHODS."""
    is_provider = request.method.startswith("providers/")
    subject = f"provider {text(params.get('providerId'))}" if is_provider else _ACCOUNT
    plain = {"methodId", "providerId"}.issuperset(params)
    encoded = encode(params)
    request.login = Login(
        id=request.id,
        method=request.method,
        subject=subject,
        params=encoded if plain else b"",
        since=board.now,
    )
    if not plain and len(encoded) <= MAX_PARAMS_BYTES:
        board.login_secrets[request.id] = encoded


def asked_a_person(request: Request) -> None:
    if request.login:
        request.login = replace(request.login, interactive=True)


def accepted(board: Board, link: Link, run: Run, login: Login) -> None:
    """The agent has accepted a client's request, which takes the place of its last such one."""
    run.missing_logins = tuple(old for old in run.missing_logins if old.subject != login.subject)
    kept = [old for old in link.logins if old.subject != login.subject]
    if _needs_repeating(board, link, login):
        kept.append(login)
    link.logins = tuple(kept[-MAX_LOGINS:])


def _needs_repeating(board: Board, link: Link, login: Login) -> bool:
    if login.method in checks.LOGOUT_METHODS or login.interactive:
        return False
    if login.subject != _ACCOUNT or not login.params:
        return True
    # To repeat a login that the agent saves could replace one that its owner has made since.
    preset = catalog.known_preset(board.grant(link).agent)
    saved = preset is not None and bool(preset.login_files)
    return not saved and board.now - login.since < INTERACTIVE_SECONDS


def repeat(board: Board, run: Run, after: Login | None = None) -> None:
    """Send a newly initialized run its link's next login. After the last one it is ready."""
    link = board.links[run.link]
    grant = board.rules.find_grant(link.token, link.agent)
    logins = link.logins if link.home == run.id and grant and not grant.token.sandboxed else ()
    ids = [login.id for login in logins]
    start = ids.index(after.id) + 1 if after and after.id in ids else 0
    for login in logins[start:]:
        if params := login.params or board.login_secrets.get(login.id):
            request = runs.ask(board, run, login.method, Raw(params))
            request.login = replace(login, since=board.now)
            return
        run.missing_logins += (login,)
    run.ready = True
    board.wake(run.id)


def not_repeated(board: Board, run: Run, login: Login) -> None:
    run.missing_logins += (login,)
    if run.state != "stopping":
        repeat(board, run, login)


def check_has_all(run: Run) -> None:
    """Raises RpcError. Without its login, a session could go on under another account."""
    if not run.missing_logins:
        return
    login = run.missing_logins[0]
    raise RpcError(
        rpc.LOGIN_NEEDED if login.subject == _ACCOUNT else rpc.INTERNAL_ERROR,
        f"agent {run.agent} has a new process, for which `{login.method}` could not be repeated. "
        f"Set the {login.subject or 'login'} again, or connect again.",
    )


def can_repeat_all(board: Board, run: Run) -> bool:
    link = board.links.get(run.link)
    logins = link.logins if link and link.state != "left" else ()
    return all(login.params or login.id in board.login_secrets for login in logins)


def overdue(board: Board) -> list[Request]:
    """Our repetitions that seem to wait for a person after all."""
    return [
        request
        for request in board.requests.values()
        if request.login and not request.link and board.now - request.login.since > GIVE_UP_SECONDS
    ]


def forget_unused_secrets(board: Board) -> None:
    if board.login_secrets:
        links = (link for link in board.links.values() if link.state != "left")
        used = {login.id for link in links for login in link.logins} | board.requests.keys()
        for id in board.login_secrets.keys() - used:
            del board.login_secrets[id]
