from datetime import datetime

import click
import msgspec

from unbroken.commands.options import read_with
from unbroken.commands.reading import moment, reading, with_store
from unbroken.journal.stats import Stats, Totals, Waste, gather
from unbroken.journal.store import Store
from unbroken.telemetry.logs import printable

_ROWS = 10
_WIDEST = 48


@click.command()
@click.option("--since", metavar="TIME", callback=read_with(moment), help="Started since: 7d, or a date.")
@click.option("--json", "as_json", is_flag=True, help="As one object, with every row.")
@with_store
def command(store: Store, since: float | None, as_json: bool) -> None:
    """Sum up the journal: turns saved and lost, and what that cost."""
    stats = reading(store, gather(store, since))
    click.echo(msgspec.json.encode(stats) if as_json else "\n".join(_report(stats)))


def _report(stats: Stats) -> list[str]:
    total, lost = stats.total, stats.seconds_in_lost_turns
    period = (
        f"since {datetime.fromtimestamp(stats.since):%Y-%m-%d %H:%M}" if stats.since else "in the journal"
    )
    if not total.requests:
        return [f"No request {period}."]
    requests, saved = _counted(total.requests, "request"), _counted(total.saved, "turn")
    lines = [
        f"{requests} {period}: {saved} saved, {total.lost:,} lost",
        "",
        "Outcomes      " + ", ".join(f"{count:,} {name}" for name, count in stats.outcomes.most_common()),
        f"Time lost     {_time(total.seconds_lost - lost)} in saved turns, {_time(lost)} in lost ones",
        f"Billed twice  cuts: {_waste(stats.wasted_by_cuts)}",
        f"              hedges: {_waste(stats.wasted_by_hedges)}",
        *_tables({"Cause": stats.by_cause, "Route": stats.by_route, "Model": stats.by_model}),
    ]
    for advice in stats.advice:
        lines += ["", click.style(printable(advice.finding), bold=True), f"  {printable(advice.remedy)}"]
    return lines


def _tables(tables: dict[str, dict[str, Totals]]) -> list[str]:
    shown = {title: _busiest(rows) for title, rows in tables.items() if rows}
    width = max(len(name) for title, rows in shown.items() for name in (title, *(name for name, _ in rows)))

    def line(name: str, *cells: str) -> str:
        return f"{name:<{width}}" + "{:>11}{:>9}{:>9}{:>14}{:>14}".format(*cells)

    lines = []
    for title, rows in shown.items():
        heads = line(title, "requests", "saved", "lost", "time lost", "billed twice")
        lines += ["", click.style(heads, bold=True)]
        for name, row in rows:
            counts = (f"{count:,}" for count in (row.requests, row.saved, row.lost))
            lines.append(line(name, *counts, _time(row.seconds_lost), _size(row.bytes_billed_twice)))
    return lines


def _busiest(rows: dict[str, Totals]) -> list[tuple[str, Totals]]:
    ranked = sorted(rows.items(), key=lambda row: (-row[1].saved - row[1].lost, -row[1].requests, row[0]))
    shown = [(printable(name)[:_WIDEST] or "(none)", row) for name, row in ranked[:_ROWS]]
    others = Totals()
    for _, row in ranked[_ROWS:]:
        others.add(row)
    return [*shown, (f"({len(ranked) - _ROWS:,} more)", others)] if others.requests else shown


def _waste(waste: Waste) -> str:
    if not waste.attempts:
        return "nothing"
    text = f"{_size(waste.bytes)} of stream in {_counted(waste.attempts, 'attempt')}"
    if waste.unestimated_bytes == waste.bytes:
        return text
    rest = f" and {_size(waste.unestimated_bytes)} with no usage to go by" * bool(waste.unestimated_bytes)
    return f"{text}, which is about {_counted(waste.estimated_tokens, 'output token')}{rest}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _time(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _size(size: int) -> str:
    if size < 1000:
        return f"{size} B"
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:,.1f} MB"
