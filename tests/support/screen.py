"""A virtual X screen with a window manager, and a person who types, clicks and reads there."""

import csv
import itertools
import os
import re
import subprocess
import sys
from typing import NamedTuple

from .programs import need
from .waiting import PATIENCE_SECONDS, wait_until

SIZE = "1100x800x24"
ZOOM = 2  # small letters are misread
# Tesseract's ways to tell ink from paper. One level for the whole picture can lose a grey bar's
# text, and then does so every time, so the two adaptive ways get their turns.
ONE_LEVEL = 0
THRESHOLDS = (ONE_LEVEL, ONE_LEVEL, 2, 1)
SCREENSHOT = """\
import sys
from PySide6.QtGui import QGuiApplication, Qt
app = QGuiApplication([])
image = app.primaryScreen().grabWindow(0).toImage()
width = image.width() * int(sys.argv[2])
image.scaledToWidth(width, Qt.TransformationMode.SmoothTransformation).save(sys.argv[1])
"""


class Word(NamedTuple):
    letters: str
    x: int
    y: int


def letters(text):
    """What is compared when text is looked for, since spaces and signs are often misread."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


class Screen:
    """`env` is the environment of its programs, and `folder` takes its pictures."""

    def __init__(self, env, folder):
        xvfb = need("Xvfb")
        for program in ("openbox", "xdotool", "xclip", "tesseract"):
            need(program)
        self.env = env | {"OMP_THREAD_LIMIT": "1"}
        self._folder = folder
        self._programs = []
        read, write = os.pipe()
        # With the Composite extension, a window that Vulkan draws in software stays black.
        options = ["-screen", "0", SIZE, "-extension", "Composite", "-noreset", "-nolisten", "tcp"]
        self._start([xvfb, "-displayfd", str(write), *options], pass_fds=[write])
        os.close(write)
        with open(read) as file:
            self.env["DISPLAY"] = f":{file.readline().strip()}"
        ready = folder / "window-manager"
        self._start(["openbox", "--startup", f"touch {ready}"])
        wait_until(ready.exists, "the window manager")

    def _start(self, argv, **options):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._programs.append(subprocess.Popen(argv, env=self.env, **quiet, **options))

    def _run(self, *argv):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS}
        return subprocess.run(list(map(str, argv)), env=self.env, **options).stdout

    def close(self):
        for process in reversed(self._programs):
            process.terminate()
            process.wait(PATIENCE_SECONDS)

    # Keyboard and mouse

    def press(self, *keys):
        self._run("xdotool", "key", *keys)

    def type(self, text):
        self._run("xdotool", "type", "--", text)

    def click_at(self, x, y):
        self._run("xdotool", "mousemove", x, y, "click", 1)

    def click(self, text):
        """Click the last place where `text` is shown, once it is."""
        word = self.see(text)
        self.click_at(word.x, word.y)

    def copy(self, text):
        self._start(["xclip", "-quiet", "-selection", "clipboard"], stdin=subprocess.PIPE)
        with self._programs[-1].stdin as pipe:
            pipe.write(text.encode())
        wait_until(lambda: self.clipboard() == text, "the clipboard")

    def clipboard(self):
        return self._run("xclip", "-out", "-selection", "clipboard")

    # Looking

    def window_title(self):
        return self._run("xdotool", "getactivewindow", "getwindowname").strip()

    def screenshot(self, name="latest"):
        path = self._folder / f"{name}.png"
        self._run(sys.executable, "-c", SCREENSHOT, path, ZOOM)
        return path

    def words(self, threshold=ONE_LEVEL):
        """What the screen shows, by character recognition."""
        options = "--psm", 6, "-c", f"thresholding_method={threshold}"
        table = self._run("tesseract", self.screenshot(), "-", *options, "tsv")
        rows = csv.DictReader(table.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
        return [_word(row) for row in rows if letters(row["text"] or "")]

    def find(self, text, threshold=ONE_LEVEL):
        """The word in which `text` last begins, or None if it is not shown."""
        words = self.words(threshold)
        owners = [word for word in words for _ in word.letters]
        index = "".join(word.letters for word in words).rfind(letters(text))
        return owners[index] if index >= 0 else None

    def see(self, text):
        __tracebackhide__ = True
        thresholds = itertools.cycle(THRESHOLDS)
        what = f"{text!r} in {self._folder}/latest.png"
        return wait_until(lambda: self.find(text, next(thresholds)), what)


def _word(row):
    x = int(row["left"]) + int(row["width"]) // 2
    y = int(row["top"]) + int(row["height"]) // 2
    return Word(letters(row["text"]), x // ZOOM, y // ZOOM)
