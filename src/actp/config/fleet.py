"""A fleet's tokens, and the copy that a host keeps so that it can restart while NATS is down."""

import os
import secrets

import msgspec

from actp.config import values
from actp.config.schema import EVERY, ServerSettings, Token
from actp.config.writing import write_private
from actp.errors import ActpError


class FleetToken(Token, kw_only=True):
    hosts: list[str]

    def may_reach(self, host: str) -> bool:
        return EVERY in self.hosts or host in self.hosts

    def on_host(self) -> Token:
        """A host's copy. Its prefix keeps it from matching any local name, user or secret."""
        fields = {key: getattr(self, key) for key in Token.__struct_fields__}
        prefixed = {key: values.FLEET_PREFIX + fields[key] for key in ("name", "user", "hash")}
        return Token(**fields | prefixed)


class Membership(msgspec.Struct):
    machine: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    tokens: dict[str, Token] = {}


def _path(server: ServerSettings) -> str:
    return os.path.join(server.state_dir, "fleet.json")


def load_membership(server: ServerSettings) -> Membership:
    """Raises ActpError."""
    try:
        with open(_path(server), "rb") as file:
            return msgspec.json.decode(file.read(), type=Membership)
    except FileNotFoundError:
        return Membership()
    except (OSError, msgspec.DecodeError) as error:
        raise ActpError(
            f"cannot read {_path(server)}: {error}. Restore it; or delete it, which ends the "
            "fleet's links here, and free this host's name with `actp fleet remove`."
        ) from None


def save_membership(server: ServerSettings, membership: Membership) -> None:
    write_private(_path(server), msgspec.json.encode(membership))


def fleet_tokens(server: ServerSettings) -> dict[str, Token]:
    return load_membership(server).tokens if server.fleet else {}
