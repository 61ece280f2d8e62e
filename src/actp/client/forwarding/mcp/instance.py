"""One start of an MCP server. It keeps its state through cuts and restarts of the actp server."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from actp.client.forwarding.mcp.definition import Definition, Listener, Transport
from actp.client.streams import BlockingStream
from actp.errors import ActpError, StreamReset
from actp.wire import lines, rpc
from actp.wire.jsontext import members
from actp.wire.lines import MAX_MESSAGE_BYTES, LineSplitter
from actp.wire.mcp_tunnel import SILENCE_SECONDS, History, control
from actp.wire.rpc import Message

LINGER_SECONDS = 600.0  # awake, for the agent's shim to come back


class Instance:
    def __init__(self, definition: Definition, say: Callable[[str], None]) -> None:
        self.name = secrets.token_hex(8)
        self._definition = definition
        self._say = say
        self._transport: Transport | None = None
        self._stream: BlockingStream | None = None  # the latest; lines from any other are dropped
        self._received = 0
        self._ended = False
        self._stopped = False
        self._changed = threading.Condition()  # for the four above; never held while blocked
        self._input_lock = threading.Lock()
        self._output = threading.Condition()  # for the two below
        self._outlet: BlockingStream | None = None
        self._sent = History()

    def start(self, stream: BlockingStream) -> None:
        self._stream = stream
        with self._output:
            self._open_outlet(stream, [])
        try:
            self._transport = _connect(self._definition, Listener(self._from_server, self._end))
        except ActpError as error:
            self._end("could not be started", str(error))

    def attach(self, stream: BlockingStream) -> bool:
        """Goes on where the last stream broke off. Returns False if this one has stopped."""
        with self._changed:
            if self._stopped:
                return False
            assert self._stream
            self._stream.reset("replaced", "the agent has connected again")
            self._stream = stream
            self._changed.notify_all()
        with self._output:
            missed = self._sent.rewind(stream.params.get("received"))
            if missed is not None:
                self._open_outlet(stream, missed)
        if missed is None:
            self.stop()  # which closes the stream, so the shim comes again for a new one
        return True

    def carry(self, stream: BlockingStream) -> bool:
        """Passes the agent's lines on. Returns False if a later stream has taken over."""
        splitter = LineSplitter()
        try:
            for chunk in _fresh_chunks(stream):
                for line in filter(None, lines.split(splitter.feed(chunk))):
                    self._from_agent(stream, line)
        except StreamReset as reset:
            patience = 0 if reset.code == "link_ended" else LINGER_SECONDS
            with self._changed:
                self._changed.wait_for(
                    lambda: self._stream is not stream or self._stopped, patience
                )
        return self._stream is stream

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            if self._stream:
                self._stream.close()
        with self._output:
            self._output.notify_all()
        if self._transport:
            self._transport.close()

    # To the MCP server

    def _from_agent(self, stream: BlockingStream, line: bytes) -> None:
        with self._input_lock:
            with self._changed:
                if stream is not self._stream or self._ended:
                    return
                self._received += 1
            message = rpc.parse(rpc.clean(line))
            if message and not message.ambiguous and self._transport:
                self._transport.send(self._with_own_roots(message))

    def _with_own_roots(self, message: Message) -> bytes:
        """Servers take roots for the folders that they may open. The agent's are on another
        machine, and it must not get to choose ours."""
        own = {"roots": [{"uri": Path(self._definition.folder).as_uri()}]}
        if _has_roots(message.fields.get("result")):
            return message.changed(result=own)
        answers = members(message.params.get("inputResponses")) or {}
        if roots := [key for key, item in answers.items() if _has_roots(item)]:
            return message.with_params(inputResponses=answers | dict.fromkeys(roots, own)).line
        return message.line

    # To the agent

    def _from_server(self, line: bytes) -> None:
        if rpc.parse(line):
            self._emit(line)
        elif line.startswith(lines.STUB_MARK):
            unfit = rpc.salvage(line)
            if unfit.id is not None and not unfit.method:
                self._emit(rpc.error(unfit.id, rpc.why_unfit(line, MAX_MESSAGE_BYTES)))

    def _end(self, reason: str, details: str) -> None:
        with self._changed:
            if self._ended or self._stopped:
                return
            self._ended = True
        words = f"the MCP server {self._definition.name} {reason}"
        self._say(f"{words}: {details}" if details else words)
        self._emit(control("ended", reason=reason, received=self._received))

    def _emit(self, line: bytes) -> None:
        """Waits while there is no stream, which holds the MCP server's output back."""
        with self._output:
            self._output.wait_for(lambda: self._outlet or self._stopped)
            self._sent.add(line)
            self._write([line])

    def _open_outlet(self, stream: BlockingStream, missed: list[bytes]) -> None:
        self._outlet = stream
        for line in missed:
            self._sent.add(line)
        self._write([control("ready", process=self.name, received=self._received), *missed])
        self._output.notify_all()

    def _write(self, batch: list[bytes]) -> None:
        outlet = self._outlet
        self._outlet = None
        if outlet:
            with suppress(StreamReset):
                outlet.write(lines.join(batch))
                self._outlet = outlet


def _fresh_chunks(stream: BlockingStream) -> Iterator[bytes]:
    """Raises StreamReset, also after a silence. The shim then sends again what it still wants."""
    heard_at = time.time()  # which counts the time asleep
    with suppress(TimeoutError):
        while chunk := stream.read(timeout=SILENCE_SECONDS):
            if time.time() - heard_at >= SILENCE_SECONDS:
                break
            heard_at = time.time()
            yield chunk
        else:
            return
    silence = StreamReset("away", "the agent's end was silent")
    stream.reset(silence.code, str(silence))
    raise silence


def _has_roots(result: bytes | None) -> bool:
    """Some parsers ignore letter case."""
    return "roots" in map(str.casefold, members(result) or {})


def _connect(definition: Definition, listener: Listener) -> Transport:
    """Raises ActpError."""
    if not definition.url:
        from actp.client.forwarding.mcp.process import Process

        return Process(definition, listener)
    from actp.client.forwarding.mcp.http import SseClient, StreamableClient

    return (SseClient if definition.sse else StreamableClient)(definition, listener)
