"""Measures unbroken beside nginx, LiteLLM and TensorZero, with only loopback reachable."""

import asyncio
import re
import statistics
from collections import defaultdict
from contextlib import contextmanager

import click

from benchmarks import chart, cost, cuts, load, lost_time
from benchmarks.contenders import BareRelay, LiteLLM, Nginx, TensorZero, Unbroken
from compat.sandbox import leave_the_network
from tests.support.programs import ROOT
from unbroken.commands.options import run_loop

PAGE = ROOT / "docs" / "performance.md"
SIZES = {"1 KB": 10**3, "10 KB": 10**4, "100 KB": 10**5, "1 MB": 10**6, "10 MB": 10**7}
STREAM_COUNTS = (100, 1000, 5000)
CPU, FIRST, IDLE = "CPU per event, Chat (µs)", "First event, 100 KB request (ms)", "Idle memory (MB)"


class Results:
    """Each figure is the median of its rounds."""

    def __init__(self):
        self._rows = defaultdict(lambda: defaultdict(list))

    def add(self, row, contender, value):
        self._rows[row][contender.name].append(value)
        click.echo(f"{contender.name:>22}  {row}: {chart.figure(value)}", err=True)

    def row(self, title):
        return {name: statistics.median(values) for name, values in self._rows[title].items()}

    def table(self, names):
        lines = [["", *names], ["---", *["--:"] * len(names)]]
        for title in self._rows:
            lines.append(
                [
                    title,
                    *(
                        chart.figure(v) if (v := self.row(title).get(name)) is not None else ""
                        for name in names
                    ),
                ]
            )
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@contextmanager
def leaving_gaps(contender):
    """A peer that fails costs only its own remaining cells."""
    try:
        yield
    except Exception as error:
        if isinstance(contender, Unbroken):
            raise
        click.echo(f"{contender.name} failed: {error!r}", err=True)


async def headline(contender, source, upstream, results):
    with contender.started(upstream):
        await asyncio.sleep(1)
        idle = contender.megabytes()
        first = await cost.first_event(contender, source, SIZES["100 KB"])
        cpu, peak = await cost.whole_streams(contender, source)
    for row, value in {
        CPU: cpu,
        FIRST: first,
        IDLE: idle,
        "Memory under that load (MB)": peak,
        "Start (s)": contender.start_time,
    }.items():
        results.add(row, contender, value)


async def journal_share(ours, source, upstream, results):
    """Even two equal proxies can differ by 5%, so this takes several pairs, in both orders."""
    without = Unbroken(flags=["--journal", "false"])
    for first, second in [(ours, without), (without, ours)] * 2:
        with first.started(upstream), second.started(upstream):
            await asyncio.sleep(1)
            cpu = await cost.side_by_side([first, second], source)
        results.add("CPU that the journal adds (%)", ours, (cpu[ours] / cpu[without] - 1) * 100)


async def details(contender, source, upstream, results):
    with contender.started(upstream):
        await cost.first_event(contender, source, 1000)
        for api in contender.apis[1:]:
            results.add(
                f"CPU per event, {api.title()} (µs)",
                contender,
                (await cost.whole_streams(contender, source, api))[0],
            )
        if isinstance(contender, Unbroken | Nginx):
            long, _ = await cost.whole_streams(contender, source, events=cost.EVENTS * 10)
            results.add("CPU per event, streams ten times as long (µs)", contender, long)
        for label, size in SIZES.items():
            if label != "100 KB":
                results.add(
                    f"First event, {label} request (ms)",
                    contender,
                    await cost.first_event(contender, source, size),
                )
        if isinstance(contender, Unbroken | Nginx):
            pause = await cost.longest_pause(contender, source)
            results.add("Longest pause of another stream, 60 MB request (ms)", contender, pause)
    for streams in STREAM_COUNTS if contender.keeps_up else ():
        with contender.started(upstream):
            await cost.first_event(contender, source, 1000)
            cpu, each = await cost.steady_streams(contender, source, streams)
        results.add(f"CPU per event, {streams:,} streams (µs)", contender, cpu)
        if streams == 1000:
            results.add("Memory for each of 1,000 streams (KB)", contender, each)


async def measure(quick, rounds):
    source, results = load.Source(), Results()
    server = await asyncio.get_running_loop().create_server(
        lambda: load.SourceConnection(source), "127.0.0.1", 0, backlog=8192
    )
    upstream = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    ours = Unbroken()
    references = [BareRelay(), Nginx("nginx, stock buffer", bodies_in_memory=False)]
    peers = [peer for peer in [Nginx(), *([] if quick else [TensorZero(), LiteLLM()])] if peer.available()]
    for number in range(rounds):  # in turns, so that a change in the machine's speed hits all alike
        for contender in [ours, *references, *peers]:
            if number == 0 or not isinstance(contender, LiteLLM):
                await headline(contender, source, upstream, results)
        await journal_share(ours, source, upstream, results)
    names = [contender.name for contender in [ours, *peers]]
    tables = {"cost": results.table([*names, *(reference.name for reference in references)])}
    if quick:
        return results, tables

    detail, outcomes = Results(), Results()
    for contender in [ours, *peers]:
        with leaving_gaps(contender):
            await details(contender, source, upstream, detail)
    holding = Unbroken("unbroken, hold: all", ["--hold", "all"])
    for contender in [holding, ours, *peers]:
        with leaving_gaps(contender):
            for outcome, count in (await cuts.count_outcomes(contender)).items():
                outcomes.add(outcome.replace("silent", "silently truncated").capitalize(), contender, count)
    return results, tables | {"scale": detail.table(names), "cuts": outcomes.table([holding.name, *names])}


@click.command()
@click.option("--quick", is_flag=True, help="Only the headline figures beside nginx, and write nothing.")
@click.option("--rounds", default=5, show_default=True, help="Of the headline figures.")
def main(quick, rounds):
    """Measure, and rewrite the tables and the chart in docs/performance.md."""
    leave_the_network()
    results, tables = run_loop(measure(quick, rounds))
    if not quick:
        tables["lost"] = run_loop(lost_time.table())
    click.echo("\n\n".join(tables.values()))
    if quick:
        return
    page = PAGE.read_text()
    for name, table in tables.items():
        page = re.sub(rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", f"{table}\n", page, count=1)
    PAGE.write_text(page)
    panels = {}
    for title in (CPU, FIRST, IDLE):
        heading, unit = title.removesuffix(")").split(" (")
        variants_aside = {name: value for name, value in results.row(title).items() if "," not in name}
        panels[heading] = (unit, variants_aside)
    (PAGE.parent / "images" / "cost.svg").write_text(chart.draw(panels))


if __name__ == "__main__":
    main()
