"""Whether a process runs. Apart from `processes`, since psutil is slow to import."""

import sys


def is_running(pid: int) -> bool:
    """False also for a zombie."""
    if sys.platform == "linux":
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                state = file.read().rpartition(b") ")[2][:1]
            return state not in (b"Z", b"X")
        except OSError:
            return False
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, ValueError):
        return False
