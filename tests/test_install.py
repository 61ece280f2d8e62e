"""actp works the same when installed outside the checkout. These need the package index."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, clean_environment, need

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

# Taken before conftest.py removes the proxy variables, which pip may need.
PIP_ENVIRONMENT = dict(os.environ)


def run(*argv, env, cwd=None):
    done = subprocess.run(argv, env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def pip(python, *args):
    run(python, "-m", "pip", *args, env=PIP_ENVIRONMENT)


def wheel(folder):
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("actp-*.whl"))


def git_url(folder):
    need("git")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent, env=PIP_ENVIRONMENT)
    pip(programs / "python", "install", source(tmp_path))
    user = {"env": clean_environment(tmp_path, PATH=f"{programs}:{os.defpath}"), "cwd": tmp_path}

    assert str(tmp_path) in run("python", "-c", "import actp; print(actp.__file__)", **user)
    assert run("actp", "version", **user).startswith("actp ")
    # The help imports every command, so a dependency that is not declared shows here.
    assert "serve" in run("actp", "--help", **user)
    output = run("python", shutil.copy(ROOT / "examples/demo.py", tmp_path), **user)
    assert "60 of 60 chunks, each once and in order" in output
    assert "Traceback" not in output
