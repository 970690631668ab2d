"""Gives each provider that a command may call a route, and the command a base URL for it."""

import re
from collections.abc import Iterator, Mapping

from yarl import URL

from unbroken.config import ConfigError, Route, values
from unbroken.config.model import BUILT_IN_ROUTES
from unbroken.config.routes import OWN_PATHS, upstream_at

VARIABLES = {
    "ANTHROPIC_BASE_URL": ("anthropic", BUILT_IN_ROUTES["anthropic"]),
    "OPENAI_BASE_URL": ("openai", BUILT_IN_ROUTES["openai"] + "/v1"),
    "GOOGLE_GEMINI_BASE_URL": ("gemini", BUILT_IN_ROUTES["gemini"]),
    "CODE_ASSIST_ENDPOINT": ("code-assist", BUILT_IN_ROUTES["code-assist"]),  # Gemini CLI's Google login
}
"""What the providers' SDKs read: the route's name, and the base URL that they use by default."""
OTHER_NAMES = {
    "ANTHROPIC_BASE_URL": ("ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    "OPENAI_BASE_URL": ("OPENAI_API_BASE",),
}
"""What LangChain and LiteLLM read as well."""


class Detours:
    def __init__(self, proxy: str, configured: Mapping[str, Route] | None = None) -> None:
        self._proxy = URL(proxy)
        self._configured = configured or {}
        self._taken: dict[str, Route] = {}
        self.origins: dict[str, URL] = {}
        """By route, for the base URLs that no configured route stands for."""

    def add(self, name: str, base_url: str) -> str:
        """What stands in for `base_url`. It keeps the path, which clients inspect. Raises `ValueError`."""
        url = values.url(base_url)
        for configured, served in self._served():
            if (rest := _below(served, url)) is not None:
                self._taken[configured.name] = configured
                has_version = rest == "/v1" and configured.upstreams[0].base_path.endswith(rest)
                return f"{self._proxy}/{configured.name}{'' if has_version else rest}"

        route = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "provider"
        reserved = (*OWN_PATHS, *self._configured)
        while route in reserved or self.origins.setdefault(route, url.origin()) != url.origin():
            route += "-2"
        return f"{self._proxy}/{route}{url.raw_path.rstrip('/')}"

    def routes(self, pattern: Route) -> dict[str, Route]:
        """Those that the command was pointed at. New ones get `pattern`'s settings."""
        policy, ca_file = pattern.policy, pattern.upstreams[0].ca_file
        return self._taken | {
            name: Route(name, (upstream_at(origin, policy, ca_file),), policy)
            for name, origin in self.origins.items()
        }

    def _served(self) -> Iterator[tuple[Route, URL]]:
        """Each configured route with a URL that it stands for, best claim first."""
        routes = self._configured.values()
        yield from (
            (route, URL(BUILT_IN_ROUTES[route.name])) for route in routes if route.name in BUILT_IN_ROUTES
        )
        for route in sorted(routes, key=lambda route: -len(route.upstreams[0].base_path)):
            yield route, route.upstreams[0].url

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


def _below(base: URL, url: URL) -> str | None:
    """The rest of `url`'s path, if it lies at or under `base`."""
    prefix, path = base.raw_path.rstrip("/"), url.raw_path.rstrip("/")
    same_server = (base.scheme, base.host, base.port) == (url.scheme, url.host, url.port)
    return path.removeprefix(prefix) if same_server and f"{path}/".startswith(f"{prefix}/") else None
