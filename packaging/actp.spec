# PyInstaller's recipe. build.py runs it, and passes `--tray ICON` for a desktop build.
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files

import actp

icon = sys.argv[2] if sys.argv[1:2] == ["--tray"] else None
source = Path(actp.__file__).parent

# Commands are imported by name, so PyInstaller cannot find them by itself.
modules = [
    ".".join(path.relative_to(source.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in source.rglob("*.py")
]
unwanted = ["tkinter", "unittest", "pytest", "mypy", "setuptools", "IPython", "numpy", "PIL"]
if not icon:
    modules.remove("actp.desktop.tray")
    unwanted += ["PySide6", "shiboken6", "actp.desktop.tray"]
# apprise finds its services by listing its own files.
notify = ["apprise"] if find_spec("apprise") else []

analysis = Analysis(
    [os.path.join(SPECPATH, "entry.py")],
    pathex=[str(source.parent)],
    hiddenimports=[*modules, *notify, "websockets.speedups"],
    datas=collect_data_files("actp") + [(str(source.parents[1] / "LICENSE"), ".")],
    excludes=unwanted,
    module_collection_mode=dict.fromkeys(notify, "pyz+py"),
)
# These hooks import whole libraries at every start, which a keeper and the bridge cannot afford.
SLOW_HOOKS = ("pyi_rth_multiprocessing", "pyi_rth_inspect", "pyi_rth_pyside6", "pyi_rth_setuptools")
scripts = [entry for entry in analysis.scripts if entry[0] not in SLOW_HOOKS]
archive = PYZ(analysis.pure)


def program(name, **options):
    return EXE(archive, scripts, exclude_binaries=True, name=name, **options)


programs = [program("actp")]
if icon:  # first, since an app starts its first program
    programs.insert(0, program("actp-tray", console=False, icon=icon))
folder = COLLECT(*programs, analysis.binaries, analysis.datas, name="actp")

if icon and sys.platform == "darwin":
    BUNDLE(
        folder,
        name="actp.app",
        icon=icon,
        bundle_identifier="dev.actp.app",
        version=actp.__version__,
        info_plist={"CFBundleExecutable": "actp-tray", "LSUIElement": True, "LSBackgroundOnly": False},
    )
