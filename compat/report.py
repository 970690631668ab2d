"""Turns the results of a whole run into docs/compatibility.md."""

import os
import platform
from datetime import UTC, datetime

from compat import outages
from compat.cells import EVERYONE, HEADLESS, PATIENCE, PROGRESS, SEEDS, Cell, Result, violations
from compat.clients import CLIENTS, Client
from compat.entrances import ENTRANCES, TERMINALS
from compat.job import HELD_CHARACTERS, HOLD_SECONDS, TROUBLES
from compat.judge import Verdict
from compat.terminal import COLUMNS, ROWS

Results = dict[Cell, Result]
_SHOWN = ("thinking", "lead-in", "call", "after-call", "early", "late", "pings")
_MEANINGS = {
    Verdict.PASS: "the answer is right, each call ran once, and no later request carries a cut piece",
    Verdict.ERROR: "the client raised an error or exited with one",
    Verdict.STOPPED: 'the agent stopped, and its user had to type "continue"',
    Verdict.HANGS: "the client was still waiting when its time was up",
    Verdict.GAVE_UP: "the client stopped waiting and sent its request again",
    Verdict.NO_ANSWER: "the client reported success without the whole answer",
    Verdict.STRAY_TEXT: "the client gave out the cut text as well as the new one",
    Verdict.FRAGMENT: "the job got done, but a later request carried a piece of a cut attempt",
    Verdict.TOOL_SKIPPED: "the client answered without running a call",
    Verdict.HALF_CALL: "a tool ran with arguments that were cut short",
    Verdict.TOOL_TWICE: "a call ran more than once",
}
_PAGE = """\
# Compatibility

Real agents and libraries, run against a scripted provider that breaks, directly and through the proxy on its
default settings. No live provider was involved. [Clients](clients.md) has the set-up for each.

This page is generated. To make it again, on Linux with `micromamba` and `tmux`:

```sh
make compat     # installs compat/pins in .cache/; --client, --fault, --column and --seed in ARGS run a part
```

Run on {date}, on {system} with {cores} cores, in {minutes:.0f} minutes. {broken}

## Method

Each client gets a job of five model turns:

1. thinking, a sentence (the *lead-in*) and a call with 1,800 characters of arguments;
2. a longer lead-in and such a call, with no thinking;
3. thinking, a lead-in and three parallel calls;
4. a bare call;
5. thinking and an answer of 1,100 characters.

A column cuts the first attempt of every turn that has its part, so up to four times in one job, and any
later attempt succeeds. A seed picks the token and the way: a reset, a FIN, a clean end of the body, or an
overload event. Every client meets the same cuts. Gemini, Code Assist and Ollama send a call as one event, so
there a cut falls inside or before that event. The model repeats no call whose result it is shown, but it
starts a text afresh when it is asked to go on with it.

A job ends at its first fatal cut, so a direct run may never meet the cut that fails it through the proxy.
The columns for the answer have one cut each, and so try one way of cutting. Clients keep their default
retries and time-outs. Each runs in a scratch home with a fake key, in a network namespace that has only
loopback.

The command fails if a cut that [the default](recovery.md) promises to recover was not recovered by the
proxy, if a job with only such cuts does not pass, or if a cell is worse than the direct one. A pass is
better than an error that the user is told of, and that is better than anything else.

## Cuts

Each cell reads *direct → through unbroken*.

{cuts}
{legend}

*Early* is within the answer's first {held} characters, and *late* is after them. The proxy cannot recover a
late cut unless the client discards the text, or shows none. It sends an error, and any pass there is the
client's own retry. The same goes for an early cut on Responses, where the model announces its final answer
and so none of it is held. Against pings the proxy runs with `timeouts.progress: {progress}s`, in place of
15 minutes, and a client has {patience} s to move on. The rows with partial messages are programs that print
every text delta.

Also through the proxy:

- With no fault, {none} pass.
- With `hold: all`, {all} pass a late cut.
- With `hold: all`, {hold} wait for a healthy turn that takes {hold_seconds} s, and ask for it only once.
- Started by `unbroken run`, and not pointed by hand, {run} agents pass the cuts in calls.

## Cuts at any token

Each agent does the job with {seeds} seeds, and every turn is cut once, at any of its tokens. In a terminal
(tmux, {columns} by {rows}) a scripted user types "continue" whenever the agent stops short, and asks one more
question at the end. There a pass also means that the screen shows one answer, and that the last request
carries only that one.

{anywhere}

## Outages

Each agent runs headless against a provider that is down from its first request; [Outages](outages.md)
explains the waits. An outage that ends lasts 240 s, or 12 minutes under `--wait 15m`. An endless one is
watched for {watched:.0f} s. A cell is one run, with the requests or connections that met the outage in
brackets. The command fails if an agent behind `run` does not finish, or quits sooner than it does directly
by more than its own jitter.

{outages}
"""


