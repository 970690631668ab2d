"""Access tokens for Vertex AI, from Google's Application Default Credentials."""

from functools import cache, partial
from typing import Any

import google.auth
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from unbroken.upstreams.outbound import CredentialsError

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_MOST_SECONDS = 15


@cache
def _credentials() -> Any:
    return google.auth.default(scopes=[_SCOPE])[0]


def token_headers() -> dict[str, str]:
    """Blocks while google-auth finds credentials or refreshes the token."""
    headers: dict[str, str] = {}
    try:
        credentials = _credentials()
        if not credentials.valid:
            credentials.refresh(partial(Request(), timeout=_MOST_SECONDS))
        credentials.apply(headers)
    except GoogleAuthError as error:
        _credentials.cache_clear()  # so that a new login counts
        passing = isinstance(error, TransportError) or error.retryable
        # Its own words can quote the credentials.
        raise CredentialsError(type(error).__name__, "no Google credentials for Vertex AI", passing) from None
    return headers
