"""The last release, taken from this repository's history, to test upgrades and old clients."""

import atexit
import functools
import shutil
import subprocess
import sys
import tempfile

from .programs import ROOT, missing, need

COMMIT = "dac7082"  # 0.2.0


@functools.cache
def released_actp():
    """The command line that runs it, on today's dependencies."""
    archive = subprocess.run([need("git"), "archive", COMMIT, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"commit {COMMIT} is not in this checkout: clone the whole history")
    folder = tempfile.mkdtemp(prefix="actp-released-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    code = f"import sys; sys.path.insert(0, {folder + '/src'!r}); import actp.__main__"
    return [sys.executable, "-c", code]
