"""What a client may dispatch. Each handler raises RpcError to reject its action.

Turns, cancels and answers are passed to the core, and echoed when the transcript shows them.
"""

from collections.abc import Awaitable, Callable

from actp.acp.questions import Option
from actp.acp.shapes import mapping, objects
from actp.doors.ahp import content, protocol
from actp.doors.ahp.client import Client, echo_key
from actp.doors.ahp.links import Reply
from actp.doors.ahp.protocol import field, invalid
from actp.doors.ahp.view import View
from actp.errors import Refused
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError


async def dispatch(client: Client, params: Json) -> None:
    channel = field(params, "channel", str)
    action = field(params, "action", dict)
    origin = {"clientId": client.id, "clientSeq": field(params, "clientSeq", int)}
    unsupported = f"this host does not take {action.get('type')} on this channel"
    if channel == protocol.ROOT:  # among them VS Code's auto-approve settings
        client.out.reject(channel, action, origin, unsupported)
        return
    async with client.using(channel) as view:
        handlers = _SESSION_ACTIONS if channel == view.uri else _CHAT_ACTIONS
        key = echo_key(channel, action)
        try:
            if (handler := handlers.get(str(action.get("type")))) is None:
                raise invalid(unsupported)
            await handler(_Action(client, view, channel, action, origin))
        except (RpcError, Refused) as problem:
            client.out.reject(channel, action, origin, str(problem))
        finally:
            if client.expected.get(key) is origin:
                del client.expected[key]


