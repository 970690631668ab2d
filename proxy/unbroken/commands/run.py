import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace
from yarl import URL

from unbroken.commands import options
from unbroken.config import Address, Config, Limits, Overrides, Route, load
from unbroken.config.loader import adds_a_key
from unbroken.config.model import ROOT
from unbroken.launch.agents import point
from unbroken.launch.child import exit_like, supervise
from unbroken.launch.detours import Detours
from unbroken.launch.outside import undoable
from unbroken.launch.past_service import is_set_up, point_past_service
from unbroken.launch.tally import Tally
from unbroken.launch.timeouts import outlasting
from unbroken.recovery.policy import AGENT_WAIT
from unbroken.server.running import running
from unbroken.setup.service import config_path


class NotFoundError(click.ClickException):
    exit_code = 127  # as from a shell


class CannotStartError(click.ClickException):
    exit_code = 126


@click.command(context_settings={"allow_interspersed_args": False})
@options.config_option
@options.wait_option
@options.hold_option
@options.seal_option
@options.ca_file_option
@options.journal_option
@options.notify_option
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
def command(words: tuple[str, ...], config: Path | None, **flags: Any) -> None:
    """Run a command, such as an agent, behind a proxy of its own."""
    # The route at the root is never served: it is the pattern for base URLs that the file has no route for.
    own = Overrides(
        listen=Address(port=0), upstream=URL("http://pattern.invalid"), usual_wait=AGENT_WAIT, **flags
    )
    if config is None and is_set_up(words) and config_path().exists():
        config = config_path()
    settings = load(config, own)
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)  # the terminal is the command's
    tally = Tally()
    # Not `run_loop`: the command would inherit its raised limit on open files.
    status = asyncio.run(_run(words, settings, tally))
    with suppress(OSError):  # the terminal may be gone
        click.echo(f"unbroken: {tally}", err=True)
    exit_like(status)


async def _run(words: Sequence[str], config: Config, tally: Tally) -> int:
    configured = dict(config.routes)
    pattern = configured.pop(ROOT)
    async with running(replace(config, routes={}, admin_listen=None)) as server:
        if is_set_up(words):
            launch, detours = point_past_service(words, os.environ, server.url, configured)
        else:
            detours = Detours(server.url, configured)
            launch = point(words, os.environ, detours)
        routes = detours.routes(pattern)
        longest_wait = max(route.policy.retry.wait or 0.0 for route in routes.values())
        launch.environment |= outlasting(longest_wait, os.environ)
        server.proxy.configure(settings_for(server.proxy.config, routes, longest_wait))
        server.proxy.services.observers.append(tally)
        try:
            status = await supervise(launch.command, undoable(launch.environment))
        except FileNotFoundError:
            raise NotFoundError(f"{words[0]}: command not found") from None
        except OSError as error:
            raise CannotStartError(f"{words[0]}: cannot be run: {error.strerror}") from None
    # Their warnings had nowhere to go.
    tally.journal_trouble = server.proxy.services.journal.trouble
    tally.notify_trouble = server.proxy.notifier.trouble if server.proxy.notifier else None
    return status


def settings_for(config: Config, routes: dict[str, Route], longest_wait: float) -> Config:
    # The command knows no token, unless that is the key which it was given for the file's routes.
    if not any(map(adds_a_key, routes.values())):
        config = replace(config, access_token=None, access_tokens={})
    limits = config.limits
    if longest_wait > AGENT_WAIT and limits.hold_time == Limits().hold_time:
        # The wait counts as holding, and would leave no time to hold the answer that follows it.
        limits = replace(limits, hold_time=limits.hold_time + longest_wait)
    return replace(config, routes=routes, limits=limits)
