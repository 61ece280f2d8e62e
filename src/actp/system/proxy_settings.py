"""The proxies that are set by hand in macOS, Windows, GNOME or KDE. PAC scripts are not run."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

GSETTINGS_SECONDS = 2.0
_GNOME_DESKTOPS = {"gnome", "unity", "cinnamon", "x-cinnamon", "budgie", "pantheon"}
_SYSTEM_DCONF = "/etc/dconf/db"
_WINDOWS_KEY = r"Software\Microsoft\Windows\CurrentVersion\Internet Settings"


class SystemProxies:
    def __init__(self, urls: dict[str, str], exempt: list[str]) -> None:
        self.urls = urls  # under "http", "https" and "socks"
        self.exempt = exempt  # entries as in NO_PROXY; "<local>" is any name without a dot


def read_system_proxies() -> SystemProxies | None:
    """None if there are none, or if they cannot be read."""
    with suppress(OSError, ImportError):
        if sys.platform == "darwin":
            import _scproxy

            return from_macos(_scproxy._get_proxies(), _scproxy._get_proxy_settings())
        elif sys.platform == "win32":  # noqa: RET505
            import winreg

            with winreg.OpenKey(winreg.HKEY_CURRENT_USER, _WINDOWS_KEY) as key:
                count = winreg.QueryInfoKey(key)[1]
                return from_windows(dict(winreg.EnumValue(key, n)[:2] for n in range(count)))
        else:
            return _read_desktop()
    return None


def from_macos(urls: Mapping[str, str], settings: Mapping[str, Any]) -> SystemProxies:
    found = dict(urls)
    if "socks" in found:  # Python labels every kind as http://
        found["socks"] = _socks_url(found["socks"])
    exempt = list(settings.get("exceptions") or ())
    if settings.get("exclude_simple"):
        exempt.append("<local>")
    return SystemProxies(found, exempt)


def from_windows(values: Mapping[str, Any]) -> SystemProxies | None:
    """`ProxyServer` is one HOST:PORT for all, or a list like `http=HOST:PORT;socks=HOST:PORT`."""
    if not values.get("ProxyEnable"):
        return None
    urls: dict[str, str] = {}
    for entry in str(values.get("ProxyServer", "")).replace(";", " ").split():
        scheme, _, address = entry.rpartition("=")
        if scheme:
            urls[scheme] = _socks_url(address) if scheme == "socks" else address
        else:
            urls.setdefault("http", address)
            urls.setdefault("https", address)
    return SystemProxies(urls, str(values.get("ProxyOverride", "")).split(";"))


def from_gnome(listing: str) -> SystemProxies | None:
    """Reads the output of `gsettings list-recursively org.gnome.system.proxy`."""
    found = re.findall(r"^org\.gnome\.system\.proxy\.?(\w*) (\S+) (.*)$", listing, re.MULTILINE)
    values = {(section, key): value for section, key, value in found}
    if values.get(("", "mode")) != "'manual'":
        return None
    urls: dict[str, str] = {}
    for scheme in ("http", "https", "socks"):
        host = values.get((scheme, "host"), "").strip("'").rpartition("://")[2]
        port = values.get((scheme, "port"), "0")
        if host and port != "0":
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            urls[scheme] = _socks_url(address) if scheme == "socks" else address
    return SystemProxies(urls, re.findall(r"'([^']*)'", values.get(("", "ignore-hosts"), "")))


def from_kde(kioslaverc: str) -> SystemProxies | None:
    values = dict(re.findall(r"^(\w+)=(.*)$", kioslaverc, re.MULTILINE))
    if values.get("ProxyType") != "1" or values.get("ReversedException") == "true":
        return None
    urls: dict[str, str] = {}
    for scheme in ("http", "https", "socks"):
        # A space stands before the port.
        if url := values.get(f"{scheme}Proxy", "").strip().replace(" ", ":"):
            urls[scheme] = _socks_url(url) if scheme == "socks" else url
    return SystemProxies(urls, values.get("NoProxyFor", "").split(","))


def _socks_url(address: str) -> str:
    return "socks5h://" + address.rpartition("://")[2]


def _read_desktop() -> SystemProxies | None:
    desktops = os.environ.get("XDG_CURRENT_DESKTOP", "").lower().split(":")
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    if "kde" in desktops:
        return from_kde(_read(os.path.join(config, "kioslaverc")).decode(errors="replace"))
    if _GNOME_DESKTOPS.isdisjoint(desktops) or not _gnome_may_have_proxy(config):
        return None
    import subprocess

    argv = ["gsettings", "list-recursively", "org.gnome.system.proxy"]
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=GSETTINGS_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    return from_gnome(done.stdout.decode(errors="replace"))


def _gnome_may_have_proxy(config: str) -> bool:
    """Spares most starts the run of `gsettings`: its databases hold their strings as they are."""
    databases = [os.path.join(config, "dconf", "user")]
    with suppress(OSError):
        databases += [entry.path for entry in os.scandir(_SYSTEM_DCONF)]
    return any(b"manual" in _read(path) for path in databases)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
