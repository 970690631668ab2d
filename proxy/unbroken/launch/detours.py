"""Gives each provider that a command may call a route, and the command a base URL for it."""

import re
from collections.abc import Mapping

from yarl import URL

from unbroken.config import ConfigError, values
from unbroken.config.model import BUILT_IN_ROUTES
from unbroken.config.routes import OWN_PATHS

VARIABLES = {
    "ANTHROPIC_BASE_URL": ("anthropic", BUILT_IN_ROUTES["anthropic"]),
    "OPENAI_BASE_URL": ("openai", BUILT_IN_ROUTES["openai"] + "/v1"),
    "GOOGLE_GEMINI_BASE_URL": ("gemini", BUILT_IN_ROUTES["gemini"]),
}
"""What the providers' SDKs read: the route's name, and the base URL that they use by default."""
OTHER_NAMES = {
    "ANTHROPIC_BASE_URL": ("ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    "OPENAI_BASE_URL": ("OPENAI_API_BASE",),
}
"""What LangChain and LiteLLM read as well."""


class Detours:
    def __init__(self, proxy: str) -> None:
        self._proxy = URL(proxy)
        self.origins: dict[str, URL] = {}
        """By route."""

    def add(self, name: str, base_url: str) -> str:
        """What stands in for `base_url`. It keeps the path, which clients inspect. Raises `ValueError`."""
        url = values.url(base_url)
        route = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "provider"
        while route in OWN_PATHS or self.origins.setdefault(route, url.origin()) != url.origin():
            route += "-2"
        return f"{self._proxy}/{route}{url.raw_path.rstrip('/')}"

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What to change in `environ`. Raises `ConfigError`."""
        changes = self._past_http_proxies(environ)
        for usual, (name, default) in VARIABLES.items():
            given = [variable for variable in (usual, *OTHER_NAMES.get(usual, ())) if environ.get(variable)]
            for variable in given:
                try:
                    changes[variable] = self.add(name, environ[variable])
                except ValueError as error:
                    raise ConfigError(f"{variable} {error}") from None
            # Whoever set only another name has a gateway's key, which must not go to the provider.
            changes[usual] = changes[given[0]] if given else self.add(name, default)
        return changes

    def _past_http_proxies(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Clients would ask a company's proxy for our loopback address. We use it in their place."""
        if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environ):
            return {}
        exempt = environ.get("no_proxy") or environ.get("NO_PROXY")
        if exempt == "*":
            return {}
        return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, (exempt, self._proxy.host))))
