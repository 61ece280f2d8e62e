"""`--forward ports`: listens for each port that the server offers, while the offer stands."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from actp.client.forwarding.local_port import LocalPort, listen_near
from actp.client.streams import BlockingStream
from actp.errors import ActpError, StreamReset
from actp.system.networks import own_network
from actp.wire import forwarding
from actp.wire.jsontext import Json, text

REOFFER_SECONDS = 30.0  # a port is kept this long for a restarted server to offer it again

_Key = tuple[int, int]  # a run, and its port


class Offers:
    def __init__(
        self, open_stream: Callable[[str, Json], BlockingStream], say: Callable[[str], None]
    ) -> None:
        self._open_stream = open_stream
        self._say = say
        self._lock = threading.Condition()
        self._ports: dict[_Key, LocalPort] = {}
        self._offers: Counter[_Key] = Counter()

    def serve(self, offer: BlockingStream) -> None:
        run = offer.params.get("run")
        port = offer.params.get("port")
        if type(run) is not int or type(port) is not int or port not in forwarding.PORT_NUMBERS:
            raise ActpError("an offer needs a run and a port")
        key = run, port
        answer = self._take(key, offer.params)
        try:
            offer.write(answer)
            offer.write_eof()
            offer.read()
        except StreamReset as reset:
            if reset.code == "restarted":
                with self._lock:
                    self._lock.wait_for(lambda: self._offers[key] > 1, REOFFER_SECONDS)
        finally:
            self._release(key)

    def _take(self, key: _Key, params: Json) -> bytes:
        """Returns the port here, or nothing if the user has been told of it. Raises ActpError."""
        run, port = key
        with self._lock:
            if key in self._ports:
                self._offers[key] += 1
                self._lock.notify_all()
                return b""
            if len(self._ports) >= forwarding.MAX_OFFERS:
                raise ActpError(f"{forwarding.MAX_OFFERS} ports are forwarded already")
            same_network = text(params, "network") == own_network()
            if same_network and any(local.port == port for local in self._ports.values()):
                raise ActpError("that is the client's own listener")
            wanted = {"run": run, "port": port, "host": text(params, "host")}
            open_stream = partial(self._open_stream, forwarding.CONNECT, wanted)
            listening = listen_near(port, avoid=[port] if same_network else [])
            self._ports[key] = LocalPort(listening, open_stream, self._say)
            self._offers[key] = 1
            return b"%d" % self._ports[key].port

    def _release(self, key: _Key) -> None:
        with self._lock:
            self._offers[key] -= 1
            if not self._offers[key]:
                del self._offers[key]
                self._ports.pop(key).close()
