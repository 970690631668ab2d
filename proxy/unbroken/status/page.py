"""/_unbroken/: the status page, in one response that allows no script or style but its own."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path

from aiohttp import web


async def handle(request: web.BaseRequest) -> web.StreamResponse:
    html, policy = _assemble()
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-store",
        "Referrer-Policy": "no-referrer",
    }
    return web.Response(text=html, content_type="text/html", headers=headers)


@cache
def _assemble() -> tuple[str, str]:
    html, style, script = (Path(__file__).with_suffix(s).read_text("utf-8") for s in (".html", ".css", ".js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    own = f"style-src {_source(style)}; script-src {_source(script)}; connect-src 'self'; img-src data:"
    return html, f"default-src 'none'; {own}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def _source(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
