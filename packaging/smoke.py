"""Use an actp as a person would, in a temporary home: `python packaging/smoke.py PATH_TO_ACTP`.

It needs only the standard library, so it can try a bundle, and it runs on all three systems.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

PATIENCE_SECONDS = 60


def main(program: str, root: Path) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("ACTP_")}
    env |= dict.fromkeys(("HOME", "USERPROFILE"), str(root)) | {"ACTP_HOME": str(root / ".actp")}
    # No real agent of the person who runs this may be found, and started on trial.
    env["SHELL"] = "true"  # a login shell would put the PATH back
    env["PATH"] = (
        os.path.join(env["SYSTEMROOT"], "System32") if os.name == "nt" else "/usr/bin:/bin"
    )

    def actp(*args: str) -> str:
        print("actp", *args, flush=True)
        options = {"env": env, "cwd": root, "text": True, "timeout": PATIENCE_SECONDS}
        return subprocess.check_output([program, *args], **options)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (root / "project").mkdir()
    said = actp("init", "project", "--listen", address)
    env["ACTP_TOKEN"] = re.findall(r"actp_[a-z2-7]{52}", said)[0]
    command = [program, "serve", "--dashboard"]
    server = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
    try:
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"Share agents" in browser.open(server.stdout.readline().strip()).read()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (root / ".actp/state/server.json").exists():
            assert server.poll() is None and time.monotonic() < deadline, "no server started"
            time.sleep(0.1)
        assert "marmalade" in actp(f"demo@{address}", "-p", "echo marmalade")
        actp("restart")
        assert "marmalade" in actp(f"demo@{address}", "--continue", "-p", "recall")
        assert b"<html" in browser.open(f"http://{address}/chat").read()
        actp("stop")
        assert server.wait(PATIENCE_SECONDS) == 0
    finally:
        server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="actp-", ignore_cleanup_errors=True) as folder:
        main(os.path.abspath(sys.argv[1]), Path(folder).resolve())
    print("It works.")
