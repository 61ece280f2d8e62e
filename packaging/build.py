"""Build a bundle of actp that needs no Python. CONTRIBUTING.md has the steps."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from actp import __version__

HERE = Path(__file__).resolve().parent
ICONS = {"darwin": ("icns", 512), "win32": ("ico", 256)}  # format, and pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tray", action="store_true", help="with the tray; on macOS, actp.app")
    parser.add_argument("--out", type=Path, default=HERE.parent / "dist", help="default: dist/")
    parser.add_argument("--try", dest="smoke", action="store_true", help="run smoke.py on it")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    machine = platform.machine().lower()
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    system = platform.system().lower().replace("darwin", "macos")
    name = f"actp{'-desktop' * options.tray}_{__version__}_{system}_{machine}"
    with tempfile.TemporaryDirectory() as work:
        bundle = freeze(Path(work), options.tray)
        if options.smoke:
            folder = bundle / "Contents/MacOS" if bundle.suffix == ".app" else bundle
            program = folder / ("actp.exe" if sys.platform == "win32" else "actp")
            subprocess.run([sys.executable, HERE / "smoke.py", program], check=True)
        print(pack(bundle, options.out.resolve() / name))


def freeze(work: Path, tray: bool) -> Path:
    command = [sys.executable, "-m", "PyInstaller", "--log-level", "WARN", HERE / "actp.spec"]
    command += ["--workpath", work / "build", "--distpath", work / "dist"]
    subprocess.run([*command, *(["--", "--tray", draw_icon(work)] if tray else [])], check=True)
    return work / "dist" / ("actp.app" if tray and sys.platform == "darwin" else "actp")


def draw_icon(folder: Path) -> Path:
    from PySide6.QtGui import QGuiApplication

    from actp.desktop.tray import logo

    kind, pixels = ICONS.get(sys.platform, ("png", 256))
    path = folder / f"icon.{kind}"
    app = QGuiApplication(["build", "-platform", "offscreen"])
    if not logo(pixels).save(os.fspath(path)):
        sys.exit(f"Qt cannot write {path.name}")
    app.shutdown()
    return path


def pack(bundle: Path, base: Path) -> str:
    if bundle.suffix == ".app":  # zipfile would lose the app's links, and so its signature
        subprocess.run(["ditto", "-c", "-k", "--keepParent", bundle, f"{base}.zip"], check=True)
        return f"{base}.zip"
    kind = "zip" if sys.platform == "win32" else "gztar"
    return shutil.make_archive(os.fspath(base), kind, bundle.parent, bundle.name)


if __name__ == "__main__":
    main()
