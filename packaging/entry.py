"""Where a bundle starts.

actp starts parts of itself (keepers, the sandbox's launcher, the demonstration agent, the service)
as `sys.executable` with -c, -m or a script. In a bundle that is this program, so it takes those.
"""

import os
import sys

PYTHON_FLAGS = ("-I", "-S", "-P")  # a bundle is isolated anyway
CERTIFICATE_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def restore_environment() -> None:
    """Undo PyInstaller's changes, which would make agents and browsers load our libraries."""
    env = os.environ
    if sys.platform == "linux":
        env.pop("LD_LIBRARY_PATH", None)
        if original := env.pop("LD_LIBRARY_PATH_ORIG", ""):
            env["LD_LIBRARY_PATH"] = original
    for name in list(env):
        if name.startswith("_PYI_"):
            del env[name]
    if sys.platform == "win32":
        import ctypes

        os.add_dll_directory(sys._MEIPASS)  # unlike PyInstaller's setting, children do not get it
        ctypes.windll.kernel32.SetDllDirectoryW(None)


def find_certificates() -> None:
    """Our OpenSSL looks where the machine that built it kept them."""
    import _ssl

    variable, default = _ssl.get_default_verify_paths()[:2]
    if sys.platform != "win32" and variable not in os.environ and not os.path.exists(default):
        for path in filter(os.path.exists, CERTIFICATE_FILES):
            os.environ.setdefault(variable, path)


def main() -> None:
    restore_environment()
    args = sys.argv[1:]
    folder, name = os.path.split(sys.executable)
    if name.startswith("actp-tray"):  # the one to double-click
        sys.executable = os.path.join(folder, name.replace("actp-tray", "actp"))
        args = args or ["tray"]
    sys.orig_argv = [sys.executable, *args]  # what `actp restart` starts
    while args and args[0] in PYTHON_FLAGS:
        args.pop(0)
    if args[:1] == ["-c"] and args[1:]:
        sys.argv = ["-c", *args[2:]]
        return exec(args[1], {"__name__": "__main__"})

    import runpy

    find_certificates()
    if args[:1] == ["-m"] and args[1:]:
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__")
    elif args and args[0].endswith(".pyw") and sys.platform == "win32":
        runpy.run_path(args[0], run_name="__main__")
    else:
        sys.argv = [sys.executable, *args]
        runpy.run_module("actp", run_name="__main__")
    return None


main()
