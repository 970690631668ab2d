import click

from unbroken.commands.reading import find, reading, with_store
from unbroken.journal.store import Store
from unbroken.journal.verify import UnprovenError, verify


@click.command()
@click.argument("request", metavar="ID")
@with_store
def command(store: Store, request: str) -> None:
    """Replay a captured request, and check what its client got."""
    click.echo(reading(store, _verify(store, request)))


async def _verify(store: Store, request: str) -> str:
    record = await find(store, request)
    try:
        return f"{record.id} is verified: {verify(record, await store.capture(record.id))}."
    except UnprovenError as error:
        raise click.ClickException(f"{record.id} is not verified: {error}") from None
