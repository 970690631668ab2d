"""The job that every client gets, the faults that meet it, and how the outcome is judged.

The model's first turn calls a tool, and its second gives the answer. The first attempt at the first turn
breaks. Every word and id of that attempt says "abandoned", so any trace of it can be found later.
"""

import asyncio
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path

import msgspec

from unbroken.dialects import markers
from unbroken.faults.provider import Act, Fault, Provider, Received
from unbroken.faults.scripts import APIS, Api, Piece, Reply, ToolCall

PROMPT = "What is the weather in Oslo?"
ANSWER = "It is seven degrees and raining in Oslo."
ABANDONED = "abandoned"
HOLD_SECONDS = 400
_RESULT = "station-4721-reports-rain"
_PACE = 0.03
_PAUSE = [Piece("trailer", b"")] * 20  # time for a client to act on what it has, before the cut


class Trouble(msgspec.Struct, frozen=True):
    title: str
    fault: Fault | None = None
    lasts: float = 0.0
    """Seconds over which a healthy first turn is spread."""


TROUBLES = {
    "none": Trouble("No fault"),
    "thinking": Trouble("Reset during thinking", Fault("reset", "thinking")),
    "tool": Trouble("Clean end of the body inside a tool call", Fault("close", "tool")),
    "after-tool": Trouble("Reset after a whole tool call", Fault("reset", "after_tool")),
    "text": Trouble("Reset during text", Fault("reset", "text")),
    "pings": Trouble("Pings without output", Fault("pings", "opening")),
    "hold": Trouble(f"A {HOLD_SECONDS} s hold", lasts=HOLD_SECONDS),
}


class Verdict(StrEnum):
    PASS = "pass"
    ERROR = "error"
    HANGS = "hangs"
    GAVE_UP = "gave up waiting"
    NO_ANSWER = "no answer"
    STRAY_TEXT = "stray text"
    FRAGMENT = "fragment kept"
    TOOL_SKIPPED = "tool not run"
    HALF_CALL = "ran half a call"
    TOOL_TWICE = "tool ran twice"

    @property
    def rank(self) -> int:
        """A failure that the user is told about is better than any other."""
        return {Verdict.PASS: 2, Verdict.ERROR: 1}.get(self, 0)


class Task:
    """Plays the model for one run of one client, and keeps the evidence."""

    def __init__(self, trouble: Trouble, call: Callable[[str], ToolCall], folder: Path) -> None:
        self.provider = Provider(self._act)
        self.first_turns = 0
        self.next_turns: list[str] = []
        self.waiting = asyncio.Event()
        """Set once the client has nothing to do but wait."""
        self._trouble, self._call = trouble, call
        self._tags: set[str] = set()
        self._runs = folder / "runs"
        self._runs.touch()
        tool = folder / "lookup"
        tool.write_text(f'#!/bin/sh\necho "$1" >> runs\necho {_RESULT}\n')
        tool.chmod(0o755)

    def judge(self, exit_code: int | None, output: str) -> Verdict:
        """`exit_code` is None for a client that had to be stopped."""
        runs = self._runs.read_text().splitlines()
        if not self._tags.issuperset(runs):
            return Verdict.HALF_CALL
        if len(runs) > 1:
            return Verdict.TOOL_TWICE
        if self._trouble.lasts and self.first_turns > 1:
            return Verdict.GAVE_UP
        if exit_code != 0:
            return Verdict.HANGS if exit_code is None else Verdict.ERROR
        if not output.rstrip().endswith(ANSWER):
            return Verdict.NO_ANSWER
        if not runs:
            return Verdict.TOOL_SKIPPED
        if ABANDONED in output:
            return Verdict.STRAY_TEXT
        # A client that got the whole call and went on from it has lost nothing.
        adopted = runs == [ABANDONED]
        if any(self._carries_fragment(request, adopted) for request in self.next_turns):
            return Verdict.FRAGMENT
        return Verdict.PASS

    def _carries_fragment(self, request: str, adopted: bool) -> bool:
        if any(mark in request for mark in (markers.SEALED, markers.SEALED_TEXT.strip(), markers.TOMBSTONE)):
            return True
        cut = self._first_turn(ABANDONED)
        if cut.signature in request:  # signed thinking is whole
            request = request.replace(cut.thinking, "").replace(f"rs_{cut.id}", "")
        return ABANDONED in request and not adopted

    def _act(self, request: Received) -> Act:
        if request.api is None:
            return Act(status=426 if "Upgrade" in request.headers else 404)
        if "count" in request.target:
            return Act(body=b'{"input_tokens": 7, "totalTokens": 7}')
        body, number = str(request.json), len(self.provider.received)
        if PROMPT not in body or f"'{self._call('').name}'" not in body:
            return Act(Reply(text="Weather", id=f"aside{number}"))  # an agent wants a title, say
        if _RESULT in body:
            self.next_turns.append(body)
            return Act(Reply("The station has answered.", ANSWER, id=f"answer{number}"))

        self.first_turns += 1
        fault, lasts = self._trouble.fault, self._trouble.lasts
        if lasts or (fault and fault.how == "pings"):
            self.waiting.set()
        if fault and self.first_turns == 1:
            return _broken(request.api, self._first_turn(ABANDONED), fault)
        reply = self._first_turn(f"take{self.first_turns}")
        return Act(reply, pace=lasts / len(request.api.pieces(reply)))

    def _first_turn(self, tag: str) -> Reply:
        def sentence(start: str, length: int) -> str:
            return " ".join(f"{start}-{tag}-{number}" for number in range(length))

        self._tags.add(tag)
        # Text commits the turn, so it is there only when it is what gets cut.
        text = sentence("word", 8) + "\n" if self._trouble is TROUBLES["text"] else ""
        return Reply(sentence("thought", 80 if self._trouble.lasts else 8), text, self._call(tag), id=tag)


def _broken(api: Api, reply: Reply, fault: Fault) -> Act:
    pieces = api.pieces(reply)
    if fault.at == "opening":
        return Act(reply, Fault(fault.how, int(pieces[0].part == "opening")))
    position = fault.position(pieces)
    sent = pieces[:position]
    if fault.at == "tool" and api in (APIS["gemini"], APIS["ollama"]):  # their calls are single events
        call = pieces[position].data
        sent.append(Piece("tool", call[: len(call) // 2]))
    sent += _PAUSE
    return Act(pieces=sent, pace=_PACE, fault=Fault(fault.how, len(sent)))
