"""The flags and variables that go over a configuration file, for `serve` and for `check` alike."""

import os
from pathlib import Path
from typing import Any

import click

from unbroken.commands.options import (
    F,
    ca_file_option,
    hold_option,
    journal_option,
    listed,
    notify_option,
    seal_option,
    setting,
    wait_option,
)
from unbroken.config import Overrides, values

_OPTIONS = (
    setting("--upstream", "URL", values.url, "Serve this one upstream at the root."),
    setting("--listen", "ADDRESS", values.address, "Where to listen. Default: 127.0.0.1:8741."),
    hold_option,
    seal_option,
    wait_option,
    ca_file_option,
    setting("--admin-listen", "ADDRESS", values.address, "A second listener, for probes and metrics only."),
    setting("--api-key-file", "FILE", Path, "A key to send to --upstream; or set UNBROKEN_API_KEY."),
    setting(
        "--access-token-file", "FILE", Path, "A token that clients must send; or set UNBROKEN_ACCESS_TOKEN."
    ),
    setting(
        "--allowed-hosts", "NAMES", listed(values.host), "Host names that clients may use for the proxy."
    ),
    setting("--allowed-origins", "ORIGINS", listed(values.origin), "Web pages that may use the proxy."),
    journal_option,
    notify_option,
    setting("--drain", "TIME", values.duration, "How long streams may run on after SIGTERM. Default: 10m."),
    setting(
        "--drain-accept", "TIME", values.duration, "How long new requests are served after it. Default: 5s."
    ),
)


def override_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def overrides_from(flags: dict[str, Any]) -> Overrides:
    """Secrets have no flag, since every user of a machine can read command lines."""
    secrets: dict[str, Any] = {}
    for key in ("api_key", "access_token"):
        if text := os.environ.get(variable := f"UNBROKEN_{key.upper()}"):
            try:
                secrets[key] = values.secret(text)
            except ValueError as error:
                raise click.ClickException(f"{variable} {error}") from None
    return Overrides(**flags, **secrets)
