"""Links, and the key by which a node is known.

A link is `acp://HOST:PORT/tok_SECRETPIN`. The pin is that of the node's certificate, which is also
its identity: whoever shows the certificate must sign the other end's nonce with its key.
"""

import base64
import hashlib
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from actp.net import tls
from actp.peer.frames import invalid
from actp.wire.addresses import join_host

DEFAULT_PORT = 7801
SECRET_BYTES = 16
_SCHEME = ec.ECDSA(hashes.SHA256())


class Link(NamedTuple):
    host: str
    port: int
    token: str

    def __str__(self) -> str:
        return f"acp://{self.address}/{self.token}"

    @property
    def address(self) -> str:
        return join_host(self.host, self.port)

    @property
    def pin(self) -> str:
        """The certificate's pin, or an empty string for a link without TLS."""
        found = re.fullmatch(r"tok_[0-9a-f]{32}([0-9a-f]{64})", self.token)
        return found[1] if found else ""


def parse_link(text: str) -> Link:
    """Raises Refused."""
    try:
        parts = urlsplit(text.strip())
        link = Link(parts.hostname or "", parts.port or DEFAULT_PORT, parts.path[1:])
        link.host.encode("idna")
    except ValueError:
        link = None
    if not link or not re.fullmatch(r"acp://[\w.:%\[\]-]+/[\w.~-]+", text.strip(), re.ASCII):
        raise invalid("a link looks like acp://HOST:PORT/tok_...; copy all that the node printed")
    return link


def make_token(secret: str, pin: str) -> str:
    """Returns a link's token. One without a pin travels unencrypted, so it hides the secret."""
    if pin:
        return f"tok_{secret}{pin}"
    return "tok_" + hashlib.sha256(secret.encode()).hexdigest()[: 2 * SECRET_BYTES]


def _challenge(nonce: str, verifier: str, secure: bool) -> bytes:
    # It names the verifier, so that a node cannot pass a proof made for it on to a third. Without
    # TLS anyone can claim to be the verifier, so such a proof must be of no use on a TLS link.
    return f"actp peer proof\n{'tls' if secure else 'plain'}\n{verifier}\n{nonce}".encode()


class Identity:
    """This node's key, made at `path` if missing. Raises ActpError."""

    def __init__(self, path: str) -> None:
        self.pin = tls.own_certificate(path)
        self.server_context = tls.server_context(path)
        pem = Path(path).read_bytes()
        der = x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.DER)
        self.certificate = base64.b64encode(der).decode()
        key = serialization.load_pem_private_key(pem, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key

    def prove(self, nonce: str, verifier: str, *, secure: bool) -> str:
        return self._key.sign(_challenge(nonce, verifier, secure), _SCHEME).hex()

    def accepts(self, certificate: str, nonce: str, proof: str, *, secure: bool) -> bool:
        try:
            key = x509.load_der_x509_certificate(base64.b64decode(certificate)).public_key()
            if not isinstance(key, ec.EllipticCurvePublicKey):
                return False
            key.verify(bytes.fromhex(proof), _challenge(nonce, self.pin, secure), _SCHEME)
        except (ValueError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            return False
        return True


def key_of(certificate: str) -> str:
    """Returns the pin of a base64 certificate, or "" if it cannot be decoded."""
    try:
        return tls.pin_of(base64.b64decode(certificate)) if certificate else ""
    except ValueError:
        return ""
