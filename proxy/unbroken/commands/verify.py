from pathlib import Path

import click

from unbroken.commands.reading import find, journal_options, reading
from unbroken.config.model import StorePlace
from unbroken.journal.store import Store
from unbroken.journal.verify import UnprovenError, verify


@click.command()
@click.argument("request", metavar="ID")
@journal_options
def command(request: str, config: Path | None, journal: StorePlace | None) -> None:
    """Replay a captured request, and check what its client got."""
    click.echo(reading(config, journal, lambda store: _verify(store, request)))


async def _verify(store: Store, request: str) -> str:
    record = await find(store, request)
    try:
        return f"{record.id} is verified: {verify(record, await store.capture(record.id))}."
    except UnprovenError as error:
        raise click.ClickException(f"{record.id} is not verified: {error}") from None