class _Action:
    def __init__(self, client: Client, view: View, channel: str, body: Json, origin: Json) -> None:
        self.client = client
        self.view = view
        self.session = view.session
        self.channel = channel
        self.body = body
        self.origin = origin
        self.key = echo_key(channel, body)

    def expect_echo(self) -> None:
        if self.client.expected.setdefault(self.key, self.origin) is not self.origin:
            raise invalid("the same action is already under way")

    @property
    def echoed(self) -> bool:
        return self.key not in self.client.expected

    def echo(self) -> None:
        self.client.out.act(self.channel, self.body, self.origin)

    async def until(self, condition: Callable[[], object]) -> None:
        await self.client.until(lambda: self.view.gone or condition())
        if self.view.gone:
            raise invalid("the session is gone")

    # Turns

    async def start_turn(self) -> None:
        view = self.view
        id = protocol.chosen_id("turnId", field(self.body, "turnId", str))
        prompt = content.prompt(field(self.body, "message", dict))
        if id in view.sent or view.sent - view.cancelled:
            raise invalid("a turn is starting; wait for it or cancel it")
        earlier = set(view.cancelled)
        view.sent.add(id)
        try:
            # A client takes its cancel as done at once; the agent may need a moment.
            await self.until(lambda: earlier.isdisjoint(view.cancelled))
            await self._prompt(id, prompt)
        except RpcError as problem:
            self._ask_for_credentials(problem)
            raise
        finally:
            view.sent.remove(id)

    async def _prompt(self, id: str, prompt: list[Json]) -> None:
        client = self.client
        view = self.view
        session = self.session
        if not client.sessions.live_run(session):
            await client.links.credentials.require(session.agent, session)
        link = await client.links.get(session.agent, session)
        # Sent before the socket was lost, it may wait for the agent to start.
        await self.until(lambda: not self._is_queued(id))
        await view.catch_up(client.out.socket.drained)
        if id in view.chat.turn_ids:
            raise invalid("this turn has been sent already")
        if client.sessions.is_working(session):
            raise invalid("a turn is running; wait for it or cancel it")
        self.expect_echo()
        reply = await link.start(
            "session/prompt", {"sessionId": session.client_session_id, "prompt": prompt}, id
        )
        client.wake()  # a cancel may be waiting for it
        await self.until(lambda: self.echoed or reply.done())
        await view.catch_up(client.out.socket.drained)
        if not self.echoed:
            raise reply.result() or invalid("the turn was cancelled before it began")
        reply.add_done_callback(self._turn_ended)

    def _is_queued(self, id: str) -> bool:
        queued = self.client.sessions.queued_prompts(self.session)
        return any(prompt.label == id for prompt in queued)

    def _turn_ended(self, reply: Reply) -> None:
        if problem := reply.result():
            self._ask_for_credentials(problem)

    def _ask_for_credentials(self, problem: RpcError) -> None:
        """An action has no reply that could carry AUTH_REQUIRED."""
        problem = self.client.links.credentials.explain(self.session.agent, problem)
        for resource in objects(mapping(problem.data).get("resources")):
            params = {"channel": protocol.ROOT, "resource": resource, "reason": "required"}
            self.client.out.notify("auth/required", params)

    async def cancel_turn(self) -> None:
        view = self.view
        id = field(self.body, "turnId", str)
        if not id or id not in (view.active_turn, *view.sent):
            raise invalid("that turn is not running")
        self.expect_echo()
        view.cancelled.add(id)
        try:
            await self.until(lambda: id not in view.sent or self._is_queued(id))
            if id in view.sent:  # it waits for an agent, which may never start
                link = await self.client.links.get(self.session.agent, self.session)
                await link.notify("session/cancel", {"sessionId": self.session.client_session_id})
                await self.until(lambda: id not in view.sent)
            await view.catch_up(self.client.out.socket.drained)
            if view.active_turn == id:
                self.client.sessions.cancel(self.session)
                await self.until(lambda: view.active_turn != id)
        finally:
            view.cancelled.discard(id)
        if not self.echoed:
            raise invalid("the turn had ended")

    # Permissions

    async def confirm(self) -> None:
        client = self.client
        chat = self.view.chat
        call = field(self.body, "toolCallId", str)
        turn = field(self.body, "turnId", str)
        number = next((n for n, asked in chat.asked.items() if asked.call == call), 0)
        if not number or turn != self.view.active_turn:
            raise invalid("that tool call is not waiting for an answer")
        permission = chat.asked[number].permission
        result = permission.select(self._chosen_option(permission.options))
        self.expect_echo()
        link = await client.links.watch(self.session)
        await client.sessions.answer(link, number, result)
        await self.until(lambda: number not in chat.asked)
        if not self.echoed:
            raise invalid("the question was answered otherwise first, or policy refused the answer")

    def _chosen_option(self, options: list[Option]) -> Option | None:
        """None stands for a denial that no option expresses."""
        approved = field(self.body, "approved", bool)
        if approved and self.body.get("confirmed") != "user-action":
            raise invalid("only a person approves a tool call here")
        if self.body.get("editedToolInput") is not None:
            raise invalid("an ACP agent cannot take an edited input; deny the call and say why")
        named = field(self.body, "selectedOptionId", str, "")
        for option in options:
            meant = option.id == named if named else option.once
            if meant and option.allows == approved:
                return option
        if named or approved:
            raise invalid("name one of the call's options that fits the answer in selectedOptionId")
        return None

    # What only this client keeps

    async def change_draft(self) -> None:
        field(self.body, "draft", dict, {})
        self.view.chat.state.apply(self.body)
        self.echo()

    async def mark_read(self) -> None:
        is_read = field(self.body, "isRead", bool)
        if is_read:
            self.client.read.add(self.session.id)
        else:
            self.client.read.discard(self.session.id)
        self.view.state["status"] = protocol.IDLE | (protocol.READ if is_read else 0)
        self.echo()
        self.client.relist(self.session)

    async def set_active_client(self) -> None:
        active = field(self.body, "activeClient", dict)
        if active.get("clientId") != self.client.id:
            raise invalid("a client can only make itself active")
        if self.view.state["activeClients"] == [active]:
            raise invalid("nothing has changed")  # VS Code would answer an echo with another
        self.view.state["activeClients"] = [active]
        self.echo()

    async def remove_active_client(self) -> None:
        if self.body.get("clientId") != self.client.id:
            raise invalid("a client can only remove itself")
        self.view.state["activeClients"] = []
        self.echo()


_Handlers = dict[str, Callable[[_Action], Awaitable[None]]]
_CHAT_ACTIONS: _Handlers = {
    "chat/turnStarted": _Action.start_turn,
    "chat/turnCancelled": _Action.cancel_turn,
    "chat/toolCallConfirmed": _Action.confirm,
    "chat/draftChanged": _Action.change_draft,
}
_SESSION_ACTIONS: _Handlers = {
    "session/isReadChanged": _Action.mark_read,
    "session/activeClientSet": _Action.set_active_client,
    "session/activeClientRemoved": _Action.remove_active_client,
}
