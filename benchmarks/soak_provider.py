"""The soak's provider, and the independent judge of what a client must get from it.

A request's number decides everything about it, so the provider and the judge need share no state.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass, replace

from tests.support.agents import CLAUDE_CODE, CODEX_EXEC, CODEX_TERMINAL, offering_tools
from tests.support.hearing import events_of, hear
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import APIS, Reply, ToolCall
from unbroken.faults.scripts.endings import FLAWS, flaws_of

HOLDS = ("auto",) * 5 + ("tools", "all", "text,tools", "thinking,tools", "none")
AGENTS = {"retract_message": CLAUDE_CODE, "retract_text": CODEX_TERMINAL, "held": CODEX_EXEC}
RUNGS = {"anthropic": ["retract_message"] * 2, "responses": ["retract_text", "retract_text", "held"]}
LEAD_IN = 500
RETRIED_ONCE = {"missing_call": "call", "half_call": "call", "only_thinking": "answer", "nothing": "answer"}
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
    rung: str | None
    flaws: dict
    """The name of each ending that is a failure, by its attempt."""

    @classmethod
    def numbered(cls, number):
        rng = random.Random(number)
        api, acts, flaws = rng.choice(list(APIS)), [], {}
        shape = rng.choice(["text", "thinking text", "thinking tool", "thinking text tool", "tool"])
        manner = rng.choices(["plain", "slow", "leaves"], [94, 3, 3])[0]
        weight = 6000 if manner == "slow" else rng.choice([1, 1, 1, 12])
        for attempt in range(ATTEMPTS):
            reply = _reply(rng, shape, f"{number}x{attempt}", weight)
            if rng.random() > (0.4 if attempt else FAULT_RATE):
                acts.append(Act(reply, pace=0.002 * (manner == "leaves")))
                break
            if rng.random() < 0.2:
                acts.append(Act(reply, status=rng.choice([429, 500, 503, 529])))
            elif reply.tool and rng.random() < 0.3:
                flaws[attempt] = rng.choice(flaws_of(api))
                acts.append(Act(FLAWS[flaws[attempt]](reply)))
            else:
                how, places = rng.choice(WAYS), len(APIS[api].pieces(reply))
                # What an error after a terminal event meets depends on whether one read brings both.
                places -= how == "overload" and api in ("bedrock-converse", "interactions")
                acts.append(Act(reply, Fault(how, rng.randrange(places))))
        hold, seal = rng.choice(HOLDS), rng.choice(["block", "block", "message"])
        rung = rng.choice(["lead_in", "lead_in", "live", *RUNGS.get(api, ())]) if hold == "auto" else None
        return cls(number, api, hold, seal, manner, acts, rung, flaws)

    def request(self):
        """The headers and the body, as the client that gets this rung sends them."""
        headers, fields = AGENTS.get(self.rung, ({}, {}))
        ours = {"X-Case": str(self.number), "Unbroken-Hold": self.hold, "Unbroken-Seal": self.seal}
        tools = {} if self.rung == "live" else offering_tools(self.api)
        return headers | ours, APIS[self.api].request | fields | tools

    def expected(self):
        """The reply that must arrive whole, or None where the manual allows a loud failure."""
        held = {"all": "thinking,text,tools", "none": "", "auto": "tools"}.get(self.hold, self.hold)
        fragments, regenerations, retried = 0, 0, set()
        for attempt, act in enumerate(self.acts):
            flaw = self.flaws.get(attempt)
            if act.status != 200:
                continue
            sent = APIS[self.api].pieces(act.reply)[: act.fault.at if act.fault else None]
            parts = {piece.part for piece in sent}
            if not flaw and self._is_whole(act, parts):
                return act.reply
            text_left = "text" in parts and "text" not in held and not self._rung_holds(sent)
            retracted = text_left and self.rung in ("retract_message", "retract_text")
            if (text_left and not retracted) or ("tool" in parts and "tool" not in held):
                return None
            fragments += "thinking" in parts and "thinking" not in held and not retracted
            if flaw:
                regenerations += flaw != "provider_failure" or bool(parts & {"thinking", "text"})
            else:
                regenerations += bool(parts - {"opening"}) or self._opened_thinking(act)
            if fragments > SEALED or regenerations > REGENERATIONS or RETRIED_ONCE.get(flaw) in retried:
                return None
            retried |= {RETRIED_ONCE.get(flaw)} - {None}
        return None

    def _is_whole(self, act, parts):
        how = act.fault.how if act.fault else None
        # An error counts even after a finish reason. And Gemini has no terminal event, so garbage after
        # its finish reason is a last chunk without one.
        spoiled = how == "overload" or (how == "garbage" and "gemini" in self.api)
        return ("terminal" in parts and not spoiled) or self._lacks_only_message_stop(act)

    def _lacks_only_message_stop(self, act):
        last = len(APIS[self.api].pieces(act.reply)) - 1
        return "anthropic" in self.api and act.fault == Fault("close", last)

    def _rung_holds(self, sent):
        if self.rung == "lead_in":
            return len(hear(self.api, b"".join(piece.data for piece in sent)).text) <= LEAD_IN
        return self.rung == "held"

    def _kept(self, result):
        """What an agent that discards cut text is left with."""
        if result.status != 200 or self.rung not in ("retract_message", "retract_text"):
            return result
        events = events_of(self.api, result.body)
        kept = _last_message(events) if self.rung == "retract_message" else _without_abandoned_text(events)
        return replace(result, body=b"".join(map(APIS[self.api].frame, kept)))

    def _ends_as(self, result, reply):
        direct = hear(self.api, b"".join(piece.data for piece in APIS[self.api].pieces(reply)))
        return all(
            getattr(result.heard, part) == getattr(direct, part)
            for part in ("text", "calls", "error", "complete")
        )

    def met_unscripted_cut(self, record):
        """Whether the proxy's record shows a cut that is not in the script, as on a starved machine.

        A timer can end a healthy attempt, and a reset can overtake the bytes that were written before it.
        """
        for act, attempt in zip(self.acts, record["attempts"], strict=False):
            how = act.fault.how if act.fault else None
            pieces = APIS[self.api].pieces(act.reply)[: act.fault.at if act.fault else None]
            short = act.status == 200 and attempt.get("bytes", 0) < sum(len(piece.data) for piece in pieces)
            if attempt.get("cause") in ("idle", "silence") and (how != "stall" or short):
                return True
            if attempt.get("cause") in ("reset", "stale_connection") and how == "reset" and short:
                return True
        return False

    def _opened_thinking(self, act):
        events = {"anthropic": 2, "bedrock-anthropic": 2, "responses": 3, "interactions": 3}.get(self.api)
        return bool(events and act.reply.thinking and act.fault.at >= events)

    def judge(self, result):
        """`whole` or `loud` where that is right, and otherwise what is wrong."""
        expected = self.expected()
        if result.aborted and self.manner == "slow":
            # aiohttp drops what it has buffered when a reset comes, so there is no whole event to judge.
            return "UNRECOVERED" if expected else "loud"
        if not result.aborted and result.status == 200 and any(map(self._lacks_only_message_stop, self.acts)):
            stop = APIS[self.api].frame({"type": "message_stop"})
            result = replace(result, body=result.body.removesuffix(stop) + stop)
        result = self._kept(result)
        if result.status == 200 and not any(_is_part_of(result.heard, act.reply) for act in self.acts):
            return "DUPLICATED OR MIXED"
        if result.status == 200 and not result.aborted:
            if expected and result.says(expected):
                return "whole"
            as_it_came = [self.acts[n].reply for n, flaw in self.flaws.items() if flaw != "provider_failure"]
            if any(self._ends_as(result, reply) for reply in as_it_came):
                return "UNRECOVERED" if expected else "as it came"
            whole = any(result.says(act.reply) for n, act in enumerate(self.acts) if n not in self.flaws)
            return "FROM ANOTHER ATTEMPT" if whole else "SILENTLY TRUNCATED"
        if result.status == 200 and result.heard.calls and self.hold != "none":
            return "TOOL CALL BEFORE A FAILURE"
        return "UNRECOVERED" if expected else "loud"


def _last_message(events):
    """Claude Code starts afresh at a message's opening, unless it knows the id or a text was closed."""
    kept, ids, texts, closed = [], set(), set(), False
    for event in events:
        if event["type"] == "message_start" and event["message"]["id"] not in ids and not closed:
            ids.add(event["message"]["id"])
            kept, texts = [], set()
        texts |= {event["index"]} if event.get("content_block", {}).get("type") == "text" else set()
        closed |= event["type"] == "content_block_stop" and event["index"] in texts
        kept.append(event)
    first = next((event["index"] for event in kept if "index" in event), 0)
    return [event | {"index": event["index"] - first} if "index" in event else event for event in kept]


def _without_abandoned_text(events):
    """Codex drops an item's text when another item begins before it is done."""
    abandoned, current = set(), None
    for event in events:
        if event["type"] == "response.output_item.added":
            abandoned.add(current)
            current = event["item"]["id"]
        elif event["type"] == "response.output_item.done":
            current = None
    return [e | {"delta": ""} if "delta" in e and e["item_id"] in abandoned else e for e in events]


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
