"""The tray icon and its menu. Importing this needs the `desktop` extra."""

import hashlib
import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from PySide6.QtCore import QPointF, Qt, QTimer
from PySide6.QtGui import QColor, QIcon, QPainter, QPainterPath, QPen, QPixmap
from PySide6.QtNetwork import QLocalServer, QLocalSocket
from PySide6.QtWidgets import QApplication, QMenu, QSystemTrayIcon

from actp.client.text import one_line
from actp.desktop.machine import Machine
from actp.desktop.views import count
from actp.errors import ActpError
from actp.system import autostart, program
from actp.system.threads import in_thread

REFRESH_MS = 1000
OTHER_TRAY_TIMEOUT_MS = 1000  # for a tray that is already running to answer
LONGEST_ITEM_CHARS = 60
ICON_PIXELS = 64
_COLOURS = {"sharing": "#3d5bd9", "off": "#77777f", "waiting": "#d97706"}


class Summary(NamedTuple):
    colour: str  # a key of _COLOURS
    state: str
    questions: str = ""
    url: str = ""


def summarize(machine: Machine) -> Summary:
    now = machine.state()
    if now.mistake or now.silent:
        return Summary("off", "Something is wrong; open the dashboard")
    status = now.status
    where = now.address
    if not (status and where):
        return Summary("off", "The server did not start" if machine.start_error else "Not sharing")
    attached = sum(link["state"] == "attached" for link in status["links"])
    working = sum(session["state"] == "running" for session in status["sessions"])
    state = f"Sharing {count(len(status['agents']), 'agent')}, {count(attached, 'link')}"
    questions = ""
    if asked := status["questions"]:
        questions = f"{count(len(asked), 'question')} waiting: {asked[0]['title'] or 'unnamed'}"
    if working:
        state += f", {working} working"
    if where.tone not in ("", "ok"):
        state += f" ({where.label.lower()})"
    return Summary("waiting" if asked else "sharing", state, questions, where.url)


class Tray:
    def __init__(self, machine: Machine, open_dashboard: Callable[[str], None]) -> None:
        """`open_dashboard` takes the name of a tab, or "" for the usual one."""
        self._machine = machine
        self._summary = Summary("off", "Starting")
        self._next: Future[Summary] = in_thread(partial(summarize, machine))
        menu = QMenu()
        self._menu = menu
        self._state = menu.addAction("")
        self._state.setEnabled(False)
        self._questions = menu.addAction("", lambda: open_dashboard("activity"))
        self._url = menu.addAction("", lambda: QApplication.clipboard().setText(self._summary.url))
        menu.addSeparator()
        menu.addAction("&Open dashboard", lambda: open_dashboard(""))
        self._login = menu.addAction("Start at &login", self._switch_login)
        self._login.setCheckable(True)
        menu.addSeparator()
        self._quit = menu.addAction("", QApplication.quit)
        self._icon = QSystemTrayIcon(_icon("off"))
        self._icon.setContextMenu(menu)
        self._icon.activated.connect(
            lambda how: open_dashboard("") if _opens_dashboard(how) else None
        )
        self._timer = QTimer(interval=REFRESH_MS)
        self._timer.timeout.connect(self._refresh)
        self._timer.start()
        self._refresh()
        self._icon.show()

    def _refresh(self) -> None:
        before = self._summary
        if self._next.done():
            done = self._next
            self._next = in_thread(partial(summarize, self._machine))
            self._summary = done.result()
        now = self._summary
        if now.colour != before.colour:
            self._icon.setIcon(_icon(now.colour))
        self._icon.setToolTip(f"actp: {now.state}")
        self._state.setText(now.state)
        for item, text in (
            (self._questions, now.questions),
            (self._url, now.url and f"Copy {now.url}"),
        ):
            item.setText(_label(text))
            item.setVisible(bool(text))
        self._login.setChecked(autostart.is_enabled())
        stops_server = self._machine.started_the_server
        self._quit.setText("&Quit and stop sharing" if stops_server else "&Quit")

    def _switch_login(self) -> None:
        try:
            autostart.set_enabled(not autostart.is_enabled(), self._machine.path)
        except ActpError as error:
            self._icon.showMessage("actp", str(error), QSystemTrayIcon.MessageIcon.Warning)


def _opens_dashboard(how: QSystemTrayIcon.ActivationReason) -> bool:
    return how == QSystemTrayIcon.ActivationReason.Trigger and not program.CLICK_OPENS_TRAY_MENU


def _label(text: str) -> str:
    """Shorten an agent's text for a menu item, and escape &, which would mark a shortcut."""
    line = one_line(text)
    cut = line if len(line) <= LONGEST_ITEM_CHARS else line[: LONGEST_ITEM_CHARS - 1] + "…"
    return cut.replace("&", "&&")


def _icon(colour: str) -> QIcon:
    return QIcon(logo(ICON_PIXELS, colour))


def logo(pixels: int, colour: str = "sharing") -> QPixmap:
    pixmap = QPixmap(pixels, pixels)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.scale(pixels / 32, pixels / 32)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(_COLOURS[colour]))
        painter.drawRoundedRect(0, 0, 32, 32, 8, 8)
        start = QPointF(9, 21)
        end = QPointF(23, 11)
        wire = QPainterPath(start)
        wire.cubicTo(QPointF(14, 21), QPointF(18, 11), end)
        painter.strokePath(wire, QPen(QColor("white"), 2.5))
        painter.setBrush(QColor("white"))
        for point in (start, end):
            painter.drawEllipse(point, 3.5, 3.5)
    return pixmap


def run(
    machine: Machine, start_sharing: Callable[[], Callable[[str], None]], at_login: bool
) -> str:
    """Show the icon until Quit. `start_sharing` returns a function that opens the dashboard.

    Returns at once with a reason if there can be no icon. At login it waits for a tray instead.
    """
    app = QApplication(["actp", *program.qt_arguments()])
    app.setQuitOnLastWindowClosed(False)
    if app.platformName() == "offscreen":
        return "Qt cannot use this screen"
    if not (at_login or QSystemTrayIcon.isSystemTrayAvailable()):
        return "this desktop has no tray"
    name = "actp-tray-" + hashlib.sha256(machine.path.encode(errors="replace")).hexdigest()[:16]
    if _activate_other_tray(name, at_login):
        return ""
    open_dashboard = start_sharing()
    QLocalServer.removeServer(name)
    listener = QLocalServer(socketOptions=QLocalServer.SocketOption.UserAccessOption)
    listener.listen(name)

    def on_connection() -> None:
        caller = listener.nextPendingConnection()
        if caller.bytesAvailable() or caller.waitForReadyRead(OTHER_TRAY_TIMEOUT_MS):
            open_dashboard("")
        caller.deleteLater()

    listener.newConnection.connect(on_connection)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: app.exit(1))
    tray = Tray(machine, open_dashboard)
    chose_quit = app.exec() == 0
    del tray
    listener.close()
    if chose_quit and machine.started_the_server:
        with suppress(ActpError):
            machine.admin().stop()
    return ""


def _activate_other_tray(name: str, quietly: bool) -> bool:
    """Whether a tray runs for these settings already. It is asked to open its dashboard."""
    other = QLocalSocket()
    other.connectToServer(name)
    if not other.waitForConnected(OTHER_TRAY_TIMEOUT_MS):
        return False
    if not quietly:
        other.write(b"\n")
        other.waitForBytesWritten(OTHER_TRAY_TIMEOUT_MS)
    return True
