"""Side streams for threads. Every call may block, so none may come from a bridge's `deliver`."""

import threading
from collections.abc import Callable
from typing import Self

from actp.errors import ActpError
from actp.wire import streams

READ_BYTES = 256 << 10


class BlockingStream:
    """Close it when done, as `with` does. `params` from a server are untrusted.

    `lock` guards the bridge's state, and `flush` writes to its socket under that lock.
    """

    def __init__(
        self, state: streams.Stream, lock: threading.RLock, flush: Callable[[], None]
    ) -> None:
        self.service = state.service
        self.params = state.params
        self._state = state
        self._flush = flush
        self._changed = threading.Condition(lock)
        state.on_change = self._changed.notify_all

    def read(self, most: int = READ_BYTES, timeout: float | None = None) -> bytes:
        """Waits for some bytes. Returns none at the end of the stream.

        Raises StreamReset, or TimeoutError, after which the stream can still be used.
        """
        with self._changed:
            if not self._changed.wait_for(lambda: self._state.readable, timeout):
                raise TimeoutError(f"nothing came on the stream in {timeout} s")
            data = self._state.read(most)
            self._flush()
            return data or b""

    def write(self, data: bytes) -> None:
        """Waits while the other end is behind. One thread writes at a time. Raises StreamReset."""
        rest = memoryview(data)
        while rest:
            with self._changed:
                while not (taken := self._state.write(rest)):
                    self._changed.wait()
                self._flush()
            rest = rest[taken:]

    def write_eof(self) -> None:
        """Ends our direction. Reading goes on."""
        with self._changed:
            self._state.write_eof()
            self._flush()

    def close(self) -> None:
        """What was written is still sent, as long as the bridge lasts."""
        with self._changed:
            self._state.close()
            self._flush()

    def reset(self, code: str, message: str) -> None:
        """Ends both directions at once. The other end's calls raise StreamReset with these."""
        with self._changed:
            self._state.reset(code, message)
            self._flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._changed:
            self._state.finish(error, "the client gave up this stream")
            self._flush()


Service = Callable[[BlockingStream], None]


def serve_in_thread(service: Service, stream: BlockingStream) -> None:
    def serve() -> None:
        try:
            with stream:
                service(stream)
        except ActpError:
            pass  # the server has been told

    threading.Thread(target=serve, daemon=True, name="actp-stream").start()
