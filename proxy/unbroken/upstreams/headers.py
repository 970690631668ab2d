"""Which headers cross the proxy."""

from hashlib import sha256

from multidict import CIMultiDict, CIMultiDictProxy

Headers = CIMultiDict[str]

_HOP_BY_HOP = (
    *("Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection"),
    *("TE", "Trailer", "Transfer-Encoding", "Upgrade"),
)
KEY_HEADERS = ("Authorization", "x-api-key", "api-key", "x-goog-api-key")
KEY_PARAMETERS = ("key", "access_token", "api-key", "api_key")


def end_to_end(headers: CIMultiDictProxy[str]) -> Headers:
    kept = headers.copy()
    for value in headers.getall("Connection", ()):
        for name in value.split(","):
            kept.popall(name.strip(), None)
    for name in _HOP_BY_HOP:
        kept.popall(name, None)
    return kept


def sendable(headers: Headers) -> Headers:
    """aiohttp loses a repeated header whose name is spelled anew, and bytes that are not UTF-8."""
    spellings: dict[str, str] = {}
    return CIMultiDict(
        (spellings.setdefault(name.lower(), name), value if value.isascii() else _as_utf8(value))
        for name, value in headers.items()
    )


def _as_utf8(value: str) -> str:
    raw = value.encode(errors="surrogateescape")
    try:
        return raw.decode()
    except UnicodeError:
        return raw.decode("latin-1")  # as JavaScript's fetch writes them


def split_query(query: str) -> list[tuple[str, str]]:
    """Each parameter's name, and the parameter as it was written."""
    return [(parameter.partition("=")[0], parameter) for parameter in query.split("&") if parameter]


def caller_of(headers: Headers, query: str) -> str:
    """Tells credentials apart without keeping them."""
    keys = [f"{name}={value}" for name in KEY_HEADERS for value in headers.getall(name, ())]
    keys += [parameter for name, parameter in split_query(query) if name in KEY_PARAMETERS]
    # A SigV4 header differs with every request; only its access key names the caller.
    keys = [key.partition("/")[0] if "AWS4-" in key else key for key in keys]
    return sha256("\n".join(keys).encode(errors="replace")).hexdigest()
