"""Install the pinned release of cloudflared in actp's own folder."""

import hashlib
import os
import platform
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from actp.config.home import in_home
from actp.config.writing import make_private_folder, write_private
from actp.errors import ActpError
from actp.net import http_client, tcp

VERSION = "2026.10.7"
RELEASE = f"https://github.com/cloudflare/cloudflared/releases/download/{VERSION}"
SHA256 = {
    "linux-amd64": "1f99fb518b83dec2ba8d870a7cc991d82a77e6196295a3d2754ba17ab9f91872",
    "linux-arm64": "3df43aedc9ff291d1735b5cb576cb97e0b157488796db2e32b28aecabb445775",
    "darwin-amd64.tgz": "02f3edfd87684dd5b705607688e4eb4b323f6e777b81e7b3a85af556aa356848",
    "darwin-arm64.tgz": "3586ccf397e98e5f437e60e7c307ca6ac463e110580503af8bb8e6f9ebf831bd",
    "windows-amd64.exe": "2493dbc168923bb3e59e5e7716f71deced92992eea9acd6e9d74f84ac7751343",
}
LARGEST_BYTES = 200 << 20
CHUNK_BYTES = 256 << 10
SILENCE_SECONDS = 30
MAX_REDIRECTS = 5
_BY_HAND = "You can also install cloudflared yourself; actp uses the one on your PATH."

Progress = Callable[[int, int | None], None]  # bytes so far, and in all if that is known


def this_build() -> str:
    """Raises ActpError."""
    machine = platform.machine().lower()
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    wanted = f"{platform.system().lower()}-{machine}"
    for build in SHA256:
        if build.partition(".")[0] == wanted:
            return build
    raise ActpError(f"actp knows no download of cloudflared for {wanted}. {_BY_HAND}")


def install(progress: Progress) -> str:
    """Gives the program's path. On ActpError nothing has changed."""
    build = this_build()
    url = f"{RELEASE}/cloudflared-{build}"
    target = in_home("bin", "cloudflared.exe" if build.endswith(".exe") else "cloudflared")
    try:
        make_private_folder(os.path.dirname(target))
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
            draft = Path(folder, build)
            if (found := _fetch(url, draft, progress)) != SHA256[build]:
                raise ActpError(
                    f"the download from {url} has the SHA-256 {found}, not {SHA256[build]}, so "
                    f"nothing was installed. Try again. {_BY_HAND}"
                )
            program = _unpacked(draft) if build.endswith(".tgz") else draft.read_bytes()
        write_private(target, program, mode=0o755)
    except OSError as error:
        reason = tcp.describe(error)
        raise ActpError(f"cannot install cloudflared from {url}: {reason}. {_BY_HAND}") from None
    return target


def _fetch(url: str, path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with (
        http_client.get(url, SILENCE_SECONDS, redirects=MAX_REDIRECTS) as answer,
        path.open("wb") as file,
    ):
        total = answer.length
        while chunk := answer.read(CHUNK_BYTES):
            if max(total or 0, file.tell() + len(chunk)) > LARGEST_BYTES:
                raise OSError(f"it is larger than {LARGEST_BYTES >> 20} MiB")
            file.write(chunk)
            digest.update(chunk)
            progress(file.tell(), total)
    return digest.hexdigest()


def _unpacked(path: Path) -> bytes:
    with tarfile.open(path) as archive:
        for member in archive:
            if Path(member.name).name == "cloudflared" and (file := archive.extractfile(member)):
                return file.read()
    raise OSError("the archive does not hold it")
