import asyncio
from contextlib import suppress

import click
from yarl import URL

from unbroken.commands.options import read_with, run_loop
from unbroken.config import Address, values
from unbroken.faults.breaks import BREAKS
from unbroken.faults.injector import TARGETS, Injector
from unbroken.faults.serving import serving
from unbroken.transport.listener import ListenError


@click.command(context_settings={"show_default": True})
@click.option(
    "--upstream", required=True, metavar="URL", callback=read_with(values.url), help="The real provider."
)
@click.option(
    "--cut", type=click.Choice(list(TARGETS), case_sensitive=False), default="thinking", help="Where."
)
@click.option(
    "--how", type=click.Choice(list(BREAKS), case_sensitive=False), default="reset", help="In what way."
)
@click.option("--rate", type=click.FloatRange(0, 1), default=0.3, help="The share of streams to cut.")
@click.option("--listen", default="127.0.0.1:8742", metavar="ADDRESS", callback=read_with(values.address))
@click.option("--seed", type=int, help="Cut the same streams on every run.")
def command(upstream: URL, cut: str, how: str, rate: float, listen: Address, seed: int | None) -> None:
    """Cut a provider's streams on purpose, to see what your agent does."""

    async def inject() -> None:
        async with Injector.session() as session:
            injector = Injector(session, upstream, cut, how, rate, seed=seed, report=click.echo)
            async with serving(injector.handle, listen) as url:
                click.echo(f"Cutting {rate:.0%} of the streams from {upstream} in {cut} ({how}).")
                click.echo(f"Without the proxy, use the base URL {url}")
                click.echo(f"With it, run: unbroken serve --upstream {url}")
                await asyncio.Event().wait()

    try:
        with suppress(KeyboardInterrupt):
            run_loop(inject())
    except ListenError as error:
        raise click.ClickException(str(error)) from None
