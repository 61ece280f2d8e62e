"""A push service on loopback that also plays the device.

It checks each message's signature, and decrypts it with a library that actp does not use.
"""

import base64
import json
import os

import http_ece
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from .loopback import LoopbackServer, QuietHandler
from .waiting import wait_until


def _text(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _bytes(text):
    return base64.urlsafe_b64decode(text + "==")


def _verified(authorization):
    """The sender's key, and the claims that it signed."""
    fields = dict(part.split("=") for part in authorization.removeprefix("vapid ").split(", "))
    signed, _, signature = fields["t"].rpartition(".")
    raw = _bytes(signature)
    der = utils.encode_dss_signature(int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), _bytes(fields["k"]))
    key.verify(der, signed.encode(), ec.ECDSA(SHA256()))
    return {"key": fields["k"], "claims": json.loads(_bytes(signed.partition(".")[2]))}


class PushService:
    """Set `reply` to a status, headers and body to answer otherwise."""

    def __init__(self):
        self.received = []
        self.reply = 201, {}, b""
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._auth = os.urandom(16)
        service = self

        class Handler(QuietHandler):
            def do_POST(self):
                service._receive(self)

        self._http = LoopbackServer(Handler)
        self.origin = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._http.__enter__()
        return self

    def __exit__(self, *_):
        self._http.__exit__()

    def subscription(self, name="phone"):
        point = self._key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        keys = {"p256dh": _text(point), "auth": _text(self._auth)}
        return {"endpoint": f"{self.origin}/{name}", "keys": keys}

    def wait_for(self, words):
        """The latest message that holds these words."""

        def matching():
            return [each for each in self.received if words in json.dumps(each["message"])]

        return wait_until(matching, f"a push with {words!r}")[-1]

    def _receive(self, request):
        body = request.rfile.read(int(request.headers["Content-Length"]))
        assert request.headers["Content-Encoding"] == "aes128gcm" and request.headers["TTL"]
        assert len(body) <= 4096
        message = json.loads(http_ece.decrypt(body, private_key=self._key, auth_secret=self._auth))
        sender = _verified(request.headers["Authorization"])
        self.received.append({"path": request.path, "message": message, **sender})
        status, headers, text = self.reply
        request.send_response(status)
        for name, value in (headers | {"Content-Length": len(text)}).items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(text)
