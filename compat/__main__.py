import asyncio
import logging
import os
from tempfile import TemporaryDirectory

import click

from compat import cells, report, sandbox
from compat.cells import COLUMNS, Cell, Result
from compat.clients import CLIENTS
from compat.task import TROUBLES

PAGE = sandbox.ROOT / "docs" / "compatibility.md"


@click.command()
@click.option("--client", "clients", multiple=True, type=click.Choice(list(CLIENTS)), metavar="NAME")
@click.option("--fault", "troubles", multiple=True, type=click.Choice(list(TROUBLES)))
@click.option("--column", "columns", multiple=True, type=click.Choice(list(COLUMNS)))
@click.option("--jobs", default=2, type=click.IntRange(1), help="Clients at work at once. Default: 2.")
@click.option("--verbose", is_flag=True, help="Show what each client printed.")
def main(
    clients: tuple[str, ...], troubles: tuple[str, ...], columns: tuple[str, ...], jobs: int, verbose: bool
) -> None:
    """Run the compatibility matrix and write docs/compatibility.md. A part of it writes nothing."""
    chosen = cells.select(clients or CLIENTS, troubles or TROUBLES, columns or COLUMNS)
    if not chosen:
        raise click.UsageError("the matrix has no cell with that client, fault and column")
    try:
        sandbox.leave_the_network()
    except sandbox.SandboxError as error:
        raise click.ClickException(str(error)) from None

    logging.getLogger("unbroken").addHandler(logging.NullHandler())
    with TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state  # keeps these runs out of the user's journal
        results = asyncio.run(_run(chosen, jobs, verbose))
    if not (clients or troubles or columns):
        PAGE.write_text(report.page(results))
    violations = list(cells.violations(results))
    for cell, complaint in violations:
        click.echo(f"\n{' '.join(cell)} {complaint}\n{results[cell].transcript}", err=True)
    if violations:
        raise click.ClickException(f"{len(violations)} of {len(results)} cells break a rule")


async def _run(chosen: list[Cell], jobs: int, verbose: bool) -> dict[Cell, Result]:
    cores = asyncio.Semaphore(jobs)

    async def run(cell: Cell) -> tuple[Cell, Result]:
        result = await cells.run(cell, cores)
        click.echo(f"{cell.client:<22} {cell.trouble:<10} {cell.column:<7} {result.verdict}")
        if verbose:
            click.echo(result.transcript)
        return cell, result

    return dict(await asyncio.gather(*map(run, chosen)))


main(prog_name="python -m compat")
