"""Turns the results of a whole run into docs/compatibility.md."""

import os
import platform
from datetime import UTC, datetime

from compat.cells import COLUMNS, PATIENCE, PROGRESS, Cell, Result, violations
from compat.clients import CLIENTS
from compat.task import HOLD_SECONDS, TROUBLES, Verdict

_MEANINGS = {
    Verdict.PASS: "The answer is right, the tool ran exactly once, and the next turn carries no fragment.",
    Verdict.ERROR: "The client raised an error or exited with one.",
    Verdict.HANGS: f"The client was still waiting, {PATIENCE} s after the pings began.",
    Verdict.GAVE_UP: "The client stopped waiting and sent its request again.",
    Verdict.NO_ANSWER: "The client reported success without the answer.",
    Verdict.STRAY_TEXT: "The client printed the cut text as well as the answer.",
    Verdict.FRAGMENT: "The next turn carried a piece of the cut attempt, or the proxy's marker.",
    Verdict.TOOL_SKIPPED: "The client answered without running the tool.",
    Verdict.HALF_CALL: "The tool ran with arguments that were cut short.",
    Verdict.TOOL_TWICE: "The tool ran more than once.",
}
_NOTES = {
    "none": "The control: the same job through the proxy, with nothing broken.",
    "thinking": "In the last column the agent is started by `unbroken run`, and not pointed by hand.",
    "tool": "Gemini and Ollama send a call as one event, so there the cut falls inside that event.",
    "after-tool": "The call is whole, but the stream's last events never come.",
    "text": "By default text streams live and cannot be taken back, so the proxy reports an error. "
    "A pass in that column comes from the client's own retry.",
    "pings": f"The proxy runs with `timeouts.progress: {PROGRESS}s` here, "
    "in place of the default 15 minutes.",
    "hold": f"A healthy first turn is spread over {HOLD_SECONDS} s, and the client gets none of its content "
    "until it ends. A pass also means that the client sent that turn's request only once.",
}
_INTRODUCTION = """\
# Compatibility

Real agents and libraries, run against a scripted provider that breaks, with and without the proxy. No live
provider was involved. [Clients](clients.md) has the set-up for each.

This page is generated. To make it again, on Linux with `micromamba`:

```sh
make compat     # installs compat/pins in .cache/; --client, --fault and --column in ARGS run a part
```

Run on {date}, on {system} with {cores} cores.

## Method

Each client gets a job of two model turns: think and call a tool, then answer. The first attempt at the
first turn breaks, and any later attempt succeeds. Clients keep their default retries and time-outs. Each runs
headless in a scratch home with a fake key, in a network namespace that has only loopback.

The command fails if a cell through the proxy does not pass (cut text under the default hold aside), if it
passes without the proxy having recovered it, or if it is worse than the direct one. A pass is better than an
error, and an error is better than anything else. **{broken} of {cells} cells break these rules.**
"""


def page(results: dict[Cell, Result]) -> str:
    introduction = _INTRODUCTION.format(
        date=f"{datetime.now(UTC):%Y-%m-%d}",
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count(),
        broken=len(list(violations(results))),
        cells=len(results),
    )
    seen = {result.verdict for result in results.values()}
    legend = _table(["Cell", "Meaning"], [[_show(v), text] for v, text in _MEANINGS.items() if v in seen])
    versions = {client.title: client for client in CLIENTS.values()}
    packages = [[title, f"`{c.package.removeprefix('npm:')}`", c.version] for title, c in versions.items()]
    sections = [introduction, legend, "## Clients that pass\n", _summary(results)]
    for name, trouble in TROUBLES.items():
        sections += [f"## {trouble.title}\n", f"{_NOTES[name]}\n", _details(name, results)]
    return "\n".join([*sections, "## Versions\n", _table(["Client", "Package", "Version"], packages)])


def _summary(results: dict[Cell, Result]) -> str:
    def share(trouble: str, column: str) -> str:
        verdicts = [
            r.verdict for cell, r in results.items() if (cell.trouble, cell.column) == (trouble, column)
        ]
        return f"{verdicts.count(Verdict.PASS)} of {len(verdicts)}" if verdicts else ""

    rows = [
        [trouble.title, *(share(name, column) for column in COLUMNS)] for name, trouble in TROUBLES.items()
    ]
    return _table(["Fault", *COLUMNS.values()], rows)


def _details(trouble: str, results: dict[Cell, Result]) -> str:
    columns = [c for c in COLUMNS if any(Cell(client, trouble, c) in results for client in CLIENTS)]
    rows = []
    for name, client in CLIENTS.items():
        found = [results.get(Cell(name, trouble, column)) for column in columns]
        rows.append(
            [client.title, client.api, *(_show(result.verdict) if result else "" for result in found)]
        )
    return _table(["Client", "API", *(COLUMNS[column] for column in columns)], rows)


def _show(verdict: Verdict) -> str:
    return str(verdict) if verdict is Verdict.PASS else f"**{verdict}**"


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
