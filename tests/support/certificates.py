"""Certificates for the tests' own TLS servers."""

import subprocess

from .programs import need

REQUEST = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"


def self_signed(folder, names):
    """`names` is a subjectAltName. Returns the paths, as the settings `tls_cert` and `tls_key`."""
    files = {"tls_cert": str(folder / "cert.pem"), "tls_key": str(folder / "key.pem")}
    argv = [need("openssl"), *REQUEST.split(), "-addext", f"subjectAltName={names}"]
    argv += ["-out", files["tls_cert"], "-keyout", files["tls_key"]]
    subprocess.run(argv, check=True, capture_output=True)
    return files
