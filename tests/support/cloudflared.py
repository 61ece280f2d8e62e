"""A stand-in for `cloudflared`, which opens no connection. support.cloudflare installs it.

Its flags are those of Cloudflare's "Tunnel run parameters" and of cmd/cloudflared/tunnel/cmd.go,
and a quick tunnel's lines are those of quick_tunnel.go. It notes each start in the folder that is
its first argument, and repeats as an error what a test writes to `say` there. It does not
connect while there is a file `hang`, nor by QUIC while there is one called `no_udp`.
"""

import argparse
import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

folder = Path(sys.argv.pop(1))
parser = argparse.ArgumentParser(allow_abbrev=False)
tunnel = parser.add_subparsers(required=True).add_parser("tunnel", allow_abbrev=False)
for flag in ("--config", "--loglevel", "--logfile", "--grace-period", "--url"):
    tunnel.add_argument(flag)
for flag in ("--no-autoupdate", "--no-tls-verify"):
    tunnel.add_argument(flag, action="store_true")
tunnel.add_subparsers(dest="command").add_parser("run")
args = parser.parse_args()
# As in logger/create.go: it stays open, and is appended to only if it was there before.
logfile = open(args.logfile, "a" if os.path.exists(args.logfile) else "w", buffering=1)  # noqa: SIM115


def log(message, level="info", **fields):
    # Dated a minute back, which spares tests the wait for a new name to reach the DNS.
    when = f"{datetime.now(UTC) - timedelta(minutes=1):%Y-%m-%dT%H:%M:%SZ}"
    print(when, level[:3].upper(), message, file=sys.stderr, flush=True)
    logfile.write(json.dumps({"level": level, **fields, "time": when, "message": message}) + "\n")


assert Path(args.config).read_text().strip() == "{}"
number = len(list(folder.glob("start-*"))) + 1
start = {"pid": os.getpid(), "token": os.environ.get("TUNNEL_TOKEN"), **vars(args)}
start["protocol"] = os.environ.get("TUNNEL_TRANSPORT_PROTOCOL")
if args.command == "run":
    start["no_tls_verify"] = (folder / "no_tls_verify").exists()  # only the route's counts
    start |= {"host": "agents.example.com", "url": (folder / "service").read_text()}
else:
    start |= {"host": f"quiet-river-maple-{number}.trycloudflare.com"}
(folder / "draft").write_text(json.dumps(start))
(folder / "draft").replace(folder / f"start-{number:03}")

if (folder / "offline").exists():
    sys.exit('failed to request quick Tunnel: Post "https://api.trycloudflare.com/tunnel": timeout')
if args.command != "run":
    log("Requesting new quick Tunnel on trycloudflare.com...")
    title = (
        "Your quick Tunnel has been created! Visit it at (it may take some time to be reachable):"
    )
    border = f"+{'-' * (len(title) + 4)}+"
    for line in (
        border,
        f"|  {title}  |",
        f"|  {'https://' + start['host']:{len(title)}}  |",
        border,
    ):
        log(line)
is_quic_only = args.command != "run" and start["protocol"] in (None, "quic")
while (folder / "hang").exists() or ((folder / "no_udp").exists() and is_quic_only):
    time.sleep(0.05)
log("Registered tunnel connection", connIndex=0, protocol="quic")
if args.command == "run":
    options = {"noTLSVerify": True} if start["no_tls_verify"] else {}
    rules = [
        {"hostname": "other.example.com", "service": "http://localhost:1"},
        {"hostname": start["host"], "service": start["url"], "originRequest": options},
        {"service": "http_status:404"},
    ]
    log("Updated to new configuration", config=json.dumps({"ingress": rules}), version=1)
while True:
    if (say := folder / "say").exists() and (error := say.read_text()):
        say.unlink()
        log("Register tunnel error from server side", "error", error=error)
    time.sleep(0.05)
