"""What the dashboard and the chat page share.

A package with pages keeps them in its own `templates/` and `static/` folders; names that are not
found there are looked up here.

static/actp.css        the design: colours, type and components, light and dark
templates/base.html    the frame of every page
templates/icons.html   `icon(name)`, drawn inline
templates/words.html   `with_code(text)`, for a message with commands in backticks
"""

from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from aiohttp import web

if TYPE_CHECKING:
    import jinja2

# No inline script or style, nothing from another origin, and no other site may frame a page.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "manifest-src 'self'; connect-src 'self'; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # no-referrer would blank a form's Origin header too
    "X-Content-Type-Options": "nosniff",
}
_ASSET_TYPES = {
    "css": "text/css",
    "js": "text/javascript",
    "png": "image/png",
    "svg": "image/svg+xml",
    "webmanifest": "application/manifest+json",
}


@cache
def environment(package: str) -> "jinja2.Environment":
    """The templates of `package`. Every value is escaped, and a missing one is an error."""
    import jinja2

    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, __name__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def render(package: str, template: str, /, **values: object) -> str:
    return environment(package).get_template(template).render(values)


def html_response(html: str) -> web.Response:
    body = html.encode(errors="replace")  # agents' text may hold half of a surrogate pair
    return web.Response(body=body, content_type="text/html", charset="utf-8", headers=HEADERS)


def asset_response(package: str, name: str) -> web.Response:
    """A file of `static/`. Only listed names are served, so `name` may come from the request."""
    kind = _ASSET_TYPES.get(name.rpartition(".")[2])
    for folder in (files(package) / "static", files(__name__) / "static"):
        if kind is None or not folder.is_dir():
            continue
        for file in folder.iterdir():
            if file.name == name:
                charset = None if kind == "image/png" else "utf-8"
                return web.Response(
                    body=file.read_bytes(), content_type=kind, charset=charset, headers=HEADERS
                )
    raise web.HTTPNotFound


def qr_svg(url: str) -> str:
    """An inline `<svg class="qr">`, marked safe for templates. Dark on white in both themes."""
    import segno
    from markupsafe import Markup

    code = segno.make_qr(url, error="m")
    return Markup(code.svg_inline(omitsize=True, light="#fff", svgclass="qr", title="QR code"))
