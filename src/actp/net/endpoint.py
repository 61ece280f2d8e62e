"""Where a connection goes: a host, a port and its TLS."""

from urllib.parse import unquote, urlsplit

from actp.wire.addresses import is_loopback, join_host

HTTP_PORT = 80
HTTPS_PORT = 443
MAX_HOST_CHARACTERS = 255


class Endpoint:
    """With a `pin`, that one certificate is trusted in place of the system's roots.

    Raises ValueError if `host` cannot be a host's name or address.
    """

    def __init__(self, host: str, port: int, *, tls: bool = False, pin: str = "") -> None:
        self.host = ascii_host(host)
        self.port = port
        self.tls = tls
        self.pin = pin

    @property
    def server_name(self) -> str:
        """The host as a certificate has it: with no IPv6 zone and no final dot."""
        return self.host.partition("%")[0].removesuffix(".")

    @property
    def address(self) -> str:
        """HOST:PORT, for a proxy or a person. An IPv6 zone means nothing elsewhere."""
        return join_host(self.host.partition("%")[0], self.port)

    @property
    def host_header(self) -> str:
        return self.address.removesuffix(f":{HTTPS_PORT if self.tls else HTTP_PORT}")

    @property
    def is_local(self) -> bool:
        return is_localhost_name(self.host) or is_loopback(self.host)


def endpoint_of(url: str) -> Endpoint:
    """Reads an http, https, ws or wss URL. Raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ws", "wss"):
        raise ValueError("it is not an HTTP URL")
    tls = parts.scheme in ("https", "wss")
    port = parts.port or (HTTPS_PORT if tls else HTTP_PORT)
    return Endpoint(parts.hostname or "", port, tls=tls)


def is_localhost_name(host: str) -> bool:
    """These names mean this machine, whatever a resolver says (RFC 6761)."""
    return host.removesuffix(".").rpartition(".")[2] == "localhost"


def ascii_host(host: str) -> str:
    """A host as the DNS knows it. Raises ValueError."""
    if ":" in host:
        host = host.replace("%25", "%", 1)  # a URL escapes the sign before an IPv6 zone
    else:
        host = unquote(host)
        host = host.lower() if host.isascii() else _encode_international(host)
        if set(host) & set(":%"):
            raise ValueError("it has no host name")
    well_formed = host.isascii() and host.isprintable() and not set(host) & set(" /\\?#@[]")
    if not (well_formed and 0 < len(host) <= MAX_HOST_CHARACTERS):
        raise ValueError("it has no host name")
    return host


def _encode_international(host: str) -> str:
    # Python's own codec follows IDNA 2003, and takes a name with ß to another owner's host.
    import idna

    labels = idna.uts46_remap(host, std3_rules=False).split(".")
    return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
