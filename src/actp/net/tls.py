"""Self-made certificates, and clients that know one by its fingerprint: its pin."""

import hashlib
import os
import ssl

from actp.errors import ActpError

CERTIFICATE_YEARS = 100  # the pin is what is trusted; an expiry would only break it


class WrongPin(ActpError):
    pass


def pin_of(certificate_der: bytes) -> str:
    return hashlib.sha256(certificate_der).hexdigest()


def own_certificate(path: str) -> str:
    """The pin of the key and certificate in the PEM file at `path`, which is made if missing."""
    if not os.path.exists(path):
        with open(path + ".tmp", "wb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
            file.write(_make_certificate())
            file.flush()
            os.fsync(file.fileno())
        os.replace(path + ".tmp", path)
    with open(path, encoding="ascii", errors="replace") as saved:
        pem = saved.read()
    try:
        return pin_of(ssl.PEM_cert_to_DER_cert(pem[pem.index(ssl.PEM_HEADER) :]))
    except ValueError:
        raise ActpError(
            f"{path} is damaged. Delete it to make a new one; clients then need the new pin."
        ) from None


def _make_certificate() -> bytes:
    from datetime import UTC, datetime, timedelta

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "actp")])
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=365 * CERTIFICATE_YEARS),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)


def server_context(certificate: str, key: str | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ActpError(
            f"cannot use the certificate {certificate} with the key {key or certificate}: {error}. "
            "Both must be PEM files, and the key must have no password."
        ) from None
    return context


def client_context(*, pinned: bool) -> ssl.SSLContext:
    """With `pinned`, nothing is verified until `check_pin`; send nothing before that."""
    if not pinned:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def check_pin(connection: ssl.SSLSocket | ssl.SSLObject, pin: str, where: str) -> None:
    found = pin_of(connection.getpeercert(binary_form=True) or b"")
    if found != pin.lower():
        raise WrongPin(
            f"the certificate of {where} does not match its pin, so no token was sent. If that "
            "machine has made a new certificate, copy its URL again from `actp status` there."
        )
