"""Web Push's cryptography. Only the device can read a message, and only this server can send one.

The functions import `cryptography` themselves, so that a server with no subscription never does.
"""

import base64
import os
import struct
from typing import TYPE_CHECKING

from actp.wire.jsontext import encode

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

RECORD_BYTES = 4096
AUTH_BYTES = 16
SALT_BYTES = 16
SCALAR_BYTES = 32
SIGNATURE_SECONDS = 12 * 3600  # services take up to a day
_LAST_RECORD = b"\x02"


def to_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def from_text(text: str) -> bytes:
    """Raises ValueError."""
    return base64.urlsafe_b64decode(text + "==")


def new_key() -> str:
    from cryptography.hazmat.primitives.asymmetric import ec

    scalar = ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value
    return to_text(scalar.to_bytes(SCALAR_BYTES))


def _load(key: str) -> "EllipticCurvePrivateKey":
    from cryptography.hazmat.primitives.asymmetric import ec

    return ec.derive_private_key(int.from_bytes(from_text(key)), ec.SECP256R1())


def public_key(key: str) -> str:
    """Raises ValueError."""
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    point = _load(key).public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    return to_text(point)


def _derive(secret: bytes, salt: bytes, info: bytes, size: int) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), size, salt, info).derive(secret)


def encrypt(message: bytes, device_key: str, auth: str) -> bytes:
    """A body in the `aes128gcm` coding. Raises ValueError for keys that are malformed."""
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    if len(from_text(auth)) != AUTH_BYTES:
        raise ValueError(f"the secret must have {AUTH_BYTES} bytes")
    theirs = from_text(device_key)
    one_time_key = new_key()
    ours = from_text(public_key(one_time_key))
    point = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), theirs)
    shared = _load(one_time_key).exchange(ec.ECDH(), point)
    secret = _derive(shared, from_text(auth), b"WebPush: info\0" + theirs + ours, 32)
    salt = os.urandom(SALT_BYTES)
    key = _derive(secret, salt, b"Content-Encoding: aes128gcm\0", 16)
    nonce = _derive(secret, salt, b"Content-Encoding: nonce\0", 12)
    header = salt + struct.pack("!IB", RECORD_BYTES, len(ours)) + ours
    return header + AESGCM(key).encrypt(nonce, message + _LAST_RECORD, None)


def authorization(key: str, service: str, contact: str, now: float) -> str:
    """The header that proves to the service at that origin who is sending."""
    from cryptography.hazmat.primitives.asymmetric import ec, utils
    from cryptography.hazmat.primitives.hashes import SHA256

    claims = {"aud": service, "exp": int(now) + SIGNATURE_SECONDS, "sub": contact}
    signed = ".".join(to_text(encode(part)) for part in ({"typ": "JWT", "alg": "ES256"}, claims))
    halves = utils.decode_dss_signature(_load(key).sign(signed.encode(), ec.ECDSA(SHA256())))
    signature = b"".join(half.to_bytes(SCALAR_BYTES) for half in halves)
    return f"vapid t={signed}.{to_text(signature)}, k={public_key(key)}"