def page(results: Results, findings: dict[outages.Trial, outages.Finding], seconds: float) -> str:
    seen = {result.verdict for result in results.values()}
    complaints = [f"`{' '.join(str(cell).split())}` {complaint}" for cell, complaint in violations(results)]
    complaints += [complaint.splitlines()[0].rstrip(":") for complaint in outages.violations(findings)]
    broken = f"**{len(complaints)} of {len(results) + len(findings)} runs break the rules below.**"
    return _PAGE.format(
        date=f"{datetime.now(UTC):%Y-%m-%d}",
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count(),
        minutes=seconds / 60,
        broken="\n".join([broken, *[""] * bool(complaints), *(f"- {line}" for line in complaints)]),
        cuts=_cuts(results),
        legend="\n".join(f"- {_show(v)}: {meaning}." for v, meaning in _MEANINGS.items() if v in seen),
        held=HELD_CHARACTERS,
        progress=PROGRESS,
        patience=PATIENCE,
        none=_share(results, "none", "default"),
        all=_share(results, "late", "all"),
        hold=_share(results, "hold", "all"),
        hold_seconds=HOLD_SECONDS,
        run=_share(results, "call", "run"),
        seeds=SEEDS,
        columns=COLUMNS,
        rows=ROWS,
        anywhere="\n".join(_anywhere(results, name) for name in (*TERMINALS, *HEADLESS)),
        watched=outages.WATCHED,
        outages=outages.table(findings),
    )


def _cuts(results: Results) -> str:
    def row(name: str, client: Client) -> list[str]:
        pairs = [[results.get(Cell(name, t, column)) for column in ("direct", "default")] for t in _SHOWN]
        cells = [" → ".join(_show(result.verdict) for result in pair if result) for pair in pairs]
        return [f"{client.title} ({client.version})", client.api, *cells]

    totals = [f"**{_passes(results, t, 'direct')} → {_passes(results, t, 'default')}**" for t in _SHOWN]
    rows = [
        ["Client", "API", *(TROUBLES[trouble].title for trouble in _SHOWN)],
        ["---"] * (len(_SHOWN) + 2),
        *(row(name, client) for name, client in CLIENTS.items()),
        [f"**Passes, of these {len(CLIENTS)}**", "", *totals],
        *(row(name, client) for name, client in ENTRANCES.items()),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def _anywhere(results: Results, name: str) -> str:
    direct, default = (
        [results[Cell(name, "anywhere", column, seed)] for seed in range(SEEDS)]
        for column in ("direct", "default")
    )

    def both(counts: list[list[int]]) -> str:
        return f"{sum(counts[0])} directly and {sum(counts[1])} through the proxy"

    client = EVERYONE[name]
    line = (
        f"- **{client.title}{'' if client.terminal else ', headless'}**: the proxy recovered "
        f"{sum(r.recovered for r in default)} of {sum(r.cuts for r in default)} cuts. Jobs that pass: "
        f"{both([[r.verdict is Verdict.PASS for r in runs] for runs in (direct, default)])}."
    )
    step_ins = both([[r.step_ins for r in runs] for runs in (direct, default)])
    return f'{line} Times "continue" was typed: {step_ins}.' if client.terminal else line


def _verdicts(results: Results, trouble: str, column: str) -> list[Verdict]:
    return [results[cell].verdict for name in CLIENTS if (cell := Cell(name, trouble, column)) in results]


def _passes(results: Results, trouble: str, column: str) -> int:
    return _verdicts(results, trouble, column).count(Verdict.PASS)


def _share(results: Results, trouble: str, column: str) -> str:
    return f"{_passes(results, trouble, column)} of {len(_verdicts(results, trouble, column))}"


def _show(verdict: Verdict) -> str:
    return "✓" if verdict is Verdict.PASS else str(verdict)
