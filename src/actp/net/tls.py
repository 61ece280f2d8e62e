"""TLS for both ends: self-made certificates, their fingerprints (pins), and trusted roots."""

import hashlib
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from actp.errors import ActpError
from actp.net.endpoint import Endpoint
from actp.net.tcp import Deadline

CERTIFICATE_YEARS = 100  # the pin is what is trusted; an expiry would only break it
ROOT_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
NOT_TLS_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


class WrongPin(ActpError):
    pass


class NotTls(ActpError):
    pass


def pin_of(certificate_der: bytes) -> str:
    return hashlib.sha256(certificate_der).hexdigest()


def own_certificate(path: str) -> str:
    """The pin of the key and certificate in the PEM file at `path`, which is made if missing."""
    if not os.path.exists(path):
        from actp.config.writing import write_private

        write_private(path, _make_certificate())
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
    """For HTTP. With `pinned`, nothing is verified until `check_pin`; send nothing before that."""
    if pinned:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    else:
        context = verifying_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def verifying_context() -> ssl.SSLContext:
    """Trusts the roots that SSL_CERT_FILE and SSL_CERT_DIR name, else the system's."""
    if _root_variables():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
    else:
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate can be trusted alone
    return context


def _root_variables() -> list[str]:
    return [name for name in ROOT_VARIABLES if os.environ.get(name)]


def secure(connection: socket.socket, endpoint: Endpoint, deadline: Deadline) -> ssl.SSLSocket:
    """Starts TLS on `connection`. Raises ActpError or OSError, with the connection closed."""
    try:
        with explained_failures(endpoint):
            context = client_context(pinned=bool(endpoint.pin))
            connection.settimeout(deadline.remaining())
            connection = context.wrap_socket(connection, server_hostname=endpoint.server_name)
        if endpoint.pin:
            check_pin(connection, endpoint.pin, endpoint.address)
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def explained_failures(endpoint: Endpoint) -> Iterator[None]:
    """Turns the failures of a TLS handshake that a person can act on into ActpError."""
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        reason = getattr(error, "verify_message", None) or str(error)
        raise ActpError(
            f"the certificate of {endpoint.address} is not trusted: {reason.rstrip('.')}. If the "
            "server made its own, use the whole URL that it prints, with #sha256=. "
            + _root_advice()
        ) from None
    except ssl.SSLError as error:
        if getattr(error, "reason", None) not in NOT_TLS_REASONS:
            raise
        raise NotTls(
            f"{endpoint.address} does not speak TLS. Use the URL that it prints as it starts."
        ) from None
    except ValueError:
        raise ActpError(f"{endpoint.host} is not a host's name; check the URL") from None


def _root_advice() -> str:
    variables = _root_variables()
    for name in variables:
        if not any(map(os.path.exists, os.environ[name].split(os.pathsep))):
            return f"{name} names {os.environ[name]}, which does not exist."
    if variables:
        return f"For a private authority, add it to {' or '.join(variables)}."
    return "For a private authority, add it to the system's roots, or set SSL_CERT_FILE."


def check_pin(connection: ssl.SSLSocket | ssl.SSLObject, pin: str, where: str) -> None:
    """Raises WrongPin."""
    found = pin_of(connection.getpeercert(binary_form=True) or b"")
    if found != pin.lower():
        raise WrongPin(
            f"the certificate of {where} does not match its pin, so no token was sent. If that "
            "machine has made a new certificate, copy its URL again from `actp status` there."
        )
