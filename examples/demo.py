"""What `make demo` runs: an agent's turn survives a dead network and a killed server,
and works on the laptop's own folder.

This script plays the editor and the network. The rest is the real actp, in a temporary home:

    editor -> actp demo@workstation --here -> network -> actp serve -> the demo agent
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from actp.agents import demo

SCRIPT = os.path.abspath(__file__)
COUNT = 60
CUT_AT = 20
KILL_AT = 40
PACE_MILLISECONDS = 100
OUTAGE_SECONDS = 1
TIME_LIMIT_SECONDS = 90


class DemoFailed(Exception):
    pass


def narrate(text):
    print(f"\n{text}", flush=True)


class CountingAgent(demo.DemoAgent):
    """The demo agent, which also answers the question in a file, by counting."""

    def do_answer(self, session, name):
        path = Path(session.cwd, name)
        question = path.read_text()
        count = int(question.split()[-1])
        self.do_stream(session, f"{count} {PACE_MILLISECONDS}")
        path.write_text(f"{question}The agent counted {count} numbers.\n")


class Machine:
    """One computer: a home folder of its own, and the `actp` command."""

    def __init__(self, root, name):
        self.name = name
        self.home = root / name
        self.home.mkdir()
        self.log = self.home / "stderr.log"
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("ACTP_")},
            "ACTP_HOME": str(self.home),
            "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",  # leave the real one alone
            "no_proxy": "*",
        }

    async def start(self, *args, stdin=PIPE):
        print(f"  {self.name}$ actp {' '.join(args)}", flush=True)
        with self.log.open("ab") as log:
            command = [sys.executable, "-m", "actp", *args]
            return await asyncio.create_subprocess_exec(
                *command, env=self.env, cwd=self.home, stdin=stdin, stdout=PIPE, stderr=log
            )

    async def run(self, *args, typed=""):
        process = await self.start(*args)
        output, _ = await process.communicate(typed.encode())
        if process.returncode:
            raise DemoFailed(f"`actp {args[0]}` failed:\n{self.log.read_text()}")
        return output.decode().strip()


class Workstation(Machine):
    server = None

    def configure(self):
        settings = {
            "listen": "127.0.0.1:0",
            "shell_env": False,
            "agents": [{"id": "demo", "command": sys.executable, "args": [SCRIPT, "agent"]}],
        }
        (self.home / "actp.yaml").write_text(json.dumps({"server": settings}))

    async def serve(self):
        """Start the server, and return its port once it is ready."""
        ready = self.home / "state/server.json"
        ready.unlink(missing_ok=True)
        self.server = await self.start("serve", stdin=DEVNULL)
        while self.server.returncode is None:
            with suppress(FileNotFoundError, ValueError):
                return urlsplit(json.loads(ready.read_bytes())["url"]).port
            await asyncio.sleep(0.02)
        raise DemoFailed(f"the server did not start:\n{self.log.read_text()}")

    async def stop(self):
        if self.server and self.server.returncode is None:
            await self.run("stop")
            await self.server.wait()


class Network:
    """Relays TCP to `port`, while `online`."""

    def __init__(self, port):
        self.port = port
        self.online = True
        self.ends = []

    async def relay(self, client_reader, client_writer):
        with suppress(OSError):
            if self.online:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                self.ends += [client_writer, writer]
                await asyncio.gather(pump(client_reader, writer), pump(reader, client_writer))
        client_writer.close()

    def cut(self):
        while self.ends:
            self.ends.pop().transport.abort()


async def pump(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()


class Editor:
    """The least that an ACP client can be."""

    def __init__(self, bridge):
        self.bridge = bridge
        self.chunks = asyncio.Queue()

    async def request(self, method, **params):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        self.bridge.stdin.write(json.dumps(request).encode() + b"\n")
        async for line in self.bridge.stdout:
            match json.loads(line):
                case {"result": result}:
                    return result
                case {"error": error}:
                    raise DemoFailed(f"{method} failed: {error['message']}")
                case {"params": {"update": {"sessionUpdate": "agent_message_chunk"} as update}}:
                    self.chunks.put_nowait(update["content"]["text"])
        raise DemoFailed("the bridge exited")

    async def show(self, count):
        """Print the next `count` chunks as they arrive, and return them."""
        print("  ", end="")
        shown = []
        for _ in range(count):
            shown.append(await self.chunks.get())
            print(shown[-1], end="", flush=True)
        print()
        return shown

    async def quit(self):
        self.bridge.stdin.close()
        await self.bridge.wait()


async def watch_through_faults(editor, network, workstation):
    seen = await editor.show(CUT_AT)

    narrate(f"4. The network dies for {OUTAGE_SECONDS} s. The agent counts on.")
    network.online = False
    network.cut()
    await asyncio.sleep(OUTAGE_SECONDS)
    network.online = True
    seen += await editor.show(KILL_AT - CUT_AT)

    narrate("5. The server is killed without warning, and started again.")
    workstation.server.kill()
    await workstation.server.wait()
    network.port = await workstation.serve()
    return seen + await editor.show(COUNT - KILL_AT)


def make_project(root):
    project = root / "project"
    project.mkdir()
    (project / "task.txt").write_text("Numbers to count: 3\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Demo", "-c", "user.email=demo@example.org"]
    for command in ("init -q", "add task.txt", "commit -qm Start"):
        subprocess.run([*git, *command.split()], cwd=project, env=env, check=True)
    return project


async def demonstrate(root, cleanup):
    workstation, laptop = Workstation(root, "workstation"), Machine(root, "laptop")
    project = make_project(root)
    workstation.configure()
    cleanup.push_async_callback(workstation.stop)

    narrate("1. The workstation makes a token and serves the demo agent.")
    token = await workstation.run("token", "create", "--name", "laptop")
    network = Network(await workstation.serve())
    listener = await asyncio.start_server(network.relay, "127.0.0.1", 0)
    cleanup.callback(listener.close)

    narrate("2. The laptop saves it, and an editor starts the bridge as if it were the agent.")
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    await laptop.run("remote", "add", "workstation", url, "--token-stdin", typed=token)
    editor = Editor(await laptop.start("demo@workstation", "--here"))
    cleanup.push_async_callback(editor.quit)
    await editor.request("initialize", protocolVersion=1, clientCapabilities={})
    session = (await editor.request("session/new", cwd=str(project), mcpServers=[]))["sessionId"]

    narrate(f"3. On the laptop, task.txt is changed from 3 to {COUNT}, and not committed.")
    task = project / "task.txt"
    task.write_text(f"Numbers to count: {COUNT}\n")
    print("   The editor sends one prompt: do what task.txt says.")
    prompt = [{"type": "text", "text": "answer task.txt"}]
    result, seen = await asyncio.gather(
        editor.request("session/prompt", sessionId=session, prompt=prompt),
        watch_through_faults(editor, network, workstation),
    )
    expected = [f"{number} " for number in range(COUNT)]
    if seen != expected or not editor.chunks.empty() or result["stopReason"] != "end_turn":
        raise DemoFailed(f"the editor got {''.join(seen)!r} and {result}")
    narrate(f"6. The turn ended normally: {len(seen)} of {COUNT} chunks, each once and in order.")
    if f"counted {COUNT}" not in task.read_text():
        raise DemoFailed("the agent's edit did not reach the laptop")
    narrate("7. The agent's edit is in the laptop's task.txt:")
    print(textwrap.indent(task.read_text(), "  "), end="")


async def main():
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="actp-demo-") as root:
        async with AsyncExitStack() as cleanup, asyncio.timeout(TIME_LIMIT_SECONDS):
            await demonstrate(Path(root).resolve(), cleanup)
    narrate(f"Done in {time.monotonic() - started:.0f} s. To serve your own agents: actp init")


if __name__ == "__main__" and sys.argv[1:] == ["agent"]:
    CountingAgent().serve()
elif __name__ == "__main__":
    try:
        asyncio.run(main())
    except DemoFailed as error:
        sys.exit(f"\nThe demo failed: {error}")
    except TimeoutError:
        sys.exit(f"\nThe demo failed: it did not finish in {TIME_LIMIT_SECONDS} s.")
    except KeyboardInterrupt:
        sys.exit(130)
