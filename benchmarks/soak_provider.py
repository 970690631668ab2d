"""The soak's provider, and the independent judge of what a client must get from it.

A request's number decides everything about it, so the provider and the judge need share no state.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass

from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import APIS, Reply, ToolCall

HOLDS = ("tools", "tools", "all", "text,tools", "thinking,tools", "none")
WAYS = ("reset", "fin", "close", "overload", "garbage") * 6 + ("stall",)
FAULT_RATE = 0.15
ATTEMPTS, REGENERATIONS, SEALED = 5, 2, 1


@dataclass
class Case:
    number: int
    api: str
    hold: str
    seal: str
    manner: str
    acts: list

    @classmethod
    def numbered(cls, number):
        rng = random.Random(number)
        api, acts = rng.choice(list(APIS)), []
        shape = rng.choice(["text", "thinking text", "thinking tool", "thinking text tool", "tool"])
        manner = rng.choices(["plain", "slow", "leaves"], [94, 3, 3])[0]
        for attempt in range(ATTEMPTS):
            reply = _reply(rng, shape, f"{number}x{attempt}", 6000 if manner == "slow" else 1)
            if rng.random() > (0.4 if attempt else FAULT_RATE):
                acts.append(Act(reply, pace=0.002 * (manner == "leaves")))
                break
            if rng.random() < 0.2:
                acts.append(Act(reply, status=rng.choice([429, 500, 503, 529])))
            else:
                acts.append(Act(reply, Fault(rng.choice(WAYS), rng.randrange(len(APIS[api].pieces(reply))))))
        return cls(number, api, rng.choice(HOLDS), rng.choice(["block", "block", "message"]), manner, acts)

    def expected(self):
        """The reply that must arrive whole, or None where the manual allows a loud failure."""
        held = {"all": "thinking,text,tools", "none": ""}.get(self.hold, self.hold)
        fragments = regenerations = 0
        for act in self.acts:
            if act.status != 200:
                continue
            parts = {
                piece.part
                for piece in APIS[self.api].pieces(act.reply)[: act.fault.at if act.fault else None]
            }
            # Gemini has no terminal event, so garbage after its finish reason is a last chunk without one.
            if "terminal" in parts and not (
                "gemini" in self.api and act.fault and act.fault.how == "garbage"
            ):
                return act.reply
            if any(part in parts and part not in held for part in ("text", "tool")):
                return None
            fragments += "thinking" in parts and "thinking" not in held
            regenerations += bool(parts - {"opening"}) or self._opened_thinking(act)
            if fragments > SEALED or regenerations > REGENERATIONS:
                return None
        return None

    def _opened_thinking(self, act):
        events = {"anthropic": 2, "bedrock-anthropic": 2, "responses": 3}.get(self.api)
        return bool(events and act.reply.thinking and act.fault.at >= events)

    def judge(self, result):
        """`whole` or `loud` where that is right, and otherwise what is wrong."""
        expected = self.expected()
        if result.aborted and self.manner == "slow":
            # aiohttp drops what it has buffered when a reset comes, so there is no whole event to judge.
            return "UNRECOVERED" if expected else "loud"
        if result.status == 200 and not any(_is_part_of(result.heard, act.reply) for act in self.acts):
            return "DUPLICATED OR MIXED"
        if result.status == 200 and not result.aborted:
            if expected and result.says(expected):
                return "whole"
            # On a starved machine the watchdog can end an attempt before its scripted cut.
            whole = any(result.says(act.reply) for act in self.acts)
            return "whole, from another attempt" if whole else "SILENTLY TRUNCATED"
        if result.status == 200 and result.heard.calls and self.hold != "none":
            return "TOOL CALL BEFORE A FAILURE"
        return "UNRECOVERED" if expected else "loud"


def _reply(rng, shape, name, weight):
    def words(kind):
        return (
            " ".join(f"{kind}{n}é{name}" * weight for n in range(rng.randint(1, 6))) if kind in shape else ""
        )

    return Reply(
        words("thinking"), words("text"), ToolCall("act", {"on": name}) if "tool" in shape else None, id=name
    )


def _is_part_of(heard, reply):
    arguments = json.dumps(reply.tool.arguments) if reply.tool else ""
    return (
        reply.text.startswith(heard.text)
        and len(heard.calls) <= 1
        and arguments.startswith("".join(heard.calls))
    )


def provider():
    attempts = Counter()

    def script(received):
        number = int(received.headers["X-Case"])
        acts = Case.numbered(number).acts
        attempts[number] += 1
        return acts[min(attempts[number], len(acts)) - 1]

    return Provider(script, keep=False)
