"""The same cuts through each proxy. Every request is cut once, and would succeed if sent again."""

import json
from collections import Counter

import aiohttp
from msgspec.structs import replace

from benchmarks.workloads import tool
from tests.support.hearing import events_of
from tests.support.rig import ANSWER, TEXT_THEN_CALL, collect
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import APIS
from unbroken.faults.serving import serving

LONG_ANSWER = replace(ANSWER, text=" ".join(f"word{number}" for number in range(150)))
PLACES = (
    *((place, TEXT_THEN_CALL) for place in ("headers", "thinking", "text", "tool", "after_tool")),
    (140, LONG_ANSWER),
)
WAYS = ("reset", "fin", "close", "overload")


def judge(result, reply):
    """As an SDK would: an error status, an error event or a broken connection is loud."""
    if result.status != 200 or result.aborted:
        return "loud"
    events = events_of("chat", result.body)
    if any("error" in event for event in events):
        return "loud"
    choices = [choice for event in events for choice in event.get("choices") or []]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls") or []]
    arguments = "".join(call["function"].get("arguments") or "" for call in calls)
    whole = (text, arguments) == (reply.text, json.dumps(reply.tool.arguments) if reply.tool else "")
    return "recovered" if whole and any(choice.get("finish_reason") for choice in choices) else "silent"


async def count_outcomes(contender):
    provider, outcomes = Provider.playing(Act()), Counter(recovered=0, loud=0, silent=0)
    path, model = contender.address("chat")
    async with (
        serving(provider.handle) as upstream,
        aiohttp.ClientSession(headers={"Authorization": "Bearer sk-fake"}) as session,
    ):
        with contender.started(upstream):

            async def ask(*acts):
                provider.received.clear()
                provider.script = lambda _: acts[min(len(provider.received), len(acts)) - 1]
                async with session.post(
                    f"http://127.0.0.1:{contender.port}{path}",
                    json=APIS["chat"].request | {"model": model, "tools": [tool("chat")]},
                ) as response:
                    return judge(await collect("chat", response), acts[0].reply)

            for place, reply in PLACES:
                for way in WAYS:
                    if await ask(Act(reply)) != "recovered":
                        raise RuntimeError(f"{contender.name} does not pass an uncut stream")
                    outcomes[await ask(Act(reply, Fault(way, place), pace=0.002), Act(reply))] += 1
    return outcomes
