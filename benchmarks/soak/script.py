"""What a provider does with one attempt. Every word that it writes names its request and attempt."""

import random
import re
from dataclasses import dataclass

from msgspec.structs import replace

from tests.support.endings import FLAWS, flaws_of
from unbroken.faults.scripts import EVERY_API, Reply, ToolCall

FIRST_FAILS, RETRY_FAILS, FALLS_SILENT = 0.2, 0.45, 0.1
WAYS = ("reset", "fin", "close", "overload", "garbage") * 6 + ("stall",)
SILENCES = ("stall", "pause", "pause and reset")
"""A pause lasts until a hedge has come, or could have."""
SEAMS = ("good", "good", "echoing", "restarting")
WORD = re.compile(r"(?:thinking|text|more|input)\d+(?:é|\\u00e9)(\d+)x")
"""Finds output, and the number of the request that it was written for."""


@dataclass
class Act:
    """The script of one attempt, and what the provider saw of it."""

    reply: Reply
    status: int = 200
    how: str | None = None
    at: int | None = None
    """How many events leave before `how`."""
    flaw: str | None = None
    said: str | None = None
    """The text that it was asked to continue."""
    seam: str | None = None
    answer: Reply | None = None
    """What a client has if this attempt completes its turn."""
    origin: str = "first"
    key: str | None = None
    hedge: bool = False
    """It came while the attempt before it was silent, and that one stayed open."""
    takes_over: bool = False
    """It is a hedge, and answers only once the original has been cut."""
    size: int = 0
    """The bytes that the proxy should count for it."""

    def __str__(self):
        what = self.flaw or (self.how and f"{self.how} at {self.at}") or self.status
        return " ".join(str(word) for word in (self.hedge and "hedge", self.seam, what, self.origin) if word)

    def parts(self, case):
        """The kinds of event that a stream has sent when it fails or falls silent."""
        return {part for part, _ in list(EVERY_API[case.api].streamed(self.reply))[: self.at]}


class Script:
    def __init__(self, case, attempt):
        self._case, self._attempt = case, attempt
        self._name = f"{case.number}x{attempt}"
        self._rng = rng = random.Random(self._name)
        self._padding = 30_000 if case.manner == "slow" else rng.choice([1, 1, 1, 70])
        tool = ToolCall("act", {"on": f"input0é{self._name}"}) if "tool" in case.shape else None
        thinking, text = (self._words(kind) if kind in case.shape else "" for kind in ("thinking", "text"))
        self._reply = Reply(thinking, text, tool, id=self._name)

    def refusal(self, status):
        return Act(self._reply, status)

    def attempt(self):
        return self._spoil(Act(self._reply, answer=self._reply))

    def continuation(self, said, echo):
        """`echo` is what a prompt asked to hear again, and is empty after a prefill."""
        seam, rest = self._rng.choice(SEAMS), " " + self._words("more")
        opening = said[:30] if len(said) > 40 and self._rng.random() < 0.5 else "Sure,"
        text = {"good": echo, "echoing": said, "restarting": opening}[seam] + rest
        answer = None if seam == "restarting" else replace(self._reply, text=said + rest)
        return self._spoil(Act(replace(self._reply, text=text), said=said, seam=seam, answer=answer))

    def hedge(self, original):
        """Only such races as have one winner, whichever bytes the proxy reads first."""
        if original.how == "pause and reset":
            act = self.attempt()
            act.takes_over = True
            return act
        act, rng = Act(self._reply, answer=self._reply), self._rng
        place = self._before_the_end(act) if original.parts(self._case) - {"opening"} else 0
        if original.how == "pause":
            act.how, act.at = "stall", place
        elif rng.random() < 0.3:
            act.how, act.at = rng.choice(["fin", "overload", "garbage"]), place
        return act

    def _spoil(self, act):
        case, rng = self._case, self._rng
        if case.route.hedged and case.streamed and rng.random() < FALLS_SILENT:
            act.how, act.at = rng.choice(SILENCES), self._before_the_end(act)
        elif rng.random() > (RETRY_FAILS if self._attempt else FIRST_FAILS):
            pass
        elif rng.random() < (0.6 if self._attempt and case.route.fallback else 0.2):
            return self.refusal(rng.choice([429, 500, 503, 529]))
        elif act.reply.tool and not act.seam and rng.random() < 0.3:
            act.flaw = rng.choice(flaws_of(case.api, case.streamed))
            act.reply, act.answer = FLAWS[act.flaw](act.reply), None
        elif case.streamed:
            act.how, places = rng.choice(WAYS), len(EVERY_API[case.api].pieces(act.reply))
            # These end at their terminal event, so an error that follows it is no cut.
            places -= act.how == "overload" and case.api in ("bedrock-converse", "interactions")
            act.at = rng.randrange(places)
        else:
            act.how, act.at = rng.choice(["reset", "fin", "close"]), rng.randrange(2)
        return act

    def _before_the_end(self, act):
        parts = [part for part, _ in EVERY_API[self._case.api].streamed(act.reply)]
        return self._rng.randrange(parts.index("terminal"))

    def _words(self, kind):
        rng = self._rng
        count = rng.randint(1, 6)
        return " ".join(f"{kind}{n}é{self._name}y{rng.randbytes(self._padding).hex()}" for n in range(count))
