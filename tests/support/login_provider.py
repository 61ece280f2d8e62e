"""Stands in for the login servers of Anthropic and OpenAI, on loopback.

An agent reaches it through a proxy that dials nothing else, and trusts a certificate made for it.

    with LoginProvider(folder) as provider:
        entry["env"] |= provider.env
        code = provider.sign_in(what_the_login_printed)
"""

import base64
import json
import re
import ssl
import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from .forward_proxies import ForwardProxy
from .loopback import LoopbackServer, QuietHandler
from .programs import need

HOSTS = ("platform.claude.com", "api.anthropic.com", "claude.ai", "auth.openai.com")
CLAUDE_CODE = "made-up-code"
DEVICE_CODE = "MADE-UP123"
FAR_FUTURE = 4_000_000_000


def _base64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _jwt(**claims):
    account = {"chatgpt_account_id": "made-up-account", "chatgpt_plan_type": "plus"}
    claims |= {"exp": FAR_FUTURE, "https://api.openai.com/auth": account}
    parts = json.dumps({"alg": "none"}), json.dumps(claims), "signature"
    return ".".join(_base64(part.encode()) for part in parts)


# What each agent then shows the model.
ACCESS_TOKENS = {"claude": "sk-ant-oat01-made-up-login", "codex": _jwt(sub="made-up-login")}


class LoginProvider(LoopbackServer):
    def __init__(self, folder):
        super().__init__(_Handler)
        self.device_approved = False
        self._closing = ExitStack()
        self._proxy = ForwardProxy("http", self.server_port)
        root = _certify(folder)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "site.pem", folder / "site.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.env = {
            "HTTPS_PROXY": f"http://{self._proxy.address}",
            "NO_PROXY": "127.0.0.1,localhost",
            "SSL_CERT_FILE": root,
            "NODE_EXTRA_CA_CERTS": root,
        }

    def __enter__(self):
        self._closing.enter_context(self._proxy)
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._closing.close()

    def handle_error(self, *_):
        """A handshake fails for each host that the certificate does not name."""

    def sign_in(self, shown):
        """Does what a user does in the browser. Returns what to paste, which for a device code is
        empty, or None if `shown` does not have the link yet."""
        if DEVICE_CODE in shown and "https://auth.openai.com/codex/device" in shown:
            self.device_approved = True
            return ""
        if re.search(r"https://\S+/oauth/authorize\?\S", shown):
            return f"{CLAUDE_CODE}#made-up-state"
        return None


class _Handler(QuietHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, answer = self._answer(urlsplit(self.path).path, body)
        data = json.dumps(answer).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def _answer(self, path, body):
        approved = self.server.device_approved
        match path:
            case "/v1/oauth/token":
                return self._claude_tokens(json.loads(body))
            case "/api/oauth/profile":
                account = {"uuid": "made-up-account", "email": "user@example.com"}
                organization = {"uuid": "made-up-team", "organization_type": "claude_max"}
                return 200, {"account": account, "organization": organization}
            case "/api/oauth/claude_cli/roles":
                return 200, {"organization_role": "admin", "organization_name": "Made up"}
            case "/api/accounts/deviceauth/usercode":
                return 200, {"device_auth_id": "one", "user_code": DEVICE_CODE, "interval": "1"}
            case "/api/accounts/deviceauth/token" if approved:
                names = "authorization_code", "code_challenge", "code_verifier"
                return 200, dict.fromkeys(names, "made-up")
            case "/oauth/token" if approved and b"authorization_code" in body:
                tokens = {
                    "access_token": ACCESS_TOKENS["codex"],
                    "refresh_token": "made-up-refresh",
                }
                return 200, tokens | {"id_token": _jwt(email="user@example.com")}
        return 404, {}

    def _claude_tokens(self, request):
        if request.get("code") != CLAUDE_CODE:
            return 401, {"error": "invalid_grant"}
        return 200, {
            "access_token": ACCESS_TOKENS["claude"],
            "refresh_token": "made-up-refresh",
            "expires_in": 86400,
            "scope": "user:inference user:profile",
            "account": {"uuid": "made-up-account", "email_address": "user@example.com"},
            "organization": {"uuid": "made-up-team"},
        }


def _certify(folder):
    """Makes an authority and a certificate for HOSTS. Returns the authority's file."""

    def make(name, *options):
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj"
        files = ["-out", f"{name}.pem", "-keyout", f"{name}.key"]
        argv = [need("openssl"), *request.split(), f"/CN={name}", *files, *options]
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)

    make("root")
    names = ",".join(f"DNS:{host}" for host in HOSTS)
    extensions = ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    make("site", "-CA", "root.pem", "-CAkey", "root.key", *extensions)
    return str(folder / "root.pem")
