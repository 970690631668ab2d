"""Settings: their shape and defaults (`model`), their spellings (`values`), and the file (`loader`)."""

from unbroken.config.loader import Overrides, load, parse
from unbroken.config.model import Address, Config, JournalSettings, Route, Upstream
from unbroken.config.nodes import ConfigError
from unbroken.recovery.policy import Limits

__all__ = [
    "Address",
    "Config",
    "ConfigError",
    "JournalSettings",
    "Limits",
    "Overrides",
    "Route",
    "Upstream",
    "load",
    "parse",
]
