import asyncio
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click
from msgspec.structs import replace

from unbroken.commands.options import (
    ca_file_option,
    hold_option,
    journal_option,
    load_or_exit,
    seal_option,
)
from unbroken.config import Address, Config, ConfigError, Overrides, Route
from unbroken.config.routes import upstream_at
from unbroken.launch.agents import point
from unbroken.launch.child import exit_like, supervise
from unbroken.launch.detours import Detours
from unbroken.server.running import running
from unbroken.telemetry.logs import printable
from unbroken.telemetry.record import Observer, Outcome, Record, Rejection
from unbroken.transport.listener import ListenError


class NotFoundError(click.ClickException):
    exit_code = 127  # as from a shell


class CannotStartError(click.ClickException):
    exit_code = 126


class Tally(Observer):
    def __init__(self) -> None:
        self._outcomes: Counter[Outcome | None] = Counter()
        self._causes: Counter[str] = Counter()
        self._rejections: Counter[str] = Counter()
        self.journal_trouble: str | None = None

    def finished(self, record: Record) -> None:
        if record.rejection is Rejection.WEBSOCKET:
            return  # the same request comes again over HTTP
        self._outcomes[record.outcome] += 1
        if record.outcome is Outcome.REJECTED:
            self._rejections[str(record.rejection)] += 1
        if record.outcome is Outcome.RECOVERED:
            self._causes.update(f"{cut.cause} in {cut.phase}" for cut in record.cuts)

    def __str__(self) -> str:
        trouble = f"; the journal failed: {printable(self.journal_trouble)}" if self.journal_trouble else ""
        return self._requests() + trouble

    def _requests(self) -> str:
        total, recovered = self._outcomes.total(), self._outcomes[Outcome.RECOVERED]
        if not total:
            return "no request came through the proxy, so nothing was protected"
        requests = f"{total} request{'s' * (total > 1)}"
        causes = ", ".join(what + f" x{count}" * (count > 1) for what, count in self._causes.most_common())
        line = f"recovered {recovered} of {requests}" + f" ({causes})" * bool(causes)
        if failed := self._outcomes[Outcome.FAILED]:
            line += f"; {failed} could not be recovered"
        elif not recovered:
            line = f"{requests}, nothing to recover"
        if self._rejections:
            line += f"; the proxy rejected {self._rejections.total()} ({', '.join(self._rejections)})"
        return line


@click.command(context_settings={"allow_interspersed_args": False})
@hold_option
@seal_option
@ca_file_option
@journal_option
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
def command(words: tuple[str, ...], **flags: Any) -> None:
    """Run a command, such as an agent, behind a proxy of its own."""
    config = load_or_exit(None, Overrides(listen=Address(port=0), **flags))
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)  # the terminal is the command's
    tally = Tally()
    try:
        # Not `run_loop`: the command would inherit its raised limit on open files.
        status = asyncio.run(_run(words, config, tally))
    except (ConfigError, ListenError) as error:
        raise click.ClickException(str(error)) from None
    with suppress(OSError):  # the terminal may be gone
        click.echo(f"unbroken: {tally}", err=True)
    exit_like(status)


async def _run(words: Sequence[str], config: Config, tally: Tally) -> int:
    usual = config.routes["anthropic"]  # any built-in route carries the flags
    policy, ca_file = usual.policy, usual.upstreams[0].ca_file
    async with running(replace(config, routes={})) as server:
        detours = Detours(server.url)
        launch = point(words, os.environ, detours)
        routes = {
            name: Route(name, (upstream_at(origin, policy, ca_file),), policy)
            for name, origin in detours.origins.items()
        }
        server.proxy.configure(replace(server.proxy.config, routes=routes))
        server.proxy.services.observers.append(tally)
        try:
            status = await supervise(launch.command, launch.environment)
        except FileNotFoundError:
            raise NotFoundError(f"{words[0]}: command not found") from None
        except OSError as error:
            raise CannotStartError(f"{words[0]}: cannot be run: {error.strerror}") from None
    tally.journal_trouble = server.proxy.services.journal.trouble  # its warnings had nowhere to go
    return status
