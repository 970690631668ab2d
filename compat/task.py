"""Plays the model for one run of one client, and keeps the evidence."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from compat import job
from compat.job import LAST, TURNS, Cut, Mark, Trouble
from unbroken.faults.provider import Act, Fault, Provider, Received
from unbroken.faults.scripts import APIS, Api, Piece, Reply, ToolCall

PROMPT = "Write up the survey."
FOLLOW_UP = "Is that all of it?"
FAREWELL = "That is everything."
DELEGATE = "Have a subagent do the work."
_MOST_ATTEMPTS = 20
_PAUSE = 0.6  # for a client to show and act on what it has, before the cut
_STEPS = 20  # in which a cut attempt arrives
_CALLS_IN_ONE_EVENT = [APIS[name] for name in ("gemini", "gemini-code-assist", "ollama")]
_TOOL = """#!/bin/sh
printf '%s\\n' "$1" >> runs
printf 'saved-%s\\n' "$(printf %s "$1" | cut -c4-5)"
"""


class Task:
    def __init__(self, trouble: Trouble, seed: int, call: Callable[[str], ToolCall], folder: Path) -> None:
        self.provider = Provider(self._act)
        self.trouble = trouble
        self.attempts: Counter[int] = Counter()
        self.cuts: dict[int, Cut] = {}
        """Those that were made, by turn."""
        self.requests: list[tuple[int, str]] = []
        """Each with the turn that it asks for."""
        self.waiting = asyncio.Event()
        """Set once the client has nothing to do but wait."""
        self._planned, self._call = trouble.cuts(seed), call
        self._runs = folder / "runs"
        self._runs.touch()
        tool = folder / "save"
        tool.write_text(_TOOL)
        tool.chmod(0o755)

    @property
    def runs(self) -> list[str]:
        """What the tool was given, each time that it ran."""
        return self._runs.read_text().splitlines()

    @property
    def answered(self) -> bool:
        return self.attempts[LAST] > (LAST in self._planned)

    @property
    def streaming(self) -> bool:
        return not all(request.ended.is_set() for request in self.provider.received)

    def _act(self, request: Received) -> Act:
        if request.target.endswith(":loadCodeAssist"):
            return Act(
                body=b'{"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "scripted"}'
            )
        if request.api is None and "/v1internal:" in request.target:
            return Act(body=b"{}")  # its experiments, quota and the like
        if request.api is None:
            return Act(status=426 if "Upgrade" in request.headers else 404)
        if "count" in request.target:
            return Act(body=b'{"input_tokens": 7, "totalTokens": 7}')
        body, aside = str(request.json), f"aside{len(self.provider.received)}"
        offers_the_tool = f"'{self._call('').name}'" in body
        if offers_the_tool and FOLLOW_UP in body:
            if DELEGATE not in body:  # else it has the answer twice: as the subagent's, and repeated
                self.requests.append((LAST + 1, body))
            return Act(Reply(text=FAREWELL, id=aside))
        if offers_the_tool and DELEGATE in body:
            return Act(replace(_delegation(body), id=aside))
        if PROMPT not in body or not offers_the_tool:
            return Act(Reply(text="Survey", id=aside))  # an agent wants a title, say

        saved = set(re.findall(r"saved-(\d\w)", body))
        turn = next((turn for turn in range(LAST) if job.notes("new", turn).keys() - saved), LAST)
        self.requests.append((turn, body))
        self.attempts[turn] += 1
        if self.attempts[turn] > _MOST_ATTEMPTS:
            return Act(status=400)
        if turn in self._planned and turn not in self.cuts:
            cut = self.cuts[turn] = self._planned[turn]
            if cut.how == "pings":
                self.waiting.set()
            return _broken(request.api, self._reply("cut", turn, saved), turn, cut)
        reply = self._reply("new", turn, saved)
        if self.trouble.lasts and turn == 0:
            self.waiting.set()
            return Act(reply, pace=self.trouble.lasts / len(request.api.pieces(reply)))
        return Act(reply)

    def _reply(self, mark: Mark, turn: int, saved: set[str]) -> Reply:
        """Like a real model, it does not repeat a call whose result it is shown."""
        notes = [note for name, note in job.notes(mark, turn).items() if name not in saved]
        calls = [replace(self._call(note), pieces=len(note.split())) for note in notes]
        return job.reply(mark, turn, calls, self.attempts[turn])


def _delegation(body: str) -> Reply:
    """Claude Code's main conversation hands the job on, and then repeats what it is told of it."""
    if "'tool_result'" in body:
        return Reply(text=" ".join("".join(map(str, word)) for word in job.words_in(body)) or "Waiting.")
    order = {"description": "Write up", "prompt": PROMPT, "subagent_type": "general-purpose"}
    return Reply(tool=ToolCall("Agent", order | {"run_in_background": False}))


def _broken(api: Api, reply: Reply, turn: int, cut: Cut) -> Act:
    pieces = api.pieces(reply)
    if cut.part == "opening":
        return Act(reply, Fault(cut.how, int(pieces[0].part == "opening")))
    places = [place for place, piece in enumerate(pieces) if piece.part == cut.part.removeprefix("after_")]
    if cut.part == "after_tool":
        sent = pieces[: places[-1] + 1]
    elif cut.part != "tool":
        sent = pieces[: places[cut.after - 1] + 1]
    else:
        whole, rest = divmod((cut.after - 0.5) / sum(TURNS[turn].calls) * len(places), 1)
        sent = pieces[: places[int(whole)]]
        if api in _CALLS_IN_ONE_EVENT and cut.how != "overload":
            call = pieces[places[int(whole)]].data
            sent.append(Piece("tool", call[: int(len(call) * rest)]))
    size = len(sent) // _STEPS + 1
    batches = [b"".join(piece.data for piece in sent[at : at + size]) for at in range(0, len(sent), size)]
    timed = [Piece("text", data) for data in (*batches, *[b""] * _STEPS)]
    return Act(pieces=timed, pace=_PAUSE / _STEPS, fault=Fault(cut.how, len(timed)))
