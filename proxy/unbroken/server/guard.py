"""Who may use the proxy: holders of the access token if there is one, and never a web page."""

import base64
import hmac
import ipaddress
from fnmatch import fnmatchcase
from urllib.parse import unquote

from aiohttp import web

from unbroken.config import Config
from unbroken.config.model import is_loopback
from unbroken.server.rejection import RejectedError
from unbroken.telemetry.record import Rejection
from unbroken.upstreams.headers import KEY_HEADERS, KEY_PARAMETERS, Headers, split_query

TOKEN_HEADER = "Unbroken-Token"


def take_token(config: Config, headers: Headers, query: str) -> tuple[bool, str]:
    """Remove the access token from wherever a key can be. Returns if it was there, and the query left."""
    token = config.access_token
    if token is None:
        return False, query
    found = False
    for name in (TOKEN_HEADER, *KEY_HEADERS):
        if any(_matches(token, _key_in(value)) for value in headers.getall(name, ())):
            del headers[name]
            found = True
    parameters = split_query(query)
    kept = [
        p
        for name, p in parameters
        if name not in KEY_PARAMETERS or not _matches(token, unquote(p[len(name) + 1 :]))
    ]
    return (found, query) if len(kept) == len(parameters) else (True, "&".join(kept))


def require_token(authorised: bool) -> None:
    if not authorised:
        message = f"this proxy needs its access token, as the API key or in the {TOKEN_HEADER} header"
        raise RejectedError(
            Rejection.ACCESS_TOKEN, 401, message, {"WWW-Authenticate": 'Basic realm="unbroken"'}
        )


def check_host(config: Config, request: web.BaseRequest) -> None:
    """A page that rebinds its own name to this machine still sends that name."""
    header = request.headers.get("Host", "localhost").lower()
    host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0].rstrip(".")
    if host in ("127.0.0.1", config.listen.host) or is_loopback(host) or _is_address(host):
        return
    if not any(fnmatchcase(host, pattern) for pattern in config.allowed_hosts):
        raise RejectedError(Rejection.HOST, 403, f"the host {host[:100]!r} is not in allowed_hosts")


def check_origin(config: Config, request: web.BaseRequest, own_page: bool) -> str | None:
    """Browsers label what a page sends. Returns the origin, if it is one that was allowed."""
    origin = request.headers.get("Origin", "").lower()
    if origin in config.allowed_origins:
        return origin
    site = request.headers.get("Sec-Fetch-Site", "none")
    if not origin and site == "none":
        return None
    same_origin = origin.partition("://")[2] == request.host.lower() if origin else site == "same-origin"
    opened_in_a_tab = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if own_page and (same_origin or opened_in_a_tab):
        return None
    raise RejectedError(
        Rejection.ORIGIN, 403, f"a web page ({origin[:100] or site[:20]}) is not in allowed_origins"
    )


def _key_in(value: str) -> str:
    scheme, _, rest = value.partition(" ")
    if scheme.lower() == "basic":  # what a browser sends for the status page
        try:
            return base64.b64decode(rest).decode().partition(":")[2]
        except ValueError:
            return ""
    return rest.strip() if scheme.lower() == "bearer" else value


def _matches(token: str, offered: str) -> bool:
    return hmac.compare_digest(token.encode(), offered.encode(errors="replace"))


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
