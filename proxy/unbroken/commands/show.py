import sys

import click
import msgspec

from unbroken.commands.reading import find, reading, with_store
from unbroken.journal.store import Store
from unbroken.journal.timeline import timeline
from unbroken.journal.verify import UnprovenError, evidence
from unbroken.telemetry.logs import printable


@click.command()
@click.argument("request", metavar="ID")
@click.option("--json", "as_json", is_flag=True, help="The whole record.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="The captured bytes of that attempt.")
@click.option("--delivered", is_flag=True, help="The captured bytes that went to the client.")
@with_store
def command(store: Store, request: str, as_json: bool, attempt: int | None, delivered: bool) -> None:
    """Show one request's timeline."""
    if as_json + bool(attempt) + delivered > 1:
        raise click.UsageError("choose one of --json, --attempt and --delivered")
    if attempt or delivered:
        _print_bytes(reading(store, _captured(store, request, attempt)))
    else:
        record = reading(store, find(store, request))
        click.echo(msgspec.json.encode(record) if as_json else timeline(record))


async def _captured(store: Store, request: str, attempt: int | None) -> bytes:
    record = await find(store, request)
    if attempt and attempt > len(record.attempts):
        raise click.ClickException(f"{record.id} has no attempt {attempt}: it made {len(record.attempts)}")
    try:
        capture = evidence(record, await store.capture(record.id))
    except UnprovenError as error:
        raise click.ClickException(f"{record.id}: {error}") from None
    if capture.truncated:
        click.echo("The capture is incomplete: it outgrew limits.hold_size or limits.holds_size.", err=True)
    return capture.attempt(attempt - 1) if attempt else bytes(capture.delivered)


def _print_bytes(data: bytes) -> None:
    """A pipe gets them as they are. A terminal would obey them."""
    if sys.stdout.isatty():
        click.echo("\n".join(map(printable, data.decode(errors="backslashreplace").split("\n"))))
    else:
        click.echo(data, nl=False)
